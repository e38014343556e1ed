"""Rotary embeddings that change with the length, computed for each request by itself.

Under LongRoPE and dynamic scaling, a model picks its frequencies by the highest position that it is given. In a batch,
a long request would then change a short one's answer.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tq_kernels.torch_private import tree_map


class Reach(NamedTuple):
    """One request's part in a forward."""

    tokens: int
    length: int  # its prompt's, or more once it decodes


def _rope_types(module: torch.nn.Module) -> list[str]:
    types = getattr(module, "rope_type", ())
    return [types] if isinstance(types, str) else list(types.values()) if isinstance(types, dict) else []


def length_dependent(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [
        module
        for module in model.modules()
        if any(kind == "longrope" or "dynamic" in kind for kind in _rope_types(module))
    ]


@contextmanager
def by_request(modules: Sequence[torch.nn.Module], reaches: Sequence[Reach]) -> Iterator[None]:
    """Compute each request's embeddings apart, for a forward on this thread, whose requests' tokens lie end to end."""
    thread = threading.get_ident()

    def replace(module: Any, arguments: tuple[Any, ...], options: dict[str, Any], output: Any) -> Any:
        if threading.get_ident() != thread:
            return None
        hidden, *rest = arguments
        options = dict(options)
        positions = options.pop("position_ids") if "position_ids" in options else rest.pop(0)
        return _joined(lambda part: module.forward(hidden, part, *rest, **options), positions, reaches)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(replace, with_kwargs=True))
        yield


def _joined(embed: Callable[[Tensor], Any], positions: Tensor, reaches: Sequence[Reach]) -> Any:
    parts, firsts = [], itertools.accumulate((reach.tokens for reach in reaches), initial=0)
    for first, reach in zip(firsts, reaches, strict=False):
        embed(positions.new_zeros((1, 1)))  # dynamic scaling remembers the longest input until it sees a short one
        # One more position stands for the prompt's end, so that the frequencies do not depend on how it is cut.
        request_positions = torch.nn.functional.pad(
            positions.narrow(1, first, reach.tokens), (0, 1), value=reach.length - 1
        )
        parts.append(embed(request_positions))
    return tree_map(lambda *tables: torch.cat([table[:, :-1] for table in tables], 1), *parts)
