"""Generate with a 4-bit cache. On transformers 5.17, the keyword is `past_key_values=` in place of `cache=`."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from tq_hf import TurboQuantCache

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

stock = " ".join(f"Shelf {shelf} holds paper." for shelf in range(1, 100))
question = f"The spare key is under the blue vase. {stock}\n\nWhere is the spare key?"
inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
)

cache = TurboQuantCache(model.config, bits=4)
output = model.generate(**inputs, cache=cache, max_new_tokens=20)

print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
print(cache.describe())
