"""LongBench-E's tasks (Bai et al., arXiv:2308.14508), and scores that equal its official scorer's."""

import difflib
import math
import re
import string
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ...inputs.errors import UserError
from ...inputs.files import Fields, files_in, read_records

BUCKETS = ("0-4k", "4-8k", "8k+")
Record = dict[str, Any]


def _words(text: str) -> Counter[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return Counter(re.sub(r"\b(a|an|the)\b", " ", bare).split())


def _f1(prediction: str, gold: str, record: Record) -> float:
    predicted, wanted = _words(prediction), _words(gold)
    shared = (predicted & wanted).total()
    return 2 * shared / (predicted.total() + wanted.total()) if shared else 0.0


def _rouge_l(prediction: str, gold: str, record: Record) -> float:
    from rouge import Rouge

    try:
        return float(Rouge(["rouge-l"]).get_scores(prediction, gold)[0]["rouge-l"]["f"])
    except (ValueError, RecursionError):  # an empty text, or a sentence of a thousand words: officially 0
        return 0.0


def _class(prediction: str, gold: str, record: Record) -> float:
    named = [name for name in record["all_classes"] if name in prediction and (name == gold or name not in gold)]
    return 1 / len(named) if gold in named else 0.0


def _count(prediction: str, gold: str, record: Record) -> float:
    numbers = re.findall(r"\d+", prediction)
    return numbers.count(gold) / len(numbers) if numbers else 0.0


def _retrieval(prediction: str, gold: str, record: Record) -> float:
    return _count(prediction, re.findall(r"Paragraph (\d+)", gold)[0], record)


def _similarity(prediction: str, gold: str, record: Record) -> float:
    """difflib's ratio. Scorers that have python-Levenshtein installed give 1 to 3 points more."""
    lines = (line for line in prediction.lstrip("\n").split("\n") if not re.search(r"`|#|//", line))
    return round(100 * difflib.SequenceMatcher(None, next(lines, ""), gold).ratio()) / 100


class Task(NamedTuple):
    category: str
    metric: Callable[[str, str, Record], float]
    new_tokens: int

    @property
    def is_chat(self) -> bool:
        return self.category not in ("Few-shot", "Code")


TASKS = {
    "qasper": Task("SingleQA", _f1, 128),
    "multifieldqa_en": Task("SingleQA", _f1, 64),
    "hotpotqa": Task("MultiQA", _f1, 32),
    "2wikimqa": Task("MultiQA", _f1, 32),
    "gov_report": Task("Summarization", _rouge_l, 512),
    "multi_news": Task("Summarization", _rouge_l, 512),
    "trec": Task("Few-shot", _class, 64),
    "triviaqa": Task("Few-shot", _f1, 32),
    "samsum": Task("Few-shot", _rouge_l, 128),
    "passage_count": Task("Synthetic", _count, 32),
    "passage_retrieval_en": Task("Synthetic", _retrieval, 32),
    "lcc": Task("Code", _similarity, 64),
    "repobench-p": Task("Code", _similarity, 64),
}
TEXT = ("a string", lambda value: isinstance(value, str))


def _strings(value: Any, pattern: str = "") -> bool:
    return (
        bool(value)
        and isinstance(value, list)
        and all(isinstance(one, str) and re.search(pattern, one) for one in value)
    )


def _is_length(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def gold_fields(task: str) -> Fields:
    """What scoring needs of a record or a prediction."""
    strings = ("a non-empty list of strings", _strings)
    fields: dict[str, Any] = {"answers": strings, "length": ("a number of 0 or more", _is_length)}
    if task == "trec":
        fields["all_classes"] = strings
    if task == "passage_retrieval_en":
        fields["answers"] = ('a list like ["Paragraph 7"]', lambda value: _strings(value, r"Paragraph \d"))
    return fields


def score_row(task: str, prediction: str, record: Record) -> float:
    if TASKS[task].category == "Few-shot":
        prediction = prediction.lstrip("\n").split("\n")[0]
    return max(TASKS[task].metric(prediction, gold, record) for gold in record["answers"])


def score_files(path: Path) -> dict[str, dict[str, Any]]:
    """100 × the mean score of each task, overall and by length; None for an empty bucket."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder.")
    files = files_in(path, ".jsonl") if path.is_dir() else {path.stem.lower(): path}
    if not files:
        raise UserError(f"{path} holds no <task>.jsonl files.")
    predictions = {}
    for name, file in files.items():
        task = name.removesuffix("_e")
        if task not in TASKS:
            raise UserError(f"{file} is not named after a LongBench-E task: {', '.join(TASKS)}.")
        if task in predictions:
            raise UserError(f"{path} holds both {task}.jsonl and {task}_e.jsonl. Score them one at a time.")
        predictions[task] = list(read_records(file, {"pred": TEXT, **gold_fields(task)}))
    return {task: _averages(task, predictions[task]) for task in TASKS if task in predictions}


def _averages(task: str, records: list[Record]) -> dict[str, Any]:
    def percent(scores: list[float]) -> float | None:
        return round(100 * fmean(scores), 2) if scores else None

    buckets: dict[str, list[float]] = {bucket: [] for bucket in BUCKETS}
    for record in records:
        bucket = BUCKETS[(record["length"] >= 4000) + (record["length"] >= 8000)]
        buckets[bucket].append(score_row(task, record["pred"], record))
    overall = percent([score for scores in buckets.values() for score in scores])
    return {"overall": overall, "buckets": {bucket: percent(scores) for bucket, scores in buckets.items()}}
