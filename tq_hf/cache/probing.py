"""Learning what a model's keys are like from the built-in text, so that no user's text shapes another's cache."""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, DynamicCache

from tq_kernels.calls import Observed
from tq_kernels.progress import reporting
from tq_kernels.store import Store

from ..compat import CACHE_KEYWORD
from ..identity.record import WeightsRecord
from ..notices import QuietNotices
from ..pages.codebooks import Codebooks
from ..pages.judging import logit_error
from ..profiles.passages import built_in_texts
from ..running import evaluating, prefill_progress
from ..spec.kinds import layer_specs
from ..spec.layers import Kind, LayerSpec
from ..spec.model import context_length, stable_rotary_length
from ..spec.options import Options
from ..spec.widths import extra_bits_for
from .growing import GrowingLayer

_FEWEST_DISTINCT_TOKENS = 32  # with fewer, the tokenizer does not know the text's words
_known: weakref.WeakKeyDictionary[Any, tuple[str, dict[int, int] | None]] = weakref.WeakKeyDictionary()


class _JudgedLayer(GrowingLayer):
    """It packs nothing, and so needs no compiled kernel."""

    extra_bits = 0

    def _pack(self, store: Store, observed: Observed) -> None:
        self.extra_bits = extra_bits_for(logit_error(store, observed, length=self.length))


def extra_bits_of(model: Any) -> dict[int, int] | None:
    """By layer, or None if the model cannot say. It reads 256 tokens, once for these weights."""
    if all(parameter.is_meta for parameter in model.parameters()):
        return None
    weights = WeightsRecord.sampled(model).digest()
    if model not in _known or _known[model][0] != weights:
        _known[model] = weights, _measured_extra_bits(model)
    return _known[model][1]


def note_extra_bits(model: Any, extra_bits: dict[int, int]) -> None:
    _known[model] = WeightsRecord.sampled(model).digest(), extra_bits


def _measured_extra_bits(model: Any) -> dict[int, int] | None:
    template = LayerSpec(0, Kind.OTHER, Options.checked(bits=8, window=0), extra_bits=0, backend="torch")
    specs = [spec for spec in layer_specs(model.config, template) if spec.kind is Kind.PACKED]
    layers = {spec.index: _JudgedLayer(spec, Codebooks(seed=0), QuietNotices()) for spec in specs}
    try:
        read_built_in_text(model, layers, passages=2, length=128, purpose="measuring the model's keys")
    except Exception:  # it needs more than tokens and positions, or is not on its device yet
        return None
    return {index: layer.extra_bits for index, layer in layers.items()}


def read_built_in_text(model: Any, layers: dict[int, Any], *, passages: int, length: int, purpose: str) -> None:
    """The passages stand at positions spread over the context, since slow rotary channels look different far out."""
    # Past its stable length, a model changes its rotary frequencies, and keeps them for the next call.
    context = int(min(context_length(model.config) or passages * length, stable_rotary_length(model.config)))
    length = max(1, min(length, context // passages))
    starts = torch.arange(passages, device="cpu") * (context - length) // (passages - 1)
    positions = (starts[:, None] + torch.arange(length, device="cpu")).view(1, -1).to(model.device)
    tokens = _passages(model, length)[:passages].view(1, -1).to(model.device)
    cache = DynamicCache(config=model.config)
    for index, layer in layers.items():
        cache.layers[index] = layer
    with torch.no_grad(), evaluating(model), reporting(lambda: f"{purpose}, at {prefill_progress(cache)}"):
        model.base_model(input_ids=tokens, position_ids=positions, use_cache=True, **{CACHE_KEYWORD: cache})
    for layer in layers.values():
        layer.pack_unseen()


def _passages(model: Any, length: int) -> Tensor:
    """[4, length]. Random tokens serve where the model's folder has no tokenizer."""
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
    return torch.randint(vocabulary, (4, length), generator=torch.Generator().manual_seed(0), device="cpu")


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
