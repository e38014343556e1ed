"""Attention to a row's packed tokens."""

from numba import float32

from ..format import KEYS, LANES, PAGE, VALUES
from ..plan import Entry
from . import simd
from .lanes import as_float_bits, floats, load, store, where
from .loops import SUM_LANES, Operands
from .matrices import Matrix, add_product, dot_rows
from .memory import Bytes, Floats, Words, as_bytes, as_words, offset, reader, stack_floats
from .numbers import round_query
from .products import Product, run_product
from .runtime import helper, inlined
from .scales import read_scales
from .simd import LINE_BYTES
from .softmax import UNSEEN, AttendCall, Task, restrict, weigh
from .views import (
    BFLOAT16,
    StoreView,
    add_scaled,
    fill,
    floats_at,
    page_id,
    read_entry,
)

_read_product = reader(Product)


@inlined
def _rotation(store: StoreView, entry: Entry, dim: int) -> Matrix:
    """One segment's rotation, [channels, ranks]."""
    data = offset(store.constants, entry.rotation + entry.first_rank)
    return Matrix(data, dim, entry.channels + 0, entry.rank_count + 0)


@helper
def _fold(store: StoreView, task: Task, products: Bytes, folded: Floats) -> None:
    """Fill in each segment's [lanes, channels], whose product with a key's coords is the queries' with the key."""
    dim, lanes = store.key_dim, task.lanes
    entries = (2 * task.head + KEYS) * store.most_segments
    basis = (task.row * store.heads + task.head) * (dim + store.value_dim)
    ranked, coords = task.spare, stack_floats(lanes * dim)
    for rank in range(dim):
        channel, stretch = store.order[basis + rank], store.stretch[basis + rank]
        for lane in range(lanes):
            ranked[lane * dim + rank] = task.queries[lane * dim + channel] * stretch
    for segment in range(read_entry(store.entries, entries).segments):
        entry = read_entry(store.entries, entries + segment)
        rotation, given = _rotation(store, entry, dim), offset(folded, entry.first_coord * lanes)
        rounding, channels = _read_product(products, entries + segment).rounding, rotation.rows
        target = Matrix(coords if rounding.per_word else given, channels, lanes, channels)
        dot_rows(target, Matrix(offset(ranked, entry.first_rank), dim, lanes, rotation.columns), rotation)
        if rounding.per_word:
            for lane in range(lanes):
                round_query(offset(coords, lane * channels), channels, rounding, offset(given, lane * channels))


@helper
def _unfold(store: StoreView, task: Task) -> None:
    dim, lanes, entries = store.value_dim, task.lanes, (2 * task.head + VALUES) * store.most_segments
    basis = (task.row * store.heads + task.head) * (store.key_dim + dim) + store.key_dim
    ranked, coords = task.spare, stack_floats(lanes * dim)
    for coord in range(dim):
        for lane in range(lanes):
            parts, total = offset(task.coded, (coord // 2 * lanes + lane) * LANES + coord % 2 * SUM_LANES), float32(0.0)
            for index in range(SUM_LANES):
                total += parts[index]
            coords[lane * dim + coord] = total
    fill(ranked, lanes * dim, float32(0.0))
    for segment in range(read_entry(store.entries, entries).segments):
        entry = read_entry(store.entries, entries + segment)
        rotation = _rotation(store, entry, dim)
        target = Matrix(offset(ranked, entry.first_rank), dim, lanes, rotation.columns)
        add_product(target, Matrix(offset(coords, entry.first_coord), dim, lanes, rotation.rows), rotation)
    for rank in range(dim):
        channel, stretch = store.order[basis + rank], store.stretch[basis + rank]
        for lane in range(lanes):
            task.sums[lane * dim + channel] += ranked[lane * dim + rank] * stretch


@inlined
def _run_products(
    call: AttendCall, task: Task, products: Bytes, page: Words, next_page: Words, side: int, folded: Floats
) -> None:
    entries = (2 * task.head + side) * call.store.most_segments
    for segment in range(read_entry(call.store.entries, entries).segments):
        entry = read_entry(call.store.entries, entries + segment)
        coord = entry.first_coord * task.lanes
        operands = Operands(
            codes=offset(page, entry.codes),
            next_codes=offset(next_page, entry.codes),
            scales=read_scales(entry, page, as_words(task.spare)),
            levels=offset(call.store.constants, entry.levels),
            streams=entry.channels // 2,
            given=offset(folded, coord) if side == KEYS else task.scores,
            result=task.scores if side == KEYS else offset(task.coded, coord * SUM_LANES),
        )
        run_product(_read_product(products, entries + segment).address, operands)


@inlined
def _prefetch_scales_and_mean(page: Words, strip: Entry, means: int) -> None:
    """The inner loops prefetch the codes."""
    for word in range(strip.scales, strip.mean + means, LINE_BYTES // 2):
        simd.prefetch(page, word)


@inlined
def _start_scores(task: Task, mean_scores: Floats, first_scales: Words) -> None:
    for slot in range(0, PAGE, LANES):
        start = where(as_float_bits(load(first_scales, slot) << 16) < 0, UNSEEN, floats(0.0))
        for lane in range(task.lanes):
            store(task.scores, lane * PAGE + slot, start + mean_scores[lane])


@helper
def attend_pages(call: AttendCall, task: Task, products: Bytes, start: int, stop: int) -> None:
    store = call.store
    keys = read_entry(store.entries, (2 * task.head + KEYS) * store.most_segments)
    values = read_entry(store.entries, (2 * task.head + VALUES) * store.most_segments)
    key_means, value_means = store.key_dim * keys.centred, store.value_dim * values.centred
    lanes = task.lanes
    folded, mean_scores = stack_floats(2 * store.key_dim * lanes), stack_floats(lanes)
    queries = Matrix(task.queries, store.key_dim, lanes, key_means)
    _fold(store, task, products, folded)
    next_page = offset(store.pages, page_id(store, task.row, start) * store.page_stride)
    for position in range(start, stop, PAGE):
        page = next_page
        next_page = offset(store.pages, page_id(store, task.row, min(position + PAGE, stop - 1)) * store.page_stride)
        _prefetch_scales_and_mean(next_page, keys, key_means)
        _prefetch_scales_and_mean(next_page, values, value_means)
        mean = floats_at(as_bytes(offset(page, keys.mean)), BFLOAT16, key_means, task.spare)
        dot_rows(Matrix(mean_scores, 0, 1, lanes), Matrix(mean, 0, 1, key_means), queries)
        _start_scores(task, mean_scores, read_scales(keys, page, as_words(task.spare)))
        _run_products(call, task, products, page, next_page, KEYS, folded)
        restrict(call, task, 0, position, min(PAGE, stop - position))
        weigh(task, store.value_dim, min(PAGE, stop - position))
        _run_products(call, task, products, page, next_page, VALUES, folded)
        mean = floats_at(as_bytes(offset(page, values.mean)), BFLOAT16, value_means, task.spare)
        for lane in range(task.lanes):
            add_scaled(offset(task.sums, lane * store.value_dim), task.masses[lane], mean, value_means)
    _unfold(store, task)
