"""Writing one strip of one page from a row's tail."""

from numba import float32

from ..format import HIDDEN, HIDDEN_BYTE, KEYS, LANES, PAGE, Scaling
from ..plan import Entry
from .encode import Coords, encode_segment, token_norms
from .fit import Tail, counted_mean, is_real, read_token
from .lanes import floats, load, store, transpose
from .matrices import Matrix, add_product
from .memory import Floats, Words, as_bytes, as_ints, offset, stack_floats
from .runtime import helper, inlined
from .views import StoreView, add_scaled, fill, from_bfloat16, page_id, read_entry, to_bfloat16

_RESIDUAL = int(Scaling.RESIDUAL)
_ZERO, _LARGEST_BFLOAT16 = float32(0.0), float32(3.38e38)


@helper
def _rank_tokens(view: StoreView, tail: Tail, start: int, stop: int, mean: Floats, ranked: Floats) -> None:
    """Fill ranked [ranks, PAGE] with what is to be coded, in whole groups. Sinks and absent tokens are zero."""
    dim, basis = tail.dim, (tail.row * view.heads + tail.head) * (view.key_dim + view.value_dim) + tail.channel
    tokens, tile, spare = stack_floats(LANES * dim + LANES), stack_floats(LANES * LANES), stack_floats(dim)
    ranks = as_ints(stack_floats(dim))
    for rank in range(dim):
        ranks[view.order[basis + rank]] = rank
    for first in range(start // LANES * LANES, stop, LANES):
        for position in range(first, first + LANES):
            centred = offset(tokens, (position - first) * dim)
            if not start <= position < stop or (position < tail.sinks_stop and is_real(tail, position)):
                fill(centred, dim, _ZERO)
            else:
                token = read_token(view, tail, position, spare)
                for channel in range(dim):
                    centred[channel] = token[channel] - mean[channel]
        for first_channel in range(0, dim, LANES):
            transpose(offset(tokens, first_channel), dim, tile)
            for channel in range(min(LANES, dim - first_channel)):
                rank = ranks[first_channel + channel]
                store(ranked, rank * PAGE + first % PAGE, load(tile, channel * LANES) / view.stretch[basis + rank])


@inlined
def _subtract_coded(entry: Entry, rotation: Matrix, levels: Coords, page: Words, ranked: Floats) -> None:
    """Leave in `ranked` what this segment missed."""
    count = levels.stop - levels.first
    for channel in range(entry.channels):
        decoded = offset(levels.data, channel * PAGE + levels.first)
        for index in range(count):
            decoded[index] *= from_bfloat16(page[entry.scales + levels.first + index])
        for rank in range(entry.rank_count):
            weight = -rotation.data[channel * rotation.stride + rank]
            add_scaled(offset(ranked, rank * PAGE + levels.first), weight, decoded, count)


@helper
def pack_page(view: StoreView, tail: Tail, start: int, stop: int, scratch: Floats) -> None:
    """The positions start to stop - 1 lie in one page."""
    dim, first, last = tail.dim, start % PAGE, start % PAGE + stop - start
    page = offset(view.pages, page_id(view, tail.row, start) * view.page_stride)
    entries = (2 * tail.head + tail.side) * view.most_segments
    strip = read_entry(view.entries, entries)
    mean, norms = stack_floats(dim), stack_floats(PAGE)
    if strip.centred and first == 0:  # after a crop, the page's older tokens depend on the mean it has
        counted_mean(view, tail, start, stop, mean)
        for channel in range(dim):
            page[strip.mean + channel] = to_bfloat16(mean[channel] if abs(mean[channel]) < _LARGEST_BFLOAT16 else _ZERO)
    for channel in range(dim):
        mean[channel] = from_bfloat16(page[strip.mean + channel]) if strip.centred else _ZERO
    _rank_tokens(view, tail, start, stop, mean, scratch)

    coords = Coords(data=offset(scratch, dim * PAGE), stride=PAGE, first=first, stop=last)
    slots = range(first // LANES * LANES, last, LANES)  # the first of each group
    has_residual = read_entry(view.entries, entries + strip.segments - 1).scaling == _RESIDUAL
    for segment in range(strip.segments):
        entry = read_entry(view.entries, entries + segment)
        channels, ranks, columns = entry.channels + 0, entry.rank_count + 0, len(slots) * LANES
        rotation = Matrix(offset(view.constants, entry.rotation + entry.first_rank), dim, channels, ranks)
        ranked = offset(scratch, entry.first_rank * PAGE)
        for channel in range(channels):
            for slot in slots:
                store(coords.data, channel * PAGE + slot, floats(0.0))
        rotated = Matrix(offset(coords.data, slots.start), PAGE, channels, columns)
        add_product(rotated, rotation, Matrix(offset(ranked, slots.start), PAGE, ranks, columns))
        encode_segment(entry, view.constants, coords, page)
        if entry.scaling == _RESIDUAL:
            for slot in slots:
                store(norms, slot, token_norms(offset(ranked, slot), PAGE, ranks))
            for slot in range(first, last):
                page[entry.scales + slot] = to_bfloat16(norms[slot])
        elif has_residual:
            _subtract_coded(entry, rotation, coords, page, ranked)
    if tail.side == KEYS:
        for position in range(start, min(stop, tail.sinks_stop)):
            if is_real(tail, position) and strip.base:
                as_bytes(offset(page, strip.scales))[position % PAGE] = HIDDEN_BYTE
            elif is_real(tail, position):
                page[strip.scales + position % PAGE] = to_bfloat16(float32(HIDDEN))
