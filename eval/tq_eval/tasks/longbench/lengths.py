"""How long LongBench's prompts are, with no tokenizer, and for LongBench-E with no download."""

from collections.abc import Sequence

from .data import Records, checked_tasks, spread
from .scores import TASKS

# Records under 4,000 words, under 8,000, and longer. The other tasks have 100 of each.
_BUCKET_COUNTS = {"qasper": (100, 100, 24), "multifieldqa_en": (67, 70, 13), "multi_news": (100, 100, 94)}
_BUCKET_WORDS = (2_500, 6_000, 11_000)  # assumed
# With SmolLM3's tokenizer, which has Llama 3's vocabulary, on 177 records of plain LongBench.
_TOKENS_A_WORD, _TOKENS_A_WORD_OF_CODE, _LETTERS_A_TOKEN = 1.4, 2.6, 4.4
ASSUMPTION = (
    f"LongBench-E's three buckets hold prompts of {', '.join(f'{words:,}' for words in _BUCKET_WORDS)} words, at "
    f"{_TOKENS_A_WORD} tokens a word, or {_TOKENS_A_WORD_OF_CODE} in code. With --data, their letters are counted."
)


def lengths_of(records: Records) -> dict[str, list[int]]:
    """The records' lengths in tokens, by task."""
    return {
        task: [round(len(record["prompt"]) / _LETTERS_A_TOKEN) for record in listed]
        for task, listed in records.by_task.items()
    }


def typical_lengths(tasks: Sequence[str] | None, limit: int | None) -> dict[str, list[int]]:
    lengths = {}
    for task in checked_tasks(tasks):
        tokens_a_word = _TOKENS_A_WORD_OF_CODE if TASKS[task].category == "Code" else _TOKENS_A_WORD
        buckets = zip(_BUCKET_WORDS, _BUCKET_COUNTS.get(task, (100, 100, 100)), strict=True)
        lengths[task] = spread([round(words * tokens_a_word) for words, count in buckets for _ in range(count)], limit)
    return lengths
