"""Serving prompts that repeat a prefix, beside the stock engine with its own sharing on."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tq_hf.internals import held_bytes

from .meters import Result, interleaved
from .serving import engine
from .shapes import STOCK, Workload, narrow_llama_8b, ours

_BITS = {STOCK: None, ours(4): 4}
_QUESTION, _ANSWER, _USERS = 40, 16, 8
_ROOM_FOR = 8  # documents, in the stock engine


def _ask(manager: Any, prompts: list[list[int]], new_tokens: int) -> tuple[float, list[int]]:
    """The seconds until every prompt has its first token, and one of the answers."""
    start = time.perf_counter()
    manager.add_requests(prompts, max_new_tokens=new_tokens, record_timestamps=True)
    results = [manager.get_result(timeout=3600) for _ in prompts]
    return max(result.timestamps[0] for result in results) - start, results[0].generated_tokens


def first_tokens(work: Workload, network: Any) -> Iterator[Result]:
    """One user's chat about a document, and then eight more users of it at once. The engines take turns."""

    def text(count: int) -> list[int]:
        return torch.randint(network.config.vocab_size, (count,)).tolist()

    document = text(work.document_tokens)
    room = 2 * work.document_tokens + _USERS * 512
    with engine(network, None, room, shares=True) as stock, engine(network, 4, room, shares=True) as compressed:
        managers = dict(zip(_BITS, (stock, compressed), strict=True))
        chats = {name: list(document) for name in managers}

        def turn(name: str) -> float:
            chats[name] += text(_QUESTION)
            seconds, answer = _ask(managers[name], [chats[name]], _ANSWER)
            chats[name] += answer
            return seconds

        def users(name: str) -> float:
            return _ask(managers[name], [document + text(_QUESTION) for _ in range(_USERS)], 1)[0]

        for manager in managers.values():
            manager.start()
        case = f"first token, {work.model_name}, a document of {work.document_tokens:,}"
        stages = (("first turn", turn, 1), ("a later turn", turn, work.later_turns), (f"{_USERS} more users", users, 3))
        for stage, run, rounds in stages:
            timers = {name: functools.partial(run, name) for name in managers}
            yield from interleaved(f"{case}, {stage}", timers, rounds).values()


def _documents_held(manager: Any, documents: list[list[int]]) -> int:
    """Documents are added one at a time, and all are asked about again, until the engine has lost a part of one."""
    cache = manager.batch_processor.cache
    search = cache.search_prefix_match
    reused: list[int] = []  # tokens, for each request

    def noting_search(request_id: str, prompt: list[int]) -> int:
        reused.append(search(request_id, prompt))
        return reused[-1]

    cache.search_prefix_match = noting_search
    for held, new_document in enumerate(documents):
        _ask(manager, [new_document], 2)
        for document in documents[: held + 1]:
            _ask(manager, [document], 2)
            if reused[-1] == 0 or reused[-1] < max(reused):
                return held
    return len(documents)


def resident_documents(work: Workload, device: torch.device) -> Iterator[Result]:
    with device:
        network = AutoModelForCausalLM.from_config(narrow_llama_8b(1), dtype=torch.bfloat16).eval()
    tokens = work.document_tokens
    documents = torch.randint(network.config.vocab_size, (5 * _ROOM_FOR, tokens)).tolist()
    for name, bits in _BITS.items():
        with engine(network, bits, _ROOM_FOR * tokens, shares=True) as manager:
            manager.start()
            held = _documents_held(manager, documents)
            nbytes = held_bytes(manager.batch_processor.cache)
        case = f"a resident document of {tokens:,}, in a Llama-3.1-8B layer's pool"
        yield Result.of_bytes(case, name, nbytes / max(1, held), f"{held} documents in {nbytes / 1e6:.0f} MB")
