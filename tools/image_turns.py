"""The first token of a text question after an image, with and without `prefix_cache`: python tools/image_turns.py."""

import time

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import tq_hf

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def main():
    processor = AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    pixels = np.zeros((768, 1024, 3), np.uint8)
    pixels[:384], pixels[384:] = (40, 90, 230), (30, 170, 60)
    first = [{"type": "image", "image": Image.fromarray(pixels)}, {"type": "text", "text": "What colour is the top?"}]

    def answer(chat, new_tokens):
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        start = time.perf_counter()
        output = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
        seconds, prompt = time.perf_counter() - start, inputs["input_ids"].shape[1]
        return processor.decode(output[0, prompt:], skip_special_tokens=True).strip(), seconds, prompt

    def turn(role, text):
        return {"role": role, "content": [{"type": "text", "text": text}]}

    chat = [{"role": "user", "content": first}]
    with tq_hf.enable(model, prefix_cache=10**9) as handle:
        chat += [turn("assistant", answer(chat, 8)[0]), turn("user", "And the bottom?")]
        text, ours, prompt = answer(chat, 1)
    stock_text, stock, _ = answer(chat, 1)
    print(f"{handle.stats.reused_tokens} of {prompt} tokens reused: {text!r} in {ours:.2f} s.")
    print(f"Stock: {stock_text!r} in {stock:.1f} s, which is {stock / ours:.0f} times as long.")


if __name__ == "__main__":
    main()
