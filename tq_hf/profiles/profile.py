"""The public profile."""

import functools
import hashlib
import json
import os
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedConfig

from tq_kernels.sdpa import without_cudnn

from ..checks import MAX_DIM, require_integer
from ..files.container import Format, OpenFile
from ..host.config import model_shape
from ..host.running import evaluating
from ..identity.record import WeightsRecord
from ..spec.adaptive import split_points
from ..spec.options import Allocation
from .allocation import Sensitivity, allocate
from .passages import built_in_texts
from .sensitivity import FEWEST_TOKENS, measure_passage

_FORMAT = Format("tq-hf profile", version=3, first_fully_checked=2)
_MOST_TOKENS = 2176  # of a passage
_MOST_TEXTS = 1000
_MOST_HEADS = 1 << 14  # in all layers


class Profile:
    """How much each KV head's error matters to one model. With it, a cache gives each head the bits that it needs.

    Make one with `Profile.measure` or `Profile.load`. One profile serves every `bits`.
    """

    def __init__(self, header: dict[str, Any], sensitivity: Sensitivity, *, check_model: bool = True) -> None:
        self._header = header
        self._sensitivity = sensitivity
        self._weights = WeightsRecord.from_json(header["weights"])
        self._checks_model = check_model
        contents = json.dumps(header, sort_keys=True).encode() + b"".join(
            tensor.numpy().tobytes() for tensor in sensitivity
        )
        self._digest = hashlib.sha256(contents).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Profile) and other._digest == self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        layers, heads = self._sensitivity.keys.shape[:2]
        return f"<Profile of {_title(self._header)}: {layers} layers of {heads} KV heads>"

    @classmethod
    def measure(cls, model: Any, tokenizer: Any, texts: Iterable[str] | None = None) -> "Profile":
        """Run the model forwards and backwards over some passages. Its weights get no gradients.

        Args:
            texts: a passage each, of at least 320 tokens; a long one loses its middle. The predictions at each one's
                end count, so some should end by recalling their start. By default, built-in prose, code, dialogue
                and recall.
        """
        passages = _passages(model, tokenizer, built_in_texts() if texts is None else texts)
        generator = torch.Generator().manual_seed(0)
        with evaluating(model), without_cudnn(), torch.inference_mode(False), torch.enable_grad():
            measured = [
                measure_passage(model, torch.tensor([tokens], device=model.device), generator)
                for tokens in tqdm(passages, desc="Profiling", unit="passage")
            ]
        header = {
            "name": model.config.name_or_path,
            "model": _identity(model.config),
            "weights": WeightsRecord.sampled(model).to_json(),
            "layers": measured[0].layers,
            "key_dim": measured[0].key_dim,
            "value_dim": measured[0].value_dim,
        }
        return cls(header, _averaged([passage.sensitivity for passage in measured]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one small safetensors file."""
        _FORMAT.write(path, *fields_of(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, check_model: bool = True) -> "Profile":
        """check_model: a cache for a model with other weights refuses this profile."""
        with _FORMAT.reading(path, torch.device("cpu")) as file:
            return profile_in(file, check_model=check_model)


def for_any_weights(profile: Profile) -> Profile:
    return Profile(profile._header, profile._sensitivity, check_model=False)


def fields_of(profile: Profile) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A profile as a file's header and tensors. A cache's file holds its profile in the same way."""
    tensors = {f"profile.{name}": tensor for name, tensor in profile._sensitivity._asdict().items()}
    return {"profile": profile._header}, tensors


def profile_in(file: OpenFile, *, check_model: bool) -> Profile:
    stored = file.header["profile"]
    header: dict[str, Any] = {
        "name": str(stored["name"]),
        "model": dict(stored["model"]),
        "weights": stored.get("weights", {}),
        "layers": [require_integer("A layer's index", layer, 0) for layer in stored["layers"]],
        **{name: require_integer(name, stored[name], 8, MAX_DIM) for name in ("key_dim", "value_dim")},
    }
    lead = file.tensor("profile.keys", torch.float32, len(header["layers"]), None, None, None).shape[:2]

    if len(set(header["layers"])) != lead[0] or lead.numel() > _MOST_HEADS:
        raise ValueError(f"its layers repeat, or it has more than {_MOST_HEADS} KV heads.")

    def matrices(name: str, dim: int, largest: float) -> Tensor:
        runs = len(split_points(dim)) + 1
        tensor = file.tensor(f"profile.{name}", torch.float32, *lead, runs, runs).cpu()
        if not tensor.numel() or not ((tensor >= 0) & (tensor <= largest)).all():
            raise ValueError(f"profile.{name} is empty, negative, above {largest:g} or not finite.")
        return tensor

    key_dim, value_dim = header["key_dim"], header["value_dim"]
    keys, values = matrices("keys", key_dim, 1.001), matrices("values", value_dim, 1.001)  # shares of a total
    return Profile(header, Sensitivity(keys, values, matrices("logits", key_dim, 1e30)), check_model=check_model)


def head_shares(profile: Profile) -> dict[int, list[float]]:
    """By layer, each head's share of the harm that equal noise in all of them would do."""
    shares = profile._sensitivity.keys.sum((2, 3)) + profile._sensitivity.values.sum((2, 3))
    return dict(zip(profile._header["layers"], shares.tolist(), strict=True))


def require_its_model(profile: Profile, config: PreTrainedConfig, weights: WeightsRecord) -> None:
    measured, other = profile._header, {"name": config.name_or_path, "model": _identity(config)}
    for field, value in measured["model"].items():
        if other["model"].get(field) != value:
            raise ValueError(
                f"This profile was measured on {_title(measured)}, which has {field}={value}, but {_title(other)} has "
                f"{other['model'].get(field)}. Measure one for this model with Profile.measure or `tq-eval profile`."
            )
    if max(measured["layers"]) >= other["model"]["num_hidden_layers"]:
        raise ValueError(f"This profile has a layer {max(measured['layers'])}, which {_title(other)} does not.")
    is_its_model = not profile._checks_model or profile._weights.has_weights_of(weights)
    if is_its_model is False:
        raise ValueError(
            f"This profile was measured on {_title(measured)}, and {_title(other)} has other weights. Another model's "
            "profile can be worse than none. Measure one with Profile.measure or `tq-eval profile`, or open this one "
            "with Profile.load(path, check_model=False)."
        )
    names = {os.path.basename(header["name"].rstrip("/\\")).lower() for header in (measured, other)}
    if is_its_model is None and len(names - {""}) > 1:
        warnings.warn(
            f"This profile was measured on {_title(measured)}. {_title(other)} has the same shape, but if its weights "
            "differ, measure a profile for it.",
            stacklevel=3,
        )


@functools.lru_cache(maxsize=32)  # every new cache asks again
def allocation_of(profile: Profile, bits: float, groups: tuple[tuple[int, ...], ...]) -> Allocation | None:
    """No bits move between these groups of layers: a sliding one's pages stop growing, and the others' do not."""
    header, group_of = profile._header, {layer: number for number, group in enumerate(groups) for layer in group}
    kept = [nth for nth, layer in enumerate(header["layers"]) if layer in group_of]
    if not kept:
        return None
    sensitivity = Sensitivity(*(tensor[kept] for tensor in profile._sensitivity))
    layers = {header["layers"][nth]: group_of[header["layers"][nth]] for nth in kept}
    return allocate(sensitivity, layers, header["key_dim"], header["value_dim"], bits)


def _title(header: dict[str, Any]) -> str:
    return header["name"] or f"a {header['model'].get('model_type')} model"


def _identity(config: PreTrainedConfig) -> dict[str, Any]:
    return model_shape(config) | {"vocab_size": getattr(config.get_text_config(decoder=True), "vocab_size", None)}


def _passages(model: Any, tokenizer: Any, texts: Iterable[str]) -> list[list[int]]:
    texts = [texts] if isinstance(texts, str) else list(texts)
    if not 0 < len(texts) <= _MOST_TEXTS or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"texts must be 1 to {_MOST_TEXTS} strings. Leave it out to use the built-in ones.")
    context = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", _MOST_TOKENS)
    most, passages = min(context, _MOST_TOKENS), []
    for nth, text in enumerate(texts):
        tokens = tokenizer(text, verbose=False).input_ids
        if len(tokens) > most:
            tokens = tokens[: most // 2] + tokens[-(most // 2) :]
        if len(tokens) < FEWEST_TOKENS:
            raise ValueError(
                f"Text {nth} gives this model {len(tokens)} tokens, and a profile needs at least {FEWEST_TOKENS}: "
                "in a shorter one nothing is packed."
            )
        passages.append(tokens)
    return passages


def _averaged(passages: list[Sensitivity]) -> Sensitivity:
    """Each passage gets the same say, however sensitive it is as a whole."""
    keys, values, logits = (torch.stack(field) for field in zip(*passages, strict=True))
    totals = (keys.sum((1, 2, 3, 4), keepdim=True) + values.sum((1, 2, 3, 4), keepdim=True)).clamp_min(1e-30)
    return Sensitivity((keys / totals).mean(0), (values / totals).mean(0), logits.mean(0))
