"""Sixteen codes of `width` bits as one little-endian bit stream over `width` 16-bit words, or a word for each bit."""

import torch
from torch import Tensor

CODES_PER_STREAM = 16
WORD_BITS = 16


def pack_streams(codes: Tensor, width: int) -> Tensor:
    """Integer codes [..., 16, streams] -> int16 words [..., width, streams]."""
    words = codes.new_zeros((*codes.shape[:-2], width, codes.shape[-1]), dtype=torch.int32)
    for index, code in enumerate(codes.unbind(-2)):
        word, shift = divmod(index * width, WORD_BITS)
        shifted = code.int() << shift
        words[..., word, :] |= shifted
        if shift + width > WORD_BITS:
            words[..., word + 1, :] |= shifted >> WORD_BITS
    return words.to(torch.int16)


def unpack_streams(words: Tensor) -> Tensor:
    """int16 words [..., width, streams] -> int32 codes [..., 16, streams]."""
    width = words.shape[-2]
    unsigned = words.int() & 0xFFFF
    with_next = unsigned | (unsigned.roll(-1, -2) << WORD_BITS)
    first_bit = torch.arange(CODES_PER_STREAM, device=words.device, dtype=torch.int32) * width
    codes = with_next.index_select(-2, first_bit // WORD_BITS)
    return codes.bitwise_right_shift_((first_bit % WORD_BITS)[:, None]).bitwise_and_((1 << width) - 1)


def pack_planes(codes: Tensor, width: int) -> Tensor:
    """As `pack_streams`, but word b holds bit b of every code."""
    return torch.cat([pack_streams(codes >> bit & 1, 1) for bit in range(width)], -2)


def unpack_planes(words: Tensor) -> Tensor:
    return torch.stack([unpack_streams(word) << bit for bit, word in enumerate(words.split(1, -2))]).sum(0)
