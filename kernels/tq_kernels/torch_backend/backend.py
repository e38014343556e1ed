import functools

import torch
from torch import Tensor

from ..backend import Appender, Attender, Backend
from ..calls import Attention, Observed, Spans, spans_of
from ..format import PAGE, Codec, page_count
from ..pool import Blocks, Pool
from ..store import Count, Store
from ..tensors import plain_tensors
from . import codes
from .attend import attend_in_chunks
from .pack import pack_row


def _append(store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> None:
    with plain_tensors(store.device):
        for span in spans_of(spans, store.row_count, keys.shape[2]):
            counts, exact = store.rows.counts[span.row], store.rows.exact[span.row]
            length = counts[Count.LENGTH] + span.tokens
            fits = (length <= store.policy.max_length) & (length - counts[Count.PACKED] <= store.tail_slots)
            fits &= counts[Count.OVERFLOWED] == 0
            slots = store.tail_slot(counts[Count.LENGTH] + torch.arange(span.tokens, device=store.device))
            new = [side[span.entry].narrow(1, span.first, span.tokens).transpose(0, 1) for side in (keys, values)]
            exact[slots] = torch.where(fits, torch.cat(new, 2), exact[slots])
            counts[Count.LENGTH] = torch.where(fits, length, counts[Count.LENGTH])
            counts[Count.OVERFLOWED] = ~fits


class TorchBackend(Backend):
    name = "torch"

    def fuses(self, store: Store) -> bool:
        return False

    def appender(self, store: Store, keys: Tensor, values: Tensor, spans: Spans | None) -> Appender:
        return functools.partial(_append, spans=spans)

    def pack(self, store: Store, observed: Observed, spans: Spans | None) -> None:
        tokens = 0 if observed.query is None else observed.query.shape[2]
        with plain_tensors(store.device):
            for span in spans_of(spans, store.row_count, tokens):
                pack_row(store, observed, span)

    def attender(self, store: Store, query: Tensor, attention: Attention, spans: Spans | None) -> Attender:
        return functools.partial(attend_in_chunks, self, spans=spans)

    def decode(self, blocks: Blocks, codec: Codec, levels: Tensor) -> Tensor:
        return codes.decode(blocks, codec, levels)

    def encode(self, pool: Pool, segment: int, start: int, coords: Tensor) -> None:
        codec = pool.codebook.plan.codec(0)
        touched = Pool(pool.codebook, pool.pages[start // PAGE : page_count(start + coords.shape[1])]).block(0)
        levels = pool.codebook.tables(codec).levels[segment]
        new_codes, scales = codes.quantize(coords.T, codec.segments[segment], levels)
        codes.write_tokens(touched, codec, segment, start % PAGE, new_codes, scales)
