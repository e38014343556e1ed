import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from tq_hf import TurboQuantCache
from tq_hf.host.versions import CACHE_KEYWORD

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
TRITON = pytest.param("triton", marks=needs_triton)


def llama_config(dim=64, layers=1, heads=2, group=2, **fields):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 128, "max_position_embeddings": 4096}
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0, "initializer_range": 0.1}
    return LlamaConfig(
        head_dim=dim,
        num_hidden_layers=layers,
        num_key_value_heads=heads,
        num_attention_heads=heads * group,
        **(sizes | tokens | fields),
    )


def tiny_model(config=None, seed=0, **options):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config or llama_config(layers=2), **options).eval()


def digit_tokenizer():
    core = Tokenizer(WordLevel({str(token): token for token in range(128)}))
    core.pre_tokenizer = Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core)


def using(cache):
    return {CACHE_KEYWORD: cache}


def relative_error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def feed(cache, keys, values, query=None, mask=None, layer=0):
    """One step of one layer, as a model runs it."""
    query = torch.randn_like(keys[:, :, -1:]) if query is None else query
    return scaled_dot_product_attention(query, *cache.update(keys, values, layer), mask, enable_gqa=True)


def filled(keys, values, **options):
    cache = TurboQuantCache(llama_config(keys.shape[3], heads=keys.shape[1]), **options)
    feed(cache, keys, values)
    return cache


def packed_tokens(cache):
    return max(layer.packed or 0 for layer in cache.describe().rows)


def exact_attention(query, keys, values, mask=None, scale=None):
    mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
    return scaled_dot_product_attention(
        query.double(), keys.double(), values.double(), mask, scale=scale, enable_gqa=True
    )


@contextlib.contextmanager
def cudnn_allowances():
    """For each SDPA call on plain tensors, whether a GPU could have given it to cuDNN. It starts out allowed."""
    allowances = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "scaled_dot_product" in str(func) and type(args[1]) is torch.Tensor:
                allowances.append(torch.backends.cuda.cudnn_sdp_enabled())
            return func(*args, **(kwargs or {}))

    torch.backends.cuda.enable_cudnn_sdp(True)
    with Watching():
        yield allowances


def child_environment():
    """For a child process that sees this checkout, and Triton's compiler in place of its interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [
        environment.get("PYTHONPATH"),
        *(str(ROOT / folder) for folder in (".", "kernels", "eval", "tests", "tools")),
    ]
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "OMP_NUM_THREADS": "1"}


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def waves(*shape):
    """Noise-like values that depend on no random generator, for comparison with stored files."""
    index = torch.arange(torch.Size(shape).numel())
    return ((index * index * 7919 + index * 104729) % 10007 / 5003.5 - 1).view(shape)


@contextlib.contextmanager
def counting_reads(model):
    """The tokens of each forward. A hook would do, but prefix_cache trusts no model that has one."""
    reads, embed, table = [], torch.nn.functional.embedding, model.get_input_embeddings()

    def counting(tokens, weight, *args, **kwargs):
        if weight is table.weight:
            reads.append(tokens.shape[1])
        return embed(tokens, weight, *args, **kwargs)

    with mock.patch.object(torch.nn.functional, "embedding", counting):
        yield reads


def ask(model, prompt, **options):
    """How many tokens were read for the first new one, in however many chunks, and the output."""
    with counting_reads(model) as reads:
        output = model.generate(prompt, max_new_tokens=4, output_logits=True, return_dict_in_generate=True, **options)
    return sum(without_trials(reads)[:-3]), output


def without_trials(reads):
    """Some models first read eight tokens whole and in halves, to show whether a prompt can be cut."""
    return without_trials(reads[3:]) if reads[:3] == [8, 4, 4] else reads
