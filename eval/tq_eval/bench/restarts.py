"""What a prefix folder gains after a restart, and what it costs."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig

from tq_hf import TurboQuantCache, enable
from tq_hf.internals import SUPPORTS_BATCHING, Folder, Found, KeptPrefixes

from .meters import Result, interleaved, seconds
from .serving import engine
from .shapes import COLD, Workload

Asker = Callable[[list[int]], Any]  # it returns with a prompt's first token


@contextlib.contextmanager
def _generating(network: Any, tokens: int, **options: Any) -> Iterator[Asker]:
    with enable(network, prefix_cache=10**9, **options):
        yield lambda prompt: network.generate(torch.tensor([prompt], device=network.device), max_new_tokens=1)


@contextlib.contextmanager
def _serving(network: Any, tokens: int, **options: Any) -> Iterator[Asker]:
    with engine(network, 4, 2 * tokens, shares=True, **options) as manager:

        def ask(prompt: list[int]) -> None:
            manager.add_request(prompt, max_new_tokens=1)
            manager.get_result(timeout=3600)

        manager.start()
        yield ask
        if manager.setup.folder is not None:
            manager.setup.folder.flush()


def first_tokens(work: Workload, network: Any) -> Iterator[Result]:
    """A restart is a new handle or engine. The files are still in the system's own cache."""
    modes = {"generate": _generating} | ({"served": _serving} if SUPPORTS_BATCHING else {})
    for mode, started in modes.items():
        with tempfile.TemporaryDirectory() as folder:
            prompt: list[int] = []

            def timed(*, is_new: bool, started: Any = started, prompt: list[int] = prompt, **options: Any) -> float:
                if is_new:
                    prompt[:] = torch.randint(network.config.vocab_size, (work.document_tokens,)).tolist()
                with started(network, work.document_tokens, **options) as ask:
                    return seconds(lambda: ask(prompt))

            timers = {
                COLD: functools.partial(timed, is_new=True),
                "cold, writing to a folder": functools.partial(timed, is_new=True, prefix_folder=folder),
                "after a restart": functools.partial(timed, is_new=False, prefix_folder=folder),
            }
            case = f"first token, {work.model_name}, a prompt of {work.document_tokens:,}, {mode}"
            yield from interleaved(case, timers, work.model_rounds).values()


def look_up(work: Workload) -> Iterator[Result]:
    """Time a look-up of prefixes that are one small layer, so that finding them is most of the time."""
    config = LlamaConfig(hidden_size=16, num_attention_heads=1, num_hidden_layers=1)
    cache, chance = TurboQuantCache(config, backend="torch"), np.random.default_rng(0)
    cache.update(*torch.randn(2, 1, 1, 200, 16), 0)
    prompts = chance.integers(50_000, size=(work.kept_prefixes, work.document_tokens))
    with tempfile.TemporaryDirectory() as path:
        kept = KeptPrefixes(0, folder := Folder(path))
        for prompt in prompts:
            kept.keep(prompt[:200], b"", cache, Found())
        folder.flush()

        def timed(prompt: np.ndarray) -> float:
            empty = TurboQuantCache(config, backend="torch")
            return seconds(lambda: KeptPrefixes(0, Folder(path)).start_from(prompt, b"", empty))

        timers = {"a hit": lambda: timed(chance.choice(prompts)), "a miss": lambda: timed(chance.choice(prompts) + 1)}
        yield from interleaved(f"opening a folder of {len(prompts):,} prefixes, and one look-up", timers, 15).values()
