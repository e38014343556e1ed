"""A small real step of a back end's kernels, compared with the torch back end.

It runs on first use and in the caller's own shapes, so it is also what compiles the kernels before the first token.
"""

import subprocess
import time
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from .backend import Backend
from .calls import Attention, Observed, Part, Spans
from .decoded_attention import attend_decoded
from .format import KEYS, PAGE, VALUES, page_count
from .once import Once, once
from .pool import Pool
from .progress import reporting
from .store import Count, Rows, Store
from .tensors import plain_tensors
from .torch_backend.backend import TorchBackend

_WINDOW = 8
_TOKENS = PAGE + _WINDOW + 3  # one page, and a tail
_TOLERANCE = 0.03  # a few roundings of bfloat16; a wrong kernel is off by far more
_TIMED_PAGES, _TIMED_ROUNDS = 64, 5
_REFERENCE = TorchBackend()
_failures = Once()

DECODING_COST = "That saves the same memory, but a token takes several times as long as with no compression."


@once
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def describe(error: BaseException) -> str:
    """The first cause, in one line."""
    while error.__cause__ is not None and not isinstance(error, ImportError):
        error = error.__cause__
    text = f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"
    if isinstance(error, subprocess.CalledProcessError) or "C compiler" in text:
        return f"{text} Triton needs a C compiler and Python's headers, as from `apt install gcc python3-dev`."
    return text


def _failure(
    backend: Backend, device: torch.device, key: Hashable, trial: Callable[[], None], *, job: str
) -> str | None:
    """Why the trial fails, or None. It runs once for each key."""
    activity = f"compiling {backend.name} kernels {job}; they are kept on disk for these shapes and widths"

    def run() -> str | None:
        try:
            with plain_tensors(device), reporting(lambda: activity):
                trial()
        except torch.OutOfMemoryError:  # says nothing about the kernels
            raise
        except Exception as error:  # compilers, drivers and wrong results share no class
            return describe(error)
        return None

    return _failures.built((backend, device, key), run) if backend.is_compiled else None


def _kind(store: Store) -> Hashable:
    """Stores of one kind share their compiled kernels."""
    return store.plan.codecs, store.heads, store.dtype, store.sink_slots


def storing_failure(backend: Backend, store: Store, *, ragged: bool) -> str | None:
    """What goes wrong, if anything, in a trial of `append`, `pack` and `decode`, for stores like this one."""
    key = ("storing", _kind(store), ragged)
    job = "for packing, part 1 of 2"
    return _failure(backend, store.device, key, lambda: _try_storing(backend, store, ragged), job=job)


def coding_failure(backend: Backend, pool: Pool) -> str | None:
    """What goes wrong, if anything, in a trial of `encode`, `unpack` and `score`, for pools like this one."""
    device, plan = pool.pages.device, pool.codebook.plan
    return _failure(backend, device, plan, lambda: _try_coding(backend, pool), job="for the index")


