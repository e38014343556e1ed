"""All that is known of a layer before it holds a token. Growing, fixed and served layers are built from it."""

import dataclasses
import enum
import functools
from dataclasses import dataclass

from tq_kernels.format import PAGE, page_count
from tq_kernels.plan import Plan, plan_of
from tq_kernels.store import Policy

from .adaptive import AdaptiveRecipe
from .options import Options
from .shapes import LayerShape
from .widths import Widths, key_bits, widened_codecs, with_wider_rotary_channels

CROP_ROOM = 64  # tokens that a sliding layer holds behind its window, so that drafts can be taken back
SHORT_STEP = 16  # tokens that a fixed tail always has room for; a longer step borrows a longer one


def spare_slots(*, page_bytes: float, slot_bytes: int, is_on_triton: bool = True) -> int:
    """What a growing tail may have beyond its tokens. It grows with the pages, so a long layer soon stops resizing.

    With Triton the host sets the pace, and a resize takes it as long as ten steps.
    """
    return max(64 if is_on_triton else 16, int(page_bytes / 64 / max(1, slot_bytes)))


class Kind(enum.Enum):
    PACKED = enum.auto()
    SKIPPED = enum.auto()  # exact, but with every token and the mask of a packed layer
    SLIDING = enum.auto()  # transformers' own sliding layer
    OTHER = enum.auto()  # any other of transformers' own, such as a recurrent one


@dataclass(frozen=True)
class LayerSpec:
    index: int
    kind: Kind
    options: Options
    sliding_size: int | None = None  # attention is shown only so many of the newest tokens
    releases: bool = False  # whether it lets go of the pages behind those
    max_length: int | None = None  # of a fixed layer
    widths: Widths | None = None  # if None, the layer decides from its first page
    has_final_widths: bool = False  # as within `memory`. Otherwise later tokens may get it more bits
    is_latent: bool = False
    backend: str = "auto"
    needs_plain_tensors: bool = False  # flex attention compiles itself, and takes no stand-ins

    @functools.cached_property
    def history(self) -> int | None:
        """How many of the newest tokens it holds at least, if not all."""
        if self.kind is not Kind.PACKED or not self.releases or self.sliding_size is None:
            return None
        is_ever_full = self.max_length is None or self.sliding_size <= self.max_length
        return self.sliding_size + CROP_ROOM if is_ever_full else None

    @functools.cached_property
    def policy(self) -> Policy:
        policy = self.options.recipe.policy._replace(is_ring=int(self.history is not None))
        return policy if self.max_length is None else policy._replace(max_length=self.max_length)

    @property
    def ring_pages(self) -> int:
        """How many pages always hold the packed part of the history. A partly filled page has displaced a whole one."""
        assert self.history is not None
        return page_count(self.history - self.policy.window) + (self.policy.granule < PAGE)

    @property
    def fixed_tail_slots(self) -> int:
        return min(self.policy.max_length, self.policy.window + self.policy.granule - 1 + SHORT_STEP)

    def plan(self, shape: LayerShape) -> Plan:
        if shape.plan is not None:
            return shape.plan
        options, dims = self.options, {"key_dim": shape.key_dim, "value_dim": shape.value_dim}
        extra_bits, has_even_keys = self.widths if self.widths is not None and options.may_widen else Widths()
        if extra_bits:
            codecs = widened_codecs(
                options.recipe, options.ceilings, **dims, extra_bits=extra_bits, is_latent=self.is_latent
            )
            return plan_of(codecs * shape.heads)
        if self.is_latent:
            options = with_wider_rotary_channels(options, **dims)
        if has_even_keys and isinstance(options.recipe, AdaptiveRecipe):
            options = dataclasses.replace(options, recipe=options.recipe.for_even_keys())
        return options.plan(self.index, shape.heads, **dims)

    def is_widened(self, shape: LayerShape) -> bool:
        """Whether its keys have more bits than the options give them."""
        asked = dataclasses.replace(self, widths=None).plan(shape._replace(plan=None))
        return self.options.may_widen and key_bits(self.plan(shape)) > key_bits(asked) + 0.5

    def first_visible(self, length: int) -> int:
        """The oldest position that the token after so many sees."""
        return 0 if self.sliding_size is None else max(0, length - self.sliding_size + 1)

    def first_needed_page(self, length: int) -> int:
        return 0 if self.history is None else max(0, page_count(self.policy.packable(length)) - self.ring_pages)
