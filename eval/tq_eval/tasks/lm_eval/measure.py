"""Tasks of lm-evaluation-harness. It builds the prompts and scores the answers, and the model runs here."""

import contextlib
import itertools
import numbers
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from lm_eval import __version__ as harness_version
from lm_eval.tasks import TaskManager
from transformers import AutoTokenizer

from ...inputs.errors import UserError, first_line
from ...inputs.files import digest
from ...running.experiment import Experiment
from ...running.models import Model
from ...running.runs import Row, Run
from .requests import Asker, require_supported

_NOT_THIS_LENGTH = -1  # RULER's score under every length but the document's


@dataclass(frozen=True)
class Selection:
    tasks: list[str]
    lengths: list[int] | None
    limit: int | None
    chat: bool


class Document(NamedTuple):
    group: str  # the task's name, with the length if it has one
    task: Any
    requests: list[Any]


def run_harness(experiment: Experiment, selection: Selection, include_path: Path | None) -> Run:
    experiment = experiment.for_task("lm-eval")
    model, seed = experiment.model, experiment.seed
    if max(selection.lengths or [0]) > model.context:
        raise UserError(
            f"--lengths goes to {max(selection.lengths or [0])}, but the model's context is {model.context}."
        )
    if selection.chat and not model.tokenizer.chat_template:
        raise UserError(f"{model.name} has no chat template. Leave out --chat.")
    documents = dict(_documents(model, selection, include_path, seed))
    prompts = digest([[repr(request.args) for request in document.requests] for document in documents.values()])
    run = experiment.start(
        "lm-eval", asdict(selection) | {"prompts": prompts, "harness": harness_version}, len(documents)
    )
    asker = Asker(model, seed, ratio=experiment.ratio)

    def measure(sample: str, wanted: list[str]) -> Iterator[Row]:
        document = documents[sample]
        by_request = [asker.responses(request, wanted) for request in document.requests]
        for method in wanted:
            responses = [by_method[method] for by_method in by_request]
            metrics = _metrics(document, [response.value for response in responses])
            found = {"metric": next(iter(metrics)), "score": next(iter(metrics.values())), "metrics": metrics}
            held = responses[0].size | {"packed": any(response.read_compressed for response in responses)}
            text = " ".join(str(response.value) for response in responses)
            yield {"method": method, "sample": sample, "task": document.group, "response": text, **found, **held}

    run.work(list(documents), lambda sample: [sample], measure)
    return run


def _documents(
    model: Model, selection: Selection, include_path: Path | None, seed: int
) -> Iterator[tuple[str, Document]]:
    if include_path is not None and not include_path.is_dir():
        raise UserError(f"{include_path}: no such folder.")
    metadata: dict[str, Any] = {"tokenizer": model.name}
    if selection.lengths:
        metadata["max_seq_lengths"] = selection.lengths
    manager = TaskManager(include_path=include_path, metadata=metadata)
    if unknown := [name for name in selection.tasks if name not in manager.all_tasks]:
        raise UserError(f"The harness has no task {unknown[0]!r}. `lm-eval ls tasks` lists them.")
    for name in selection.tasks:
        random.seed(seed)  # tasks that generate their data draw on the global generators
        np.random.seed(seed)
        try:
            with _tokenizers_loaded_as_asked(model):
                tasks = manager.load(name)["tasks"]
        except Exception as error:  # data sets, task files and their own code fail in every way
            raise UserError(f"Cannot load the task {name}: {first_line(error)}") from None
        for task_name, task in tasks.items():
            yield from _documents_of(task_name, task, model, selection, seed)


def _tokenizers_loaded_as_asked(model: Model) -> contextlib.AbstractContextManager[Any]:
    """RULER's and BABILong's tasks load the tokenizer themselves, and would run any code that comes with it."""
    load = AutoTokenizer.from_pretrained

    def load_as_asked(name: Any, *args: Any, **options: Any) -> Any:
        revision = {"revision": model.revision} if name == model.name else {}
        return load(name, *args, **revision | options | {"trust_remote_code": model.trust_remote_code})

    return mock.patch.object(AutoTokenizer, "from_pretrained", load_as_asked)


def _documents_of(
    name: str, task: Any, model: Model, selection: Selection, seed: int
) -> Iterator[tuple[str, Document]]:
    if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
        raise UserError(f"The task {name} runs the model's code or needs images, which tq-eval does not do.")
    by_group: dict[str, list[int]] = {}
    for number, fields in enumerate(task.eval_docs):
        by_group.setdefault(f"{name}@{fields['max_length']}" if "max_length" in fields else name, []).append(number)
    groups = {number: group for group, numbers in by_group.items() for number in numbers[: selection.limit]}
    task.set_fewshot_seed(seed)
    task.build_all_requests(
        samples=sorted(groups),
        apply_chat_template=selection.chat,
        fewshot_as_multiturn=selection.chat,
        chat_template=model.chat if selection.chat else None,
    )
    for request in task.instances:
        require_supported(name, request)
    by_document = itertools.groupby(task.instances, lambda request: request.doc_id)
    for number, (_, requests) in zip(sorted(groups), by_document, strict=True):
        yield f"{groups[number]}/{number:06}", Document(groups[number], task, list(requests))


def _metrics(document: Document, values: list[Any]) -> dict[str, float]:
    """The metrics that are a number for one document, in the task's order.

    A log-likelihood is taken by word or byte.
    """
    for request, value in zip(document.requests, values, strict=True):
        request.resps, request.filtered_resps = [value], {}
    metrics = {}
    for own_filter in document.task._filters:
        own_filter.apply(document.requests)
        filtered = [request.filtered_resps[own_filter.name] for request in document.requests]
        for name, value in document.task.process_results(document.requests[0].doc, filtered).items():
            if name in ("word_perplexity", "byte_perplexity", "bits_per_byte"):
                name, value = f"log-likelihood a {'word' if name.startswith('word') else 'byte'}", value[0] / value[1]
            elif name == "perplexity":
                name = "log-likelihood"
            if isinstance(value, numbers.Real | np.bool_) and not (name.isdigit() and value == _NOT_THIS_LENGTH):
                metrics[name if own_filter.name == "none" else f"{name}, {own_filter.name}"] = float(value)
    if not metrics:
        raise UserError(
            f"The task {document.group} has no metric for a single document, so it cannot be compared here."
        )
    return metrics
