"""Vectors in a pool whose pages are one strip each: vector i is token i."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tq_kernels.format import PAGE, Scaling, page_count
from tq_kernels.pool import Pool
from tq_kernels.selection import backend_for_vectors
from tq_kernels.tensors import norms
from tq_kernels.torch_backend.codes import erase_from, read_codes, write_codes


def write(pool: Pool, start: int, vectors: Tensor) -> None:
    """Code float32 vectors [n, dim] from slot `start` on."""
    backend, codec = backend_for_vectors(pool), pool.codebook.plan.codec(0)
    levels, rotation = pool.codebook.tables(codec)
    touched = Pool(pool.codebook, pool.pages[start // PAGE : page_count(start + len(vectors))]).strip(0)
    for index, segment in enumerate(codec.segments):
        first = codec.first_coord(index)
        if segment.scaling is Scaling.RESIDUAL and first:
            coords = backend.unpack(touched, codec, levels).flatten(0, 1).narrow(0, start % PAGE, len(vectors))
            vectors = vectors - coords[:, :first] @ rotation[:first]
        backend.encode(pool, index, start, rotation[first : first + segment.channels] @ vectors.T)
        if segment.scaling is Scaling.RESIDUAL:
            slots = torch.arange(len(vectors), device=vectors.device) + start % PAGE
            touched.scales[slots // PAGE, index, slots % PAGE] = norms(vectors).bfloat16()


def scores(pool: Pool, queries: Tensor, slots: range) -> Iterator[tuple[int, Tensor]]:
    """Inner products [queries, vectors] with the vectors in these slots, a part at a time, each with its first slot."""
    backend, codec = backend_for_vectors(pool), pool.codebook.plan.codec(0)
    folded = queries @ pool.codebook.tables(codec).rotation.T
    step, stop = backend.pages_to_score(folded), page_count(slots.stop)
    for page in range(slots.start // PAGE, stop, step):
        part, first = Pool(pool.codebook, pool.pages[page : min(stop, page + step)]), max(slots.start, page * PAGE)
        yield first, backend.score(part, folded)[:, first - page * PAGE : slots.stop - page * PAGE]


def copy(source: Pool, sources: Tensor, target: Pool, targets: Tensor) -> None:
    """Copy these slots' codes as they are, so that no vector is quantized twice. The pools may be the same."""
    codec = target.codebook.plan.codec(0)
    pairs = torch.stack([sources, targets]).to(target.pages.device)
    for first in range(0, len(sources), PAGE):
        slots = pairs[:, first : first + PAGE]
        (read, source_page), (written, target_page) = ((side // PAGE).unique(return_inverse=True) for side in slots)
        source_slot, target_slot = slots % PAGE
        old, new = source.gather([0], read), target.gather([0], written)
        for index in range(len(codec.segments)):
            codes = read_codes(new.codes, codec, index)
            codes[0, target_page, target_slot] = read_codes(old.codes, codec, index)[0, source_page, source_slot]
            write_codes(new.codes, codec, index, codes)
        new.scales[0][target_page, :, target_slot] = old.scales[0][source_page, :, source_slot]
        target.scatter([0], written, new)


def erase(pool: Pool, start: int) -> None:
    """Every slot from `start` on."""
    pool.pages[page_count(start) :] = 0
    if start % PAGE:
        erase_from(pool, torch.tensor([start // PAGE], device=pool.pages.device), start % PAGE)


def coords(pool: Pool, page_ids: Tensor) -> Tensor:
    """These pages' vectors [pages * PAGE, dim], decoded but still rotated."""
    codec = pool.codebook.plan.codec(0)
    chosen = Pool(pool.codebook, pool.pages[page_ids])
    return backend_for_vectors(pool).unpack(chosen.strip(0), codec, pool.codebook.tables(codec).levels).flatten(0, 1)
