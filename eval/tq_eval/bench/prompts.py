"""A long prompt as a user pays for it: the process's peak, and the wait for the first token."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

import torch

from ..running.costs import STOCK, STOCK_IN_CHUNKS, Peak, Way, in_new_process, measured_answer
from .meters import Result
from .model import build
from .shapes import CHUNKED, DYNAMIC, Workload, label, ours

_WAYS = {DYNAMIC: STOCK, CHUNKED: STOCK_IN_CHUNKS, ours(4): Way(options={"bits": 4})}


def long_prompt(work: Workload, device: torch.device, *, with_stock_chunks: bool = True) -> Iterator[Result]:
    ways = {name: way for name, way in _WAYS.items() if with_stock_chunks or name != CHUNKED}
    costs: dict[str, list[tuple[float, Peak]]] = defaultdict(list)
    for _ in range(work.process_rounds):
        for name, way in ways.items():
            costs[name].append(in_new_process(_cost, work, device, way))
    size = label((1, work.prompt_tokens))
    for name, rounds in costs.items():
        yield Result.of_seconds(f"{work.model_name} first token, {size}", name, [seconds for seconds, _ in rounds])
    for name, rounds in costs.items():
        rises, most = [peak.rise_bytes for _, peak in rounds], statistics.median(peak.most_bytes for _, peak in rounds)
        case, note = f"{work.model_name} rise of the process's peak, {size}", f"to {most / 1e6:,.0f} MB"
        yield Result(case, name, "bytes", max(1, statistics.median(rises)), min(rises), max(rises), note=note)


def _cost(work: Workload, device: torch.device, way: Way) -> tuple[float, Peak]:
    torch.manual_seed(0)
    prompt = torch.randint(1, work.model.vocab_size, (1, work.prompt_tokens))
    generation, peak = measured_answer(build(work, device), prompt, way, max_new_tokens=2)
    return generation.prefill_seconds, peak
