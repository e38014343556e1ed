"""What the CPU's products in bytes cost against those in 16 bits: `python tools/byte_cost.py MODEL TOKENS BITS...`.

It prints the KL on profile_gain.py's texts, and so needs TQ_DATA.
"""

import argparse
import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from basis_cost import divergences
from processors import without_bytes
from profile_gain import passages_by_kind
from tq_eval.running.models import Model
from tq_eval.tasks.profile.measure import passage_length
from tq_hf import TurboQuantCache


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokens", type=int, help="of a passage, at most")
    parser.add_argument("bits", type=float, nargs="+")
    parser.add_argument("--passages", type=int, default=3, help="of each kind, up to 6")
    given = parser.parse_args()
    model, totals = Model(given.model), defaultdict(float)
    by_kind = passages_by_kind(model, Path(os.environ["TQ_DATA"]), passage_length(given.tokens))
    for kind, passages in by_kind.items():
        for passage in passages[: given.passages]:
            caches = {(bits, way): TurboQuantCache(model.config, bits=bits) for way in (8, 16) for bits in given.bits}
            with pytest.MonkeyPatch.context() as monkeypatch:
                for (bits, way), divergence in divergences(model.network, passage, caches):
                    totals[kind, bits, way] += divergence
                    if bits == given.bits[-1]:  # the caches that come next multiply in 16 bits
                        without_bytes(monkeypatch)
    for bits in given.bits:
        rises = {kind: totals[kind, bits, 8] / totals[kind, bits, 16] - 1 for kind in by_kind}
        cells = [f"{kind} {rise:+.1%}" for kind, rise in rises.items()]
        print(bits, *cells, f"mean {sum(rises.values()) / len(rises):+.1%}", sep="\t")


if __name__ == "__main__":
    main()
