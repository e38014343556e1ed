"""A conversation in which each turn feeds the model only the tokens that are new."""

from transformers import pipeline

import tq_hf

chat = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
tq_hf.enable(chat.model, bits=4, prefix_cache=1 << 30)  # keeps up to a gibibyte of earlier turns

messages: list[dict[str, str]] = []
for question in (
    "My dog is called Biscuit. Suggest games to play with him.",
    "And on a rainy day?",
    "What is my dog called?",
):
    messages.append({"role": "user", "content": question})
    messages = chat(messages, max_new_tokens=80, do_sample=False)[0]["generated_text"]
    print(f"> {question}\n{messages[-1]['content']}\n")
