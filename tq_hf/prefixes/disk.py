"""Pieces in a folder, which several processes may share. Whatever goes wrong here is a miss."""

import contextlib
import os
import threading
import time
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

from filelock import FileLock

from ..files.container import FilePath, Format
from ..files.pieces import Piece

FORMAT = Format("tq-hf prefix", version=1, first_fully_checked=1)
DEFAULT_BYTES = 10**10
_SUFFIX = ".tq-prefix"
_LOCK_SECONDS = 60  # another process may have been stopped while it held the lock
_SKEW_NANOSECONDS = 60 * 10**9  # between the clocks of machines that share a folder
_OWN_BYTES = 32  # of the file that counts the others


class Folder:
    """A file's modification time is when it was last used. Readers take no lock, since files are renamed into place."""

    def __init__(self, path: FilePath, most_bytes: int = DEFAULT_BYTES) -> None:
        self.path, self.most_bytes = Path(path).expanduser().resolve(), most_bytes
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"The prefix folder {os.fspath(path)} cannot be made: {error.strerror}.") from None
        self._unwritten: dict[str, Piece] = {}
        self._writers: list[threading.Thread] = []  # each waits for the one before it, and Python for all at exit
        self._lock = threading.Lock()
        self._has_counted = self._has_warned = False

    def __reduce__(self) -> tuple[type, tuple[Path, int]]:
        return Folder, (self.path, self.most_bytes)

    def _file(self, name: str) -> str:
        return f"{self.path}{os.sep}{name}{_SUFFIX}"

    def __contains__(self, name: str) -> bool:
        return name in self._unwritten or os.path.isfile(self._file(name))

    def get(self, name: str) -> Piece | None:
        if (piece := self._unwritten.get(name)) is not None or name not in self:
            return piece
        with contextlib.suppress(OSError):
            file = FORMAT.decoded(Path(self._file(name)).read_bytes())
            if file is not None and file.header.get("name") == name:
                return Piece(file.header["piece"], file.tensors)
            os.unlink(self._file(name))  # so that it is written again
        return None

    def keep(self, used: Iterable[str], new: Mapping[str, Piece], discarded: Iterable[str] = ()) -> None:
        """Write new pieces, renew the used ones, and delete the discarded.

        It writes behind the caller. `used` has the new names too, and the most useful first.
        """
        copies = {name: piece.copied("cpu") for name, piece in new.items()}
        with self._lock:
            while len(self._writers) > 3 or (self._writers and not self._writers[0].is_alive()):
                self._writers.pop(0).join()  # a slow disk must not fill the memory
            self._unwritten.update(copies)
            work = (self._writers[-1:], list(used), copies, list(discarded))
            self._writers.append(threading.Thread(target=self._write_in_turn, args=work, daemon=False))
            self._writers[-1].start()

    def flush(self) -> None:
        for writer in self._writers[-1:]:
            writer.join()

    def _write_in_turn(
        self, earlier: list[threading.Thread], used: list[str], new: dict[str, Piece], discarded: list[str]
    ) -> None:
        for writer in earlier:
            writer.join()
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.path / "tq-prefix.lock", timeout=_LOCK_SECONDS, mode=0o600):
                self._write(used, new, discarded)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(f"Prefixes cannot be written to {self.path}: {error}", stacklevel=1)
        finally:
            for name, piece in new.items():
                if self._unwritten.get(name) is piece:
                    self._unwritten.pop(name, None)

    def _write(self, used: list[str], new: dict[str, Piece], discarded: list[str]) -> None:
        now, room = time.time_ns(), self.most_bytes - _OWN_BYTES
        times = {name: now - 1000 * place for place, name in enumerate(used)}
        for name in discarded:
            Path(self._file(name)).unlink(missing_ok=True)
        for name, moment in times.items():
            with contextlib.suppress(FileNotFoundError):
                os.utime(self._file(name), ns=(moment, moment))
        held = self._counted_bytes()
        for name in filter(new.__contains__, used):
            data = FORMAT.encoded({"name": name, "piece": new[name].header}, new[name].tensors)
            if held is None or held + len(data) > room:
                held = self._evict(room=room - len(data), in_use=set(map(self._file, used[: used.index(name)])))
            if held + len(data) > room:
                return
            held += len(data)
            self._replace(self.path / "tq-prefix.bytes", b"%d\n" % held)  # first, so that it is never too low
            self._replace(Path(self._file(name)), data)
            os.utime(self._file(name), ns=(times[name], times[name]))

    def _replace(self, target: Path, data: bytes) -> None:
        """What a killed writer has left is overwritten. There is no fsync, since the checksum finds a torn file."""
        partial = self.path / "tq-prefix.partial"
        try:
            partial.unlink(missing_ok=True)
            partial.touch(mode=0o600, exist_ok=False)
            partial.write_bytes(data)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def _counted_bytes(self) -> int | None:
        """An upper bound on the files' bytes, which spares most writes a look at every file."""
        with contextlib.suppress(OSError, ValueError):
            return int((self.path / "tq-prefix.bytes").read_text()) if self._has_counted else None
        return None

    def _evict(self, *, room: int, in_use: set[str]) -> int:
        """If the files take more than `room`, free a tenth more than is needed. Returns what they then take."""
        files = []
        for entry in os.scandir(self.path):
            with contextlib.suppress(FileNotFoundError):
                if entry.name.endswith(_SUFFIX) and entry.is_file(follow_symlinks=False):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        held, self._has_counted = sum(size for _, size, _ in files), True
        wanted = room - self.most_bytes // 10 if held > room else room
        # A time in the future is from before the clock was set back, and would otherwise never grow old.
        latest = time.time_ns() + _SKEW_NANOSECONDS
        for _, size, path in sorted(files, key=lambda file: (file[0] <= latest, file)):
            if held > wanted and path not in in_use:
                Path(path).unlink(missing_ok=True)
                held -= size
        return held
