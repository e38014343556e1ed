"""What a baseline's packed tokens decode to, kept from step to step so that each is decoded once."""

from torch import Tensor

_SPARE_TOKENS = 512


class Decoded:
    """One side of a layer: its sinks and decoded tokens, which are final, and room after them for the exact ones."""

    def __init__(self, sinks: Tensor) -> None:
        self.tokens, self.count = sinks, sinks.shape[2]

    def extend(self, tokens: Tensor) -> None:
        self.count = self.followed_by(tokens).shape[2]

    def followed_by(self, tokens: Tensor) -> Tensor:
        """A view, which the next call overwrites."""
        (batch, heads, slots, dim), stop = self.tokens.shape, self.count + tokens.shape[2]
        if stop > slots:
            held, self.tokens = self.tokens, self.tokens.new_empty((batch, heads, stop + _SPARE_TOKENS, dim))
            self.tokens[:, :, : self.count] = held[:, :, : self.count]
        self.tokens[:, :, self.count : stop] = tokens
        return self.tokens[:, :, :stop]
