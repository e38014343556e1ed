"""What a cache tells its user, each thing once."""

import warnings

_LOGIT_ERROR_LIMIT = 1.0  # an error this large changes attention weights by a factor of e


class Notices:
    def __init__(self) -> None:
        self.noisy_layers: list[int] = []
        self.warnings: set[str] = set()

    def warn_once(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.add(message)
            warnings.warn(message, stacklevel=2)

    def warn_if_noisy(self, layer: int, logit_error: float) -> None:
        if logit_error > _LOGIT_ERROR_LIMIT and layer not in self.noisy_layers:
            self.noisy_layers.append(layer)
            self.warn_once(
                f"TurboQuantCache cannot hold layer {layer} at this size: its keys are so large that attention logits "
                f"will be off by about {logit_error:.1f}. Add {tuple(self.noisy_layers)} to skip_layers, raise "
                "key_bits (each bit halves the error), or pass a profile from `tq-eval profile`."
            )
