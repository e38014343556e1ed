"""What coding error would cost in each head, from the gradients of a model's own predictions.

Squared gradients of the log-probability of sampled labels estimate the KL that unit noise in a cached value causes.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from tq_kernels.format import KEYS, PAGE, VALUES
from tq_kernels.torch_backend.fit import by_token, page_means

from ..attention.call import AttentionCall
from ..attention.stand_ins import Step, stand_ins
from ..host.versions import CACHE_KEYWORD
from ..layers.growing import GrowingLayer
from ..notices import QuietNotices
from ..pages.codebooks import Codebooks
from ..spec.adaptive import AdaptiveRecipe, split_points
from ..spec.kinds import layer_specs
from ..spec.layers import Kind, LayerSpec
from ..spec.options import Options
from ..spec.widths import Widths
from .allocation import Sensitivity

SCORED = 128  # tokens at the end of a passage, whose predictions count
FEWEST_TOKENS = SCORED + PAGE + AdaptiveRecipe().window
_LABEL_SAMPLES = 4


class _Prefill(Step):
    """A step that attends exactly, while a real layer fits its basis as it would in use."""

    def __init__(self, probe: "_Probe", keys: Tensor, values: Tensor) -> None:
        self.probe, self.tokens = probe, (keys, values)
        self.packed_step = probe.packed.begin_step(keys, values)

    def observe(self, call: AttentionCall) -> None:
        squares = (call.query[0].float() * call.scale).square()
        self.probe.query_energy = squares.unflatten(0, (self.tokens[KEYS].shape[1], -1)).mean((1, 2))
        self.packed_step.observe(call)


class _Probe(DynamicLayer):
    """An exact layer, whose prefilled tokens then become leaves of the autograd graph."""

    leaves: tuple[Tensor, Tensor]

    def __init__(self, packed: GrowingLayer) -> None:
        super().__init__()
        self.packed = packed
        self.is_sliding = packed.is_sliding
        self.query_energy: Tensor | None = None  # [heads, key dim]; only SDPA shows it

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.get_seq_length():
            keys, values = super().update(key_states, value_states)
            return stand_ins(_Prefill(self, keys, values), keys, values, keys.shape[2], keys.dtype)
        self.leaves = (self.keys.requires_grad_(), self.values.requires_grad_())
        return super().update(key_states, value_states)


class Measured(NamedTuple):
    layers: list[int]
    key_dim: int
    value_dim: int
    sensitivity: Sensitivity


def measure_passage(model: Any, tokens: Tensor, generator: torch.Generator) -> Measured:
    """tokens is [1, at least FEWEST_TOKENS]."""
    cache, codebooks = DynamicCache(config=model.config), Codebooks(seed=0)
    specs = layer_specs(model.config, LayerSpec(0, Kind.OTHER, Options.checked(bits=8)))
    packed = [spec for spec in specs if spec.kind is Kind.PACKED]
    for spec in packed:
        keeping_all = dataclasses.replace(spec, releases=False, widths=Widths(), has_final_widths=True)
        cache.layers[spec.index] = _Probe(GrowingLayer(keeping_all, codebooks, QuietNotices()))
    with torch.no_grad():
        model(tokens[:, :-SCORED], use_cache=True, logits_to_keep=1, **{CACHE_KEYWORD: cache})
    probes = {spec.index: cache.layers[spec.index] for spec in packed if cache.layers[spec.index].get_seq_length()}
    if not probes:
        raise ValueError("This model has no layer that TurboQuantCache compresses, so there is nothing to profile.")
    shapes = {index: (probe.keys.shape, probe.values.shape) for index, probe in probes.items()}
    wanted = {shapes[index] for index in shapes if not specs[index].releases} or set(shapes.values())
    if len(wanted) > 1:
        raise ValueError("A profile needs all compressed layers to have heads of the same number and size.")
    # Sliding layers with heads of another size, as in Gemma 4, keep the recipe's own widths.
    probes = {index: probe for index, probe in probes.items() if shapes[index] in wanted}

    log_probs = model(tokens[:, -SCORED:], use_cache=True, **{CACHE_KEYWORD: cache}).logits[0].float().log_softmax(1)
    leaves = [leaf for probe in probes.values() for leaf in probe.leaves]
    squares = _squared_gradients(log_probs, leaves, generator)
    layers = [_layer_sensitivity(probe, *squares[2 * nth : 2 * nth + 2]) for nth, probe in enumerate(probes.values())]
    sensitivity = Sensitivity(*(torch.stack(field) for field in zip(*layers, strict=True)))
    return Measured(list(probes), leaves[KEYS].shape[3], leaves[VALUES].shape[3], sensitivity)


def _squared_gradients(log_probs: Tensor, leaves: list[Tensor], generator: torch.Generator) -> list[Tensor]:
    squares = [torch.zeros_like(leaf, dtype=torch.float32) for leaf in leaves]
    try:
        labels = log_probs.detach().exp().cpu().multinomial(_LABEL_SAMPLES, replacement=True, generator=generator)
        for sample in labels.to(log_probs.device).split(1, dim=1):
            gradients = torch.autograd.grad(log_probs.gather(1, sample).sum(), leaves, retain_graph=True)
            for total, gradient in zip(squares, gradients, strict=True):
                total += gradient.float().square()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ValueError(
            f"A profile needs gradients, and this model cannot back-propagate to its cache ({error}). Load it outside "
            "inference mode, with unquantized weights and attn_implementation='sdpa'."
        ) from error
    if not all(total.isfinite().all() for total in squares):
        raise ValueError("This model's gradients overflow. Profile it in bfloat16 or float32.")
    return squares


def _by_run(ranked: Tensor) -> Tensor:
    """Sum [..., dim] to [..., runs], between the ranks at which a codec may change its width."""
    return torch.stack([run.sum(-1) for run in ranked.tensor_split(split_points(ranked.shape[-1]), -1)], -1)


def _layer_sensitivity(probe: _Probe, key_squares: Tensor, value_squares: Tensor) -> Sensitivity:
    probe.packed.pack_unseen()
    store, packed = probe.packed.store, probe.packed.packed
    assert store is not None
    coded = slice(store.sink_slots, packed)

    def in_basis(side: int, energy: Tensor, stretch_power: int) -> Tensor:
        """Rank and stretch energies [heads, tokens, dim], and sum them to [heads, tokens, runs]."""
        order, stretch = (field[0, :, None, store.channels(side)] for field in (store.rows.order, store.rows.stretch))
        return _by_run(energy.take_along_dim(order.long(), 2) * stretch**stretch_power).cpu()

    def coded_energy(side: int) -> Tensor:
        tokens = probe.leaves[side].detach()[0, :, :packed].float()
        is_counted = torch.arange(packed, device=tokens.device) >= store.sink_slots
        residuals = tokens - by_token(page_means(tokens, is_counted, 0, store.plan.head_codecs(side)), range(packed))
        return in_basis(side, residuals[:, coded].square(), -2)

    keys, values = coded_energy(KEYS), coded_energy(VALUES)
    query_energy = torch.zeros_like(store.rows.query_squares[0]) if probe.query_energy is None else probe.query_energy
    return Sensitivity(
        keys=keys.mT @ in_basis(KEYS, key_squares[0, :, coded], 2),
        values=values.mT @ in_basis(VALUES, value_squares[0, :, coded], 2),
        logits=keys.mean(1, keepdim=True).mT @ in_basis(KEYS, query_energy[:, None], 2),
    )
