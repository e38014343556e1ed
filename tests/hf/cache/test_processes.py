"""Forks, spawned workers, read-only installs and tensor parallelism. Each runs in processes of its own."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from families import tiny_family
from helpers import ROOT, child_environment, run_python
from tq_hf import enable
from tq_kernels.once import once

FORK = """
import multiprocessing, sys, torch, helpers, tq_hf

def use(_=None):
    torch.manual_seed(0)
    cache, index = helpers.filled(*torch.randn(2, 1, 2, 600, 64)), tq_hf.VectorIndex(64)
    index.add(vectors := torch.randn(2000, 64))
    return round(float(helpers.feed(cache, *torch.randn(2, 1, 2, 1, 64)).sum()), 4), int(index.search(vectors[7], 1)[1])

torch.set_num_threads(int(sys.argv[1]))
expected = use()
with multiprocessing.get_context("fork").Pool(2, torch.set_num_threads, [1]) as pool:
    print(pool.map_async(use, range(2)).get(120) == [expected] * 2)
"""


@pytest.mark.parametrize("threads", [1, 2])
def test_a_cache_and_an_index_work_after_a_fork(threads):
    assert run_python("-c", FORK, threads).strip() == "True"


def test_a_child_works_when_another_library_started_numbas_threads_in_the_parent():
    script = """
import os, signal, numba, numpy

numba.njit(parallel=True)(lambda numbers: numbers.sum())(numpy.ones(1000))
if not (child := os.fork()):
    import torch, tq_hf

    signal.alarm(100)
    torch.set_num_threads(1)  # torch's own threads would hang too
    torch.get_num_threads = lambda: 2
    index = tq_hf.VectorIndex(64)
    index.add(torch.eye(64).repeat(30, 1))
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""
    assert run_python("-c", script).strip() == "0"


def test_threads_that_ask_together_get_one_and_the_same_thing():
    built = once(lambda name: (time.sleep(0.05), object())[1])
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(built, "aaaa"))) == 1


@pytest.mark.slow
def test_a_processs_first_calls_may_come_from_four_threads():
    script = """
import numpy, torch, helpers
from concurrent.futures import ThreadPoolExecutor

def use(tokens):
    return helpers.feed(helpers.filled(*tokens[:2]), *tokens[:, :, :, :1]).sum().item()

prompts = torch.randn(4, 3, 1, 2, 600, 64)
with ThreadPoolExecutor(4) as pool:
    print(numpy.allclose(list(pool.map(use, prompts)), list(map(use, prompts)), atol=0.5))
"""
    assert run_python("-c", script).strip() == "True"


@pytest.mark.slow
def test_an_enabled_gemma_2_runs_in_another_process(tmp_path):
    model = tiny_family("gemma2")
    enable(model)
    torch.save(model, tmp_path / "model")
    script = (
        "import sys, torch; print(torch.load(sys.argv[1], weights_only=False).generate(torch.tensor([[5]])).numel())"
    )
    assert run_python("-c", script, tmp_path / "model").strip() == "21"


@pytest.mark.slow
def test_spawned_workers_each_get_their_own_prefix(tmp_path):
    script = """
import torch, torch.multiprocessing, helpers, tq_hf

def branch(rank, cache, index, barrier):
    index.add(torch.ones(1, 8))
    assert len(index) == 4
    new = torch.full((1, 2, 10, 64), rank + 1.0)
    helpers.feed(cache, new, new)
    barrier.wait(120)
    assert torch.equal(cache.layers[0].keys[:, :, 301:], new)

if __name__ == "__main__":
    cache = helpers.filled(*torch.randn(2, 1, 2, 300, 64))
    helpers.feed(cache, *torch.randn(2, 1, 2, 1, 64))
    before = cache.layers[0].keys
    index, barrier = tq_hf.VectorIndex(8), torch.multiprocessing.get_context("spawn").Barrier(2)
    index.add(torch.randn(3, 8))
    torch.multiprocessing.spawn(branch, (cache, index, barrier), nprocs=2)
    helpers.feed(cache, *torch.randn(2, 1, 2, 1, 64))
    print(torch.equal(cache.layers[0].keys[:, :, :301], before))
"""
    (tmp_path / "script.py").write_text(script)
    assert run_python(tmp_path / "script.py").strip() == "True"


