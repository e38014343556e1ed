"""Every way to run a model, against DynamicCache. At 8 bits logits agree closely; a wrong token is far off."""

import copy
import warnings

import pytest
import torch
from transformers import DynamicCache, MistralConfig, pipeline

from helpers import cudnn_allowances, digit_tokenizer, llama_config, packed_tokens, relative_error, tiny_model, using
from tq_hf import TurboQuantCache
from tq_kernels import operations

CLOSE = 0.03
pytestmark = pytest.mark.filterwarnings("ignore:TurboQuantCache is decoding")


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture
def never_dense(monkeypatch):
    def refuse(*arguments):
        raise AssertionError("a dense history was built")

    monkeypatch.setattr(operations, "read", refuse)
    monkeypatch.setattr(operations, "attend_decoded", refuse)


def prompt(batch=1, length=300, padding=0):
    tokens = torch.randint(1, 128, (batch, length), generator=torch.Generator().manual_seed(length))
    tokens[0, :padding] = 0
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}


def generate(model, inputs, cache, **options):
    torch.manual_seed(1)
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True} | options
    return model.generate(**inputs, **using(cache), **options)


def replayed(model, sequences, count):
    """The logits that the full cache gives for the last `count` tokens."""
    mask = (sequences.cumsum(1) > 0).long()
    with torch.no_grad():
        logits = model(sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)).logits
    return logits[:, -count - 1 : -1]


def check(model, inputs, cache=None, tolerance=CLOSE, **options):
    cache = cache or TurboQuantCache(model.config, bits=8)
    output = generate(model, inputs, cache, **options)
    logits = torch.stack(output.logits, 1)
    assert packed_tokens(cache) > 0
    assert cache.get_seq_length() == output.sequences.shape[1] - 1
    for actual, expected in zip(logits, replayed(model, output.sequences, logits.shape[1]), strict=True):
        assert 1e-5 < relative_error(actual, expected) < tolerance
    return output


@pytest.mark.usefixtures("never_dense")
@pytest.mark.parametrize("recipe", ["adaptive", "paper", "paper-prod"])
@pytest.mark.parametrize("padding", [0, 150])
def test_decoding_is_fused_and_builds_no_dense_history(model, recipe, padding):
    cache = TurboQuantCache(model.config, bits=8, recipe=recipe)
    check(model, prompt(2, 317, padding), cache, 2 * CLOSE if recipe == "paper-prod" else CLOSE)
    assert {layer.path for layer in cache.layers} == {"fused"}


def test_prefill_is_exact_and_leaves_no_dense_layer_behind(model):
    cache, unpacked = TurboQuantCache(model.config, bits=2), []

    def record(*arguments):
        unpacked.append(max(layer.length - layer.packed for layer in cache.layers))

    hooks = [layer.register_forward_hook(record) for layer in model.model.layers]
    with torch.no_grad():
        logits = model(**prompt(length=700), **using(cache)).logits
        for hook in hooks:
            hook.remove()
        assert relative_error(logits, model(**prompt(length=700)).logits) < 1e-5
    assert unpacked == [700 - 512] * 2


def test_sampling_several_sequences(model):
    output = check(model, prompt(2, padding=30), do_sample=True, num_return_sequences=3)
    assert len(output.sequences.unique(dim=0)) == 6


@pytest.mark.usefixtures("never_dense")
def test_beams_keep_their_own_history(model):
    cache = TurboQuantCache(model.config, bits=8, recipe="paper")  # packs the beams' own tokens at once
    options = {"num_beams": 3, "num_return_sequences": 3, "output_scores": True, "max_new_tokens": 10}
    output = generate(model, prompt(2, 20), cache, **options)
    chosen = replayed(model, output.sequences, 10).log_softmax(2).gather(2, output.sequences[:, -10:, None])
    assert packed_tokens(cache) == 29
    assert torch.allclose(output.sequences_scores, chosen.mean((1, 2)), atol=0.01)


@pytest.mark.parametrize("turn", [5, 200])
def test_later_turns_on_copies_of_a_prefix(model, turn):
    prefix = TurboQuantCache(model.config, bits=8)
    first = check(model, prompt(2, padding=40), prefix).sequences
    before = prefix.layers[0].keys
    for length in (turn, turn + 1):
        tokens = torch.cat([first, prompt(2, length)["input_ids"]], 1)
        check(model, {"input_ids": tokens, "attention_mask": (tokens.cumsum(1) > 0).long()}, copy.deepcopy(prefix))
    assert torch.equal(prefix.layers[0].keys, before)


@pytest.mark.parametrize("recipe", ["adaptive", "paper"])
@pytest.mark.parametrize("drafts", ["assistant", "lookup"])
def test_draft_verification(model, recipe, drafts):
    cache = TurboQuantCache(model.config, bits=8, recipe=recipe)
    options = {"assistant_model": tiny_model(seed=1)} if drafts == "assistant" else {"prompt_lookup_num_tokens": 5}
    check(model, prompt(length=310), cache, max_new_tokens=20, **options)
    assert {layer.path for layer in cache.layers} == {"fused"}


def test_chunked_prefill_whose_first_chunks_are_all_padding(model):
    cache = TurboQuantCache(model.config, bits=8)
    check(model, prompt(2, 600, padding=330), cache, prefill_chunk_size=100)
    assert cache.layers[1].store.rows.sink_positions.tolist() == [[330, 331, 332, 333], [0, 1, 2, 3]]


def test_what_is_under_the_padding_does_not_matter(model):
    inputs, outputs = prompt(2, 500, padding=200), []
    for filler in (0, 77):
        inputs["input_ids"][0, :200] = filler
        outputs.append(torch.stack(generate(model, inputs, TurboQuantCache(model.config)).logits))
    assert torch.equal(*outputs)


