"""How far each method's next-token distributions are from the full cache's, on real text."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from tqdm import trange

from ...inputs.errors import UserError
from ...inputs.files import digest
from ...inputs.passages import spread_over, with_recall
from ...running.methods import FULL, checked_methods
from ...running.models import Model
from ...running.prefill import prefilled
from ...running.runs import Row, Run


@dataclass(frozen=True)
class Shape:
    passages: int
    prefill: int
    score: int
    batch_size: int
    chunk: int = 0  # prefill this many tokens at a time; 0 for all at once
    padding: int = 0  # masked tokens to the left of every passage


def run_fidelity(
    model: Model, methods: list[str], out: Path, texts: dict[str, str], shape: Shape, seed: int, *, recalls: bool
) -> Run:
    """The texts are by name. With `recalls`, the first also gives passages that end by repeating planted facts."""
    methods = checked_methods(methods, model.config)
    length = shape.prefill + shape.score + 1
    if length - 1 > model.context:
        raise UserError(f"--prefill plus --score is {length - 1} tokens, but the model's context is {model.context}.")
    by_text = {name: spread_over(model, text, count=shape.passages, length=length) for name, text in texts.items()}
    if recalls:
        chance, fillers = random.Random(seed), next(iter(by_text.values()))
        by_text["recall"] = [with_recall(model, filler, chance, repeated=shape.score + 1) for filler in fillers]
    passages = torch.tensor([passage for own in by_text.values() for passage in own])
    settings = model.identity | asdict(shape) | {"methods": methods, "seed": seed, "text": digest(passages.tolist())}
    names = list(by_text) if len(by_text) > 1 else []
    run = Run.start(out, "fidelity", settings | ({"texts": names} if names else {}), len(passages))

    def measure(batch: list[int], wanted: list[str]) -> Iterator[Row]:
        with_full = list(dict.fromkeys([FULL, *wanted]))
        for method, row, figures in measure_passages(model, with_full, passages[batch], shape, seed):
            task = {"task": names[batch[row] // shape.passages]} if names else {}
            yield {"method": method, "sample": f"{batch[row]:04}", **task, **figures}

    batches = [batch.tolist() for batch in torch.arange(len(passages)).split(shape.batch_size)]
    run.work(batches, lambda batch: [f"{nth:04}" for nth in batch], measure)
    return run


def measure_passages(
    model: Model, methods: list[str], passages: Tensor, shape: Shape, seed: int
) -> Iterator[tuple[str, int, Row]]:
    network, tokens = model.network, torch.nn.functional.pad(passages, (shape.padding, 0))
    filled = shape.padding + shape.prefill
    first, *chunks = tokens[:, :filled].split(shape.chunk or filled, 1)
    readings = {method: own for method, own, _ in prefilled(network, methods, seed, first, shape.padding)}
    for chunk, reading in itertools.product(chunks, readings.values()):
        reading.feed(chunk)

    # One token at a time: within a chunk, tokens would see each other exactly and hide most of the error.
    steps: dict[str, list[Tensor]] = {method: [] for method in methods}
    for at in trange(filled, filled + shape.score, desc="tokens", leave=False, mininterval=2):
        log_probs = {
            method: reading.feed(tokens[:, at : at + 1]).double().log_softmax(1) for method, reading in readings.items()
        }
        reference = log_probs[FULL]
        for method, own in log_probs.items():
            divergence = (reference.exp() * (reference - own)).sum(1)
            loss = -own.gather(1, tokens[:, at + 1, None].to(own.device))[:, 0]
            steps[method].append(torch.stack([divergence, own.argmax(1) == reference.argmax(1), loss]).cpu())
    for method, reading in readings.items():
        bits = reading.bits()
        for row, (divergences, agreements, losses) in enumerate(torch.stack(steps[method]).permute(2, 1, 0).tolist()):
            means = {"kl": fmean(divergences), "top1": fmean(agreements), "loss": fmean(losses)}
            yield method, row, means | {"bits": bits, "kl_by_token": [float(f"{one:.3g}") for one in divergences]}
