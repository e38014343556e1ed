"""`tq-eval profile`: measure a profile, draw it, and see what it gains on text that it has not met."""

import argparse
import inspect
import math
import random
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import torch

from tq_hf import Profile
from tq_hf.internals import built_in_texts, head_shares

from . import prose
from .errors import UserError, first_line
from .methods import FULL, checked_methods
from .models import Model
from .report.plots import literal, panels_of
from .report.table import aligned
from .tasks.fidelity import Shape, measure_passages

_PREFILL, _SCORED, _OWN_PASSAGES = 1408, 96, 3
_SHADES = " .:-=+*#%@"


def run_profile(model: Model, out: Path, text: str | None, widths: list[float]) -> None:
    if not out.parent.is_dir() or out.is_dir():
        raise UserError(f"Cannot write {out}: --out names a file in a folder that exists.")
    plain = checked_methods([f"turboquant:{bits:g}" for bits in widths], model.config)[1:]
    length = min(_PREFILL + _SCORED + 1, model.context)
    texts, tests = built_in_texts(), _built_in_tests(model, length)
    if text is not None:
        own = _passages(model, text, length)
        texts, tests = texts + list(map(model.decode, own[: len(own) // 2])), own[len(own) // 2 :]
    try:
        profile = Profile.measure(model.network, model.tokenizer, texts)
    except ValueError as error:
        raise UserError(first_line(error)) from None
    profile.save(out)
    picture = out.with_name(f"{out.name}.png")
    _draw(head_shares(profile), model.name, picture)
    print(f"{_as_text(head_shares(profile))}\nWrote {out} and {picture}.", flush=True)

    profiled = [f"{method}:profile={str(out)!r}" for method in plain]
    shape = Shape(passages=len(tests), prefill=length - _SCORED - 1, score=_SCORED, batch_size=len(tests))
    rows: dict[str, list[dict[str, float]]] = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TurboQuantCache cannot hold")  # the table says it better
        for method, _, row in measure_passages(model, [FULL, *plain, *profiled], torch.tensor(tests), shape, seed=0):
            rows.setdefault(method, []).append(row)

    def cells(method: str) -> list[str]:
        return [f"{fmean(row['kl'] for row in rows[method]):.4f}", f"{rows[method][0]['bits']:.2f}"]

    table = [["bits", "KL without", "bits held", "KL with the profile", "bits held"]]
    table += [
        [f"{bits:g}", *cells(one), *cells(other)] for bits, one, other in zip(widths, plain, profiled, strict=True)
    ]
    source = "the second half of your text" if text else "prose, code and recall"
    print(f"\n{aligned(table)}\nOn {len(tests)} passages of {length:,} tokens from {source}, none in the profile.")
    print("Bits held count every byte, a value. Below a KL of 0.005, about 98 next tokens in 100 are unchanged.")


def _passages(model: Model, text: str, length: int) -> list[list[int]]:
    tokens, begin = model.encode(text, special=False), model.encode("")[:1]
    count = 2 * min(_OWN_PASSAGES, len(tokens) // (2 * length))
    if not count:
        raise UserError(
            f"The text has {len(tokens):,} tokens, and needs {2 * length:,}: half to measure, half to test."
        )
    return [(begin + tokens[nth * (len(tokens) // count) :])[:length] for nth in range(count)]


def _built_in_tests(model: Model, length: int) -> list[list[int]]:
    """Python's own manual and source are at hand everywhere."""
    chance = random.Random(0)
    facts = " ".join(f"Berth {berth} was let for {chance.randrange(1000, 10000)} crowns." for berth in range(1, 13))
    recalled = model.encode(f"\nAgain: {facts}", special=False)[:_SCORED]
    recall = model.encode(prose.log(length // 30, fact=facts, after=1))[: length - len(recalled)] + recalled
    return [
        model.encode(topics["types"])[:length],
        model.encode(inspect.getsource(argparse.HelpFormatter))[:length],
        recall,
    ]


def _as_text(shares: dict[int, list[float]]) -> str:
    top = max(max(own) for own in shares.values())

    def shade(share: float) -> str:
        halvings = int(math.log2(top / share)) if share else len(_SHADES)
        return 2 * _SHADES[max(0, len(_SHADES) - 1 - halvings)]

    lines = [f"{layer:5} |{' '.join(map(shade, own))}|" for layer, own in shares.items()]
    return "\n".join([f"layer  KV heads; each step of '{_SHADES}' doubles how much a head's error matters", *lines])


def _draw(shares: dict[int, list[float]], title: str, path: Path) -> None:
    figure, (axes,) = panels_of(1, 1, 8, 3.5)
    image = axes.imshow(torch.tensor(list(shares.values())).T.clamp_min(1e-9).numpy(), norm="log", aspect="auto")
    axes.set_xticks(range(len(shares)), map(str, shares), fontsize=7)
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel="layer", ylabel="KV head", title=literal(title))
    figure.colorbar(image, label="share of the harm")
    figure.savefig(path)
