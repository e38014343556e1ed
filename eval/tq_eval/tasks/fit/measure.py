"""The peak of a process that answers one prompt, from the model's config alone."""

import bisect
import warnings
from typing import Any

import torch

from tq_hf.internals import (
    CacheSpec,
    Forward,
    activation_bytes_of_config,
    automatic_chunk,
    cache_bytes,
    context_length,
    require_size,
    shapes_of_model,
    stable_rotary_length,
    working_bytes,
)

from ...inputs.errors import UserError
from ...report.table import aligned
from ...running.costs import STOCK, STOCK_IN_CHUNKS, Way
from ...running.models import Model, default_device
from ...running.weights import weight_bytes

WAYS = {"DynamicCache": STOCK, "DynamicCache, in chunks": STOCK_IN_CHUNKS}
WAYS |= {f"enable(model, bits={bits:g})": Way(options={"bits": bits}) for bits in (8, 4, 3, 2)}
# What a process holds besides weights and tensors. On a CPU that is Python, torch, a tokenizer and our Numba.
# A GPU's context is an allowance that has not been measured.
_RUNTIME_BYTES = {"cpu": 600e6, "cuda": 700e6}
_NUMBA_BYTES = 200e6
_LONGEST = 1 << 27  # tokens


class Forecast:
    def __init__(self, config: Any, dtype: torch.dtype, device_type: str) -> None:
        self.config, self.device_type = config, device_type
        self.weight_bytes = weight_bytes(config, dtype)
        self.shapes, self.token_bytes = shapes_of_model(config, dtype), activation_bytes_of_config(config, dtype)
        self.chunk = automatic_chunk(config, device_type, rows=1)

    def spec(self, way: Way) -> CacheSpec:
        with warnings.catch_warnings(action="ignore"):  # the table shows it if nothing is compressed
            spec = CacheSpec.of(self.config, **{"bits": 8} if way.options is None else way.options)
        return spec.uncompressed() if way.options is None else spec

    def peak_bytes(self, way: Way, tokens: int) -> int:
        spec, is_on_cpu, new_tokens = self.spec(way), self.device_type == "cpu", tokens
        if way != STOCK and tokens > 2 * self.chunk:
            switch = stable_rotary_length(self.config)  # a first chunk must reach past it
            new_tokens = self.chunk if tokens <= switch else min(tokens, int(switch) + self.chunk)
        forward = Forward(rows=1, new_tokens=new_tokens, tokens=tokens)
        work = working_bytes(self.config, spec, self.shapes, forward, token_bytes=self.token_bytes, is_on_cpu=is_on_cpu)
        held = cache_bytes(spec.layers, self.shapes, tokens=tokens, rows=1, at_peak=True)
        runtime = _RUNTIME_BYTES[self.device_type] + _NUMBA_BYTES * (is_on_cpu and way.options is not None)
        return int(runtime + self.weight_bytes + held + work)

    def longest(self, way: Way, memory: int) -> int:
        return bisect.bisect_right(range(1, _LONGEST), memory, key=lambda tokens: self.peak_bytes(way, tokens))


def run_fit(model: Model, memory: str, *, device_type: str | None, tokens: int | None) -> None:
    device_type = device_type or default_device().type
    dtype = model.dtype_on(device_type)
    try:
        most_bytes, forecast = require_size("--memory", memory), Forecast(model.config, dtype, device_type)
    except ValueError as error:
        raise UserError(str(error)) from None
    context = context_length(model.config) or _LONGEST
    print(f"{model.name} in {str(dtype).removeprefix('torch.')} on {device_type}, with {most_bytes / 1e9:,.2f} GB")
    weights, runtime = forecast.weight_bytes / 1e9, _RUNTIME_BYTES[device_type] / 1e9
    print(f"The weights take {weights:,.2f} GB, and the process itself about {runtime:.1f} GB.\n")
    table = [["", "longest context", "peak there", *([f"peak at {tokens:,}"] if tokens else [])]]
    for title, way in WAYS.items():
        try:
            longest = min(forecast.longest(way, most_bytes), context)
        except ValueError:  # the heads are too small for so few bits
            continue
        lengths = (longest, tokens) if tokens else (longest,)
        peaks = [f"{forecast.peak_bytes(way, length) / 1e9:,.2f} GB" if length else "" for length in lengths]
        table.append([title, f"all {longest:,}" if longest == context else f"{longest:,}", *peaks])
    print(aligned(table))
    print("\nA context is one prompt with its answer. A model whose keys need extra bits holds more than this.")
