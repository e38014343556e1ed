"""Decode in one compiled graph, with a cache of fixed size. On a GPU it is replayed as a CUDA graph."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

from tq_hf import TurboQuantCache

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(device)

compile_config = CompileConfig(fullgraph=True)
compile_config._compile_all_devices = True  # without this, `generate` compiles only on an accelerator
cache = TurboQuantCache(model.config, bits=4, max_cache_len=1024)

for place, shelves in (("under the blue vase", 99), ("behind the old clock", 60)):
    stock = " ".join(f"Shelf {shelf} holds paper." for shelf in range(1, shelves + 1))
    question = f"The spare key is {place}. {stock}\n\nWhere is the spare key?"
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    ).to(device)
    cache.reset()  # keeps the buffers, so the graph is compiled only for the first question
    output = model.generate(**inputs, cache=cache, compile_config=compile_config, max_new_tokens=20)
    print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))

print(cache.describe())
