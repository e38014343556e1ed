"""Where to keep the state of a model that cannot go back, while it reads a prompt."""

from tq_kernels.format import PAGE

_TEMPLATE_TOKENS = 32  # a chat's next prompt may depart so far before this one's end
_NEAR, _FAR = 4 * PAGE, 32 * PAGE


def resume_points(*, start: int, length: int) -> list[int]:
    """Positions to keep: one a little before the prompt's end, two for another question, and others far apart."""
    last = (length - _TEMPLATE_TOKENS) // PAGE * PAGE
    near = (last - 1) // _NEAR * _NEAR
    return sorted(place for place in {last, near, near - _NEAR, *range(_FAR, last, _FAR)} if place > start)
