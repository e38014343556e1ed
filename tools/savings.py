"""The table of savings in docs/compatibility.md: `python tools/savings.py`. The sizes are from each model's config."""

import re

import torch
import transformers

from tq_hf import TurboQuantCache


def sizes(layers, hidden, heads, kv_heads, dim, context):
    names = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim max_position_embeddings"
    return dict(zip(names.split(), (layers, hidden, heads, kv_heads, dim, context), strict=True))


CONFIGS = {
    "Llama-3.1-8B": transformers.LlamaConfig(**sizes(32, 4096, 32, 8, 128, 131072)),
    "Mistral-7B-v0.1": transformers.MistralConfig(**sizes(32, 4096, 32, 8, 128, 32768), sliding_window=4096),
    "Gemma-3-4B": transformers.Gemma3TextConfig(**sizes(34, 2560, 8, 4, 256, 131072), sliding_window=1024),
    "gpt-oss-20b": transformers.GptOssConfig(**sizes(24, 2880, 64, 8, 64, 131072), sliding_window=128),
    "Qwen3-Next-80B": transformers.Qwen3NextConfig(**sizes(48, 2048, 16, 2, 256, 262144)),
    "DeepSeek-V3": transformers.DeepseekV3Config(max_position_embeddings=163840),
}

if __name__ == "__main__":
    for name, config in CONFIGS.items():
        config.dtype = torch.bfloat16
        savings = re.findall(r"takes (\S+) MB, and (\S+×)", TurboQuantCache(config).describe())
        print(f"| {name} | {' | '.join(f'{ratio} ({size} MB)' for size, ratio in savings)} |")
