"""One question about a long document, answered with the full cache and with ours."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tq_hf import TurboQuantCache

from ...inputs import prose
from ...inputs.errors import UserError
from ...report.table import printable
from ...running.costs import STOCK, STOCK_IN_CHUNKS, Peak, Way, in_new_process, measured_answer
from ...running.footprint import bytes_at_16_bits
from ...running.methods import make_cache
from ...running.models import Model
from ...running.timing import timed_generate

FACT = "The password of the lighthouse is marigold."
_QUESTION = "What is the password of the lighthouse?"
_NEW_TOKENS = 48
_PARAGRAPHS = 34


class Answer(NamedTuple):
    tokens: list[int]
    peak: Peak
    first_token_seconds: float
    tokens_a_second: float
    held_bytes: int  # with exact tokens at 16 bits
    held_tokens: int
    backends: str
    logits: np.ndarray  # [tokens, vocabulary], along the full cache's answer


def run_demo(model: Model, bits: float, prompt: str | None) -> None:
    make_cache(f"turboquant:{bits}", model.config)  # bad bits fail before any wait
    # A model that thinks first would not get to its answer in so few tokens.
    tokens = model.encode_chat(prompt or _built_in_prompt(model.context))
    if len(tokens) + _NEW_TOKENS > model.context:
        raise UserError(
            f"The prompt has {len(tokens):,} tokens, but {model.name} has room for "
            f"{model.context - _NEW_TOKENS:,} and an answer. Shorten it, or use another --model."
        )
    print(f"{model.name}, {len(tokens):,} prompt tokens")
    if prompt is None:
        print(f"Planted early in the document: {FACT}\nQuestion: {_QUESTION}")
    print("Each answer comes from a new process, which first warms up.", flush=True)

    def shown(title: str, way: Way, reference: list[int] | None = None) -> Answer:
        answer = in_new_process(answer_of, model.name, tokens, way, reference)
        print(f"\n{title}")
        print(f"  answer:   {printable(model.decode(answer.tokens).strip())}")
        peak, rise = answer.peak.most_bytes / 1e6, answer.peak.rise_bytes / 1e6
        print(f"  peak:     {peak:,.0f} MB for the process, of which this prompt added {rise:,.0f} MB")
        print(f"  wait:     {answer.first_token_seconds:.1f} s for the first token")
        print(f"  speed:    {answer.tokens_a_second:.1f} tokens a second while decoding")
        print(f"  held:     {answer.held_bytes:,} bytes, with exact tokens at 16 bits")
        print(f"  back end: {answer.backends}", flush=True)
        return answer

    full = shown("Full cache", STOCK)
    shown("Full cache, with the prompt read in chunks", STOCK_IN_CHUNKS)
    ours = shown(f"TurboQuantCache, bits={bits:g}", Way(options={"bits": bits}), full.tokens)
    ratio = (full.held_bytes / full.held_tokens) / (ours.held_bytes / ours.held_tokens)
    print(f"\nA 16-bit cache is {ratio:.2f} times the size of the compressed one.")
    print(agreement_in_words(full.logits, ours.logits))


def agreement_in_words(full_logits: np.ndarray, our_logits: np.ndarray) -> str:
    full, ours = (torch.from_numpy(logits).log_softmax(1) for logits in (full_logits, our_logits))
    divergence = (full.exp() * (full - ours)).nan_to_num(0.0).sum(1).mean()
    same = int((full.argmax(1) == ours.argmax(1)).sum())
    return (
        f"Along the full cache's answer, both predict the same token at {same} of {len(full)} places. "
        f"The mean KL between their predictions is {divergence:.2g}."
    )


def answer_of(name: str, tokens: list[int], way: Way, reference: list[int] | None = None) -> Answer:
    """reference: the answer along which the logits are wanted, if not this one."""
    model, prompt = Model(name), torch.tensor([tokens])
    options = {"max_new_tokens": _NEW_TOKENS, "pad_token_id": model.tokenizer.eos_token_id, "use_cache": True}
    generation, peak = measured_answer(model.network, prompt, way, output_logits=True, **options)
    answer, cache, logits = generation.tokens[0].tolist(), generation.cache, generation.logits
    if reference is not None and answer != reference:
        logits = _logits_along(model.network, prompt, reference, options)
    layers = cache.describe().rows if isinstance(cache, TurboQuantCache) else ()
    paths = Counter(f"{layer.backend} ({layer.attention})" for layer in layers if layer.backend)
    backends = ", ".join(f"{path} in {count} of {len(layers)} layers" for path, count in paths.items())
    return Answer(
        tokens=answer,
        peak=peak,
        first_token_seconds=generation.prefill_seconds,
        tokens_a_second=generation.tokens_a_second,
        held_bytes=bytes_at_16_bits(cache, model.dtype),
        held_tokens=int(cache.get_seq_length()),
        backends=backends or model.network.config._attn_implementation,
        logits=torch.cat(logits).cpu().numpy(),
    )


def _logits_along(network: Any, prompt: Tensor, answer: list[int], options: dict[str, Any]) -> tuple[Tensor, ...]:
    def next_token(row: int, so_far: Tensor) -> list[int]:
        return [answer[len(so_far) - prompt.shape[1]]]

    forced = {"max_new_tokens": len(answer), "prefix_allowed_tokens_fn": next_token, "output_logits": True}
    return timed_generate(network, prompt, None, **options | forced).logits


def _built_in_prompt(context: int) -> str:
    document = prose.log(min(_PARAGRAPHS, context // 128), fact=FACT, after=3)
    return f"Read this log and answer the question after it.\n\n{document}\n\n{_QUESTION}"
