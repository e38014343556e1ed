"""Keeping a client's text as text, so that only the chat template can open a turn or stand for an image.

A break is written into every marker that a client spells. The tokenizer no longer finds the marker there, and then
drops the break. It stands where letters end, and so where most tokenizers would split the text anyway.
"""

import itertools
import re
import secrets
from collections.abc import Collection
from typing import Any

from tokenizers import pre_tokenizers

_BREAK = f"{secrets.randbelow(10**24):024d}"  # digits, which no template's filter changes
_LAST_WORD = re.compile(r".*[^\W\d_](?=[\W\d_])", re.DOTALL)
_PLACEHOLDERS = ("image_token", "video_token", "audio_token")  # that a processor looks for in the text


class Quoter:
    """Keeps markers in clients' text from becoming tokens. It teaches the processor's tokenizer to drop the break."""

    def __init__(self, processor: Any, chat_template: str) -> None:
        tokenizer = getattr(processor, "tokenizer", processor)
        added = tokenizer.added_tokens_decoder.values()
        self.special = {token.content for token in added if token.special}
        self.special |= {str(name) for field in _PLACEHOLDERS if (name := getattr(processor, field, None))}
        # Other added tokens are ordinary text, such as runs of spaces, unless they are the template's markup.
        markup = {token.content for token in added if token.content in chat_template and _is_a_tag(token.content)}
        self.markers = {marker for marker in self.special | markup if len(marker) > 1}
        self._lengths = sorted(set(map(len, self.markers)))
        self._beginnings = {marker[:length] for marker in self.markers for length in range(1, len(marker))}
        initials = "".join(re.escape(initial) for initial in {marker[0] for marker in self.markers})
        self._initial = re.compile(f"[{initials}]" if initials else "(?!)")
        backend, dropping = tokenizer.backend_tokenizer, pre_tokenizers.Split(_BREAK, "removed")
        earlier = backend.pre_tokenizer
        backend.pre_tokenizer = dropping if earlier is None else pre_tokenizers.Sequence([dropping, earlier])

    def quoted(self, value: Any, *, live: Collection[str] = ()) -> Any:
        """A string, or all those within JSON, with their markers broken. live: markers that keep their meaning."""
        if isinstance(value, dict):
            return {self.quoted(name): self.quoted(member, live=live) for name, member in value.items()}
        if isinstance(value, list):
            return [self.quoted(member, live=live) for member in value]
        if not isinstance(value, str):
            return value
        breaks = set()
        for start in (found.start() for found in self._initial.finditer(value)):
            if value[start : start + 2] in self._beginnings or 2 in self._lengths:
                spelled = {value[start : start + length] for length in self._lengths} & self.markers
                breaks |= {start + _place_to_break(marker) for marker in spelled if marker not in live}
        places = [0, *sorted(breaks), len(value)]
        return _BREAK.join(value[start:stop] for start, stop in itertools.pairwise(places))

    def quoted_text(self, text: str, *, live: Collection[str] = ()) -> str:
        """A message's text with its markers broken, even those that it could spell together with the next message."""
        text = self.quoted(text, live=live)
        end, longest = len(text.rstrip()), max(self._lengths, default=0)
        is_open = any(text[start:end] in self._beginnings for start in range(max(0, end - longest), end))
        return text[:end] + _BREAK + text[end:] if is_open else text


def _is_a_tag(token: str) -> bool:
    return re.fullmatch(r"\s*[<\[].*[^\W\d_].*[>\]]\s*", token) is not None


def _place_to_break(marker: str) -> int:
    word = _LAST_WORD.match(marker)
    return 1 if word is None else word.end()
