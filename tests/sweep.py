"""Every causal language model of the installed transformers, shrunk, against DynamicCache: `make test-slow`."""

import collections
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    DynamicCache,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from helpers import relative_error, using
from tq_hf import TurboQuantCache, enable

# A value, and the names that configs have for it.
SMALL = [
    (128, "hidden_size d_model n_embd emb_dim embed_dim word_embed_proj_dim embedding_size"),
    (64, "intermediate_size ffn_dim d_ff n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff kv_lora_rank"),
    (64, "intermediate_size_mlp dense_intermediate_size"),
    (32, "head_dim d_kv kv_channels v_head_dim q_lora_rank global_head_dim moe_intermediate_size"),
    (32, "shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"),
    (4, "num_key_value_heads num_kv_heads"),
    (4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts"),
    (1, "n_group topk_group first_k_dense_replace"),
    (16, "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size hidden_size_per_layer_input"),
    (8, "mamba_n_heads"),
    (32, "mamba_d_head mamba_chunk_size"),
    (256, "vocab_size vocab_size_per_layer_input"),
    (2048, "max_position_embeddings n_positions max_target_positions max_seq_len"),
    (0, "num_kv_shared_layers"),
    (True, "is_decoder"),
]
UNSET = {"head_dim": 32, "num_key_value_heads": 4, "num_experts_per_tok": 2, "n_routed_experts": 4}
HYBRID = {"attn_layer_indices": [1, 3], "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_ssm": 256}
MOST_PARAMETERS = 60e6
PROMPT, TOLERANCE = 710, 0.05


def small_fields(config):
    stored = config.to_dict()
    fields = {name: value for value, names in SMALL for name in names.split() if isinstance(stored.get(name), int)}
    fields |= {name: 1 for name, value in stored.items() if name.endswith("_token_id") and isinstance(value, int)}
    fields |= {name: value for name, value in UNSET.items() if name in stored and stored[name] is None}
    fields |= {name: value for name, value in HYBRID.items() if name in stored}
    if "qk_rope_head_dim" in fields:
        fields.pop("head_dim", None)
    if stored.get("sliding_window"):
        fields["sliding_window"] = 450
    if stored.get("attention_chunk_size"):
        fields["attention_chunk_size"] = 450
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in stored.items():
        if isinstance(value, list) and len(value) == layers:  # one entry a layer: keep every kind
            kinds = list({str(kind): kind for kind in value}.values())
            fields[name] = (kinds * 4)[:4]
        elif isinstance(vars(config).get(name), PreTrainedConfig):
            current = getattr(config, name)
            fields[name] = {"model_type": current.model_type} | small_fields(current)
    return fields


def tiny(model_type):
    config = AutoConfig.for_model(model_type, **small_fields(AutoConfig.for_model(model_type)))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise MemoryError("too large")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data /= 6  # Gemma 4 leaves that to its weights, and random ones magnify any error
    return model


def forced_logits(model, tokens, mask, **options):
    """The logits of three forced tokens after a prompt."""
    output = model.generate(
        tokens,
        attention_mask=mask,
        prefix_allowed_tokens_fn=lambda row, so_far: [5],
        **{"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "use_cache": True, "cache_implementation": None},
        **{"output_logits": True, "return_dict_in_generate": True, "forced_eos_token_id": None},
        **options,
    )
    return torch.stack(output.logits)


def turn(model, cache, length):
    tokens = (torch.arange(length)[None] ** 2 % 97) + 3
    return forced_logits(model, tokens, torch.ones_like(tokens), **using(cache))


class NoisyCache(DynamicCache):
    """After the prompt, its keys and values are 1% off: about what 8 bits do."""

    def update(self, keys, *arguments, **options):
        held = super().update(keys, *arguments, **options)
        return held if keys.shape[2] > 1 else [side + 0.01 * side.std() * torch.randn_like(side) for side in held]


def is_noise(model, cache, expected):
    """Small, or else no more than noise of that size causes."""
    error = relative_error(turn(model, cache, PROMPT), expected)
    return error < TOLERANCE or error < relative_error(turn(model, NoisyCache(config=model.config), PROMPT), expected)


def verdict(model, expected, scratch):
    cache = TurboQuantCache(model.config, bits=8)
    if not is_noise(model, cache, expected):
        return "WRONG"
    paths = {layer.attention for layer in cache.describe().rows}
    right = "right, " + next((path for path in ("dense", "fused") if path in paths), "nothing compressed")
    try:
        turn(model, full := DynamicCache(config=model.config), PROMPT)
        turn(model, full, PROMPT + 8)
    except Exception:  # it takes no second turn with any cache
        return right
    try:
        cache.save(scratch)
    except ValueError:
        return f"{right}; saving is refused"
    loaded = TurboQuantCache.load(scratch, model.config)
    is_same = torch.allclose(turn(model, loaded, PROMPT + 8), turn(model, cache, PROMPT + 8), atol=1e-5)
    return right if is_same else "WRONG once loaded"


def latent_verdict(model, expected):
    """Only under `enable` does a latent model attend without expanding its history."""
    if not any(hasattr(module, "expand_kv") for module in model.modules()):
        return ""
    with enable(model):
        if not is_noise(model, cache := TurboQuantCache(model.config, bits=8), expected):
            return "; WRONG as a latent"
    return "; latent" if "latent" in {layer.attention for layer in cache.describe().rows} else "; latent is expanded"


def batching_verdict(model):
    """Two requests at once, against `generate` with the same cache for each."""
    prompts, seen = [((torch.arange(length) ** 2 % 97) + 3).tolist() for length in (PROMPT, 40)], []
    generation = GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=1024, allow_block_sharing=False)
    try:
        enabled = enable(model, bits=8)
    except ValueError:
        return "batching is refused"
    with enabled:
        try:
            model.init_continuous_batching(generation, batching)
        except NotImplementedError:
            return "batching is refused"
        with model.register_forward_hook(lambda module, inputs, output: seen.append(output.logits[0].float())):
            results = list(model.generate_batch(prompts, generation, batching, progress_bar=False).values())
        if len(results) != len(prompts) or any(result.error for result in results):
            return "CRASHED in a batch"
        for prompt, result in zip(prompts, results, strict=True):
            with torch.no_grad():
                cache = model(torch.tensor([prompt]), use_cache=True).cache
                for token in result.generated_tokens[:2]:
                    expected = model(torch.tensor([[token]]), **using(cache)).logits[0, -1]
            if not min(relative_error(row, expected) for row in torch.cat(seen[-2:])) < 0.01:
                return "WRONG in a batch"
    return "batched"


def chunking_verdict(model):
    """With an exact cache, a padded batch must get the same logits in chunks as it does whole."""
    tokens = (torch.arange(2 * PROMPT).view(2, -1) ** 2 % 97) + 3
    mask, forwards = (torch.arange(PROMPT) >= torch.tensor([[0], [300]])).long(), []
    try:
        enabled = enable(model, skip_layers=range(len(DynamicCache(config=model.config).layers)))
    except ValueError:
        return "chunks are refused"
    with enabled, model.register_forward_hook(lambda module, inputs, output: forwards.append(1)):
        whole = forced_logits(model, tokens, mask, prefill_chunk_size=None)
        if not relative_error(forced_logits(model, tokens, mask, prefill_chunk_size=100), whole) < 1e-3:
            return "WRONG in chunks"
    return "chunked" if len(forwards) >= 3 + 10 else "read whole"


def outcome(model_type, scratch, with_batching=False):
    try:
        model = tiny(model_type)
        expected = turn(model, DynamicCache(config=model.config), PROMPT)
        if not relative_error(turn(model, DynamicCache(config=model.config), PROMPT), expected) < 1e-6:
            raise ValueError("its logits are random, or not finite")
    except Exception as error:
        return "no tiny model runs with DynamicCache", error
    try:
        alone = verdict(model, expected, scratch) + latent_verdict(model, expected)
        return f"{alone}; {chunking_verdict(model)}; {batching_verdict(model)}" if with_batching else alone, ""
    except Exception as error:
        is_ours = "tq_hf" in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parts
        return "refused" if is_ours and isinstance(error, ValueError | NotImplementedError) else "CRASHED", error


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            result, cause = outcome(name, Path(folder, "cache"), with_batching=True)
            counts[result] += 1
            print(f"{name:28} {result}  {' '.join(str(cause).split())[:150]}", flush=True)
    print(*(f"{count:4} {result}" for result, count in counts.most_common()), sep="\n")
    sys.exit(any("WRONG" in result or "CRASHED" in result for result in counts))
