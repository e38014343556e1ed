"""Stores made by hand, as a serving engine would: any page to any row, and a codec for each head."""

import torch

from tq_hf.spec.options import Options
from tq_hf.spec.tables import build_tables
from tq_kernels import operations
from tq_kernels.calls import Observed, Spans
from tq_kernels.format import KEYS, VALUES
from tq_kernels.plan import plan_of
from tq_kernels.pool import Codebook, Pool
from tq_kernels.selection import select_backend
from tq_kernels.store import Count, Rows, Store


def device_for(backend):
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def backend_named(name):
    return select_backend(name, torch.device(device_for(name)))


def make_store(
    backend, *, rows=1, pages=3, tail=400, dim=32, value_dim=None, head_bits=(4,), dtype=torch.float32, **options
):
    """Its pages are shuffled among the rows, and hold NaN scales until they are written."""
    device, strips = torch.device(device_for(backend)), []
    for bits in head_bits:
        checked = Options.checked(bits=bits, **options)
        strips += checked.recipe.codecs(checked.ceilings, dim, value_dim or dim)
    plan, recipe = plan_of(strips), checked.recipe
    pool = Pool.empty(Codebook.of(plan, [build_tables(codec, 0) for codec in plan.codecs], device), rows * pages + 1)
    pool.pages.fill_(0x7FC0)
    table = torch.randperm(rows * pages + 1)[1:].view(rows, pages).to(device, torch.int32)
    return Store(pool, Rows.empty(plan, table, sink_slots=recipe.sinks, tail_slots=tail, dtype=dtype), recipe.policy)


def add(backend, store, keys, values, query=None, real=None, spans=None):
    """Append, then pack."""
    keys, values, query, real = (None if one is None else one.to(store.device) for one in (keys, values, query, real))
    operations.append(backend_named(backend), store, keys, values, spans)
    operations.pack(backend_named(backend), store, Observed(query, 0.2, real), spans)


def ragged(store, tokens_by_row):
    return Spans(list(tokens_by_row), list(tokens_by_row.values()), store.device)


def held(store, row=None):
    """Keys and values as the reference decodes them."""
    length = int(store.count(Count.LENGTH)[row or 0])
    sides = [operations.read(select_backend("torch", store.device), store, side, 0, length) for side in (KEYS, VALUES)]
    return [side if row is None else side[row : row + 1] for side in sides]


def uneven(*shape):
    """Tokens whose channels differ in spread and in mean, as a model's do."""
    return torch.randn(shape) * (0.1 + 2 * torch.rand(shape[-1])) + torch.randn(shape[-1])
