"""Vectors in a pool whose pages are one block each: vector i is token i."""

import torch
from torch import Tensor

from tq_kernels.format import PAGE, Fit, page_count
from tq_kernels.pool import Pool
from tq_kernels.selection import select_backend
from tq_kernels.tensors import norms
from tq_kernels.torch_backend.codes import read_codes, write_codes


def write(pool: Pool, start: int, vectors: Tensor) -> None:
    """Code float32 vectors [n, dim] from slot `start` on."""
    backend, codec = select_backend("auto", vectors.device), pool.codebook.plan.codec(0)
    levels, rotation = pool.codebook.tables(codec)
    touched = Pool(pool.codebook, pool.pages[start // PAGE : page_count(start + len(vectors))]).block(0)
    for index, segment in enumerate(codec.segments):
        first = codec.first_coord(index)
        if segment.fit is Fit.RESIDUAL and first:
            coords = backend.decode(touched, codec, levels).flatten(0, 1).narrow(0, start % PAGE, len(vectors))
            vectors = vectors - coords[:, :first] @ rotation[:first]
        backend.encode(pool, index, start, rotation[first : first + segment.channels] @ vectors.T)
        if segment.fit is Fit.RESIDUAL:
            slots = torch.arange(len(vectors), device=vectors.device) + start % PAGE
            touched.scales[slots // PAGE, index, slots % PAGE] = norms(vectors).bfloat16()


def best(pool: Pool, count: int, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest inner products [queries, k] with the first `count` vectors, and their slots."""
    backend, codec = select_backend("auto", queries.device), pool.codebook.plan.codec(0)
    folded = queries @ pool.codebook.tables(codec).rotation.T
    scores, slots = folded[:, :0], folded[:, :0].long()
    step, stop = backend.pages_to_score(folded), page_count(count)
    for first in range(0, stop, step):
        part = Pool(pool.codebook, pool.pages[first : min(stop, first + step)])
        own_scores = backend.score(part, folded)[:, : count - first * PAGE]
        top, places = own_scores.topk(min(k, own_scores.shape[1]))
        scores, kept = torch.cat([scores, top], 1).topk(min(k, scores.shape[1] + top.shape[1]))
        slots = torch.cat([slots, places + first * PAGE], 1).gather(1, kept)
    return scores, slots


def move(pool: Pool, sources: Tensor, targets: Tensor) -> None:
    """Copy codes as they are, so that no vector is quantized twice."""
    codec = pool.codebook.plan.codec(0)
    for slots in torch.stack([sources, targets]).to(pool.pages.device).split(PAGE, 1) if len(sources) else ():
        touched, nth = (slots // PAGE).unique(return_inverse=True)
        (source_page, target_page), (source_slot, target_slot) = nth, slots % PAGE
        blocks = pool.gather([0], touched)
        for index in range(len(codec.segments)):
            codes = read_codes(blocks.codes, codec, index)
            codes[0, target_page, target_slot] = codes[0, source_page, source_slot]
            write_codes(blocks.codes, codec, index, codes)
        scales = blocks.scales[0]
        scales[target_page, :, target_slot] = scales[source_page, :, source_slot]
        pool.scatter([0], touched, blocks)
