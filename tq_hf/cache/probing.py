"""Learning what a model's keys are like from the built-in text, so that no user's text shapes another's cache."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, DynamicCache, PreTrainedConfig

from tq_kernels.calls import Observed
from tq_kernels.format import PAGE
from tq_kernels.progress import reporting
from tq_kernels.store import Store

from ..attention import softcap
from ..host.config import context_length, stable_rotary_length
from ..host.private import attention_name, commit_of, private_part
from ..host.running import evaluating, prefill_progress
from ..host.versions import CACHE_KEYWORD
from ..identity.record import WeightsRecord
from ..layers.growing import GrowingLayer
from ..layers.packed import PackedLayer
from ..layers.stepping import can_wait
from ..notices import QuietNotices
from ..pages import judging
from ..pages.codebooks import Codebooks
from ..pages.judging import Findings
from ..profiles.passages import built_in_texts
from ..spec.kinds import layer_specs
from ..spec.layers import Kind, LayerSpec
from ..spec.options import Options
from ..spec.widths import Widths, extra_bits_for, is_even

_FEWEST_DISTINCT_TOKENS = 32  # with fewer, the tokenizer does not know the text's words
_known: weakref.WeakKeyDictionary[Any, tuple[str, dict[int, Widths] | None]] = weakref.WeakKeyDictionary()
_SHOW_THEIR_QUERIES = ("sdpa", "eager", softcap.NAME)
_hooking_attention = threading.Lock()


class _JudgedLayer(GrowingLayer):
    """A layer that only judges its keys. It packs nothing, and so needs no compiled kernel."""

    widths = Widths()

    def review(self, observed: Observed, *, length: int, packed: int, new_tokens: int) -> None:
        if self.store is not None and observed.query is not None:
            energies = judging.tail_energies(self.store, observed, range(length))
            found = Findings(*judging.findings_of(self.store, energies)[0].tolist())
            self.widths = Widths(extra_bits_for(found.logit_error), is_even(found.top_share))

    def _pack(self, store: Store, observed: Observed) -> None:
        return


def hides_queries(config: PreTrainedConfig) -> bool:
    """Whether a cache never sees this model's queries, so that its layers cannot judge their own widths."""
    config = config.get_text_config(decoder=True)
    return hasattr(config, "kv_lora_rank") or attention_name(config) not in (*_SHOW_THEIR_QUERIES, None)


def opens_repetitively(input_ids: Any) -> bool:
    """Whether a prompt repeats only a few tokens.

    Such a first step does not show how large keys can be, and more bits later would not undo its rounding.
    """
    if not isinstance(input_ids, Tensor) or input_ids.dim() != 2 or input_ids.shape[1] < PAGE:
        return False
    return not input_ids.is_meta and can_wait(input_ids) and input_ids.unique().numel() < PAGE // 8


def widths_of(model: Any) -> dict[int, Widths] | None:
    """The model's widths by layer, or None if the model cannot say. It reads 256 tokens, once for these weights."""
    if all(parameter.is_meta for parameter in model.parameters()):
        return None
    state = _state_of(model)
    if model not in _known or _known[model][0] != state:
        _known[model] = state, _measured_widths(model)
    return _known[model][1]


def note_widths(model: Any, widths: dict[int, Widths]) -> None:
    _known[model] = _state_of(model), widths


def _state_of(model: Any) -> str:
    return f"{WeightsRecord.sampled(model).digest()} {hides_queries(model.config)}"


def take_widths(layers: list[Any], widths: dict[int, Widths] | None) -> None:
    for index, layer_widths in (widths or {}).items():
        if index < len(layers) and isinstance(layers[index], PackedLayer):
            layers[index].take_widths(layer_widths)


def _measured_widths(model: Any) -> dict[int, Widths] | None:
    template = LayerSpec(0, Kind.OTHER, Options.checked(bits=8, window=0), widths=Widths(), backend="torch")
    template = dataclasses.replace(template, needs_plain_tensors=hides_queries(model.config))
    specs = [spec for spec in layer_specs(model.config, template) if spec.kind is Kind.PACKED]
    layers = {spec.index: _JudgedLayer(spec, Codebooks(seed=0), QuietNotices()) for spec in specs}
    try:
        with _judging_in_attention(model, layers) if hides_queries(model.config) else contextlib.nullcontext():
            read_built_in_text(model, layers, passages=2, length=128, purpose="measuring the model's keys")
    except Exception:  # it needs more than tokens and positions, or is not on its device yet
        return None
    return {index: layer.widths for index, layer in layers.items()}


@contextlib.contextmanager
def _judging_in_attention(model: Any, layers: dict[int, _JudgedLayer]) -> Iterator[None]:
    """Judge each layer by what its attention function is given on this thread. A latent is judged by its projection."""
    name, thread = attention_name(model.config), threading.get_ident()
    functions = private_part("modeling_utils", "ALL_ATTENTION_FUNCTIONS", "Judging the keys")
    if name not in functions:  # eager attention has no entry
        yield
        return

    def judged(module: Any, query: Tensor, keys: Tensor, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and (layer := layers.get(getattr(module, "layer_idx", -1))) is not None:
            error = judging.blind_logit_error(query, keys, kwargs.get("scaling") or query.shape[3] ** -0.5)
            layer.widths = Widths(extra_bits_for(error))
        return attention(module, query, keys, *args, **kwargs)

    with _hooking_attention:
        attention, functions[name] = functions[name], judged
        try:
            yield
        finally:
            del functions[name]
            if functions.get(name) is not attention:  # it was the user's own entry
                functions[name] = attention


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
    """Built-in text as tokens [4, length]. Random ones serve where the model's folder has no tokenizer."""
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
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model.name_or_path, revision=commit_of(model.config), local_files_only=True, trust_remote_code=False
        )
        return [tokenizer(text, verbose=False).input_ids for text in built_in_texts()]
    except Exception:  # missing files, missing packages and unknown words fail in every way
        return None
