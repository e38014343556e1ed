"""Saved caches. The files in tests/fixtures must open in every later release."""

import json
import os
import stat

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tq_hf.files.container
from helpers import FIXTURES, feed, filled, llama_config, relative_error, run_python, tiny_model, using, waves
from tq_hf import Profile, TurboQuantCache, VectorIndex
from tq_hf.cache.storing import FORMAT
from tq_hf.profiles import profile
from tq_hf.vectors import index


@pytest.fixture
def saved(tmp_path):
    filled(*torch.randn(2, 2, 2, 300, 64)).save(tmp_path / "cache")
    return tmp_path / "cache"


def test_another_process_continues_with_the_same_logits(tmp_path):
    model, tokens = tiny_model(), torch.arange(460)[None] * 7 % 128
    cache = TurboQuantCache(model.config, bits=3.5, seed=3)
    with torch.no_grad():
        model(tokens[:, :300], **using(cache))
        cache.save(tmp_path / "cache")
        expected = torch.cat([model(part, **using(cache)).logits for part in tokens[:, 300:].split(20, 1)], 1)
    script = """
import sys, torch, helpers, tq_hf, tq_hf.pages.codebooks
tq_hf.pages.codebooks.build_tables = None  # everything random must come from the file
model, tokens = helpers.tiny_model(), torch.arange(460)[None] * 7 % 128
cache = tq_hf.TurboQuantCache.load(sys.argv[1], model.config)
with torch.no_grad():
    logits = [model(part, **helpers.using(cache)).logits for part in tokens[:, 300:].split(20, 1)]
torch.save(torch.cat(logits, 1), sys.argv[2])
"""
    run_python("-c", script, tmp_path / "cache", tmp_path / "logits")
    assert relative_error(torch.load(tmp_path / "logits"), expected) < 1e-4


@pytest.mark.parametrize("recipe", ["adaptive", "paper", "paper-prod"])
@pytest.mark.parametrize("length", [0, 50, 300])
def test_a_loaded_cache_goes_on_as_the_saved_one_does(tmp_path, recipe, length):
    keys, values, queries = torch.randn(3, 2, 2, length + 200, 64, dtype=torch.bfloat16)
    cache = TurboQuantCache(llama_config(), recipe=recipe)
    if length:
        feed(cache, keys[:, :, :length], values[:, :, :length], queries[:, :, :length])
    cache.save(tmp_path / "cache")
    loaded = TurboQuantCache.load(tmp_path / "cache", llama_config())
    for one in (cache, loaded):
        feed(one, keys[:, :, length:], values[:, :, length:], queries[:, :, length:])
    assert torch.equal(loaded.layers[0].keys, cache.layers[0].keys)
    assert torch.equal(loaded.layers[0].values, cache.layers[0].values)


@pytest.mark.parametrize("name", ["v1-adaptive", "v1-paper-prod", "v2-adaptive"])
def test_released_files_open(name):
    cache = TurboQuantCache.load(FIXTURES / f"cache-{name}.safetensors", llama_config(16, layers=2, heads=1))
    keys, values = waves(2, 1, 1, 140, 16)
    assert cache.get_seq_length() == 140
    assert 0 < relative_error(cache.layers[0].keys, keys) < 0.08
    assert 0 < relative_error(cache.layers[0].values, values) < 0.08
    assert torch.equal(cache.layers[1].values, values.half())
    feed(cache, keys, values)
    assert relative_error(cache.layers[0].keys, keys.repeat(1, 1, 2, 1)) < 0.08


