"""An agent that rereads a long handbook. Run it twice: the second process finds the handbook on disk."""

import time

from transformers import pipeline

import tq_hf

agent = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
handle = tq_hf.enable(agent.model, prefix_cache="1GB", prefix_folder="~/.cache/tq-hf-example")

rules = " ".join(f"Shelf {shelf} is counted on day {shelf % 28 + 1}." for shelf in range(1, 200))
handbook = {"role": "system", "content": f"{rules} The key to the warehouse is kept by Ingrid."}
start = time.perf_counter()
answer = agent([handbook, {"role": "user", "content": "Who keeps the key?"}], max_new_tokens=12, do_sample=False)
print(f"{answer[0]['generated_text'][-1]['content']} ({time.perf_counter() - start:.1f} s)\n{handle.stats}")
