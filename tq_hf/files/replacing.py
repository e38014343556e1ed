"""Replacing a file whole or not at all, and clearing away what a killed writer left."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

_PREFIX, _LOCK = ".tq-saving-", "lock"


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write to, which takes the target's place if all goes well."""
    _remove_abandoned(target.parent)
    with contextlib.ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(dir=target.parent, prefix=_PREFIX, ignore_cleanup_errors=True)
        partial, ordinary = Path(stack.enter_context(folder), "partial"), Path(folder.name, "ordinary")
        with contextlib.suppress(OSError):  # a share may have no locks. Nothing is then taken for abandoned
            stack.enter_context(FileLock(Path(folder.name, _LOCK)))
        ordinary.touch()  # has the mode that the umask gives; safetensors makes its files private
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        with contextlib.suppress(OSError):  # or no modes
            shutil.copymode(target if target.is_file() else ordinary, partial)
        partial.replace(target)


def _remove_abandoned(parent: Path) -> None:
    """A writer takes its lock before it makes any other file, and the system frees the lock if the writer dies."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # it is locked, another user's, or gone already
            if not folder.is_symlink() and (folder / "ordinary").exists():
                FileLock(folder / _LOCK).acquire(blocking=False).lock.release()
                shutil.rmtree(folder)
