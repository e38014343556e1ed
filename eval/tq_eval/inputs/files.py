"""The one place where users' text and JSON files are read."""

import hashlib
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .errors import UserError

MAX_BYTES = 1 << 30

File = Path | zipfile.Path
Fields = Mapping[str, tuple[str, Callable[[Any], bool]]]  # name -> what it must be, and the test of that


def files_in(folder: File, suffix: str) -> dict[str, File]:
    """A folder's files, by their lower-case names without the suffix, in the order of their names.

    Hidden files are left out.
    """
    found: dict[str, File] = {}
    files: list[File] = [*folder.iterdir()]
    for file in sorted(files, key=lambda file: file.name):
        name = file.name.lower()
        if name.startswith(".") or not name.endswith(suffix):
            continue
        first = found.setdefault(name.removesuffix(suffix), file)
        if first is not file:
            raise UserError(f"{folder} holds both {first.name} and {file.name}. Remove or rename one.")
    return found


def read_text(path: File) -> str:
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    if isinstance(path, Path) and path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of 1 GiB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path} holds NUL characters, so it is binary or UTF-16. Save it as UTF-8 text.")
    if not text.strip():
        raise UserError(f"{path} is empty.")
    return text


def parse_object(text: str, path: File, line: int = 1) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except RecursionError:
        raise UserError(f"{path}:{line}: the JSON is nested too deeply.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{line + error.lineno - 1}: not valid JSON ({error.msg}).") from None
    if not isinstance(parsed, dict):
        raise UserError(f"{path}:{line}: expected a JSON object.")
    return parsed


def read_object(path: Path) -> dict[str, Any]:
    return parse_object(read_text(path), path)


def read_records(path: File, fields: Fields) -> Iterator[dict[str, Any]]:
    # Not splitlines(), which also cuts at U+2028 and its like inside strings.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            record = parse_object(line, path, number)
            for name, (wanted, valid) in fields.items():
                if not valid(record.get(name)):
                    raise UserError(
                        f"{path}:{number}: {name!r} {'must be ' + wanted if name in record else 'is missing'}."
                    )
            yield record


def digest(content: Any) -> str:
    """A short fingerprint of JSON-able content, by which a resumed run knows its input is unchanged."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def array_digest(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:16]
