"""That the benchmark runs and measures the right things. No test here looks at a speed."""

import copy
import dataclasses
import json
from xml.etree import ElementTree

import pytest
import torch

from helpers import feed, filled, needs_triton, run_python
from tq_eval.bench.meters import interleaved, peak_bytes, require_close
from tq_eval.bench.prefixes import resident_documents
from tq_eval.bench.shapes import llama_8b, random_tokens, workload
from tq_hf.internals import SUPPORTS_BATCHING


@pytest.mark.slow
def test_the_benchmark_runs_without_any_extra(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["accelerate", "datasets", "faiss", "matplotlib", "lm_eval", "optimum", "rouge"]))
sys.modules["pydantic"] = None
from tq_eval.cli import main
main(["bench", "--quick", "--out", sys.argv[1]])
"""
    run_python("-c", script, tmp_path)
    results = {
        (row["case"], row["contender"]): row for row in json.loads((tmp_path / "bench.json").read_text())["results"]
    }
    assert set(results["layer step, 1 × 2,000", "ours, 2.5 bits"]["ratios"]) == {"DynamicCache", "best dense"}
    assert results["layer peak memory, 1 × 2,000", "ours, 4 bits"]["ratios"]["DynamicCache"] > 2
    assert len(ElementTree.parse(tmp_path / "bench.svg").findall("{*}path")) == len(results)
    assert set(results["a tiny model compiled, a token at 300", "ours, 4 bits"]["ratios"]) == {"StaticCache"}
    assert "logits off by" in results["a tiny model generate after a prefill, 1 × 300", "ours, 4 bits"]["note"]
    for case in ("first token", "rise of the process's peak"):
        ratios = results[f"a tiny model {case}, 1 × 4,500", "ours, 4 bits"]["ratios"]
        assert set(ratios) == {"DynamicCache", "DynamicCache in chunks"}
    assert set(results["chunk of 64 after 1,200, 21 heads of 96 on 3", "ours, 4 bits"]["ratios"]) == {"best dense"}
    assert set(results["token at 600, 4 heads on a latent of 64", "ours, 4 bits"]["ratios"]) == {"DynamicCache"}
    if SUPPORTS_BATCHING:
        pool = results["serving: a Llama-3.1-8B layer's pool, a request of 4,096", "ours, 4 bits"]
        assert pool["ratios"]["stock engine"] > 3


@pytest.mark.slow
@pytest.mark.skipif(not SUPPORTS_BATCHING, reason="needs the batching engine")
def test_the_documents_that_stay_cached_are_counted_in_both_engines():
    cpu = torch.device("cpu")
    work = dataclasses.replace(workload(cpu, quick=True), document_tokens=2000)
    stock, ours = (int(result.note.split()[0]) for result in resident_documents(work, cpu))
    assert stock == 8
    assert 3 * stock <= ours <= 4 * stock


@pytest.mark.slow
@needs_triton
def test_the_proxies_need_no_gpu(tmp_path):
    run_python("-m", "tq_eval", "bench", "--static", "--out", tmp_path)
    (path,) = tmp_path.glob("*.json")
    rows = json.loads(path.read_text())["kernels"]
    assert [(row["code"], row["bits"]) for row in rows] == [("sm_90", 4), ("sm_90", 3.5), ("sm_90", 2.5), ("sm_75", 4)]
    assert all(row["tensor_core_instructions"] for row in rows[:3])


def test_a_contender_that_runs_out_of_memory_leaves_the_others_their_rows():
    def too_large():
        raise torch.OutOfMemoryError

    results = interleaved("case", {"small": lambda: 2.0, "large": too_large}, rounds=3)
    assert (results["small"].median, results["small"].failed) == (2, False)
    assert (results["large"].note, results["large"].failed) == ("out of memory", True)


def test_the_peak_counts_what_is_held_and_what_is_passing_but_not_the_preparation():
    def ones(megabytes):
        return torch.ones(megabytes * 250_000, device="cuda" if torch.cuda.is_available() else "cpu")

    peak = peak_bytes(lambda: ones(50)[:1_000_000].clone(), lambda held: ones(6).sum())
    assert peak == pytest.approx(10e6, rel=0.05)


@pytest.mark.parametrize("wrong", [1.1, torch.nan])
def test_a_wrong_kernel_is_not_timed(wrong):
    with pytest.raises(AssertionError, match="will not be timed"):
        require_close("kernel", torch.full((4,), wrong), torch.ones(4), 0.02)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the figures are for the CPU's block sizes")
@pytest.mark.parametrize(("new_tokens", "dense_layers"), [(1, 0.05), (256, 0.25)])
def test_a_step_takes_little_memory_and_a_long_turn_no_dense_layer(new_tokens, dense_layers):
    """A matrix of attention weights for the chunk would be four dense layers."""
    _, keys, values = random_tokens(llama_8b(1), (1, 16384))
    chunk, query = torch.randn(2, 1, 8, new_tokens, 128), torch.randn(1, 32, new_tokens, 128)
    mask, cache = torch.zeros(new_tokens, 16384 + new_tokens), filled(keys, values)
    feed(copy.deepcopy(cache), *chunk, query, mask)  # loads the kernels
    peak = peak_bytes(lambda: cache, lambda cache: feed(cache, *chunk, query, mask))
    assert peak < dense_layers * 2 * keys.nbytes
