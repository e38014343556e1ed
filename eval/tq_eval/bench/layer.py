"""One layer in Llama-3.1-8B's shapes: the decode step, attention alone, and packing."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tq_hf.internals import Attention, held_bytes, operations

from ..methods import make_cache
from .meters import Result, interleaved, kernel_timer, peak_bytes, require_close, seconds
from .shapes import BITS, DENSE, Size, Workload, contenders, filled, label, llama_8b, ours, random_tokens, step

_TOLERANCE = 0.02  # a few roundings of bfloat16


class _Dense:
    """The uncompressed cache at its best: preallocated, with one of SDPA's kernels and forms."""

    def __init__(self, keys: Tensor, values: Tensor, kernel: SDPBackend, folded: bool) -> None:
        self.keys, self.values, self.kernel, self.folded = keys, values, kernel, folded

    def __str__(self) -> str:
        return f"{self.kernel.name.lower()}, {'folded' if self.folded else 'grouped'} heads, {self.keys.dtype}"

    def attend(self, query: Tensor) -> Tensor:
        rows = query.view(*self.keys.shape[:2], -1, query.shape[3]) if self.folded else query
        rows = rows.to(self.keys.dtype)
        return scaled_dot_product_attention(rows, self.keys, self.values, enable_gqa=not self.folded).reshape(
            query.shape
        )

    def step(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Writes the last slot each time: a fixed length spares kernels that plan for each shape."""
        self.keys[:, :, -1:], self.values[:, :, -1:] = key, value
        return self.attend(query)


def _reference(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    rows = query.float().view(*keys.shape[:2], -1, query.shape[3]) * query.shape[3] ** -0.5
    return ((rows @ keys.float().mT).softmax(3) @ values.float()).view(query.shape)


def _best_dense(query: Tensor, keys: Tensor, values: Tensor) -> _Dense:
    kernels = [SDPBackend.FLASH_ATTENTION, *[SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION] * keys.is_cuda]
    expected, times = _reference(query, keys, values), {}
    for dtype in {keys.dtype, torch.bfloat16}:
        stored = keys.to(dtype, copy=True), values.to(dtype, copy=True)
        for form in (_Dense(*stored, kernel, folded) for kernel in kernels for folded in (False, True)):
            with sdpa_kernel(form.kernel), warnings.catch_warnings(action="ignore"):
                try:
                    output = form.attend(query)
                except RuntimeError:  # this kernel does not take this form
                    continue
                require_close(str(form), output, expected, _TOLERANCE)
                timer = kernel_timer(functools.partial(form.attend, query))
                times[form] = min(timer(), timer())
    return min(times, key=times.__getitem__)


def first_use_seconds(work: Workload, device: torch.device) -> float:
    """Packing and one step at 4 bits: compiling if the disk cache is cold, else loading."""
    query, keys, values = random_tokens(llama_8b(1), (1, 256), dtype=work.dtype, device=device)
    new = keys[:, :, :1].clone(), values[:, :, :1].clone()
    return seconds(lambda: step(filled("turboquant:4", llama_8b(1), query, keys, values), query, *new))


def decode_step(work: Workload, size: Size, device: torch.device) -> Iterator[Result]:
    config = llama_8b(1)
    query, keys, values = random_tokens(config, size, dtype=work.dtype, device=device)
    new = random_tokens(config, (size[0], 1), dtype=work.dtype, device=device)
    dense = _best_dense(query, keys, values)
    fill = {
        name: functools.partial(filled, method, config, query, keys, values) for name, method in contenders().items()
    }

    def time_steps(name: str) -> float:
        # A new cache, so that every round starts at the same length. On a CPU, the others are slow enough to time in 4.
        steps = work.steps if name in map(ours, BITS) or device.type == "cuda" else 4
        return seconds(functools.partial(step, fill[name](), *new), steps)

    def with_its_kernel(action: Callable[[], Any]) -> Any:
        with sdpa_kernel(dense.kernel):
            return action()

    attention = {DENSE: with_its_kernel(lambda: kernel_timer(lambda: dense.attend(query)))}
    attention[DENSE] = functools.partial(with_its_kernel, attention[DENSE])
    read = {DENSE: dense.keys.nbytes + dense.values.nbytes}
    for name in map(ours, BITS):
        layer: Any = fill[name]().layers[0]
        attend = functools.partial(
            operations.attend, layer.backend, layer.store, query, Attention(config.head_dim**-0.5)
        )
        require_close(name, attend(), _reference(query, layer.keys, layer.values), _TOLERANCE)
        attention[name], read[name] = kernel_timer(attend), held_bytes(layer.store)
    for name, result in interleaved(f"attention alone, {label(size)}", attention, work.layer_rounds).items():
        result.bytes_read, result.note = read[name], str(dense) if name == DENSE else ""
        yield result

    steps: dict[str, Callable[[], float]] = {name: functools.partial(time_steps, name) for name in fill}
    steps[DENSE] = functools.partial(with_its_kernel, lambda: seconds(lambda: dense.step(*new), min(work.steps, 32)))
    for timer in steps.values():
        timer()
    yield from interleaved(f"layer step, {label(size)}", steps, work.layer_rounds).values()

    for name in fill:
        peak = peak_bytes(fill[name], lambda cache: step(cache, *new))
        yield Result(f"layer peak memory, {label(size)}", name, "bytes", peak, peak, peak)


def packing(work: Workload, device: torch.device) -> Iterator[Result]:
    """All that a cache adds to one layer's prefill: copying the prompt's tokens, fitting the basis, and packing."""
    size, config = work.layer_sizes[-2], llama_8b(1)
    _, keys, values = random_tokens(config, size, dtype=work.dtype, device=device)

    def fill(bits: float) -> Any:
        cache = make_cache(f"turboquant:{bits}", config)
        cache.update(keys, values, 0)
        cache.layers[0].pack_unseen()
        return cache.layers[0]

    for bits in BITS:
        require_close("packing", fill(bits).keys, keys, 2 ** (2 - bits))
    timers = {ours(bits): functools.partial(seconds, functools.partial(fill, bits)) for bits in BITS}
    for result in interleaved(f"packing a prompt, {label(size)}", timers, work.layer_rounds).values():
        result.bytes_read = keys.nbytes + values.nbytes
        yield result
