"""Code that runs inside a model's forward, and may change its keys though no weight changes."""

import functools
from typing import Any

from torch.nn import Module

from tq_kernels.torch_private import forward_hooks, global_forward_hooks

# Their hooks record outputs, move or shard tensors, or supply a cache.
_TRUSTED_PACKAGES = ("transformers", "accelerate", "tq_hf")
_TRUSTED_MODULES = ("torch.distributed.tensor", "torch.distributed.device_mesh")


def why_hooked(name: str, module: Module) -> str | None:
    """A hook is free to do something else on every call, so nothing can be known of a module that has one."""
    for hook in forward_hooks(module):
        if not is_trusted(hook):
            return f"{name or 'the model'} has a forward hook, {_title(hook)}"
    attributes = vars(module)
    if "forward" in attributes and not _is_own_forward(module, attributes["forward"]):
        return f"the forward of {name or 'the model'} has been replaced"
    return None


def why_globally_hooked() -> str | None:
    hook = next(iter(global_forward_hooks()), None)
    return None if hook is None else f"every module has a forward hook, {_title(hook)}"


def is_trusted(code: Any) -> bool:
    return is_trusted_home(getattr(_unwrapped(code), "__module__", None))


def is_trusted_home(module_name: str | None, *, or_torch: bool = False) -> bool:
    package = (module_name or "").partition(".")[0]
    return (
        package in _TRUSTED_PACKAGES
        or (or_torch and package == "torch")
        or (module_name or "").startswith(_TRUSTED_MODULES)
    )


def _is_own_forward(module: Module, forward: Any) -> bool:
    """Whether this is the module's own forward, even if accelerate has wrapped it or torch has compiled it."""
    if "_hf_hook" in vars(module) and isinstance(forward, functools.partial):
        hooks = getattr(module._hf_hook, "hooks", [module._hf_hook])
        return all(map(is_trusted, hooks)) and _is_own_forward(module, module._old_forward)
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    return getattr(forward, "__self__", None) is module and forward.__func__ is type(module).forward


def _unwrapped(code: Any) -> Any:
    return _unwrapped(code.func) if isinstance(code, functools.partial) else code


def _title(code: Any) -> str:
    code = _unwrapped(code)
    return getattr(code, "__qualname__", type(code).__qualname__)
