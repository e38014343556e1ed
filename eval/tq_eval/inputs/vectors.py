"""Where the vector tasks get their vectors."""

import re
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from tq_hf.internals import MAX_DIM

from .errors import UserError, first_line

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_FEWEST_WORDS = 5
_BATCH = 64


def random_vectors(dim: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((2000, dim), np.float32)


def read_vectors(path: Path) -> np.ndarray:
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    try:
        stored = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise UserError(f"{path} is not a whole .npy file of numbers: {first_line(error)}") from None
    if stored.ndim != 2 or stored.dtype.kind not in "fiu" or len(stored) < 2 or not 2 <= stored.shape[1] <= MAX_DIM:
        raise UserError(
            f"{path} holds {stored.dtype} of shape {stored.shape}. It must hold real numbers of shape [vectors, dim], "
            f"with at least 2 vectors and dim from 2 to {MAX_DIM}."
        )
    vectors = np.array(stored, np.float32, order="C")
    lengths = np.linalg.norm(vectors, axis=1)
    if len(bad := np.flatnonzero(~np.isfinite(lengths) | (lengths == 0))):
        raise UserError(f"{path}: row {bad[0]} is zero or not finite, so it has no direction. Remove it.")
    return vectors


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def sentences(text: str) -> list[str]:
    """Distinct ones, as a repeated sentence would leave the nearest neighbour undefined."""
    pieces = (piece.split() for piece in re.split(r"(?<=[.!?;])\s|\n", text))
    return list(dict.fromkeys(" ".join(words) for words in pieces if len(words) >= _FEWEST_WORDS))


def embed_sentences(text: str) -> np.ndarray:
    from transformers import AutoModel

    from ..running.models import Model, default_device

    texts = sorted(sentences(text), key=len)  # so that a batch holds little padding
    if not texts:
        raise UserError(f"The text has no sentence of {_FEWEST_WORDS} words or more.")
    model = Model(EMBEDDER)
    network, parts = model.load(AutoModel).to(default_device()).eval(), []
    with torch.inference_mode():
        for start in tqdm(range(0, len(texts), _BATCH), desc="embedding"):
            batch = model.tokenizer(texts[start : start + _BATCH], padding=True, truncation=True, return_tensors="pt")
            states = network(**batch.to(network.device)).last_hidden_state
            parts.append((states * batch.attention_mask.unsqueeze(2)).sum(1).cpu())
    return unit(torch.cat(parts).numpy())
