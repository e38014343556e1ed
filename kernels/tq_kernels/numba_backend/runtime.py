"""Compiling kernels, keeping them on disk, and running them on torch's number of threads."""

import ctypes
import functools
import hashlib
import logging
import os
import sys
import threading
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba import njit, prange, types

from ..once import once
from .memory import Bytes, Longs, numba_type, offset, operation, take_ticket
from .private import HelperCompiler, forget_compiled

# Sums may be reordered so that they vectorize; infinities and NaN keep their meaning.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC


# Only kernels can call these.
_only_linked = functools.partial(
    njit, no_cpython_wrapper=True, no_cfunc_wrapper=True, pipeline_class=HelperCompiler, **_OPTIONS
)
helper, inlined = _only_linked(), _only_linked(forceinline=True)

_PACKAGE = Path(__file__).parents[1]


@functools.cache
def source_digest() -> str:
    sources = sorted([*_PACKAGE.glob("*.py"), *Path(__file__).parent.glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


source_digest()  # of the files as they were imported


@once
def _say_once(message: str) -> None:
    logging.getLogger("tq_hf").warning(message)


def compile_cached(compiler: Callable[..., Any], function: Any, variant: str = "") -> Any:
    """Numba notices changes only in a kernel's own file, so the name on disk carries a digest of all of them."""
    function.__qualname__ = f"{function.__name__}{variant}_{source_digest()}"
    try:
        return compiler(cache=True, **_OPTIONS)(function)
    except Exception as error:  # unpickling a damaged file can raise anything
        if "cannot cache function" not in str(error):
            forget_compiled(function)
            return compiler(cache=True, **_OPTIONS)(function)
    _say_once(
        "tq-hf has no writable folder for its compiled CPU kernels, so every process compiles them again. "
        "To keep them, set NUMBA_CACHE_DIR to a writable folder."
    )
    return compiler(**_OPTIONS)(function)


_NO_PROGRESS = array("q", [0, 0])  # tasks begun, and tasks done
_WORKER = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


@inlined
def next_task(progress: Longs) -> int:
    return take_ticket(progress)


@inlined
def finishes_last(progress: Longs, tasks: int) -> bool:
    """Call it once after each task. It is true when all of them are done."""
    return take_ticket(offset(progress, 1)) == tasks - 1


class Kernel:
    """`worker(call, progress, thread)` runs once on each thread, and takes the next task until none is left.

    `call` is a record's bytes. The worker is compiled, or loaded, when it first runs.
    """

    def __init__(self, worker: Callable[[Any, Any, int], None]) -> None:
        self.worker = worker
        self._compiled: _Compiled | None = None

    def run(self, call: "array[int]", threads: int) -> None:
        if self._compiled is None:
            self._compiled = _compile(self.worker)
        progress = _NO_PROGRESS[:]
        if threads > 1 and _team.is_usable:
            _team.run(self._compiled.address, call.buffer_info()[0], progress.buffer_info()[0], threads)
        else:
            self._compiled.on_this_thread(call.buffer_info()[0], progress.buffer_info()[0], 0)


class _Compiled(NamedTuple):
    code: Any
    address: int
    on_this_thread: Any


@once
def _compile(worker: Callable[[Any, Any, int], None]) -> _Compiled:
    signature = types.void(numba_type(Bytes), numba_type(Longs), types.int64)
    code = compile_cached(functools.partial(numba.cfunc, signature), worker)
    return _Compiled(code, code.address, _WORKER(code.address))


@operation(types.void, types.int64, types.UniTuple(types.int64, 3))
def _call_worker(builder: Any, address: Any, arguments: Any) -> None:
    worker = builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 3).as_pointer())
    builder.call(worker, [builder.extract_value(arguments, index) for index in range(3)])


def _spread(worker: int, call: int, progress: int, threads: int) -> None:
    for thread in prange(threads):
        _call_worker(worker, (call, progress, numba.int64(thread)))


def _has_started_threads() -> bool:
    """Whether Numba has started its threads, for this package or for any other."""
    try:
        numba.threading_layer()
    except ValueError:
        return False
    return True


def _is_forked() -> bool:
    """Whether Linux has marked this process as forked, with no program loaded since."""
    if sys.platform != "linux":
        return False
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & _FORKED_WITHOUT_EXEC)


class _Team:
    """Numba's threads, which on Linux are torch's own. With one torch thread they are never started."""

    def __init__(self) -> None:
        self.is_usable = not (_has_started_threads() and _is_forked())
        self.spread: Any = None
        self.lock = threading.Lock()  # Numba's fallback threading layer aborts if two threads enter it together
        self.of_thread = threading.local()

    def run(self, worker: int, call: int, progress: int, threads: int) -> None:
        with self.lock:
            if getattr(self.of_thread, "size", None) != torch.get_num_threads():
                self._resize(torch.get_num_threads())
            self.spread(worker, call, progress, threads)

    def _resize(self, size: int) -> None:
        if self.spread is None:
            signature = types.void(types.int64, types.int64, types.int64, types.int64)
            self.spread = compile_cached(functools.partial(njit, signature, parallel=True, nogil=True), _spread)
        numba.set_num_threads(min(size, numba.config.NUMBA_NUM_THREADS))
        if torch.get_num_threads() != size:  # starting Numba's pool resets the OpenMP count they share
            torch.set_num_threads(size)
        self.of_thread.size = size

    def leave_behind(self) -> None:
        """OpenMP's threads do not survive a fork, so a child of a process that has started them works alone."""
        self.is_usable = self.is_usable and not _has_started_threads()
        self.lock = threading.Lock()


_team = _Team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_team.leave_behind)