def fuses(backend: Backend, store: Store, query: Tensor, attention: Attention, *, longest: int | None = None) -> bool:
    """Whether the back end has a fused kernel for such a call that is right. If that is news, it warns.

    longest: the tokens of the longest span, in a ragged batch
    """
    ragged = longest is not None
    if not backend.fuses(store):
        return False
    mask_dtype = torch.bool if attention.mask is None else attention.mask.dtype
    variant = (query.dtype, mask_dtype, attention.softcap > 0, attention.sink_logits is None, ragged)
    tokens = backend.tokens_to_try(query.shape[1] // store.heads, query.shape[2] if longest is None else longest)
    key = ("attending", _kind(store), store.plan.tiers, variant, tokens, backend.pages_to_try(store))

    def trial() -> None:
        for pages in backend.pages_to_try(store):
            _try_attending(backend, store, query, attention, pages=pages, tokens=tokens, ragged=ragged)
        if backend.may_be_slower:
            _require_faster(backend, store, query)

    failure = _failure(backend, store.device, key, trial, job="for attention, part 2 of 2")
    if failure is not None:
        backend.unfused_plans.add(store.plan)
        verdict = "is too slow" if failure.startswith(TimeoutError.__name__) else "fails"
        warn_once(
            f"TurboQuantCache's fused {backend.name} attention for heads of {store.key_dim} channels {verdict} on this "
            f"machine ({failure}). These layers are decoded for SDPA instead. {DECODING_COST}"
        )
    return failure is None


def require_close(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    error = _relative_error(actual, expected)
    if not error <= tolerance:
        raise ArithmeticError(f"{name} is off by {error:.2g} of the right result's size")


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def _noise(*shape: int, like: Tensor) -> Tensor:
    """Noise from a generator of its own, so that the user's random numbers do not depend on what ran before."""
    generator = torch.Generator("cpu").manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(like)


def _prompt(store: Store, length: int) -> tuple[Tensor, Tensor]:
    tokens = _noise(1, store.heads, length, store.key_dim + store.value_dim, like=store.rows.exact) + 0.5
    return tokens[..., : store.key_dim].contiguous(), tokens[..., store.key_dim :].contiguous()


def _spans(tokens: int, store: Store, ragged: bool) -> Spans | None:
    return Spans([0], [tokens], store.device) if ragged else None


def _filled(backend: Backend, like: Store, length: int, ragged: bool) -> Store:
    """A small store of the same kind, with the prompt in it."""
    pages = page_count(length)
    table = torch.arange(pages, dtype=torch.int32, device=like.device).view(1, pages)
    rows = Rows.empty(like.plan, table, sink_slots=like.sink_slots, tail_slots=length, dtype=like.dtype)
    store = Store(Pool.empty(like.pool.codebook, pages), rows, like.policy._replace(window=_WINDOW, max_length=length))
    (keys, values), spans = _prompt(like, length), _spans(length, like, ragged)
    observed = Observed(query=keys, scale=store.key_dim**-0.5)
    backend.appender(store, keys, values, spans)(store, keys, values, spans)
    backend.packer(store, observed, spans)(store, observed, spans)
    return store


def _try_storing(backend: Backend, like: Store, ragged: bool) -> None:
    tested, reference = _filled(backend, like, _TOKENS, ragged), _filled(_REFERENCE, like, _TOKENS, ragged)
    for side, given in zip((KEYS, VALUES), _prompt(like, _TOKENS), strict=True):
        part = Part(side, rows=range(1), heads=range(like.heads), positions=range(_TOKENS))
        held = _REFERENCE.decode(tested, part)
        # Ties may round either way, so the codes are compared by how well they hold the tokens.
        least_error = _relative_error(_REFERENCE.decode(reference, part), given)
        require_close("packing", held, given, 1.2 * least_error + 1e-3)
        require_close("decoding", backend.decode(tested, part), held, _TOLERANCE)


def _try_attending(
    backend: Backend,
    like: Store,
    real_query: Tensor,
    real_attention: Attention,
    *,
    pages: int,
    tokens: int,
    ragged: bool,
) -> None:
    length = _TOKENS + (pages - 1) * PAGE
    store, spans, query_heads = (
        _filled(backend, like, length, ragged),
        _spans(tokens, like, ragged),
        real_query.shape[1],
    )
    query = _noise(1, query_heads, tokens, store.key_dim, like=real_query)
    attention = Attention(scale=store.key_dim**-0.5, softcap=real_attention.softcap, lengths=(length,))
    if real_attention.mask is not None:
        mask = torch.ones((1, 1, 1, length), dtype=real_attention.mask.dtype, device=store.device)
        mask[..., ::3] = 0
        attention = attention._replace(mask=mask.expand(1, query_heads, tokens, length))
    if real_attention.sink_logits is not None:
        attention = attention._replace(sink_logits=_noise(query_heads, like=store.rows.stretch))
    output = backend.attender(store, query, attention, spans)(store, query, attention, spans)
    require_close("attention", output, attend_decoded(_REFERENCE, store, query.float(), attention, spans), _TOLERANCE)


def _require_faster(backend: Backend, like: Store, real_query: Tensor) -> None:
    """Raise unless the kernel beats decoding, on a long row that has one page over and over."""
    short, added = _filled(backend, like, _TOKENS, ragged=False), (_TIMED_PAGES - 1) * PAGE
    table = short.rows.page_table.new_zeros((1, _TIMED_PAGES))
    store = Store(short.pool, short.rows._replace(page_table=table), short.policy._replace(max_length=_TOKENS + added))
    for column in (Count.LENGTH, Count.PACKED):
        store.count(column).add_(added)
    query = _noise(1, real_query.shape[1], 1, store.key_dim, like=real_query)
    call = (store, query, Attention(scale=store.key_dim**-0.5, lengths=(_TOKENS + added,)), None)
    attend = backend.attender(*call)
    fused, decoded = _seconds(lambda: attend(*call)), _seconds(lambda: attend_decoded(backend, *call))
    if fused > decoded:
        raise TimeoutError(f"it takes {fused / decoded:.1f} times as long as decoding the pages")


def _seconds(attend: Callable[[], Tensor]) -> float:
    """The least of a few rounds, the first of which may compile."""
    rounds = []
    for _ in range(_TIMED_ROUNDS):
        start = time.perf_counter()
        attend().cpu()
        rounds.append(time.perf_counter() - start)
    return min(rounds)


def _try_coding(backend: Backend, like: Pool) -> None:
    codec = like.codebook.plan.codec(0)
    levels = like.codebook.tables(codec).levels
    tested, reference = Pool.empty(like.codebook, 1), Pool.empty(like.codebook, 1)
    for index, segment in enumerate(codec.segments):
        coords = _noise(segment.channels, PAGE, like=levels)
        backend.encode(tested, index, 0, coords)
        _REFERENCE.encode(reference, index, 0, coords)
    held, folded = _REFERENCE.unpack(tested.strip(0), codec, levels), _noise(1, codec.coords, like=levels)
    require_close("encoding", held, _REFERENCE.unpack(reference.strip(0), codec, levels), 5 * _TOLERANCE)
    require_close("unpacking", backend.unpack(tested.strip(0), codec, levels), held, _TOLERANCE)
    require_close("scoring", backend.score(tested, folded), _REFERENCE.score(tested, folded), _TOLERANCE)
