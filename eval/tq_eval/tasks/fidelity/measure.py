"""How far each method's next-token distributions are from the full cache's, on real text."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import fmean

import torch
from torch import Tensor
from tqdm import trange

from ...inputs.errors import UserError
from ...inputs.files import digest
from ...inputs.passages import spread_over, with_recall
from ...running.experiment import Experiment
from ...running.methods import FULL
from ...running.models import Model
from ...running.prefill import prefilled_at_once
from ...running.runs import Row, Run
from ...running.sizing import sized
from ...running.together import feed_together


@dataclass(frozen=True)
class Shape:
    passages: int
    prefill: int
    score: int
    batch_size: int
    chunk: int = 0  # prefill this many tokens at a time; 0 for all at once
    padding: int = 0  # masked tokens to the left of every passage


def run_fidelity(experiment: Experiment, texts: dict[str, str], shape: Shape, *, recalls: bool) -> Run:
    """The texts are by name. With `recalls`, the first also gives passages that end by repeating planted facts."""
    model, seed = experiment.model, experiment.seed
    length = shape.prefill + shape.score + 1
    if length - 1 > model.context:
        raise UserError(f"--prefill plus --score is {length - 1} tokens, but the model's context is {model.context}.")
    by_text = {name: spread_over(model, text, count=shape.passages, length=length) for name, text in texts.items()}
    if recalls:
        chance, fillers = random.Random(seed), next(iter(by_text.values()))
        by_text["recall"] = [with_recall(model, filler, chance, repeated=shape.score + 1) for filler in fillers]
    passages = torch.tensor(list(itertools.chain(*by_text.values())))
    settings = asdict(shape) | {"text": digest(passages.tolist())}
    names = list(by_text) if len(by_text) > 1 else []
    run = experiment.for_task("fidelity").start(
        "fidelity", settings | ({"texts": names} if names else {}), len(passages)
    )

    def measure(batch: list[int], wanted: list[str]) -> Iterator[Row]:
        with_full = list(dict.fromkeys([FULL, *wanted]))
        for method, row, figures in measure_passages(model, with_full, passages[batch], shape, seed, experiment.ratio):
            task = {"task": names[batch[row] // shape.passages]} if names else {}
            yield {"method": method, "sample": f"{batch[row]:04}", **task, **figures}

    batches = [batch.tolist() for batch in torch.arange(len(passages)).split(shape.batch_size)]
    run.work(batches, lambda batch: [f"{nth:04}" for nth in batch], measure)
    return run


def measure_passages(
    model: Model, methods: list[str], passages: Tensor, shape: Shape, seed: int, ratio: float | None = None
) -> Iterator[tuple[str, int, Row]]:
    network, tokens = model.network, torch.nn.functional.pad(passages, (shape.padding, 0))
    filled = shape.padding + shape.prefill
    first, *chunks = tokens[:, :filled].split(shape.chunk or filled, 1)
    names = {method: sized(method, network, filled, ratio) for method in methods}
    readings = prefilled_at_once(network, names, seed, first, shape.padding).readings
    for chunk, reading in itertools.product(chunks, readings.values()):
        reading.feed(chunk)
    sizes = {method: reading.size() if ratio else {} for method, reading in readings.items()}

    # One token at a time: within a chunk, tokens would see each other exactly and hide most of the error.
    steps: dict[str, list[Tensor]] = {method: [] for method in methods}
    for at in trange(filled, filled + shape.score, desc="tokens", leave=False, mininterval=2):
        logits = feed_together(readings, dict.fromkeys(methods, tokens[:, at : at + 1]))
        reference = logits[FULL].double().log_softmax(1)
        for method in methods:
            log_probs = logits[method].double().log_softmax(1)
            divergence = (reference.exp() * (reference - log_probs)).sum(1)
            loss = -log_probs.gather(1, tokens[:, at + 1, None].to(log_probs.device))[:, 0]
            steps[method].append(torch.stack([divergence, log_probs.argmax(1) == reference.argmax(1), loss]).cpu())
    for method, reading in readings.items():
        size = {"bits": reading.bits(), **sizes[method]}
        for row, (divergences, agreements, losses) in enumerate(torch.stack(steps[method]).permute(2, 1, 0).tolist()):
            means = {"kl": fmean(divergences), "top1": fmean(agreements), "loss": fmean(losses)}
            yield method, row, means | size | {"kl_by_token": [float(f"{one:.3g}") for one in divergences]}
