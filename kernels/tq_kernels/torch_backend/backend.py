import torch
from torch import Tensor

from ..backend import Appender, Backend, Packer
from ..calls import Observed, Part, Spans, spans_of
from ..format import PAGE, Codec, page_count
from ..pool import Pool, Strips
from ..store import Count, Store
from ..tensors import plain_tensors
from . import codes
from .decode import decode
from .pack import pack_row


def _append(store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> None:
    with plain_tensors(store.device):
        if spans is None:
            _append_to_rows(store, slice(None), keys, values)
        else:
            for span in spans.spans:
                own_keys, own_values = (side.narrow(2, span.first, span.tokens) for side in (keys, values))
                _append_to_rows(store, slice(span.row, span.row + 1), own_keys, own_values)


def _append_to_rows(store: Store, rows: slice, keys: Tensor, values: Tensor) -> None:
    counts, exact, tokens = store.rows.counts[rows], store.rows.exact[rows], keys.shape[2]
    before = counts[:, Count.LENGTH]
    fits = (before <= store.policy.max_length - tokens) & (counts[:, Count.OVERFLOWED] == 0)
    fits &= before + tokens - counts[:, Count.PACKED] <= store.tail_slots
    slots = store.tail_slot(before[:, None] + torch.arange(tokens, device=store.device))
    places = (torch.arange(len(exact), device=store.device)[:, None], slots)
    exact[places] = torch.where(fits[:, None, None, None], torch.cat([keys, values], 3).transpose(1, 2), exact[places])
    counts[:, Count.LENGTH] += tokens * fits
    counts[:, Count.OVERFLOWED] = ~fits


def _pack(store: Store, observed: Observed, spans: Spans | None) -> None:
    tokens = 0 if observed.query is None else observed.query.shape[2]
    with plain_tensors(store.device):
        for span in spans_of(spans, store.row_count, tokens):
            pack_row(store, observed, span)


class TorchBackend(Backend):
    name = "torch"
    is_compiled = False
    why_unfused = "the torch back end has no fused kernel"

    def appender(self, store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> Appender:
        return _append

    def packer(self, store: Store, observed: Observed, spans: Spans | None) -> Packer:
        return _pack

    def decode(self, store: Store, part: Part) -> Tensor:
        return decode(self.unpack, store, part)

    def unpack(self, strips: Strips, codec: Codec, levels: Tensor) -> Tensor:
        return codes.unpack(strips, codec, levels)

    def encode(self, pool: Pool, segment: int, start: int, coords: Tensor) -> None:
        codec = pool.codebook.plan.codec(0)
        touched = Pool(pool.codebook, pool.pages[start // PAGE : page_count(start + coords.shape[1])]).strip(0)
        levels = pool.codebook.tables(codec).levels[segment]
        new_codes, scales = codes.quantize(coords.T, codec.segments[segment], levels, start)
        codes.write_tokens(touched, codec, segment, start % PAGE, new_codes, scales)
