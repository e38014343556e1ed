"""Each baseline against a slow, direct statement of its definition."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, DynamicCache

from helpers import llama_config, relative_error, tiny_model, using
from tq_eval.baselines import KIVICache, PolarQuantCache, PyramidKVCache, SnapKVCache
from tq_eval.baselines.polarquant import ANGLES
from tq_eval.running.footprint import bits_per_value
from tq_eval.running.methods import make_cache
from tq_eval.running.models import next_logits
from tq_eval.running.prefill import prefilled
from tq_hf.spec.tables import haar_rotation

METHODS = ["turboquant:3.5", "paper:2.5", "paper-prod:3.5", "kivi:2", "snapkv:0.25", "pyramidkv:0.25", "polarquant"]
METHODS += ["paper-script:3.5", "kivi:2:sinks=4", "fp8", "q4_0:rotate=true:window=8", "streaming:0.25"]


def min_max(group, bits):
    lowest = group.min().half().float()
    step = ((group.max() - lowest) / (2**bits - 1)).half().float()
    return lowest + step * ((group - lowest) / step).round().clamp(0, 2**bits - 1) if step else lowest.expand_as(group)


@pytest.mark.parametrize("bits", [2, 4])
def test_kivi(bits):
    keys, values = torch.randn(2, 1, 1, 260, 64)
    keys[..., 5] = 1.5  # a constant group
    coded_keys, coded_values = keys.clone(), values.clone()
    for start, channel in itertools.product(range(0, 256, 32), range(64)):
        coded_keys[0, 0, start : start + 32, channel] = min_max(keys[0, 0, start : start + 32, channel], bits)
    for token, start in itertools.product(range(260), (0, 32)):
        coded_values[0, 0, token, start : start + 32] = min_max(values[0, 0, token, start : start + 32], bits)
    cache = KIVICache(llama_config(heads=1), bits)
    for start, stop in itertools.pairwise([0, *range(250, 261)]):
        attended = cache.update(keys[:, :, start:stop], values[:, :, start:stop], 0)
        counts = (start // 128 * 128, max(0, start - 128))
        for side, coded, exact, count in zip(attended, (coded_keys, coded_values), (keys, values), counts, strict=True):
            assert torch.allclose(side, torch.cat([coded[:, :, :count], exact[:, :, count:stop]], 2), atol=1e-5)


def held(method, keys):
    """The keys that the step after a prompt attends to, without its own."""
    cache = make_cache(method, llama_config(keys.shape[3], heads=1))
    cache.update(keys, keys, 0)
    return cache.update(keys[:, :, :1], keys[:, :, :1], 0)[0][:, :, :-1]


def q8_0(block):
    step = max(map(abs, block)) / 127
    return [round(x / step) * float(torch.tensor(step).half()) for x in block]


def q4_0(block):
    step = max(block, key=abs) / -8
    return [(min(15, int(x / step + 8.5)) - 8) * float(torch.tensor(step).half()) for x in block]


@pytest.mark.parametrize("definition", [q8_0, q4_0])
def test_llama_cpps_blocks(definition):
    keys = torch.randn(1, 1, 20, 64)
    expected = torch.tensor([definition(block) for block in keys.view(-1, 32).tolist()])
    assert torch.allclose(held(definition.__name__, keys), expected.view_as(keys), atol=1e-6)


def test_the_hadamard_rotation_tames_an_outlier_channel():
    keys = torch.randn(1, 1, 50, 64)
    keys[..., [3, 40]] = 30
    errors = [relative_error(held(method, keys), keys) for method in ("q4_0", "q4_0:rotate=true")]
    assert errors[1] < 0.75 * errors[0]


def test_fp8_rounds_to_three_bits_of_mantissa_and_saturates():
    keys = torch.tensor([1.06, 1.07, -17.5, 1000.0]).repeat(16).view(1, 1, 1, 64)
    assert held("fp8", keys).flatten()[:4].tolist() == [1, 1.125, -18, 448]


@pytest.mark.parametrize("method", ["kivi:2", "polarquant", "fp8", "q4_0", "paper-script:2.5"])
def test_sinks_and_a_window_stay_exact_around_the_methods_own_codes(method):
    keys = torch.randn(1, 1, 4 + 256 + 10, 64)
    with_ends = held(f"{method}:sinks=4:window=10", keys)
    assert torch.equal(with_ends[:, :, :4], keys[:, :, :4])
    assert torch.equal(with_ends[:, :, -10:], keys[:, :, -10:])
    assert torch.equal(with_ends[:, :, 4:-10], held(method, keys[:, :, 4:-10]))
    assert relative_error(with_ends, keys) > 0.01


def test_the_authors_script_keeps_the_prompts_remainder_exact():
    keys = torch.randn(1, 1, 300, 64)
    is_exact = (held("paper-script:2.5", keys) == keys).all(3).flatten()
    assert is_exact.tolist() == [False] * 256 + [True] * 44


@pytest.mark.parametrize("method", ["snapkv:0.25", "pyramidkv:0.25", "streaming:0.25"])
def test_eviction_keeps_its_share_under_chunked_prefill(method):
    model = tiny_model()
    cache = make_cache(method, model.config)
    for chunk in torch.randint(128, (1, 1000)).split(128, 1):
        next_logits(model, chunk, cache)
    assert bits_per_value(model, cache, seen=1000) == pytest.approx(4, rel=0.05)


def test_a_users_bytes_are_counted_wherever_they_are_held_or_as_declared():
    model = tiny_model()
    cache = DynamicCache(config=model.config)
    next_logits(model, torch.randint(128, (1, 100)), cache)
    values = sum(2 * layer.keys.numel() for layer in cache.layers)
    cache.layers[0].codes = torch.nn.Module()
    cache.layers[0].codes.register_buffer("scales", torch.ones(values))
    assert bits_per_value(model, cache, seen=100) == 16 + 32
    cache.nbytes = values
    assert bits_per_value(model, cache, seen=100) == 8


def polar(coords):
    """The radius of 2^level coordinates, and the direction that their quantized angles give."""
    if len(coords) == 1:
        return coords[0], [1.0]
    (first, left), (second, right) = polar(coords[: len(coords) // 2]), polar(coords[len(coords) // 2 :])
    exact = math.atan2(second, first) % (2 * math.pi)
    angle = min(ANGLES[len(coords).bit_length() - 2], key=lambda centroid: abs(centroid - exact))
    return math.hypot(first, second), [x * math.cos(angle) for x in left] + [x * math.sin(angle) for x in right]


def test_polarquant():
    keys, rotation = torch.randn(1, 1, 34, 32), haar_rotation(32, 0)
    cache = PolarQuantCache(llama_config(32, heads=1))
    assert torch.equal(cache.update(keys[:, :, :33], keys[:, :, :33], 0)[0], keys[:, :, :33])
    blocks = [polar(block.tolist()) for block in (keys[0, 0, :32] @ rotation.T).view(-1, 16)]
    expected = torch.tensor([[radius * x for x in direction] for radius, direction in blocks]).view(32, 32) @ rotation
    for side in cache.update(keys[:, :, 33:], keys[:, :, 33:], 0):
        assert relative_error(side[0, 0], torch.cat([expected, keys[0, 0, 32:]])) < 1e-3


def snapkv_choice(queries, keys, budget):
    """The positions kept for one KV head, given its group's queries [group, tokens, dim]."""
    length, votes = len(keys), torch.zeros(len(keys))
    for member, at in itertools.product(queries, range(length - 32, length)):
        votes[: at + 1] += (keys[: at + 1] @ member[at] / keys.shape[1] ** 0.5).softmax(0)
    pooled = [float(votes[: length - 32][max(0, at - 2) : at + 3].sum()) for at in range(length - 32)]
    return [*sorted(range(length - 32), key=pooled.__getitem__, reverse=True)[:budget], *range(length - 32, length)]


