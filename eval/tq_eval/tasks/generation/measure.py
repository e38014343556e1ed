"""Errors that build on each other. Unlike in one exact prefill, each block's keys come from compressed earlier ones."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch

from ...inputs.errors import UserError
from ...inputs.files import digest
from ...inputs.passages import spread_over
from ...running.answering import Continuation, Stopping, continue_greedily
from ...running.experiment import Experiment
from ...running.methods import FULL, make_cache
from ...running.prefill import Prefilled
from ...running.reading import Reading
from ...running.runs import Row, Run
from ...running.sizing import sized


@dataclass(frozen=True)
class Shape:
    passages: int
    prefill: int
    block: int
    max_new_tokens: int
    instruction: str


def run_generation(experiment: Experiment, text: str, shape: Shape) -> Run:
    experiment = experiment.for_task("generation")
    model = experiment.model
    passages = spread_over(model, text, count=shape.passages, length=shape.prefill)
    prompts = [model.encode_chat(f"{model.decode(passage)}\n\n{shape.instruction}") for passage in passages]
    if (longest := max(map(len, prompts)) + shape.max_new_tokens) > model.context:
        raise UserError(
            f"A prompt and its answer may take {longest} tokens, but the model's context is {model.context}."
        )
    run = experiment.start("generation", asdict(shape) | {"text": digest(prompts)}, shape.passages)

    def measure(number: int, wanted: list[str]) -> Iterator[Row]:
        with_full = list(dict.fromkeys([FULL, *wanted]))
        for method, figures in _measure_prompt(experiment, with_full, prompts[number], shape):
            yield {"method": method, "sample": f"{number:04}", **figures}

    run.work(range(shape.passages), lambda number: [f"{number:04}"], measure)
    return run


def _measure_prompt(
    experiment: Experiment, methods: list[str], prompt: list[int], shape: Shape
) -> Iterator[tuple[str, Row]]:
    """The first method is the full cache."""
    model, ratio, readings = experiment.model, experiment.ratio, {}
    for method in methods:
        name = sized(method, model.network, len(prompt), ratio)
        readings[method] = Reading(model.network, make_cache(name, model.config, experiment.seed), name=name)
    sums, latest = dict.fromkeys(methods, 0.0), {}
    for block in torch.tensor([prompt]).split(shape.block, 1):
        for method, reading in readings.items():
            log_probs = reading.read(block, scored=block.shape[1])[0].double().log_softmax(1)
            if method == FULL:
                reference = log_probs
            sums[method] += float((reference.exp() * (reference - log_probs)).sum())
            latest[method] = log_probs[-1:]
    sizes = {method: reading.size() if ratio else {} for method, reading in readings.items()}
    answers = {method: Continuation(model, Stopping(shape.max_new_tokens, model.end_tokens)) for method in methods}
    continue_greedily(Prefilled(readings, latest), answers)
    for method, answer in answers.items():
        pairs = enumerate(zip(answer.tokens, answers[FULL].tokens, strict=False))
        departure = next((place for place, (token, exact) in pairs if token != exact), None)
        figures = {"kl": sums[method] / len(prompt), "departure": departure, "tokens": len(answer.tokens)}
        figures |= {"unfinished": int(answer.is_cut_off), "bits": readings[method].bits(), **sizes[method]}
        yield method, figures | {"response": model.decode(answer.tokens)}