def rewrite(path, change, kind=FORMAT):
    """With a checksum that is right for the change, unless `kind` is None."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors, header = {name: tensor.clone() for name, tensor in load_file(path).items()}, json.loads(metadata["header"])
    change(tensors, header, metadata)
    metadata["header"] = json.dumps(header)
    if kind is not None:
        metadata["sha256"] = kind.checksum(metadata, tensors)
    save_file(tensors, path.with_suffix(".new"), metadata)
    path.with_suffix(".new").replace(path)


DAMAGE = {
    "newer than 7. Upgrade": lambda tensors, header, metadata: metadata.update(version="8"),
    "not a tq-hf cache file": lambda tensors, header, metadata: metadata.update(format="pt"),
    "0.page_table is .* the other fields call for": lambda tensors, header, _: header["layers"]["0"].update(
        packed=4096
    ),
    "0.tail is": lambda tensors, header, _: header["layers"]["0"].update(recent=9999),
    "not a permutation": lambda tensors, *_: tensors["layers.0.order"].fill_(999),
    "sink_positions contradicts": lambda tensors, *_: tensors["layers.0.sink_positions"].fill_(5000),
    "contradicts its levels": lambda tensors, *_: tensors["codecs.0.levels"].mul_(2),
    "missing or malformed": lambda tensors, *_: tensors.pop("layers.0.stretch"),
    "max_cache_len must be": lambda tensors, header, _: header["options"].update(max_cache_len=1 << 28),
    "0's packed must be": lambda tensors, header, _: header["layers"]["0"].update(packed=1 << 40),
    "huge or not finite": lambda tensors, *_: tensors["codecs.0.rotation"].mul_(1e30),
    "0's oldest must be": lambda tensors, header, _: header["layers"]["0"].update(oldest=128),
    "segment's width must be": lambda tensors, header, _: header["codecs"][0][0].__setitem__(5, True),
    "that is invalid": lambda tensors, header, _: header["codecs"][0][0].__setitem__(6, 1),
    "names a page that is not there": lambda tensors, *_: tensors["layers.0.page_table"].fill_(99),
}
UNSIGNED_DAMAGE = {
    "a byte": lambda tensors, *_: tensors["layers.0.pages"].view(-1)[0].add_(1),
    "the version": lambda tensors, header, metadata: metadata.update(version="3"),
    "a size": lambda tensors, header, _: header["options"].update(max_cache_len=1 << 28),
    "a dtype": lambda tensors, *_: tensors.update({"layers.0.tail": tensors["layers.0.tail"].view(torch.bfloat16)}),
}


@pytest.mark.parametrize("damage", UNSIGNED_DAMAGE)
def test_the_checksum_covers_every_field_and_is_compared_first(saved, damage):
    rewrite(saved, UNSIGNED_DAMAGE[damage], kind=None)
    with pytest.raises(ValueError, match="checksum"):
        TurboQuantCache.load(saved, llama_config(layers=2))


@pytest.mark.parametrize("value", [3e38, 2.0, torch.nan])
def test_an_absurd_profile_is_refused_and_does_not_hang(tmp_path, value):
    Profile.load(FIXTURES / "profile-v1.safetensors").save(tmp_path / "profile")
    rewrite(tmp_path / "profile", lambda tensors, *_: tensors["profile.keys"].fill_(value), profile._FORMAT)
    with pytest.raises(ValueError, match=r"profile\.keys is"):
        Profile.load(tmp_path / "profile")


@pytest.mark.parametrize("change", [{"next_id": 1 << 70}, {"centres": {"count_at_last_look": 10**400}}])
def test_an_absurd_index_is_refused(tmp_path, change):
    VectorIndex.load(FIXTURES / "index-v2.safetensors").save(tmp_path / "index")
    rewrite(tmp_path / "index", lambda tensors, header, _: header.update(change), index._FORMAT)
    with pytest.raises(ValueError, match="must be an integer"):
        VectorIndex.load(tmp_path / "index")


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused_with_the_cause(saved, message):
    rewrite(saved, DAMAGE[message])
    with pytest.raises(ValueError, match=f"Cannot load .*{message}"):
        TurboQuantCache.load(saved, llama_config())


@pytest.mark.parametrize("kept", [0, 5, 500, -1])
def test_a_truncated_file_is_refused(saved, kept):
    saved.write_bytes(saved.read_bytes()[:kept])
    with pytest.raises(ValueError, match="truncated"):
        TurboQuantCache.load(saved, llama_config())


def test_another_model_is_refused(saved):
    with pytest.raises(ValueError, match="head_dim=64, but this config has 32"):
        TurboQuantCache.load(saved, llama_config(32))


def test_other_rotary_settings_are_refused(saved):
    with pytest.raises(ValueError, match=r"rope_parameters=.*10000.*but this config has.*500000"):
        TurboQuantCache.load(saved, llama_config(rope_parameters={"rope_type": "default", "rope_theta": 500000.0}))


def test_metadata_travels_and_the_back_end_is_chosen_on_load(saved):
    cache = TurboQuantCache.load(saved, llama_config())
    assert cache.metadata == {}
    cache.save(saved, metadata={"tokens": "1 2 3", "format": "mine"})
    loaded = TurboQuantCache.load(saved, llama_config(), backend="torch")
    assert (loaded.metadata, loaded.describe().rows[0].backend) == ({"tokens": "1 2 3", "format": "mine"}, "torch")
    with pytest.raises(ValueError, match="strings to strings"):
        cache.save(saved, metadata={"tokens": [1, 2, 3]})


def test_a_cache_interrupted_between_two_layers_is_not_saved(tmp_path):
    cache = TurboQuantCache(llama_config(layers=2))
    feed(cache, *torch.randn(2, 1, 2, 300, 64))
    with pytest.raises(ValueError, match=r"different numbers of tokens \(0, 300\)"):
        cache.save(tmp_path / "cache")


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path):
    cache, path, umask = TurboQuantCache(llama_config()), tmp_path / "cache", os.umask(0o027)
    try:
        cache.save(path)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o664)
    cache.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o664


def test_a_write_that_runs_out_of_room_names_the_file(saved):
    """A limit on the size of files fails the same write as a full disk does."""
    resource = pytest.importorskip("resource")
    cache, limits = TurboQuantCache.load(saved, llama_config()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=str(saved)):
            cache.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def fail_midway(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("disk full")

    before = saved.read_bytes()
    monkeypatch.setattr(tq_hf.files.container, "save_file", fail_midway)
    with pytest.raises(OSError, match="disk full"):
        TurboQuantCache(llama_config()).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.gpu
def test_each_layer_follows_its_tokens_to_their_device(tmp_path):
    config, tokens = llama_config(layers=2), torch.randn(3, 1, 2, 301, 64)
    cache = TurboQuantCache(config)
    for layer in (0, 1):
        feed(cache, *tokens[:, :, :, :300], layer=layer)
    cache.save(tmp_path / "cache")
    loaded = TurboQuantCache.load(tmp_path / "cache", config, "cuda")
    for layer, device in enumerate(("cuda", "cpu")):
        output = feed(loaded, *tokens[:, :, :, 300:].to(device), layer=layer)
        assert relative_error(output, feed(cache, *tokens[:, :, :, 300:], layer=layer)) < 3e-3
    loaded.reorder_cache(torch.tensor([0], device="cuda"))
    assert [layer.backend.name for layer in loaded.layers] == ["triton", "numba"]


def test_layers_on_different_devices_keep_their_own_codecs():
    """The meta device stands in for a second accelerator: mixing it with the CPU raises."""
    cache, devices = TurboQuantCache(llama_config(layers=2), window=1000), ("cpu", "meta")
    for layer, device in enumerate(devices):
        cache.update(*torch.randn(2, 2, 2, 50, 64, device=device), layer)
    cache.reorder_cache(torch.tensor([1, 0]))
    cache.crop(-5)
    for layer, device in zip(cache.layers, devices, strict=True):
        assert layer.store.pool.codebook.constants.device.type == layer.store.rows.exact.device.type == device
