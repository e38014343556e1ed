"""A left-padded batch. Padding stays out of each row's statistics, and rows cannot affect each other."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from tq_hf import TurboQuantCache

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

prompts = [
    f"The door code is {code}. {'The corridor is long and quiet. ' * filler}As stated above, the door code is"
    for code, filler in ((4821, 30), (9377, 60))
]
inputs = tokenizer(prompts, padding=True, return_tensors="pt")

cache = TurboQuantCache(model.config, bits=4)
output = model.generate(**inputs, cache=cache, max_new_tokens=5)

for answer in tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True):
    print(answer.strip())
print(f"{cache.nbytes:,} bytes")
