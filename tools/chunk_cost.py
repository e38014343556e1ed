"""What reading a prompt in chunks costs: `python tools/chunk_cost.py MODEL TOKENS`.

It prints the KL on profile_gain.py's texts, and so needs TQ_DATA.
"""

import argparse
import os
import statistics
from pathlib import Path

import torch
from transformers import DynamicCache

from profile_gain import passages_by_kind
from tq_eval.running.models import Model
from tq_eval.running.prefill import _Tee
from tq_eval.tasks.profile.measure import passage_length
from tq_hf import TurboQuantCache, enable
from tq_kernels.format import PAGE


def divergences(network, passage):
    """Of the passage's last page, after the rest was read whole and in chunks; and how many layers were coded again."""
    prompt, scored = torch.tensor([passage]).tensor_split([-PAGE], 1)
    full, whole = DynamicCache(), TurboQuantCache(network)
    network(prompt, cache=_Tee(network.config, [full, whole]), logits_to_keep=1)
    with enable(network):
        mask = torch.ones_like(prompt)
        chunked = network.generate(prompt, attention_mask=mask, max_new_tokens=1, return_dict_in_generate=True).cache
    expected, *others = (network(scored, cache=cache).logits.log_softmax(2) for cache in (full, whole, chunked))
    recoded = sum(layer.times_recoded for layer in chunked.layers)
    return [float((expected.exp() * (expected - other)).sum(2).mean()) for other in others], recoded


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokens", type=int, help="of a passage, at most")
    parser.add_argument("--passages", type=int, default=6, help="of each kind, up to 6")
    given = parser.parse_args()
    model, ratios = Model(given.model), []
    for kind, passages in passages_by_kind(model, Path(os.environ["TQ_DATA"]), passage_length(given.tokens)).items():
        measured, recoded = zip(*(divergences(model.network, text) for text in passages[: given.passages]), strict=True)
        whole, chunked = map(statistics.fmean, zip(*measured, strict=True))
        ratios.append(chunked / whole)
        print(f"{kind}\twhole {whole:.2g}\tin chunks {chunked:.2g}\tlayers coded again {sum(recoded)}", flush=True)
    print(f"In chunks, the KL is {statistics.geometric_mean(ratios):.2f} times as high, as a geometric mean.")


if __name__ == "__main__":
    main()