@pytest.mark.parametrize(("kind", "budgets"), [(SnapKVCache, [68, 68, 68]), (PyramidKVCache, [133, 68, 3])])
def test_eviction_equals_a_full_cache_with_those_positions_masked(kind, budgets):
    """400 tokens at keep=0.25, then a single token and a second turn: positions must carry on from 400."""
    hidden = {}

    def masking_attention(module, query, keys, values, mask, **options):
        new, length = query.shape[2], keys.shape[2]
        visible = torch.ones(new, length, dtype=torch.bool).tril(length - new).repeat(4, 1, 1)
        if module.layer_idx in hidden:
            visible[:, :, :400] &= ~hidden[module.layer_idx].repeat_interleave(2, 0)[:, None]
        else:
            hidden[module.layer_idx] = torch.ones(2, 400, dtype=torch.bool)
            for head, row in enumerate(hidden[module.layer_idx]):
                row[snapkv_choice(query[0, 2 * head : 2 * head + 2], keys[0, head], budgets[module.layer_idx])] = False
        return scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True).transpose(1, 2), None

    AttentionInterface.register("masking", masking_attention)
    model, reference = (
        tiny_model(llama_config(layers=3)),
        tiny_model(llama_config(layers=3), attn_implementation="masking"),
    )
    cache, full = kind(model.config, keep=0.25), DynamicCache(config=model.config)
    for tokens in torch.randint(128, (1, 412)).split([400, 1, 10, 1], 1):
        assert relative_error(next_logits(model, tokens, cache), next_logits(reference, tokens, full)) < 1e-4
    assert [layer.keys.shape[2] for layer in cache.layers] == [budget + 32 + 12 for budget in budgets]


