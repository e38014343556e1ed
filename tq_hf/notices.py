"""What a cache tells its user, each thing once."""

import functools
import logging
import warnings

from .spec.layers import LayerSpec
from .spec.shapes import LayerShape
from .spec.sizes import widening_in_words

_LOGIT_ERROR_LIMIT = 1.0  # an error this large changes attention weights by a factor of e


class Notices:
    def __init__(self, packed_layers: int | None = None) -> None:
        self._packed_layers = packed_layers
        self._widths: dict[int, tuple[LayerSpec, LayerShape]] = {}
        self.warnings: set[str] = set()

    def note_widths(self, spec: LayerSpec, shape: LayerShape) -> None:
        """Once every packed layer has its widths, one line says what any extra bits cost."""
        self._widths[spec.index] = (spec, shape)
        if len(self._widths) == self._packed_layers:
            for line in widening_in_words(list(self._widths.values())):
                _log_once(line)
            self._widths = {}

    def warn_once(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.add(message)
            warnings.warn(message, stacklevel=2)

    def warn_if_noisy(self, layer: int, logit_error: float) -> None:
        if logit_error > _LOGIT_ERROR_LIMIT:
            self.warn_once(
                f"TurboQuantCache cannot hold layer {layer} in these key_bits: its keys are so large that attention "
                f"logits will be off by about {logit_error:.1f}. Leave out key_bits, and the layer gets what it needs."
            )


class QuietNotices(Notices):
    """Notices that say nothing, for the layers of a measurement, whose pages nobody reads."""

    def warn_once(self, message: str) -> None:
        return


@functools.cache  # `enable` makes a new cache for every call
def _log_once(line: str) -> None:
    logging.getLogger("tq_hf").warning(f"tq-hf: {line}")