@pytest.mark.slow
def test_two_tensor_parallel_ranks_agree_with_one_and_keep_their_own_files(tmp_path):
    script = """
import os, sys, torch, helpers, pytest, tq_hf, transformers

def logits(model):
    cache, tokens = tq_hf.TurboQuantCache(model.config, bits=8), torch.arange(303)[None] * 7 % 128
    with torch.no_grad():
        model(tokens[:, :300], **helpers.using(cache))
        return model(tokens[:, 300:], **helpers.using(cache)).logits, cache

folder, rank = sys.argv[1], int(os.environ["RANK"])
whole = helpers.tiny_model()
expected, _ = logits(whole)
whole.save_pretrained(f"{folder}/model{rank}")
model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/model{rank}", tp_plan="auto")
actual, cache = logits(model)
assert (cache.layers[0].store.heads, helpers.packed_tokens(cache)) == (1, 128)
assert helpers.relative_error(actual, expected) < 0.01
cache.save(f"{folder}/{rank}")
torch.distributed.barrier()
assert tq_hf.TurboQuantCache.load(f"{folder}/{rank}", model.config).get_seq_length() == 303
with pytest.raises(ValueError, match=f"tensor-parallel rank {1 - rank} of 2"):
    tq_hf.TurboQuantCache.load(f"{folder}/{1 - rank}", model.config)
print("agreed")
"""
    (tmp_path / "script.py").write_text(script)
    launch = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    assert run_python(*launch, tmp_path / "script.py", tmp_path).count("agreed") == 2


@pytest.fixture
def in_a_copy(tmp_path):
    """Runs the smallest kernel from a copy of the package, and returns its output and what was said."""
    shutil.copytree(
        ROOT / "kernels" / "tq_kernels", tmp_path / "tq_kernels", ignore=shutil.ignore_patterns("__pycache__")
    )
    script = """
import torch
from tq_kernels.format import Codec, Segment
from tq_kernels.numba_backend.backend import NumbaBackend
from tq_kernels.pool import Strips

strips = Strips(torch.zeros(1, 16, dtype=torch.int16), torch.ones(1, 1, 128, dtype=torch.bfloat16), None)
print(float(NumbaBackend().unpack(strips, Codec((Segment(2, 1, curve=1),), 2, False), torch.zeros(1, 2))[0, 0, 0]))
"""

    def run(**variables):
        environment = child_environment() | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": ""} | variables
        done = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
        )
        return float(done.stdout), done.stderr

    return run


@pytest.mark.slow
def test_a_kernel_is_compiled_again_when_any_source_file_changes_or_its_own_is_damaged(in_a_copy, tmp_path):
    def written():
        return {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.nb[ic]")}

    level, kept = in_a_copy()[0], written()
    assert (level, bool(kept)) == (-0.3125, True)
    assert (in_a_copy()[0], written()) == (level, kept)
    index, *_, code = sorted(tmp_path.rglob("*.nb[ic]"), key=lambda file: (file.suffix == ".nbc", file.name))
    index.write_bytes(b"")
    code.write_bytes(code.read_bytes()[:100])
    assert in_a_copy()[0] == level
    helper = tmp_path / "tq_kernels" / "numba_backend" / "simd.py"
    helper.write_text(helper.read_text().replace('self.call("fmuladd", left, right, addend)', "addend"))
    assert in_a_copy()[0] != level


def test_with_nowhere_to_write_the_kernels_run_and_say_how_to_keep_them(in_a_copy, tmp_path):
    """Files in place of the folders, since permissions do not bind root."""
    (tmp_path / "tq_kernels" / "numba_backend" / "__pycache__").touch()
    (tmp_path / "home").touch()
    level, said = in_a_copy(HOME=str(tmp_path / "home"), XDG_CACHE_HOME=str(tmp_path / "home"))
    assert (level, said.count("set NUMBA_CACHE_DIR")) == (-0.3125, 1)