def test_eviction_refuses_padding_and_eager_attention():
    tokens, mask = torch.ones(2, 200, dtype=torch.long), torch.arange(200) >= torch.tensor([[0], [3]])
    with pytest.raises(NotImplementedError, match="no padding"):
        tiny_model()(tokens, attention_mask=mask, **using(SnapKVCache(llama_config(layers=2))))
    with pytest.raises(NotImplementedError, match="sdpa"):
        tiny_model(attn_implementation="eager")(tokens, **using(SnapKVCache(llama_config(layers=2))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("method", "bits"),
    [
        ("full", 16),
        ("kivi:2", 3 + 13 * 64 / 2048),
        ("snapkv:0.25", 4),
        ("fp8", 8),
        ("q8_0", 8.5),
        ("q4_0:sinks=64:window=64", 4.5 + 11.5 * 128 / 2048),
        ("polarquant", 3.875 + 64 * 64 * 32 / (2048 * 512)),
    ],
)
def test_bits_are_measured_on_a_16_bit_scale(dtype, method, bits):
    model = tiny_model(dtype=dtype)
    cache = make_cache(method, model.config)
    next_logits(model, torch.randint(128, (1, 2048)), cache)
    assert bits_per_value(model, cache, seen=2048) == pytest.approx(bits, rel=0.02)


def test_our_bits_on_a_16_bit_scale_are_those_of_a_16_bit_model():
    models, tokens = (tiny_model(), tiny_model(dtype=torch.bfloat16)), torch.randint(128, (1, 500))
    caches = [make_cache("turboquant:4", model.config) for model in models]
    for model, cache in zip(models, caches, strict=True):
        next_logits(model, tokens, cache)
    assert bits_per_value(models[0], caches[0], seen=500) == caches[1].bits_per_value


def test_a_shared_prefill_changes_no_methods_logits():
    model, tokens = tiny_model(), torch.randint(128, (2, 401))
    readings, all_logits = next(prefilled(model, METHODS, 0, tokens[:, :400]))
    for method, shared in readings.items():
        logits = all_logits[method]
        sized = make_cache(method, model.config)
        assert relative_error(logits, next_logits(model, tokens[:, :400], sized)) < 1e-5
        after = [next_logits(model, tokens[:, 400:], cache) for cache in (shared.cache, sized)]
        assert relative_error(*after) < 1e-5, method
        assert relative_error(after[0], next_logits(model, tokens, make_cache("full", model.config))) > 1e-3, method


@pytest.mark.parametrize("ablation", ["no_sinks", "no_window", "no_query_statistics", "no_split", "paper_codes"])
def test_an_ablation_changes_the_keys_that_are_held_but_keeps_them_close(ablation):
    keys, values = torch.randn(2, 1, 2, 400, 64) * torch.rand(64)
    query, held = torch.randn(1, 4, 400, 64) * torch.rand(64), []
    for method in ("turboquant:4", f"tq_eval.ablations:{ablation}"):
        cache = make_cache(method, llama_config())
        scaled_dot_product_attention(query, *cache.update(keys, values, 0), enable_gqa=True)
        held.append(cache.layers[0].keys)
    assert not torch.equal(*held)
    assert relative_error(held[1], keys) < 0.25


@pytest.mark.parametrize(("dim", "is_rotated"), [(32, False), (96, False), (64, True), (192, True)])
def test_llama_cpp_rotates_only_heads_that_are_a_multiple_of_64(dim, is_rotated):
    tokens, decoded = torch.randn(2, 1, 2, 40, dim), []
    for method in ("q4_0", "q4_0:rotate=true"):
        cache = make_cache(method, llama_config(dim))
        cache.update(*tokens, 0)
        decoded.append(torch.stack(cache.update(*tokens[:, :, :, :1], 0)))
    assert torch.equal(*decoded) != is_rotated
