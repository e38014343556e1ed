"""Needle in a haystack, by KVCache-Factory's protocol, and a harder form with several keys and values."""

import hashlib
import itertools
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...inputs import downloads, paper, prose
from ...inputs.errors import UserError
from ...inputs.files import File, digest, files_in, read_text
from ...running.answering import Stopping, answers
from ...running.experiment import Experiment
from ...running.models import Model
from ...running.runs import Row, Run
from ...running.schedule import Work, across_grid

LENGTHS = range(4000, 104_001, 10_000)
DEPTHS = (0, 11, 22, 33, 44, 56, 67, 78, 89, 100)
ANSWER = "eat a sandwich and sit in Dolores Park on a sunny day."
_NEEDLE = f"\nThe best thing to do in San Francisco is {ANSWER}\n"
_QUESTION = "The best thing to do in San Francisco is: "
_MARKER = "<|im_start|>"
_PROMPT = (
    " This is a very long story book: <book> {context} </book>.\n"
    " Based on the content of the book, Question: {question}\nAnswer:"
)
_RESERVE = 200  # tokens of a length that are left for the question and the answer
NEW_TOKENS, _NUMBER_TOKENS = 30, 8
_COLOURS = ("red", "green", "blue", "black", "white", "yellow", "purple", "silver", "golden", "brown")
_ANIMALS = ("fox", "owl", "whale", "tiger", "horse", "spider", "eagle", "rabbit", "snake", "wolf")


@dataclass(frozen=True)
class Grid:
    lengths: Sequence[int] | None = None
    depths: Sequence[float] | None = None
    needles: int | None = None  # None for the paper's one sentence

    def within(self, context: int) -> tuple[list[int], list[float]]:
        """The lengths and the depths."""
        lengths = sorted({min(length, context) for length in self.lengths or LENGTHS})
        return lengths, sorted(map(float, self.depths or DEPTHS))


@dataclass(frozen=True)
class Hunt:
    needles: list[tuple[float, str]]  # depth in percent, and text
    question: str
    lead: str = ""  # the answer's first words, given to the model
    value: str | None = None

    def score(self, response: str) -> float:
        if self.value is not None:
            return float(re.findall(r"\d+", response)[:1] == [self.value])
        wanted = set(ANSWER.lower().split())
        return len(wanted & set(response.lower().split())) / len(wanted)


def read_haystack(source: str | None) -> str:
    if source == "builtin":
        return prose.log(1500)
    files: Sequence[File]
    if source is None:
        files = downloads.essays()
    elif not Path(source).is_dir():
        files = [Path(source)]
    elif not (files := list(files_in(Path(source), ".txt").values())):
        raise UserError(f"{source} holds no .txt files.")
    return "".join(map(read_text, files))


def make_hunt(needles: int | None, depth: float, rng: random.Random) -> Hunt:
    """The needle that is asked for lies at `depth`, and any others at random."""
    if needles is None:
        return Hunt([(depth, _NEEDLE)], _QUESTION)
    keys = [" ".join(key) for key in rng.sample(list(itertools.product(_COLOURS, _ANIMALS)), needles)]
    values = rng.sample(range(100_000, 1_000_000), needles)
    depths = [depth, *(rng.uniform(0, 100) for _ in keys[1:])]
    texts = [f"\nThe secret number of the {key} is {value}.\n" for key, value in zip(keys, values, strict=True)]
    question, lead = f"What is the secret number of the {keys[0]}?", f" The secret number of the {keys[0]} is"
    return Hunt(list(zip(depths, texts, strict=True)), question, lead, str(values[0]))


def build_prompt(model: Model, haystack: list[int], length: int, hunt: Hunt) -> list[int]:
    needles = [(depth, model.encode(text, special=False)) for depth, text in hunt.needles]
    kept = length - _RESERVE - sum(len(tokens) for _, tokens in needles)
    if kept < 0:
        raise UserError(f"{len(needles)} needles do not fit in {length} tokens. Raise --lengths, or lower --needles.")
    context = list(itertools.islice(itertools.cycle(haystack), kept))
    periods = {model.encode(text, special=False)[-1] for text in (".", "end.")}  # SentencePiece has two
    for depth, tokens in sorted(needles, reverse=True):  # from the end, so that earlier places stay where they are
        at = int(kept * depth / 100)
        while 0 < at < kept and context[at - 1] not in periods:
            at -= 1
        context[at:at] = tokens
    text = _PROMPT.format(context=model.decode(context), question=hunt.question)
    # The marker is ordinary text to Llama. Where it opens a chat turn, the model would end that turn and not answer.
    if not hunt.lead and _MARKER in model.tokenizer.get_added_vocab():
        return model.encode_chat(text.lstrip())
    return model.encode(_MARKER + text + hunt.lead)


def start_needle(experiment: Experiment, haystack: str, grid: Grid) -> tuple[Run, Work]:
    task = "needle" if grid.needles is None else "multi-needle"
    experiment = experiment.for_task(task)
    model, seed = experiment.model, experiment.seed
    lengths, depths = grid.within(model.context - model.thinking_tokens)
    tokens = model.encode(haystack[: 20 * lengths[-1]], special=False)[: lengths[-1]]  # no text has 20 letters a token

    def hunt_at(length: int, depth: float) -> Hunt:
        return make_hunt(grid.needles, depth, random.Random(f"{seed} {length} {depth}"))

    def name(cell: tuple[int, float]) -> str:
        return "{:07}/{:08.4f}".format(*cell)

    def measure(cell: tuple[int, float], wanted: list[str]) -> Iterator[Row]:
        hunt = hunt_at(*cell)
        prompt = build_prompt(model, tokens, cell[0], hunt)
        stopping = Stopping(
            most=NEW_TOKENS if hunt.value is None else _NUMBER_TOKENS,
            tokens=model.tokenizer_ends | {model.newline},
            at_once=not hunt.lead,
        )
        for answer in answers(experiment, wanted, prompt, stopping):
            is_cut_off = answer.is_cut_off and hunt.score(answer.text) < 1 and not hunt.lead
            found = {"response": answer.text.strip(), "score": hunt.score(answer.text), "cut_off": is_cut_off}
            place = {"sample": name(cell), "length": cell[0], "depth": cell[1]}
            yield {"method": answer.method, **place, **found, **answer.size}

    build_prompt(model, tokens, lengths[0], hunt_at(lengths[0], depths[0]))  # refuses needles that do not fit
    settings = {"haystack": digest(tokens), "lengths": lengths, "depths": depths, "needles": grid.needles}
    settings["essays"] = hashlib.sha256(haystack.encode()).hexdigest() == paper.ESSAYS_SHA256
    run = experiment.start(task, settings, len(lengths) * len(depths))
    return run, run.steps(across_grid(lengths, depths), lambda cell: [name(cell)], measure)
