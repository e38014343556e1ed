"""`prefix_folder`: prefixes that outlive their process."""

import errno
import random
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

from helpers import FIXTURES, ask, child_environment, llama_config, relative_error, tiny_model, waves
from tq_hf import TurboQuantCache, enable
from tq_hf.host.versions import SUPPORTS_BATCHING
from tq_hf.identity.scopes import current_scope
from tq_hf.prefixes.disk import Folder
from tq_hf.prefixes.kept import KeptPrefixes

PROMPT = torch.randint(1, 128, (1, 720), generator=torch.Generator().manual_seed(0))


def reads(model, folder, prompt=PROMPT, **options):
    """As a new process would. It also checks the answer."""
    with enable(model, **{"bits": 8, "prefix_folder": folder} | options):
        read, output = ask(model, prompt)
    assert relative_error(torch.stack(output.logits), torch.stack(ask(model, prompt)[1].logits)) < 0.05
    return read


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_files_from_before_the_clock_was_set_back_do_not_crowd_out_new_ones(tmp_path, monkeypatch):
    model, now = tiny_model(), time.time_ns
    prompts = [(PROMPT + shift) % 127 + 1 for shift in range(5)]

    def read(prompt, **room):
        with enable(model, prefix_folder=tmp_path, **room):
            return ask(model, prompt)[0]

    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: now() + 10**16)
        read(prompts[0])
        room = {"prefix_folder_size": int(3.5 * size_of(tmp_path))}
        for prompt in prompts[1:3]:
            read(prompt, **room)
    assert [read(prompt, **room) for prompt in prompts[3:] * 2] == [720, 720, 1, 1]


def test_only_the_same_model_options_and_scope_find_a_prefix(tmp_path):
    model, folder = tiny_model(), tmp_path / "new" / "prefixes"
    assert [reads(model, folder) for _ in range(2)] == [720, 1]
    assert reads(model, folder, torch.cat([PROMPT[:, :300], PROMPT[:, :300]], 1)) == 600 - 256
    assert reads(tiny_model(seed=1), folder) == reads(model, folder, bits=7) == reads(model, folder, seed=1) == 720
    scope = current_scope.set("another client")
    assert reads(model, folder) == 720
    current_scope.reset(scope)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}


def flip(file, others):
    data = bytearray(file.read_bytes())
    data[-3] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "flipped": flip,
    "cut": lambda file, others: file.write_bytes(file.read_bytes()[:100]),
    "missing": lambda file, others: file.unlink(),
    "swapped": lambda file, others: shutil.copy(others[0], file),
    "foreign": lambda file, others: shutil.copy(FIXTURES / "cache-v6-weights.safetensors", file),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_a_miss_and_is_written_again(tmp_path, damage):
    model, whole = tiny_model(), tmp_path / "whole"
    reads(model, whole)
    found = []
    for name in sorted(file.name for file in whole.glob("*.tq-prefix")):
        folder = shutil.copytree(whole, tmp_path / name)
        DAMAGE[damage](folder / name, [file for file in whole.glob("*.tq-prefix") if file.name != name])
        found.append(reads(model, folder))
        assert reads(model, folder) == 1
    assert sorted(found) == [1, 80, 80, 208, 336, 464, 592, 720]  # the root, the label and the end, and each page


def test_a_full_disk_is_one_warning(tmp_path, monkeypatch):
    def full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    model = tiny_model()
    with (
        pytest.warns(UserWarning, match="No space left") as caught,
        enable(model, prefix_cache=1e8, prefix_folder=tmp_path),
    ):
        assert [ask(model, prompt)[0] for prompt in (PROMPT, PROMPT.flip(1), PROMPT)] == [720, 720, 1]
    assert len(caught) == 1
    assert size_of(tmp_path) == 0


def test_the_least_recently_used_go_and_other_files_stay(tmp_path):
    model, prompts = tiny_model(), [PROMPT, PROMPT.flip(1), PROMPT.roll(1)]
    reads(model, tmp_path)
    cap = int(2.5 * size_of(tmp_path))
    (tmp_path / "notes.txt").touch()
    found = []
    for number in (1, 0, 2, 0, 1):
        found.append(reads(model, tmp_path, prompts[number], prefix_folder_size=cap))
        assert size_of(tmp_path) <= cap
    assert found[:4] == [720, 1, 720, 1]
    assert found[4] > 1
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix_folder_size": "1GB"}, "needs a prefix_folder"),
        ({"prefix_folder": __file__}, "cannot be made: File exists"),
        ({"prefix_folder": ".", "prefix_folder_size": "large"}, "prefix_folder_size must be"),
    ],
)
def test_bad_options_are_refused_at_the_call(options, message):
    with pytest.raises(ValueError, match=message):
        enable(tiny_model(), **options)


