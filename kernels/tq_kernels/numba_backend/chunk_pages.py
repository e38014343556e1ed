"""A chunk's attention to packed tokens. Each page is unpacked once, and then meets every tile of queries."""

import math
from typing import Any, NamedTuple

from numba import float32

from ..format import KEYS, PAGE, VALUES
from ..plan import Entry
from .lanes import larger, store
from .loops import Operands
from .matrices import Matrix, add_tile_product, add_transposed_product
from .memory import Bytes, Floats, Words, as_bytes, as_words, offset, reader, stack_floats
from .products import Product, run_product
from .runtime import helper, inlined
from .scales import read_scales
from .softmax import UNSEEN, AttendCall
from .tile_loops import TILE
from .tiles import (
    GROUP_PAGES,
    Tile,
    highest,
    load_tile,
    pack_rows,
    restrict,
    rounded,
    sees_all,
    signed_byte,
    tile_at,
    tile_of,
    unit_for,
    weigh,
)
from .views import BFLOAT16, StoreView, fill, floats_at, page_id, read_entry

_ZERO = float32(0.0)
_BYTE_MIDDLE = float32(128.0)  # added to a query, which must be unsigned
_read_product = reader(Product)


class ChunkCall(NamedTuple):
    """`attention.lanes` is a task's queries, and its `products` unpack each entry."""

    attention: AttendCall
    per_word: int  # numbers in the products of a long row: 2 for bytes, and 0 for floats
    scores_loop: int
    sums_loop: int
    coords: int  # at least as many as a side has, or has channels, in whole steps of the loops
    scratch_size: int  # floats for each thread
    scratch: Floats


class Work(NamedTuple):
    """One task's queries, and its thread's room."""

    row: int
    head: int
    start: int  # the first position that they may see
    tile_count: int
    keys: Floats  # [coords, PAGE], or exact [PAGE, key dim]
    values: Floats
    scores: Floats  # [PAGE or coords, TILE]
    tiles: Floats


class _Page(NamedTuple):
    """A page that has been unpacked into the work's `keys` and `values`."""

    number: int  # in its group
    tokens: int
    per_word: int
    key_coords: int
    value_coords: int
    key_units: Floats  # [PAGE]
    key_biases: Floats
    value_units: Floats


@inlined
def nth_tile(call: ChunkCall, work: Work, number: int) -> Tile:
    store = call.attention.store
    return tile_at(work.tiles, number, store.key_dim, store.value_dim, call.coords)


@inlined
def _entry(view: StoreView, head: int, side: int, segment: int) -> Entry:
    return read_entry(view.entries, (2 * head + side) * view.most_segments + segment)


@inlined
def _coords(view: StoreView, head: int, side: int) -> int:
    last = _entry(view, head, side, view.most_segments - 1)
    return last.first_coord + last.channels


@inlined
def _rotation(view: StoreView, entry: Entry, dim: int) -> Matrix:
    return Matrix(
        offset(view.constants, entry.rotation + entry.first_rank), dim, entry.channels + 0, entry.rank_count + 0
    )


@inlined
def _largest(per_word: int, inner: int) -> float:
    """The largest factor with which a sum of so many products stays within 32 bits."""
    return float32(127.0) if per_word == 2 else float32(math.floor(math.sqrt((2**31 - 1) / max(inner, 8))))


@helper
def _fold(call: ChunkCall, work: Work, tile: Tile, per_word: int) -> None:
    """Put a tile's queries into the keys' basis, and round them."""
    view, ranked = call.attention.store, work.scores
    basis = (work.row * view.heads + work.head) * (view.key_dim + view.value_dim)
    for rank in range(view.key_dim):
        store(
            ranked, rank * TILE, load_tile(tile.queries, view.order[basis + rank] * TILE) * view.stretch[basis + rank]
        )
    fill(tile.folded, call.coords * TILE, _ZERO)
    for segment in range(_entry(view, work.head, KEYS, 0).segments):
        entry = _entry(view, work.head, KEYS, segment)
        rotation = _rotation(view, entry, view.key_dim)
        target = Matrix(offset(tile.folded, entry.first_coord * TILE), TILE, rotation.rows, TILE)
        add_tile_product(
            target, rotation, Matrix(offset(ranked, entry.first_rank * TILE), TILE, rotation.columns, TILE)
        )
    store(tile.units, 0, tile_of(1.0))
    if per_word:
        coords = _coords(view, work.head, KEYS)
        unit = unit_for(tile.folded, TILE, coords, _largest(per_word, coords))
        store(tile.units, 0, unit)
        pack_rows(tile.folded, tile.folded, TILE, coords, 1 / unit, _BYTE_MIDDLE * float32(per_word == 2), per_word)


