"""A method of your own. From this folder, one command compares it with ours, KIVI and SnapKV:

tq-eval needle --haystack builtin --lengths 1000,2000 --depths 20,80 \\
    --methods own_method:SmallKeys:keep=0.25:sinks=4:window=32,turboquant:2.5,kivi:2:sinks=4,snapkv:0.25
"""

from typing import Any

from torch import Tensor

from tq_eval.baselines import BaselineCache


class SmallKeys(BaselineCache):
    """Keeps the tokens whose keys are shortest, which tend to draw attention (Devoto et al., arXiv:2406.11430)."""

    keep = 0.25  # an option: the share of the tokens seen

    def compress(self, layer: Any, keys: Tensor, values: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        count = min(keys.shape[2], int(self.keep * layer.seen))
        kept = keys.norm(dim=3).topk(count, largest=False).indices.sort().values.unsqueeze(3)
        return keys.take_along_dim(kept, 2), values.take_along_dim(kept, 2)