def test_a_released_folder_is_still_found(tmp_path):
    kept = KeptPrefixes(0, Folder(shutil.copytree(FIXTURES / "prefixes-v1", tmp_path / "copy")))
    keys, values = waves(2, 1, 1, 270, 16)
    for prompt, known in ((np.arange(300), 270), (np.arange(300).clip(max=200), 128)):
        cache = TurboQuantCache(llama_config(16, heads=1), bits=8, window=8)
        assert kept.start_from(prompt, b"owner", cache).tokens == known
        assert 0 < relative_error(cache.layers[0].keys, keys[:, :, :known]) < 0.03
        assert 0 < relative_error(cache.layers[0].values, values[:, :, :known]) < 0.03


@pytest.mark.skipif(not SUPPORTS_BATCHING, reason="it needs the newer engine")
@pytest.mark.parametrize("options", [{}, {"skip_layers": [1]}, {"recipe": "paper"}], ids=str)
def test_a_new_batching_engine_finds_its_blocks(tmp_path, options):
    from engines import engine

    def served(model, scope=""):
        with engine(model, {"prefix_folder": tmp_path, "bits": 3} | options) as running:
            answers = running.answer(PROMPT[0].tolist(), prefix_scope=scope)
            assert running.cache.compute_free_capacity() == 1
            return running.tokens_read - 5, answers

    model = tiny_model()
    (cold, answer), warm = served(model), served(model)
    assert (cold, warm) == (720, (80, answer))
    for file in sorted(tmp_path.glob("*.tq-prefix"))[:3]:
        flip(file, ())
        assert served(model)[0] > 80
    assert served(model)[0] == 80
    assert served(model, scope="another client")[0] == served(tiny_model(seed=1))[0] == 720


@pytest.mark.skipif(not SUPPORTS_BATCHING, reason="it needs the newer engine")
def test_an_engine_that_shares_nothing_refuses_a_folder(tmp_path):
    from engines import engine

    with (
        pytest.raises(NotImplementedError, match="cannot use prefix_folder"),
        engine(tiny_model(), {"prefix_folder": tmp_path}, allow_block_sharing=False),
    ):
        pass


WORKER = """
import os, random, sys, torch
from helpers import ask, relative_error, tiny_model
from tq_hf import enable

model, chance = tiny_model(), random.Random(int(sys.argv[2]))
prompts = torch.randint(1, 128, (6, 1, 600), generator=torch.Generator().manual_seed(0))
expected = [ask(model, prompt)[1].logits[0] for prompt in prompts]
enable(model, bits=8, prefix_folder=sys.argv[1], prefix_folder_size="2MB")
while True:
    number = chance.randrange(6)
    read, output = ask(model, prompts[number])
    os.write(1, f"{read} {relative_error(output.logits[0], expected[number]) < 0.05}\\n".encode())
"""


@pytest.mark.slow
def test_two_processes_share_a_small_folder_while_one_is_killed_at_random(tmp_path):
    folder, log, chance = tmp_path / "prefixes", tmp_path / "log", random.Random(0)

    def started(seed):
        command, output = [sys.executable, "-c", WORKER, folder, str(seed)], log.open("a")
        with output:
            return subprocess.Popen(command, env=child_environment(), stdout=output, stderr=output)

    def watch(until):
        while not until():
            with FileLock(folder / "tq-prefix.lock"):  # so that no file is counted beside its replacement
                assert size_of(folder) <= 2e6
            time.sleep(0.01)

    steady = started(0)
    try:
        for seed in range(1, 5):
            with started(seed) as victim:
                try:
                    deadline = time.monotonic() + 12 + chance.random()
                    watch(lambda: time.monotonic() > deadline)  # noqa: B023
                    assert victim.poll() is steady.poll() is None
                finally:
                    victim.kill()
    finally:
        steady.kill()
        steady.wait()
    lines = [line.split() for line in log.read_text().splitlines() if not line.startswith("tq-hf:")]
    assert size_of(folder) <= 2e6
    assert {verdict for _, verdict in lines} == {"True"}
    assert {"1", "600"} <= {read for read, _ in lines}
