"""Grammars over a model's tokens, with llguidance."""

import functools
from typing import Any

import llguidance.hf
from llguidance import LLMatcher, LLTokenizer


def end_tokens(generation_config: Any, tokenizer: Any) -> list[int]:
    """The tokenizer's own serves where the model names none."""
    given = generation_config.eos_token_id
    given = tokenizer.eos_token_id if given is None else given
    return [] if given is None else [given] if isinstance(given, int) else list(given)


class Matchers:
    def __init__(self, tokenizer: Any, generation_config: Any) -> None:
        self.tokenizer, self.end_tokens = tokenizer, end_tokens(generation_config, tokenizer)

    @functools.cached_property
    def _tokens(self) -> LLTokenizer:
        """The vocabulary as the grammar library needs it, which takes a second or two to build."""
        if not self.end_tokens:
            raise ValueError("the model has no token that ends an answer")
        return llguidance.hf.from_tokenizer(self.tokenizer, eos_token=self.end_tokens)

    def spelling(self, marker: str) -> str | None:
        """How a grammar writes this marker, which may be a token that no text stands for."""
        token = self.tokenizer.get_added_vocab().get(marker)
        return f"<[{token}]>" if token is not None and self._tokens.is_special_token(token) else None

    def of(self, grammar: str) -> LLMatcher:
        """A matcher for this grammar. It raises ValueError for one that cannot be enforced."""
        matcher = LLMatcher(self._tokens, LLMatcher.grammar_from_lark(grammar), log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error().splitlines()[0])
        return matcher
