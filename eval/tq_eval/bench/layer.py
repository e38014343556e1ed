"""One layer in Llama-3.1-8B's shapes: the decode step, attention alone, packing, and a later turn."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tq_hf.internals import Attention, held_bytes, operations, without_cudnn

from ..running.methods import FULL, make_cache
from .meters import Result, interleaved, kernel_timer, peak_bytes, require_close, seconds
from .shapes import (
    BITS,
    DENSE,
    DYNAMIC,
    KV_HEADS,
    Size,
    Workload,
    contenders,
    filled,
    label,
    llama_8b,
    ours,
    random_tokens,
    step,
)

_TOLERANCE = 0.02  # a few roundings of bfloat16
_MOST_COPIES = 32
_BUSIEST = "multiply-adds alone"


class _Dense:
    """The uncompressed cache at its best: preallocated, with one of SDPA's kernels or, with none, plain products."""

    def __init__(self, keys: Tensor, values: Tensor, kernel: SDPBackend | None, folded: bool) -> None:
        self.keys, self.values, self.kernel, self.folded = keys, values, kernel, folded

    def __str__(self) -> str:
        kernel = "plain products" if self.kernel is None else self.kernel.name.lower()
        return f"{kernel}, {'folded' if self.folded else 'grouped'} heads, {self.keys.dtype}"

    def attend(self, query: Tensor) -> Tensor:
        rows = query.view(*self.keys.shape[:2], -1, query.shape[3]) if self.folded else query
        rows = rows.to(self.keys.dtype)
        if self.kernel is None:
            output = (rows * query.shape[3] ** -0.5 @ self.keys.mT).softmax(3) @ self.values
        else:
            with sdpa_kernel(self.kernel):
                output = scaled_dot_product_attention(rows, self.keys, self.values, enable_gqa=not self.folded)
        return output.reshape(query.shape)

    def step(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Writes the last slot each time: a fixed length spares kernels that plan for each shape."""
        self.keys[:, :, -1:], self.values[:, :, -1:] = key, value
        return self.attend(query)


def _reference(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    rows = query.float().view(*keys.shape[:2], -1, query.shape[3]) * query.shape[3] ** -0.5
    return ((rows @ keys.float().mT).softmax(3) @ values.float()).view(query.shape)


def _copies(work: Workload, nbytes: int) -> range:
    return range(min(_MOST_COPIES, -(-work.rotated_bytes // nbytes)))


def _dense_timer(work: Workload, form: _Dense, query: Tensor) -> Callable[[], float]:
    others = [copy.deepcopy(form) for _ in _copies(work, 2 * form.keys.nbytes)[1:]]
    return kernel_timer([functools.partial(contender.attend, query) for contender in (form, *others)])


def _best_dense(work: Workload, query: Tensor, keys: Tensor, values: Tensor) -> _Dense:
    kernels, dtypes = [SDPBackend.FLASH_ATTENTION], {keys.dtype}
    if keys.is_cuda:
        kernels += [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    else:
        dtypes.add(torch.bfloat16)
    expected, times = _reference(query, keys, values), {}
    for dtype in dtypes:
        stored = keys.to(dtype, copy=True), values.to(dtype, copy=True)
        forms = [_Dense(*stored, kernel, folded) for kernel in kernels for folded in (False, True)]
        for form in (*forms, _Dense(*stored, kernel=None, folded=True)):
            try:
                with warnings.catch_warnings(action="ignore"):
                    output = form.attend(query)
            except RuntimeError:  # this kernel does not take this form
                continue
            require_close(str(form), output, expected, _TOLERANCE)
            timer = _dense_timer(work, form, query)
            times[form] = min(timer() for _ in range(3))
    return min(times, key=times.__getitem__)


def first_use_seconds(work: Workload, device: torch.device) -> float:
    """Packing and one step at 4 bits: compiling if the disk cache is cold, else loading."""
    query, keys, values = random_tokens(llama_8b(1), (1, 256), dtype=work.dtype, device=device)
    new = keys[:, :, :1].clone(), values[:, :, :1].clone()
    return seconds(lambda: step(filled("turboquant:4", llama_8b(1), query, keys, values), query, *new))


def _case(name: str, size: Size, kv_heads: int) -> str:
    return f"{name}, {label(size)}" + ("" if kv_heads == KV_HEADS else f", {kv_heads} KV heads")


def attention_alone(work: Workload, size: Size, device: torch.device, kv_heads: int = KV_HEADS) -> Iterator[Result]:
    config = llama_8b(1, kv_heads)
    query, keys, values = random_tokens(config, size, dtype=work.dtype, device=device)
    dense = _best_dense(work, query, keys, values)
    timers, read = {DENSE: _dense_timer(work, dense, query)}, {DENSE: 2 * dense.keys.nbytes}
    for bits in BITS:
        layer: Any = filled(f"turboquant:{bits}", config, query, keys, values).layers[0]
        read[ours(bits)] = held_bytes(layer.store)
        stores = [copy.deepcopy(layer).store for _ in _copies(work, read[ours(bits)])]
        attention = Attention(scale=config.head_dim**-0.5)
        actions = [functools.partial(operations.attend, layer.backend, store, query, attention) for store in stores]
        require_close(ours(bits), actions[0](), _reference(query, layer.keys, layer.values), _TOLERANCE)
        timers[ours(bits)] = kernel_timer(actions)
    case, products = _case("attention alone", size, kv_heads), 2 * query.numel() * size[1]
    results = _against_the_peak(case, timers, work.layer_rounds, layer.backend.busiest_loop(), products)
    results[DENSE].note = str(dense)
    for name, result in results.items():
        result.bytes_read = read[name]
        yield result


def _against_the_peak(
    case: str,
    timers: dict[str, Callable[[], float]],
    rounds: int,
    busiest: tuple[Callable[[], None], int] | None,
    products: int,
) -> dict[str, Result]:
    """Time contenders that each do so many multiply-adds, and note their share of the rate of the busiest loop."""
    if busiest is None:
        return interleaved(case, timers, rounds)
    results = interleaved(case, timers | {_BUSIEST: kernel_timer([busiest[0]])}, rounds)
    peak_rate = busiest[1] / results.pop(_BUSIEST).median
    for result in results.values():
        result.note = f"{products / result.median / peak_rate:.0%} of {peak_rate / 1e9:.0f} G multiply-adds a second"
    return results


def decode_step(work: Workload, size: Size, device: torch.device, kv_heads: int = KV_HEADS) -> Iterator[Result]:
    config = llama_8b(1, kv_heads)
    query, keys, values = random_tokens(config, size, dtype=work.dtype, device=device)
    new = random_tokens(config, (size[0], 1), dtype=work.dtype, device=device)
    dense = _best_dense(work, query, keys, values)
    fill = {
        name: functools.partial(filled, method, config, query, keys, values) for name, method in contenders().items()
    }

    def time_steps(name: str) -> float:
        # A new cache, so that every round starts at the same length. On a CPU, the others are slow enough to time in 4.
        steps = work.steps if name in map(ours, BITS) or device.type == "cuda" else 4
        with without_cudnn():
            return seconds(functools.partial(step, fill[name](), *new), steps)

    timers: dict[str, Callable[[], float]] = {name: functools.partial(time_steps, name) for name in fill}
    timers[DENSE] = lambda: seconds(lambda: dense.step(*new), min(work.steps, 32))
    case = _case("layer step", size, kv_heads)
    yield from interleaved(case, timers, work.layer_rounds, warm_up=lambda name: timers[name]()).values()

    case = _case("layer peak memory", size, kv_heads)
    for name in fill:
        try:
            yield Result.of_bytes(case, name, peak_bytes(fill[name], lambda cache: step(cache, *new)))
        except torch.OutOfMemoryError:
            yield Result.out_of_memory(case, name)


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


def chunk(work: Workload, device: torch.device, config: Any) -> Iterator[Result]:
    """A prompt's chunk over a long history. The dense forms get no mask, and so spare themselves a little."""
    (past, tokens), heads = work.chunk_size, config.num_attention_heads
    one_query, keys, values = random_tokens(config, (1, past + tokens), dtype=work.dtype, device=device)
    query = torch.randn(1, heads, tokens, config.head_dim, dtype=work.dtype, device=device)
    dense, causal = _best_dense_for_a_chunk(query, keys, values), Attention(config.head_dim**-0.5, causal=True)
    timers: dict[str, Callable[[], float]] = {DENSE: functools.partial(seconds, functools.partial(dense.attend, query))}
    for bits in BITS:
        cache = filled(f"turboquant:{bits}", config, one_query, keys[:, :, :past], values[:, :, :past])
        layer: Any = cache.layers[0]
        store = layer.begin_step(keys[:, :, past:], values[:, :, past:]).store
        attention = causal._replace(lengths=(past + tokens,))
        attend = functools.partial(operations.attend, layer.backend, store, query, attention)
        held = (operations.read(layer.backend, store, side, 0, past + tokens) for side in (0, 1))
        require_close(ours(bits), attend()[:, :, -1:], _reference(query[:, :, -1:].contiguous(), *held), _TOLERANCE)
        timers[ours(bits)] = functools.partial(seconds, attend)
    shape = f"{heads} heads of {config.head_dim} on {config.num_key_value_heads}"
    case, products = f"chunk of {tokens:,} after {past:,}, {shape}", query.numel() * (2 * past + tokens)
    busiest = layer.backend.busiest_loop(of_chunks=store.plan)
    results = _against_the_peak(case, timers, work.model_rounds, busiest, products)
    results[DENSE].note = str(dense)
    yield from results.values()


def _best_dense_for_a_chunk(query: Tensor, keys: Tensor, values: Tensor) -> _Dense:
    dtypes = {keys.dtype} if keys.is_cuda else {keys.dtype, torch.bfloat16}
    kernel = SDPBackend.FLASH_ATTENTION if keys.dtype != torch.float16 else SDPBackend.EFFICIENT_ATTENTION
    forms = [_Dense(keys.to(dtype), values.to(dtype), kernel, folded=True) for dtype in dtypes]
    some = query[:, :, : max(64, query.shape[2] // 8)].contiguous()  # an emulated dtype would take minutes for all
    return min(forms, key=lambda form: min(seconds(functools.partial(form.attend, some)) for _ in range(2)))


def later_turn(work: Workload, device: torch.device) -> Iterator[Result]:
    """Appending and attending many tokens under a mask, through transformers' own attention function."""
    (past, tokens), config = work.turn_size, llama_8b(1)
    history = random_tokens(config, (1, past), dtype=work.dtype, device=device)
    _, keys, values = random_tokens(config, (1, tokens), dtype=work.dtype, device=device)
    query = torch.randn(1, config.num_attention_heads, tokens, config.head_dim, dtype=work.dtype, device=device)
    mask = torch.ones(1, 1, tokens, past + tokens, dtype=torch.bool, device=device).tril(past)
    module = SimpleNamespace(num_key_value_groups=config.num_attention_heads // config.num_key_value_heads)

    def time_turn(method: str) -> float:
        cache = filled(method, config, *history)
        return seconds(lambda: sdpa_attention_forward(module, query, *cache.update(keys, values, 0), mask))

    methods = {DYNAMIC: FULL} | {ours(bits): f"turboquant:{bits}" for bits in BITS}
    timers = {name: functools.partial(time_turn, method) for name, method in methods.items()}
    case = f"layer turn, {tokens:,} after {past:,}"
    yield from interleaved(case, timers, work.layer_rounds, warm_up=lambda name: timers[name]()).values()
