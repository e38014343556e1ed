"""What a file remembers of the weights that made it, and whether they are the ones at hand."""

import dataclasses
import hashlib
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import Module

from tq_kernels.torch_private import saves_its_own_state, tree_leaves

from ..host.config import config_of
from .checkpoints import checkpoint_samples
from .checksums import checksums, is_readable, plain_parts
from .samples import Samples, Weight, agree, samples_from_json, samples_of


@dataclass(frozen=True)
class WeightsRecord:
    """A field is empty where nothing was known. Only what both of two records know can tell them apart."""

    checkpoint: Samples = field(default_factory=dict)  # of the files that the config came from
    in_memory: Samples = field(default_factory=dict)
    adapters: str = ""  # a digest of where the active ones lie, and of their scales
    layout: str = ""  # a digest of all the weights' shapes and dtypes
    contents: str = ""  # and of all their bytes

    @classmethod
    def of(cls, model_or_config: Any) -> "WeightsRecord":
        """All that can be known. Given a model, it reads every weight."""
        if not isinstance(model_or_config, Module):
            return cls(checkpoint=checkpoint_samples(config_of(model_or_config)))
        sampled = cls.sampled(model_or_config)
        weights = [*_weights_in_use(model_or_config)[0].values(), *_weights_outside_parameters(model_or_config)]
        tensors = [part for weight in weights for part in plain_parts(weight)]
        if not all(map(is_readable, tensors)):
            return sampled
        layout = _digest(sorted((str(tensor.dtype), tuple(tensor.shape)) for tensor in tensors))
        return dataclasses.replace(sampled, layout=layout, contents=_digest(sorted(checksums(tensors))))

    @classmethod
    def sampled(cls, model: Any) -> "WeightsRecord":
        """A record from a few values of each weight."""
        weights, adapters = _weights_in_use(model)
        plain = [
            (name, weight)
            for name, weight in weights.items()
            if is_readable(weight) and next(plain_parts(weight)) is weight
        ]
        return cls(
            checkpoint=checkpoint_samples(config_of(model)),
            in_memory=samples_of(Weight(name, weight.shape, weight.data) for name, weight in plain),
            adapters=_digest(adapters),
        )

    def completed_by(self, other: "WeightsRecord") -> "WeightsRecord":
        """This record, with what another record of the same weights knows besides."""
        return WeightsRecord(**{name: known or getattr(other, name) for name, known in vars(self).items()})

    def digest(self) -> str:
        return _digest(vars(self))

    def to_json(self) -> dict[str, Any]:
        is_redundant = agree(self.checkpoint, self.in_memory)
        return vars(self) | {"checkpoint": {} if is_redundant else self.checkpoint}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "WeightsRecord":
        samples = {name: samples_from_json(stored.get(name, {})) for name in ("checkpoint", "in_memory")}
        digests = {name: str(stored.get(name, "")) for name in ("adapters", "layout", "contents")}
        return cls(**samples, **digests)  # type: ignore[arg-type]

    def has_weights_of(self, current: "WeightsRecord") -> bool | None:
        """Whether both records are of the same weights. None if they cannot be compared."""
        if self.layout and self.layout == current.layout:
            return self.contents == current.contents
        if current.in_memory:
            return agree(self.in_memory or self.checkpoint, current.in_memory)
        # A config still names its checkpoint after the model has been changed in memory, so either may be meant.
        verdicts = {agree(samples, current.checkpoint) for samples in (self.in_memory, self.checkpoint)} - {None}
        return any(verdicts) if verdicts else None

    def confirmed_by(self, current: "WeightsRecord") -> "WeightsRecord":
        """All that a cache's record and the model's know. It raises ValueError if they are of different weights."""
        if self.has_other_adapters_than(current):
            difference = "other adapters"
        elif self.has_weights_of(current) is False:
            difference = "other weights"
        else:
            return current.completed_by(self)
        raise ValueError(
            f"the cache was made by a model with {difference}, so its keys are not this model's. Fill a new one with "
            "this model, or pass check_model=False to `load` to use it all the same."
        )

    def has_other_adapters_than(self, current: "WeightsRecord") -> bool:
        return bool(self.adapters and current.adapters) and self.adapters != current.adapters


def _weights_in_use(model: Any) -> tuple[dict[str, Tensor], list[Any]]:
    """The weights by name, and the active adapters' settings. Idle adapters and all adapters' names are left out."""
    weights, adapters = dict(model.named_parameters()), []
    for name, module in model.named_modules():
        if not hasattr(module, "adapter_layer_names"):
            continue
        is_idle = module.disable_adapters or getattr(module, "merged", False)
        active = [] if is_idle else list(module.active_adapters)
        for own_name, weight in module.named_parameters():
            holder, adapter, *rest = f"{own_name}.".split(".")
            if holder in module.adapter_layer_names:
                weights.pop(f"{name}.{own_name}", None)
                if adapter in active:
                    weights[".".join([name, holder, f"adapter{active.index(adapter)}", *rest])] = weight
                    scale = getattr(module, "scaling", None)
                    own_scale = scale.get(adapter) if isinstance(scale, dict) else scale
                    adapters.append(repr((name.split(".")[-3:], holder, own_scale)))
    return weights, sorted(adapters)


def _weights_outside_parameters(model: Any) -> list[Tensor]:
    """torch's own quantized layers have no parameters."""
    holders = [module for module in model.modules() if saves_its_own_state(module) and not list(module.parameters())]
    return [leaf for module in holders for leaf in tree_leaves(module.state_dict()) if isinstance(leaf, Tensor)]


def _digest(plain_values: Any) -> str:
    return hashlib.sha256(repr(plain_values).encode()).hexdigest()[:32]
