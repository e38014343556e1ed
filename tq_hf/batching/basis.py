"""One basis for all of a model's requests. With each row's own, a page would make sense to that row alone."""

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor

from ..cache.probing import read_built_in_text, widths_of
from ..cache.spec import CacheSpec
from ..layers.growing import GrowingLayer
from ..notices import Notices
from ..pages.codebooks import Codebooks
from ..spec.widths import Widths

FIELDS = ("order", "stretch", "logit_variance")
Basis = dict[str, Tensor]  # those fields of one layer's Rows, for one row


class Calibration(NamedTuple):
    """What a pool must know of its model, by layer. No request then affects another's widths or rounding."""

    widths: dict[int, Widths]
    basis: dict[int, Basis]  # empty if each row fits its own


def calibrate(model: Any, spec: CacheSpec, *, needs_basis: bool) -> Calibration:
    widths = (widths_of(model) or {}) if spec.options.may_widen else {}
    return Calibration(widths, fit_basis(model, spec.with_widths(widths, are_final=True)) if needs_basis else {})


def fit_basis(model: Any, spec: CacheSpec) -> dict[int, Basis]:
    recipe = dataclasses.replace(spec.options.recipe, window=0, sinks=1)  # so that it packs, and fits, at once
    options, codebooks, notices = (
        dataclasses.replace(spec.options, recipe=recipe),
        Codebooks(spec.options.seed),
        Notices(),
    )
    layers = {
        layer.index: GrowingLayer(dataclasses.replace(layer, options=options), codebooks, notices)
        for layer in spec.packed_layers
    }
    read_built_in_text(model, layers, passages=4, length=256, purpose="fitting the basis of shared pages")
    stores = {index: layer.store for index, layer in layers.items() if layer.store}
    return {index: {name: getattr(store.rows, name) for name in FIELDS} for index, store in stores.items()}
