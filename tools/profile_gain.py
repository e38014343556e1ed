"""What the built-in profile gains on public text: `python tools/profile_gain.py MODEL TOKENS BITS... [--profile FILE]`.

It needs TQ_DATA, and fails if the profile takes more bytes or makes a kind of text more than 20% worse.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from pathlib import Path

from tq_eval.inputs.passages import with_recall
from tq_eval.running.models import Model
from tq_eval.tasks.profile.measure import gain_table, losses, passage_length
from tq_hf import Profile
from tq_kernels.format import PAGE

PASSAGES = 6  # of each kind


def contexts(path):
    with path.open(encoding="utf-8") as lines:
        return "\n".join(json.loads(line)["context"] for line in lines)


def excerpts(model, text, length):
    tokens, begin = model.encode(text[:400_000], special=False), model.encode("")[:1]
    starts = [len(tokens) * (2 * nth + 1) // (2 * PASSAGES + 1) for nth in range(PASSAGES)]
    return [(begin + tokens[start:])[:length] for start in starts]


def passages_by_kind(model, data, length):
    essay, chance = (data / "paul-graham-essays" / "popular.txt").read_text(encoding="utf-8"), random.Random(0)
    return {
        "prose": excerpts(model, (data / "wikitext-2-raw" / "wiki.test.txt").read_text(encoding="utf-8"), length),
        "code": excerpts(model, contexts(data / "longbench" / "lcc.jsonl"), length),
        "chat": excerpts(model, contexts(data / "longbench" / "samsum.jsonl"), length),
        "recall": [with_recall(model, filler, chance, repeated=PAGE) for filler in excerpts(model, essay, length)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokens", type=int, help="of a passage, at most")
    parser.add_argument("bits", type=float, nargs="+")
    parser.add_argument("--profile", help="the model's built-in profile, if it has been measured already")
    parser.add_argument("--passages", type=int, default=PASSAGES, help=f"of each kind, up to {PASSAGES}")
    given = parser.parse_args()
    model = Model(given.model)
    by_kind = passages_by_kind(model, Path(os.environ["TQ_DATA"]), passage_length(given.tokens))
    passages = {kind: of_kind[: given.passages] for kind, of_kind in by_kind.items()}
    with tempfile.TemporaryDirectory() as folder:
        profile = given.profile or str(Path(folder, "profile"))
        if not given.profile:
            Profile.measure(model.network, model.tokenizer).save(profile)
        methods = [f"turboquant:{bits:g}{option}" for option in ("", f":profile={profile!r}") for bits in given.bits]
        measured = list(losses(model, methods, passages).values())
    plain, profiled = measured[: len(given.bits)], measured[len(given.bits) :]
    print(gain_table(given.bits, plain, profiled))
    for without, with_it in zip(plain, profiled, strict=True):
        if with_it.bits_held > without.bits_held:
            sys.exit("The profile takes more bytes.")
        for kind, kl in with_it.kl_by_kind.items():
            if kl > 1.2 * without.kl_by_kind[kind]:
                sys.exit(f"The profile makes {kind} worse.")


if __name__ == "__main__":
    main()
