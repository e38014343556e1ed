"""Digests by which a result folder knows that its model and its methods' files are still the same."""

import hashlib
import json
from pathlib import Path

_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".py")


def folder_digest(folder: Path) -> str:
    """A digest of a model's weights, config, tokenizer and code, wherever the folder lies."""
    files = sorted(file for file in folder.iterdir() if file.suffix in _MODEL_FILES and file.is_file())
    return hashlib.sha256(json.dumps([(file.name, file_digest(file)) for file in files]).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """A digest of all of a small file. Of a large one, it covers the size and 16 KiB in every MiB."""
    size = path.stat().st_size
    sampled = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, 1 << 20):
            file.seek(start)
            sampled.update(file.read(1 << (14 if size > 1 << 26 else 20)))
    return sampled.hexdigest()[:16]
