"""Which of a prompt's methods are held at once. The more memory there is, the fewer times a prompt is read."""

from typing import Any, NamedTuple

from .methods import decodes_history

_USABLE_SHARE = 0.85  # of the free memory, since an allocator leaves gaps
_DECODING_SHARE = 0.2  # of a full cache: a few layers of it that are being packed, decoded or copied


class Group(NamedTuple):
    methods: list[str]
    keeps_decoded: bool  # whether there is room to keep what its baselines' packed tokens decode to


def activations(config: Any) -> int:
    """How many values of each token of a prompt a layer holds at once."""
    text = config.get_text_config(decoder=True)
    inner = getattr(text, "intermediate_size", None)
    return 3 * (inner if isinstance(inner, int) else 4 * text.hidden_size) + 4 * text.hidden_size


def least_bytes(*, full_bytes: float, working_bytes: float) -> float:
    """The free memory that a prompt needs, when its methods take turns."""
    return (working_bytes + (1 + _DECODING_SHARE) * full_bytes) / _USABLE_SHARE


def grouped_by_memory(
    shares: dict[str, float], *, free_bytes: float, full_bytes: float, working_bytes: float
) -> list[Group]:
    """shares: of the full cache's bytes, by method. working_bytes: what a prefill needs besides the caches."""
    room = _USABLE_SHARE * free_bytes / full_bytes - _DECODING_SHARE
    members: list[list[str]] = []
    for method, share in shares.items():
        if not members or sum(shares[member] for member in members[-1]) + share > room - working_bytes / full_bytes:
            members.append([])
        members[-1].append(method)
    return [
        Group(methods, sum(shares[method] + decodes_history(method) for method in methods) <= room)
        for methods in members
    ]
