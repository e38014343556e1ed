"""Real peaks beside `tq-eval fit`'s, for the paper's needle in the test data's essays.

python tools/check_fit.py MODEL TOKENS [WAY...]
"""

import argparse
import os
import random
from pathlib import Path

import psutil

from tq_eval.running.costs import STOCK, STOCK_IN_CHUNKS, Way, in_new_process
from tq_eval.running.models import Model, default_device
from tq_eval.tasks.demo.measure import answer_of
from tq_eval.tasks.fit.measure import Forecast
from tq_eval.tasks.needle.measure import build_prompt, make_hunt, read_haystack

WAYS = {"whole": STOCK, "chunks": STOCK_IN_CHUNKS, "enable": Way(options={}), "auto": Way(options={"memory": "auto"})}


def prompt_of(model, tokens):
    """The paper's needle, a third of the way in."""
    essays = read_haystack(str(Path(os.environ["TQ_DATA"], "paul-graham-essays")))
    return build_prompt(model, model.encode(essays, special=False), tokens + 160, make_hunt(None, 33, random.Random()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokens", type=int)
    parser.add_argument("ways", nargs="*", default=["whole", "chunks", "enable"], help=", ".join(WAYS))
    parser.add_argument("--free", type=float, help="take all but so many GB of the machine's free memory first")
    given = parser.parse_args()
    ballast = given.free and b"1" * max(0, psutil.virtual_memory().available - int(given.free * 1e9))
    model = Model(given.model)
    prompt, forecast = prompt_of(model, given.tokens), Forecast(model.config, model.dtype, default_device().type)
    for name in given.ways:
        answer = in_new_process(answer_of, model.name, prompt, WAYS[name])
        predicted = "" if name == "auto" else f"{forecast.peak_bytes(WAYS[name], answer.held_tokens) / 1e6:,.0f} MB"
        print(
            f"{name}, {len(prompt):,} tokens: peak {answer.peak.most_bytes / 1e6:,.0f} MB, "
            f"risen by {answer.peak.rise_bytes / 1e6:,.0f}, predicted {predicted or 'nothing'}. "
            f"First token after {answer.first_token_seconds:.1f} s, then {answer.tokens_a_second:.1f} a second. "
            f"{answer.held_bytes / 1e6:,.0f} MB held at 16 bits, {answer.backends}: {model.decode(answer.tokens)!r}",
            flush=True,
        )
    del ballast


if __name__ == "__main__":
    main()
