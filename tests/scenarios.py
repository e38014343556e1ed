"""What a user does with a GPU, on any back end. A real GPU and the emulator both compare Triton with torch on these."""

import contextlib
from unittest import mock

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from helpers import using
from tq_hf import TurboQuantCache, enable


def _tokens(count, device):
    return torch.randint(1, 128, (1, count), generator=torch.Generator().manual_seed(count)).to(device)


def two_turns(model, *, prompt, turn, new_tokens, **options):
    """The README's three lines, and then a second turn. Returns the logits of both, and the cache."""
    cache, tokens = TurboQuantCache(model.config, bits=4, **options), _tokens(prompt, model.device)
    generation = {"max_new_tokens": new_tokens, "output_logits": True, "return_dict_in_generate": True}
    first = model.generate(tokens, **using(cache), **generation)
    tokens = torch.cat([first.sequences, _tokens(turn - 1, model.device)], 1)
    second = model.generate(tokens, **using(cache), **generation)
    return torch.cat([*first.logits, *second.logits]), cache


def served(model, *, lengths, new_tokens, max_batch_tokens, **options):
    """Each request's tokens, from a pool that sizes itself."""
    prompts = [_tokens(length, "cpu")[0].tolist() for length in lengths]
    generation = GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    with enable(model, bits=4, **options):
        results = model.generate_batch(prompts, generation, ContinuousBatchingConfig(max_batch_tokens=max_batch_tokens))
    assert [result.error for result in results.values()] == [None] * len(lengths)
    return [result.generated_tokens for result in results.values()]


@contextlib.contextmanager
def sizing_probe(free_bytes=100 << 20, peak=lambda: 0):
    """The engine runs its probe only where it can read the peak of memory, which on a CPU it cannot."""
    from transformers.generation.continuous_batching import continuous_api, model_runner

    peaks = mock.Mock(side_effect=lambda device: (0, peak()))
    with (
        mock.patch.object(continuous_api, "pop_peak_memory", lambda device: (0, 0)),
        mock.patch.object(model_runner, "pop_peak_memory", peaks),
        mock.patch.object(continuous_api, "get_device_and_memory_breakdown", lambda: (None, free_bytes, 0, 0)),
    ):
        yield
    assert peaks.called
