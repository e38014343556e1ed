"""Every use of torch's private parts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .libraries import private_part

DispatchMode: Any = private_part("torch.utils._python_dispatch:TorchDispatchMode")
without_dispatch_modes = private_part("torch.utils._python_dispatch:_disable_current_modes")
tree_leaves = private_part("torch.utils._pytree:tree_leaves")
tree_map = private_part("torch.utils._pytree:tree_map")
tree_map_only = private_part("torch.utils._pytree:tree_map_only")
without_subclass_functions = private_part("torch._C:DisableTorchFunctionSubclass")
tensor_without_storage = private_part("torch:Tensor._make_wrapper_subclass")
_WRITE_COUNT = private_part("torch:Tensor._version")
_STORAGE_IDENTITY = private_part("torch:UntypedStorage._cdata")
_GLOBAL_HOOKS = [private_part(f"torch.nn.modules.module:_global_forward_{kind}") for kind in ("pre_hooks", "hooks")]


def write_count(tensor: Tensor) -> int:
    """How often the tensor or one of its views has been written to."""
    return _WRITE_COUNT.__get__(tensor)


def storage_identity(storage: torch.UntypedStorage) -> int:
    """Tells storages apart on the meta device too, where none has an address."""
    return _STORAGE_IDENTITY.__get__(storage)


def mark_static_address(tensor: Tensor) -> None:
    """A CUDA graph then works on the tensor in place. Looked up late, since importing Dynamo takes seconds."""
    private_part("torch._dynamo:mark_static_address")(tensor)


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """The hooks that run before a module's forward, and after it."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def global_forward_hooks() -> list[Callable[..., Any]]:
    return [hook for hooks in _GLOBAL_HOOKS for hook in hooks.values()]


def saves_its_own_state(module: torch.nn.Module) -> bool:
    """Whether its `state_dict` has more than its parameters and buffers, as a quantized layer's does."""
    kind, plain = type(module), torch.nn.Module
    return (
        kind._save_to_state_dict is not plain._save_to_state_dict or kind.get_extra_state is not plain.get_extra_state
    )
