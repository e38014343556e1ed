"""Errors that build on each other. Unlike in one exact prefill, each block's keys come from compressed earlier ones."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from ...inputs.errors import UserError
from ...inputs.files import digest
from ...inputs.passages import spread_over
from ...running.answering import Stopping, continue_greedily
from ...running.methods import FULL, checked_methods, make_cache
from ...running.models import Model
from ...running.reading import Reading
from ...running.runs import Row, Run


@dataclass(frozen=True)
class Shape:
    passages: int
    prefill: int
    block: int
    max_new_tokens: int
    instruction: str


def run_generation(model: Model, methods: list[str], out: Path, text: str, shape: Shape, seed: int) -> Run:
    methods = checked_methods(methods, model.config)
    passages = spread_over(model, text, count=shape.passages, length=shape.prefill)
    prompts = [model.encode_chat(f"{model.decode(passage)}\n\n{shape.instruction}") for passage in passages]
    if (longest := max(map(len, prompts)) + shape.max_new_tokens) > model.context:
        raise UserError(
            f"A prompt and its answer may take {longest} tokens, but the model's context is {model.context}."
        )
    settings = model.identity | asdict(shape) | {"methods": methods, "seed": seed, "text": digest(prompts)}
    run = Run.start(out, "generation", settings, shape.passages)

    def measure(number: int, wanted: list[str]) -> Iterator[Row]:
        for method, figures in _measure_prompt(
            model, list(dict.fromkeys([FULL, *wanted])), prompts[number], shape, seed
        ):
            yield {"method": method, "sample": f"{number:04}", **figures}

    run.work(range(shape.passages), lambda number: [f"{number:04}"], measure)
    return run


def _measure_prompt(
    model: Model, methods: list[str], prompt: list[int], shape: Shape, seed: int
) -> Iterator[tuple[str, Row]]:
    """The first method is the full cache."""
    readings = {method: Reading(model.network, make_cache(method, model.config, seed)) for method in methods}
    sums, latest = dict.fromkeys(methods, 0.0), {}
    for block in torch.tensor([prompt]).split(shape.block, 1):
        for method, reading in readings.items():
            log_probs = reading.read(block, scored=block.shape[1])[0].double().log_softmax(1)
            if method == FULL:
                reference = log_probs
            sums[method] += float((reference.exp() * (reference - log_probs)).sum())
            latest[method] = log_probs[-1:]
    stopping, answers = Stopping(most=shape.max_new_tokens, tokens=model.end_tokens), {}
    for method, reading in readings.items():
        answer = answers[method] = continue_greedily(model, latest[method], reading, stopping)
        differing = (place for place, pair in enumerate(zip(answer, answers[FULL], strict=False)) if pair[0] != pair[1])
        figures = {"kl": sums[method] / len(prompt), "departure": next(differing, None), "tokens": len(answer)}
        figures |= {"unfinished": int(answer[-1] not in stopping.tokens), "bits": reading.bits()}
        yield method, figures | {"response": model.decode(answer)}
