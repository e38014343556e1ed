"""Driving the batching engine a forward at a time, on the test's own thread."""

import contextlib

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from tq_hf import enable


def prompt(length, seed=0):
    return torch.randint(1, 128, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


class Engine:
    def __init__(self, manager):
        manager.warmup()
        self.manager, self.processor, self.results, self.tokens_read = manager, manager.batch_processor, {}, 0
        self.cache, self.scheduler = self.processor.cache, self.processor.scheduler

    def step(self):
        """Whether there was anything to do."""
        is_busy = self.processor.prepare_next_batch()
        if is_busy:
            self.tokens_read += self.processor.inputs_and_outputs.total_seqlen_q
            self.manager._generation_step()
            self.processor.update_batch()
        while not (outputs := self.manager.output_router.output_queue).empty():
            result = outputs.get()
            self.results[result.request_id] = result
        return is_busy

    def answer(self, *prompts, new_tokens=6, **options):
        """Each prompt's tokens, or its error."""
        names = [self.manager.add_request(prompt, max_new_tokens=new_tokens, **options) for prompt in prompts]
        self.tokens_read = 0
        while self.step():
            pass
        return [self.results[name].error or self.results[name].generated_tokens for name in names]


@contextlib.contextmanager
def engine(model, options=None, generation=None, **batching):
    generation = GenerationConfig(**{"do_sample": False, "eos_token_id": -1} | (generation or {}))
    batching = ContinuousBatchingConfig(**{"num_blocks": 64, "max_batch_tokens": 2048} | batching)
    with enable(model, **options or {}):
        yield Engine(model.init_continuous_batching(generation, batching))
