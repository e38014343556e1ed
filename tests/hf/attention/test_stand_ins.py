"""The stand-ins that `update` returns must act as the dense tensors they stand for."""

import copy

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from helpers import feed, filled, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:TurboQuantCache is decoding")


def repeated(tokens):
    """As transformers repeats heads."""
    batch, heads, length, dim = tokens.shape
    return tokens[:, :, None, :, :].expand(batch, heads, 2, length, dim).reshape(batch, 2 * heads, length, dim)


def after_a_write(query, keys, values):
    keys[:, :, 10:200] = 0
    values.mul_(2)
    return sdpa(query, keys, values)


def after_a_write_to_the_original_of_a_repeat(query, keys, values):
    keys.mul_(2)
    return sdpa(query.repeat(1, 2, 1, 1), repeated(keys), repeated(values))


def with_dropout(query, keys, values):
    torch.manual_seed(0)
    return sdpa(query, keys, values, dropout_p=0.5)


MASK = torch.arange(3 * 303).view(3, 303) % 7 > 0

# name -> what is done with a query [2, 2, 3, 32] and the keys and values, and the path that it takes
USES = {
    "plain": (sdpa, "fused"),
    "keywords": (lambda q, k, v: sdpa(query=q, key=k, value=v, attn_mask=MASK, scale=0.3), "fused"),
    "grouped": (lambda q, k, v: sdpa(q.repeat(1, 3, 1, 1), k, v, enable_gqa=True), "fused"),
    "repeated heads": (lambda q, k, v: sdpa(q.repeat(1, 2, 1, 1), repeated(k), repeated(v)), "fused"),
    "idle conversions": (lambda q, k, v: sdpa(q, k.contiguous(), v.to(q.dtype).to(q.device)), "fused"),
    "negative scale": (lambda q, k, v: sdpa(q, k, v, scale=-0.2), "fused"),
    "is_causal": (lambda q, k, v: sdpa(q, k, v, is_causal=True), "dense"),
    "dropout": (with_dropout, "dense"),
    "written to": (after_a_write, "dense"),
    "written to, then repeated": (after_a_write_to_the_original_of_a_repeat, "dense"),
    "sides swapped": (lambda q, k, v: sdpa(q, v, k), "dense"),
    "keys twice": (lambda q, k, v: sdpa(q, k, k), "dense"),
    "as the query": (lambda q, k, v: sdpa(k, k, v), "dense"),
    "a broadcast query": (lambda q, k, v: sdpa(q[:1], k, v), "dense"),
    "oldest tokens": (lambda q, k, v: sdpa(q, k[:, :, :200, :], v[:, :, :200, :]), "dense"),
    "newest tokens": (lambda q, k, v: sdpa(q, k[:, :, -200:], v[:, :, -200:]), "dense"),
    "float64": (lambda q, k, v: sdpa(q.double(), k.to(torch.float64), v.double()), "dense"),
    "eager": (lambda q, k, v: (q @ k.transpose(2, 3)).softmax(3) @ v, "dense"),
    "another reshape": (lambda q, k, v: repeated(k).reshape(8, -1, 32), "dense"),
    "in a list": (lambda q, k, v: torch.cat([k, v, q], dim=2), "dense"),
    "copied": (lambda q, k, v: torch.empty(k.shape).copy_(k), "dense"),
    "numpy": (lambda q, k, v: torch.from_numpy(v.numpy()), "dense"),
    "deepcopy": (lambda q, k, v: copy.deepcopy(k), "dense"),
}


@pytest.mark.parametrize("use", USES)
def test_each_use_gives_what_dense_tensors_give(use):
    function, path = USES[use]
    cache, query = filled(*torch.randn(2, 2, 2, 300, 32)), torch.randn(2, 2, 3, 32)
    twin, new = copy.deepcopy(cache), torch.randn(2, 2, 2, 3, 32)
    feed(twin, *new)
    expected = function(query, twin.layers[0].keys.clone(), twin.layers[0].values.clone())
    assert relative_error(function(query, *cache.update(*new, 0)), expected) < 1e-4
    assert cache.describe().split("\n")[1].split()[1] == path
