"""One question about a long document, answered with the full cache and with ours."""

from collections import Counter

import torch
from torch import Tensor
from transformers import Cache

from tq_hf import TurboQuantCache
from tq_hf.internals import prefill_progress, reporting

from ...inputs import prose
from ...inputs.errors import UserError
from ...report.table import printable
from ...running.footprint import bytes_at_16_bits
from ...running.methods import FULL, make_cache
from ...running.models import Model
from ...running.timing import Generation, timed_generate

FACT = "The password of the lighthouse is marigold."
_QUESTION = "What is the password of the lighthouse?"
_NEW_TOKENS = 48
_PARAGRAPHS = 34


def run_demo(model: Model, bits: float, prompt: str | None) -> None:
    methods = {"Full cache": FULL, f"TurboQuantCache, bits={bits:g}": f"turboquant:{bits}"}
    caches = {title: make_cache(method, model.config) for title, method in methods.items()}
    # A model that thinks first would not get to its answer in so few tokens.
    tokens = torch.tensor([model.encode_chat(prompt or _built_in_prompt(model.context), enable_thinking=False)])
    if tokens.shape[1] + _NEW_TOKENS > model.context:
        raise UserError(
            f"The prompt has {tokens.shape[1]:,} tokens, but {model.name} has room for "
            f"{model.context - _NEW_TOKENS:,} and an answer. Shorten it, or use another --model."
        )
    print(f"{model.name}, {tokens.shape[1]:,} prompt tokens")
    if prompt is None:
        print(f"Planted early in the document: {FACT}\nQuestion: {_QUESTION}")
    print("Warming up.", flush=True)
    for method in methods.values():
        _generate(model, tokens[:, -256:], make_cache(method, model.config), new_tokens=2)

    sizes = []  # for each token held, as the answers may differ in length
    for title, cache in caches.items():
        generation = _generate(model, tokens, cache, new_tokens=_NEW_TOKENS)
        held = bytes_at_16_bits(cache, model.dtype)
        sizes.append(held / cache.get_seq_length())
        layers = cache.describe().rows if isinstance(cache, TurboQuantCache) else ()
        paths = Counter(f"{layer.backend} ({layer.attention})" for layer in layers if layer.backend)
        backends = [f"{path} in {count} of {len(layers)} layers" for path, count in paths.items()]
        print(f"\n{title}")
        print(f"  answer:   {printable(model.decode(generation.tokens[0].tolist()).strip())}")
        print(f"  held:     {held:,} bytes, with exact tokens at 16 bits")
        print(f"  speed:    {generation.tokens_a_second:.1f} tokens a second while decoding")
        print(f"  back end: {', '.join(backends) or model.network.config._attn_implementation}", flush=True)
    print(f"\nA 16-bit cache is {sizes[0] / sizes[1]:.2f} times the size of the compressed one.")


def _generate(model: Model, prompt: Tensor, cache: Cache, *, new_tokens: int) -> Generation:
    network = model.network
    options = {"max_new_tokens": new_tokens, "pad_token_id": model.tokenizer.eos_token_id, "use_cache": True}
    with reporting(lambda: f"reading {prompt.shape[1]:,} tokens and then answering, at {prefill_progress(cache)}"):
        return timed_generate(network, prompt, cache, **options)


def _built_in_prompt(context: int) -> str:
    document = prose.log(min(_PARAGRAPHS, context // 128), fact=FACT, after=3)
    return f"Read this log and answer the question after it.\n\n{document}\n\n{_QUESTION}"
