"""The text and the bytes of single tokens, for log-probabilities."""

import re
from typing import Any, NamedTuple

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Spelling(NamedTuple):
    text: str
    utf8: bytes


def spelling_of(tokenizer: Any, token: int) -> Spelling:
    """A token's text as it stands after others, and so with any leading space. The tokenizer is the Rust one."""
    once, twice = (tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
    text, name = twice.removeprefix(once), tokenizer.id_to_token(token) or ""
    if "\ufffd" not in once or "\ufffd" in name:
        return Spelling(text, text.encode())
    # It has only part of a character, which OpenAI writes like this.
    byte = _BYTE_TOKEN.fullmatch(name)
    utf8 = bytes.fromhex(byte[1]) if byte else bytes(_BYTE_OF_LETTER[letter] for letter in name)
    return Spelling("bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8), utf8)
