"""`tq-eval fit`, against arithmetic and against what torch really allocates."""

import re

import pytest
import torch
from transformers import AutoConfig

from helpers import llama_config, tiny_model
from tq_eval.bench.meters import peak_bytes
from tq_eval.bench.shapes import llama_8b
from tq_eval.running.costs import STOCK, STOCK_IN_CHUNKS, Way
from tq_eval.tasks.fit.measure import Forecast
from tq_hf import enable


def longest_contexts(cli, folder, memory):
    table = cli("fit", "--model", folder, "--memory", memory, "--device", "cuda", "--dtype", "bfloat16")
    rows = re.findall(r"^(Dynamic\w+(?:, in chunks)?|enable\(.*\)) +(?:all )?([\d,]+)", table, re.MULTILINE)
    return {title: int(tokens.replace(",", "")) for title, tokens in rows}


def test_more_memory_and_fewer_bits_hold_more_of_llamas_context(cli, tmp_path):
    llama_8b().save_pretrained(tmp_path)
    contexts = longest_contexts(cli, tmp_path, "24GB")
    assert list(contexts.values()) == sorted(set(contexts.values()))
    assert 10_000 < contexts["DynamicCache"] < (24e9 - 16e9) / 131_072  # the weights, and a token's keys and values
    assert contexts["enable(model, bits=4)"] > 4 * contexts["DynamicCache"]
    assert set(longest_contexts(cli, tmp_path, "8GB").values()) == {0}
    assert set(longest_contexts(cli, tmp_path, "1TB").values()) == {1 << 18}


@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_next", "deepseek_v3", "gemma3"])
def test_other_kinds_of_model_are_forecast(cli, tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    assert longest_contexts(cli, tmp_path, "2TB")["enable(model, bits=4)"] > 4000


def test_a_bad_size_is_refused(refusal, model_folder):
    assert "--memory must be a number of bytes" in refusal("fit", "--model", model_folder, "--memory", "lots")


def test_the_forecast_with_no_options_is_for_the_default_bits():
    forecast = Forecast(llama_config(), torch.float32, "cpu")
    assert forecast.peak_bytes(Way(options={}), 4000) == forecast.peak_bytes(Way(options={"bits": 4}), 4000)


@pytest.mark.parametrize("way", [STOCK, STOCK_IN_CHUNKS, Way(options={"bits": 4})], ids=str)
def test_the_forecast_covers_what_a_prompt_allocates(way):
    model = tiny_model(llama_config(layers=4, intermediate_size=1024, max_position_embeddings=8192))
    forecast, prompt = Forecast(model.config, torch.float32, "cpu"), torch.randint(1, 128, (1, 4000))
    predicted = forecast.peak_bytes(way, 4002) - forecast.peak_bytes(way, 1)
    options = {"max_new_tokens": 2} | ({"prefill_chunk_size": forecast.chunk} if way.is_chunked else {})
    if way.options is not None:
        enable(model, **way.options)
    model.generate(prompt[:, :1200], **options)  # it loads the kernels
    allocated = peak_bytes(lambda: None, lambda _: model.generate(prompt, **options))
    assert allocated < predicted < 2.2 * allocated
