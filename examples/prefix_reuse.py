"""Prefill a document once, save its cache, and ask several questions of copies of it."""

import copy
import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tq_hf import TurboQuantCache

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

timetable = " ".join(f"Bus {bus} stops at the station." for bus in range(1, 60))
document = tokenizer(
    f"The mayor is called Ingrid. The river is called Tamber. {timetable}", return_tensors="pt"
).input_ids

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "document.safetensors")
    cache = TurboQuantCache(model.config, bits=4)
    with torch.no_grad():
        model(document, cache=cache, logits_to_keep=1)
    cache.save(path, metadata={"tokens": json.dumps(document[0].tolist())})
    print(f"Saved {cache.get_seq_length()} tokens in {path.stat().st_size:,} bytes.")

    prefix = TurboQuantCache.load(path, model.config, device=model.device)  # in this process or any other

for start in ("\nAs stated above, the mayor is called", "\nAs stated above, the river is called"):
    tokens = torch.cat([document, tokenizer(start, add_special_tokens=False, return_tensors="pt").input_ids], 1)
    # `generate` skips as many tokens as the cache holds, and never checks that they are the same ones.
    held = json.loads(prefix.metadata["tokens"])
    if tokens[0, : len(held)].tolist() != held:
        raise ValueError("The prompt does not begin with the saved tokens.")
    output = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), cache=copy.deepcopy(prefix), max_new_tokens=3
    )
    print(tokenizer.decode(output[0, document.shape[1] :]).strip())
