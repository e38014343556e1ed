"""One cache for a whole conversation: each turn feeds the model only the tokens that are new."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tq_hf import TurboQuantCache

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

cache = TurboQuantCache(model.config, bits=4)
messages: list[dict[str, str]] = []
cached = torch.empty(0, dtype=torch.long)
for question in (
    "My dog is called Biscuit. Suggest games to play with him.",
    "And on a rainy day?",
    "What is my dog called?",
):
    messages.append({"role": "user", "content": question})
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    prompt = inputs.input_ids[0]

    # A reply can tokenize differently once it is text, and transformers does not check. Keep only what still matches.
    overlap = min(len(cached), len(prompt) - 1)
    matching = int((cached[:overlap] == prompt[:overlap]).cumprod(0).sum())
    cache.crop(matching - cache.get_seq_length())

    output = model.generate(**inputs, cache=cache, max_new_tokens=80)[0]
    cached = output[: cache.get_seq_length()]
    messages.append({"role": "assistant", "content": tokenizer.decode(output[len(prompt) :], skip_special_tokens=True)})
    print(f"> {question}\n{messages[-1]['content']}\n[{len(cached)} tokens in {cache.nbytes:,} bytes]\n")