@helper
def _unfold(call: ChunkCall, work: Work, tile: Tile) -> None:
    view, ranked = call.attention.store, work.scores
    basis = (work.row * view.heads + work.head) * (view.key_dim + view.value_dim) + view.key_dim
    fill(ranked, view.value_dim * TILE, _ZERO)
    for segment in range(_entry(view, work.head, VALUES, 0).segments):
        entry = _entry(view, work.head, VALUES, segment)
        rotation = _rotation(view, entry, view.value_dim)
        target = Matrix(offset(ranked, entry.first_rank * TILE), TILE, rotation.columns, TILE)
        coded = Matrix(offset(tile.coded, entry.first_coord * TILE), TILE, rotation.rows, TILE)
        add_transposed_product(target, rotation, coded)
    for rank in range(view.value_dim):
        place = view.order[basis + rank] * TILE
        store(
            tile.sums, place, load_tile(ranked, rank * TILE) * view.stretch[basis + rank] + load_tile(tile.sums, place)
        )


@inlined
def _run(address: int, numbers: Floats, streams: int, given: Floats, result: Floats) -> None:
    words = as_words(numbers)
    run_product(address, Operands(words, words, words, given, streams, given, result))


@helper
def _unpack(view: StoreView, unpackers: Bytes, words: Words, head: int, side: int, coords: Floats) -> None:
    spare = as_words(stack_floats(PAGE))
    for segment in range(_entry(view, head, side, 0).segments):
        entry = _entry(view, head, side, segment)
        codes, levels = offset(words, entry.codes), offset(view.constants, entry.levels)
        target, scales = offset(coords, entry.first_coord * PAGE), read_scales(entry, words, spare)
        address = _read_product(unpackers, (2 * head + side) * view.most_segments + segment).address
        run_product(address, Operands(codes, codes, scales, levels, entry.channels // 2, levels, target))


@helper
def _round_page(work: Work, page: _Page) -> None:
    """Replace the coords by integers, with a unit for each token."""
    coords, per_word = page.key_coords, page.per_word
    fill(offset(work.keys, coords * PAGE), -coords % 4 * PAGE, _ZERO)
    for slot in range(0, PAGE, TILE):
        keys = offset(work.keys, slot)
        unit = unit_for(keys, PAGE, coords, _largest(per_word, coords))
        gain = 1 / unit
        store(page.key_units, slot, unit)
        if per_word == 2:  # what the queries' middle adds to each product
            total = tile_of(0.0)
            for row in range(coords):
                total += signed_byte(rounded(load_tile(keys, row * PAGE), gain, _ZERO))
            store(page.key_biases, slot, load_tile(page.key_biases, slot) - total * unit * _BYTE_MIDDLE)
        pack_rows(keys, keys, PAGE, coords, gain, _ZERO, per_word)
        unit = unit_for(offset(work.values, slot), PAGE, page.value_coords, _largest(per_word, PAGE))
        store(page.value_units, slot, unit)
    gains = stack_floats(PAGE)
    for slot in range(0, PAGE, TILE):
        store(gains, slot, 1 / load_tile(page.value_units, slot))
    for row in range(0, page.value_coords * PAGE, PAGE):
        for slot in range(0, PAGE, TILE):
            numbers = rounded(load_tile(work.values, row + slot), load_tile(gains, slot), _ZERO)
            if per_word == 2:
                store(as_bytes(work.values), row + slot, numbers)
            else:
                store(as_words(work.values), row + slot, numbers)


@inlined
def _score(call: ChunkCall, work: Work, tile: Tile, page: _Page) -> Any:
    """Write the page's scores, and return each query's highest."""
    scores = work.scores
    if page.per_word:
        _run(call.scores_loop, work.keys, -(-page.key_coords // (2 * page.per_word)), tile.folded, scores)
    else:
        fill(scores, PAGE * TILE, _ZERO)
        keys, folded = Matrix(work.keys, PAGE, page.key_coords, PAGE), Matrix(tile.folded, TILE, page.key_coords, TILE)
        add_transposed_product(Matrix(scores, TILE, PAGE, TILE), keys, folded)
    of_mean, unit, top = load_tile(tile.mean_scores, page.number * TILE), load_tile(tile.units, 0), tile_of(UNSEEN)
    for slot in range(page.tokens):
        product = load_tile(scores, slot * TILE) * page.key_units[slot] + page.key_biases[slot]
        store(scores, slot * TILE, product * unit + of_mean)
        top = larger(product * unit + of_mean, top)
    return top


@inlined
def _add_values(call: ChunkCall, work: Work, tile: Tile, page: _Page, mass: Any, peak: Any, weights: Floats) -> None:
    """Add the weighted values to the sums. peak: the largest weight. weights: room for the rounded ones."""
    scores, coords = work.scores, page.value_coords
    store(tile.masses, page.number * TILE, mass)
    if not page.per_word:
        values, unrounded = Matrix(work.values, PAGE, coords, page.tokens), Matrix(scores, TILE, page.tokens, TILE)
        add_tile_product(Matrix(tile.coded, TILE, coords, TILE), values, unrounded)
        return
    all_units = _ZERO
    for slot in range(page.tokens):
        all_units += page.value_units[slot]
    fill(offset(scores, page.tokens * TILE), (PAGE - page.tokens) * TILE, _ZERO)
    unit = peak / (float32(255.0) if page.per_word == 2 else _largest(1, PAGE))
    pack_rows(scores, weights, TILE, PAGE, 1 / unit, _ZERO, page.per_word)
    _run(call.sums_loop, work.values, coords, weights, scores)
    unit += all_units * _ZERO  # a NaN in the values lives on here
    for place in range(0, coords * TILE, TILE):
        store(tile.coded, place, load_tile(scores, place) * unit + load_tile(tile.coded, place))


@inlined
def _page_words(view: StoreView, work: Work, position: int) -> Words:
    return offset(view.pages, page_id(view, work.row, position) * view.page_stride)


@helper
def _read_means(view: StoreView, work: Work, side: int, start: int, pages: int, room: Floats) -> Matrix:
    """[pages, dim], or with no columns if pages are not centred."""
    entry = _entry(view, work.head, side, 0)
    dim = (view.key_dim if side == KEYS else view.value_dim) * entry.centred
    for number in range(pages):
        mean = offset(_page_words(view, work, start + number * PAGE), entry.mean)
        floats_at(as_bytes(mean), BFLOAT16, dim, offset(room, number * dim))
    return Matrix(room, dim, pages, dim)


@inlined
def _begin_group(tile: Tile, key_means: Matrix) -> None:
    fill(tile.decays, TILE, float32(1.0))
    fill(tile.masses, GROUP_PAGES * TILE, _ZERO)
    fill(tile.mean_scores, GROUP_PAGES * TILE, _ZERO)
    scores = Matrix(tile.mean_scores, TILE, key_means.rows, TILE)
    add_tile_product(scores, key_means, Matrix(tile.queries, TILE, key_means.columns, TILE))


@inlined
def _end_group(tile: Tile, value_means: Matrix, value_dim: int) -> None:
    for place in range(0, value_dim * TILE, TILE):
        store(tile.sums, place, load_tile(tile.sums, place) * load_tile(tile.decays, 0))
    masses = Matrix(tile.masses, TILE, value_means.rows, TILE)
    add_transposed_product(Matrix(tile.sums, TILE, value_dim, TILE), value_means, masses)


@helper
def _attend_group(call: ChunkCall, work: Work, start: int, stop: int, per_word: int) -> None:
    """Attend to up to GROUP_PAGES pages, apart from their means."""
    view, head = call.attention.store, work.head
    key_units, key_biases, value_units = stack_floats(PAGE), stack_floats(PAGE), stack_floats(PAGE)
    weights, spare = stack_floats(PAGE // 2 * TILE), stack_floats(PAGE)
    fill(key_units, PAGE, float32(1.0))
    fill(value_units, PAGE, float32(1.0))
    for position in range(start, stop, PAGE):
        words = _page_words(view, work, position)
        page = _Page(
            number=(position - start) // PAGE,
            tokens=min(PAGE, stop - position),
            per_word=per_word,
            key_coords=_coords(view, head, KEYS),
            value_coords=_coords(view, head, VALUES),
            key_units=key_units,
            key_biases=key_biases,
            value_units=value_units,
        )
        _unpack(view, call.attention.products, words, head, KEYS, work.keys)
        _unpack(view, call.attention.products, words, head, VALUES, work.values)
        scales = read_scales(_entry(view, head, KEYS, 0), words, as_words(spare))
        for slot in range(PAGE):
            key_biases[slot] = UNSEEN if scales[slot] >> 15 else _ZERO  # a sink's slot
        if per_word:
            _round_page(work, page)
        rescaled_rows = 1 + GROUP_PAGES + page.value_coords
        for number in range(work.tile_count):
            tile = nth_tile(call, work, number)
            top = _score(call, work, tile, page)
            if not sees_all(call.attention, tile, work.start, position, page.tokens):
                restrict(call.attention, tile, work.scores, work.start, position, page.tokens, spare)
                top = highest(work.scores, page.tokens)
            mass, peak = weigh(tile, work.scores, page.tokens, top, value_units, tile.decays, rescaled_rows)
            _add_values(call, work, tile, page, mass, peak, weights)


@helper
def attend_pages(call: ChunkCall, work: Work, start: int, stop: int, per_word: int) -> None:
    view = call.attention.store
    key_room, value_room = stack_floats(GROUP_PAGES * view.key_dim), stack_floats(GROUP_PAGES * view.value_dim)
    for number in range(work.tile_count):
        _fold(call, work, nth_tile(call, work, number), per_word)
    for first in range(start, stop, GROUP_PAGES * PAGE):
        end = min(stop, first + GROUP_PAGES * PAGE)
        pages = (end - first + PAGE - 1) // PAGE
        key_means = _read_means(view, work, KEYS, first, pages, key_room)
        value_means = _read_means(view, work, VALUES, first, pages, value_room)
        for number in range(work.tile_count):
            _begin_group(nth_tile(call, work, number), key_means)
        _attend_group(call, work, first, end, per_word)
        for number in range(work.tile_count):
            _end_group(nth_tile(call, work, number), value_means, view.value_dim)
    for number in range(work.tile_count):
        _unfold(call, work, nth_tile(call, work, number))