def test_pipeline(model):
    generator = pipeline("text-generation", model, tokenizer=digit_tokenizer(), device="cpu")
    cache, text = TurboQuantCache(model.config, bits=8), " ".join(map(str, prompt()["input_ids"][0].tolist()))
    options = {"max_new_tokens": 5, "do_sample": False}
    assert generator(text, **options, **using(cache)) == generator(text, **options)
    assert (cache.get_seq_length(), packed_tokens(cache)) == (304, 128)


def test_streaming(model):
    class Collector(list):
        put, end = list.append, lambda self: None

    streamer = Collector()
    sequence = check(model, prompt(), streamer=streamer).sequences[0]
    assert torch.equal(torch.cat(streamer[1:]), sequence[-6:])


def test_a_cache_filled_in_inference_mode_goes_on_outside_it(model):
    cache, inputs = TurboQuantCache(model.config, bits=8), prompt()
    with torch.inference_mode():
        model(inputs["input_ids"][:, :290], **using(cache))
        model(inputs["input_ids"][:, 290:291], **using(cache))
        copied = copy.deepcopy(cache)
    for one in (cache, copied):
        check(model, inputs, one, max_new_tokens=30)


def test_gradients_reach_the_new_tokens_projections():
    model, tokens, gradients = tiny_model(), prompt()["input_ids"], []
    for cache in (TurboQuantCache(model.config, bits=8), DynamicCache(config=model.config)):
        with torch.no_grad():
            model(tokens[:, :295], **using(cache))
        model.zero_grad()
        model(tokens[:, 295:], **using(cache)).logits.square().sum().backward()
        attention = model.model.layers[0].self_attn
        gradients.append([part.weight.grad.clone() for part in (attention.q_proj, attention.k_proj, attention.v_proj)])
    for actual, expected in zip(*gradients, strict=True):
        assert 0 < relative_error(actual, expected) < 2 * CLOSE


def test_eager_attention_gives_its_weights_and_warns_once():
    model = tiny_model(attn_implementation="eager")
    cache, inputs = TurboQuantCache(model.config, bits=8), prompt(2, padding=20)
    with warnings.catch_warnings(record=True, action="always") as caught:
        actual = check(model, inputs, cache, output_attentions=True)
    assert sum("attn_implementation='sdpa'" in str(warning.message) for warning in caught) == 1
    assert "dense" in cache.describe()
    expected = generate(model, inputs, DynamicCache(config=model.config), output_attentions=True)
    assert relative_error(actual.attentions[1][1], expected.attentions[1][1]) < CLOSE


@pytest.mark.usefixtures("never_dense")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_and_autocast(dtype, autocast):
    with torch.autocast("cpu", dtype, enabled=autocast):
        check(tiny_model(dtype=torch.float32 if autocast else dtype), prompt(2, 317, padding=9), tolerance=2 * CLOSE)


def test_a_compiled_forward():
    model = tiny_model()
    compiled = copy.deepcopy(model)
    compiled.forward = torch.compile(compiled.forward, backend="aot_eager")
    cache = TurboQuantCache(model.config, bits=8)
    output = generate(compiled, prompt(length=318), cache, max_new_tokens=4)
    assert packed_tokens(cache) == 256
    assert relative_error(torch.stack(output.logits, 1), replayed(model, output.sequences, 4)) < CLOSE


def test_flex_attention_is_given_plain_tensors():
    """It compiles itself, and a compiled graph cannot take lazy ones."""
    cache, tokens = (
        TurboQuantCache(llama_config(attn_implementation="flex_attention"), bits=8),
        torch.randn(1, 2, 300, 64),
    )
    cache.update(tokens[:, :, :299], tokens[:, :, :299], 0)
    keys, _ = cache.update(tokens[:, :, 299:], tokens[:, :, 299:], 0)
    assert type(keys) is torch.Tensor
    assert 0 < relative_error(keys, tokens) < CLOSE


def test_offloading_says_that_it_is_not_supported(model):
    with pytest.raises(NotImplementedError, match="does not offload"):
        TurboQuantCache(model.config).offload(0)


@pytest.mark.filterwarnings("ignore:TurboQuantCache will compress nothing")
def test_a_short_sliding_window_behaves_as_in_dynamic_cache():
    fields = {name: getattr(llama_config(), name) for name in ("hidden_size", "intermediate_size", "vocab_size")}
    model = tiny_model(MistralConfig(sliding_window=8, num_hidden_layers=2, head_dim=16, eos_token_id=None, **fields))
    caches = TurboQuantCache(model.config), DynamicCache(config=model.config)
    actual, expected = (torch.stack(generate(model, prompt(length=40), cache).logits) for cache in caches)
    assert torch.equal(actual, expected)
    assert (
        len({(cache.get_seq_length(), cache.get_mask_sizes(1, 0), cache.layers[0].keys.shape) for cache in caches}) == 1
    )


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.usefixtures("never_dense")
@pytest.mark.parametrize("padding", [0, 150])
def test_generate_on_the_triton_kernels(gpu, padding):
    model = tiny_model(dtype=torch.bfloat16).to(gpu.device)
    cache = TurboQuantCache(model.config, bits=8)
    check(model, {name: tensor.to(gpu.device) for name, tensor in prompt(2, 317, padding).items()}, cache, 2 * CLOSE)
    assert "triton" in cache.describe()


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_our_own_attention_leaves_cudnn_out_and_the_users_switch_as_it_was(backend):
    model = tiny_model()
    with cudnn_allowances() as allowances:  # a prefill, steps over exact tokens, and steps over a page
        cache = TurboQuantCache(model.config, backend=backend)
        model.generate(torch.randint(1, 128, (1, 188)), max_new_tokens=8, **using(cache))
    assert set(allowances) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
