"""What one basis for the model costs against each row's own: `python tools/basis_cost.py MODEL TOKENS BITS...`.

It prints the KL on profile_gain.py's texts, and so needs TQ_DATA.
"""

import argparse
import os
import statistics
from collections import defaultdict
from pathlib import Path

import torch
from transformers import DynamicCache

from profile_gain import passages_by_kind
from tq_eval.running.models import Model
from tq_eval.running.prefill import _Tee
from tq_eval.tasks.profile.measure import passage_length
from tq_hf import TurboQuantCache
from tq_hf.batching.basis import calibrate
from tq_hf.cache.spec import CacheSpec
from tq_kernels.format import PAGE
from tq_kernels.store import Count


def with_basis(cache, basis):
    for index, fields in basis.items():
        layer = cache.layers[index]
        _, heads, channels = fields["order"].shape
        layer.lazy_initialization(*torch.empty(2, 1, heads, 0, channels // 2))
        layer.store.count(Count.FITTED).fill_(1)
        for name, tensor in fields.items():
            getattr(layer.store.rows, name).copy_(tensor)
    return cache


def divergences(network, passage, caches):
    """Of the passage's last page, after one prefill for all the caches."""
    full, tokens = DynamicCache(), torch.tensor([passage])
    network(tokens[:, :-PAGE], cache=_Tee(network.config, [full, *caches.values()]), logits_to_keep=1)
    expected = network(tokens[:, -PAGE:], cache=full).logits.log_softmax(2)
    for name, cache in caches.items():
        actual = network(tokens[:, -PAGE:], cache=cache).logits.log_softmax(2)
        yield name, float((expected.exp() * (expected - actual)).sum(2).mean())


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokens", type=int, help="of a passage, at most")
    parser.add_argument("bits", type=float, nargs="+")
    parser.add_argument("--passages", type=int, default=6, help="of each kind, up to 6")
    given = parser.parse_args()
    model, measured = Model(given.model), defaultdict(lambda: defaultdict(list))
    basis = calibrate(model.network, CacheSpec.of(model.config), needs_basis=True).basis
    for kind, passages in passages_by_kind(model, Path(os.environ["TQ_DATA"]), passage_length(given.tokens)).items():
        for passage in passages[: given.passages]:
            caches = {}
            for bits in given.bits:
                caches[bits, "own"] = TurboQuantCache(model.config, bits=bits)
                caches[bits, "model's"] = with_basis(TurboQuantCache(model.network, bits=bits), basis)
            for name, divergence in divergences(model.network, passage, caches):
                measured[name][kind].append(divergence)
    for name, by_kind in measured.items():
        means = {kind: statistics.fmean(divergences) for kind, divergences in by_kind.items()}
        cells = [f"{kind} {mean:.2g}" for kind, mean in means.items()]
        print(*name, *cells, f"geometric mean {statistics.geometric_mean(means.values()):.3g}", sep="\t")


if __name__ == "__main__":
    main()
