"""Every use of Numba's private parts."""

import functools
from collections.abc import Callable
from typing import Any

from ..libraries import private_part

cgutils = private_part("numba.core.cgutils")
_Compiler = private_part("numba.core.compiler:Compiler")
_FunctionCache = private_part("numba.core.caching:FunctionCache")
_cpu_target = private_part("numba.core.registry:cpu_target")


class HelperCompiler(_Compiler):  # type: ignore[misc, valid-type]
    """Numba would optimize a helper and make machine code of it, then do both again in each caller up to the kernel.

    This leaves both to the kernel. Should Numba rename what is replaced here, compiling only gets slower.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.targetctx = self.state.targetctx.subtarget()  # a copy
        self.state.targetctx.get_executable = _leave_to_the_caller


def _leave_to_the_caller(library: Any, *_: Any) -> Any:
    library._optimize_final_module = lambda: None
    library._finalize_final_module = functools.partial(setattr, library, "_finalized", True)
    return [library].copy  # as its entry point: any distinct built-in will do, since it is never called


def forget_compiled(function: Callable[..., Any]) -> None:
    """Empty the function's index on disk."""
    _FunctionCache(function).flush()


def cpu_features() -> list[str]:
    """The features that Numba compiles for, as LLVM spells them: "+avx2", "-avx512f"."""
    triple, _, features = _cpu_target.target_context.codegen().magic_tuple()
    # Every 64-bit ARM has NEON, and on macOS LLVM lists no features.
    return features.split(",") + (["+neon"] if triple.startswith(("aarch64", "arm64")) else [])
