"""One basis for all of a model's requests. With each row's own, a page would make sense to that row alone."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from tq_kernels.progress import reporting

from ...cache.cache import TurboQuantCache
from ...compat import CACHE_KEYWORD
from ...profiles.passages import built_in_texts
from ...running import prefill_progress
from ...spec.model import context_length

_PASSAGES, _PASSAGE_TOKENS = 4, 256
_FEWEST_DISTINCT_TOKENS = 32  # with fewer, the tokenizer does not know the text's words
FIELDS = ("order", "stretch", "logit_variance")
Basis = dict[str, Tensor]  # those fields of one layer's Rows, for one row


def fit_basis(model: Any, options: dict[str, Any]) -> dict[int, Basis]:
    """On the built-in text, so that no client's text shapes another's rounding.

    The passages stand at positions spread over the context, since slow rotary channels look different far out.
    """
    context = context_length(model.config) or _PASSAGES * _PASSAGE_TOKENS
    length = max(1, min(_PASSAGE_TOKENS, context // _PASSAGES))
    starts = torch.arange(_PASSAGES, device="cpu") * (context - length) // (_PASSAGES - 1)
    positions = (starts[:, None] + torch.arange(length, device="cpu")).view(1, -1).to(model.device)
    tokens = _passages(model, length).view(1, -1).to(model.device)
    options = options | {"window": 0, "sinks": 1}  # so that it packs, and fits, at once
    cache = TurboQuantCache(model.config, **options)
    with torch.no_grad(), reporting(lambda: f"fitting the basis of shared pages, at {prefill_progress(cache)}"):
        model.base_model(input_ids=tokens, position_ids=positions, use_cache=True, **{CACHE_KEYWORD: cache})
    stores = {layer.spec.index: layer.store for layer in cache._packed_layers() if layer.store}
    return {index: {name: getattr(store.rows, name) for name in FIELDS} for index, store in stores.items()}


def _passages(model: Any, length: int) -> Tensor:
    """[passages, length]. Random tokens serve where the model's folder has no tokenizer."""
    vocabulary = model.get_input_embeddings().num_embeddings
    if (texts := _tokenized_texts(model)) is not None:
        prose, code, dialogue, recall, *_ = texts
        passages = [prose[:length], code[-length:], dialogue[-length:], recall[-length:]]
        distinct = {token for passage in passages for token in passage}
        if (
            min(map(len, passages)) == length
            and len(distinct) >= _FEWEST_DISTINCT_TOKENS
            and max(distinct) < vocabulary
        ):
            return torch.tensor(passages, device="cpu")
    return torch.randint(vocabulary, (_PASSAGES, length), generator=torch.Generator().manual_seed(0), device="cpu")


def _tokenized_texts(model: Any) -> list[list[int]] | None:
    if not model.name_or_path:
        return None
    revision = getattr(model.config, "_commit_hash", None)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model.name_or_path, revision=revision, local_files_only=True, trust_remote_code=False
        )
        return [tokenizer(text, verbose=False).input_ids for text in built_in_texts()]
    except Exception:  # missing files, missing packages and unknown words fail in every way
        return None
