"""Recognizing a mask that only says "causal", so that a long step can do without it and reach flash attention."""

import threading
import weakref

import torch
from torch import Tensor

from tq_kernels.torch_private import write_count

_latest = threading.local()  # the mask that this thread last looked at, its state, its verdict, and who asked


def is_only_causal(mask: Tensor, *, new_tokens: int, filled: int, layer: int) -> bool:
    """Whether the last new tokens of so many each see just themselves and all earlier ones.

    It waits for the device once a forward, whose later layers get the same mask.
    """
    if mask.dtype != torch.bool or mask.shape[2] != new_tokens or mask.is_meta:
        return False
    state = (filled, None if mask.is_inference() else write_count(mask))
    known_mask, known_state, verdict, known_layer = getattr(_latest, "mask", (lambda: None, None, False, 0))
    if known_mask() is not mask or known_state != state or known_layer >= layer:
        earlier, new = mask[..., : filled - new_tokens], mask[..., filled - new_tokens : filled]
        triangle = torch.ones((new_tokens, new_tokens), dtype=torch.bool, device=mask.device).tril()
        verdict = bool(earlier.all() & (new == triangle).all())
    _latest.mask = (weakref.ref(mask), state, verdict, layer)
    return verdict
