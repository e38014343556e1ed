"""`tq-eval profile`: measure a profile, draw it, and see what it gains on text that it has not met."""

import argparse
import inspect
import math
import random
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean, geometric_mean
from typing import NamedTuple

import torch
from tqdm import tqdm

from tq_hf import Profile
from tq_hf.internals import CACHE_KEYWORD, PAGE, AdaptiveRecipe, built_in_texts, head_shares

from ...inputs import prose
from ...inputs.errors import UserError, first_line
from ...report.looks import literal
from ...report.plots import panels_of
from ...report.table import aligned
from ...running.methods import FULL, make_cache
from ...running.models import Model
from ...running.prefill import prefilled

_MOST_TOKENS, _OWN_PASSAGES = 1472, 3
_GOOD_KL = 0.005
_FURTHER_BITS = (4, 4.5, 5, 6, 7, 8)  # tried in turn until one is good
_SHADES = " .:-=+*#%@"


class Loss(NamedTuple):
    kl_by_kind: dict[str, float]
    bits_held: float

    @property
    def kl(self) -> float:
        return geometric_mean(max(kl, 1e-12) for kl in self.kl_by_kind.values())


def passage_length(most: int) -> int:
    """A passage's last page of tokens is scored, straight after a page has been packed.

    No other falls due among them, so one forward gives the very predictions that a token at a time would.
    """
    window = AdaptiveRecipe().window
    return (most - window) // PAGE * PAGE + window


@torch.no_grad()
def losses(model: Model, methods: list[str], passages_by_kind: dict[str, list[list[int]]]) -> dict[str, Loss]:
    """The losses of our default recipe's methods, on passages of one `passage_length`."""
    network, bits = model.network, {}
    divergences: dict[str, dict[str, list[float]]] = {method: {} for method in methods}
    passages = [(kind, passage) for kind, of_kind in passages_by_kind.items() for passage in of_kind]
    for kind, passage in tqdm(passages, desc="Testing", unit="passage"):
        prefix, scored = torch.tensor([passage], device=network.device).tensor_split([-PAGE], dim=1)
        log_probs = {}
        for filled in prefilled(network, [FULL, *methods], 0, prefix):
            for method, reading in filled.readings.items():
                bits[method] = reading.bits()
                log_probs[method] = network(scored, **{CACHE_KEYWORD: reading.cache}).logits[0].float().log_softmax(1)
        for method in methods:
            by_token = (log_probs[FULL].exp() * (log_probs[FULL] - log_probs[method])).sum(1)
            divergences[method].setdefault(kind, []).append(float(by_token.mean()))
    return {
        method: Loss({kind: fmean(kls) for kind, kls in by_kind.items()}, bits[method])
        for method, by_kind in divergences.items()
    }


def gain_table(widths: list[float], plain: list[Loss], profiled: list[Loss]) -> str:
    def cells(loss: Loss) -> list[str]:
        return [f"{loss.bits_held:.2f}", *(f"{kl:.4f}" for kl in (*loss.kl_by_kind.values(), loss.kl))]

    table = [["bits", "profile", "bits held", *plain[0].kl_by_kind, "KL", "gain"]]
    for bits, without, with_it in zip(widths, plain, profiled, strict=True):
        table.append([f"{bits:g}", "without", *cells(without), ""])
        table.append(["", "with", *cells(with_it), f"{without.kl / with_it.kl:.2f}×"])
    return aligned(table)


def run_profile(model: Model, out: Path, text: str | None, widths: list[float]) -> None:
    if not out.parent.is_dir() or out.is_dir():
        raise UserError(f"Cannot write {out}: --out names a file in a folder that exists.")
    for bits in widths:  # bad bits fail before any wait
        make_cache(f"turboquant:{bits:g}", model.config)
    length = passage_length(min(_MOST_TOKENS, model.context))
    texts, tests = built_in_texts(), _built_in_tests(model, length)
    if text is not None:
        text_passages = _passages(model, text, length)
        texts, tests = (
            texts + list(map(model.decode, text_passages[: len(text_passages) // 2])),
            {"your text": text_passages[len(text_passages) // 2 :]},
        )
    try:
        profile = Profile.measure(model.network, model.tokenizer, texts)
    except ValueError as error:
        raise UserError(first_line(error)) from None
    profile.save(out)
    picture = out.with_name(f"{out.name}.png")
    _draw(head_shares(profile), model.name, picture)
    print(f"{_as_text(head_shares(profile))}\nWrote {out} and {picture}.", flush=True)

    by_bits = _losses_by_bits(model, widths, tests, profile=out)
    for bits in _FURTHER_BITS:
        if bits > max(by_bits) and not _good_settings(by_bits, profile=out):
            by_bits |= _losses_by_bits(model, [bits], tests, profile=out)
    table = gain_table(list(by_bits), *map(list, zip(*by_bits.values(), strict=True)))
    print(f"\n{table}\nKL is the geometric mean over passages of {length:,} tokens, none of them in the profile.")
    print(f"Bits held count every byte, a value. Below a KL of {_GOOD_KL}, about 98 next tokens in 100 are unchanged.")
    if good := _good_settings(by_bits, profile=out):
        print(f"The smallest cache that reaches it: TurboQuantCache(model, {min(good, key=good.__getitem__)})")
    else:
        print("No width reaches it. Use DynamicCache, or name the darkest layers in skip_layers.")


def _losses_by_bits(
    model: Model, widths: list[float], tests: dict[str, list[list[int]]], *, profile: Path
) -> dict[float, tuple[Loss, Loss]]:
    """The losses at several widths, without the profile, and with it."""
    methods = {bits: (f"turboquant:{bits:g}", f"turboquant:{bits:g}:profile={str(profile)!r}") for bits in widths}
    measured = losses(model, [method for pair in methods.values() for method in pair], tests)
    return {bits: (measured[plain], measured[profiled]) for bits, (plain, profiled) in methods.items()}


def _good_settings(by_bits: dict[float, tuple[Loss, Loss]], *, profile: Path) -> dict[str, float]:
    """The bits that each holds."""
    return {
        f"bits={bits:g}{option}": loss.bits_held
        for bits, pair in by_bits.items()
        for option, loss in zip(("", f", profile={str(profile)!r}"), pair, strict=True)
        if loss.kl < _GOOD_KL
    }


def _passages(model: Model, text: str, length: int) -> list[list[int]]:
    tokens, begin = model.encode(text, special=False), model.encode("")[:1]
    count = 2 * min(_OWN_PASSAGES, len(tokens) // (2 * length))
    if not count:
        raise UserError(
            f"The text has {len(tokens):,} tokens, and needs {2 * length:,}: half to measure, half to test."
        )
    return [(begin + tokens[nth * (len(tokens) // count) :])[:length] for nth in range(count)]


def _built_in_tests(model: Model, length: int) -> dict[str, list[list[int]]]:
    """Python's own manual and source are at hand everywhere."""
    chance = random.Random(0)
    facts = " ".join(f"Berth {berth} was let for {chance.randrange(1000, 10000)} crowns." for berth in range(1, 13))
    recalled = model.encode(f"\nAgain: {facts}", special=False)[:PAGE]
    recall = model.encode(prose.log(length // 30, fact=facts, after=1))[: length - len(recalled)] + recalled
    return {
        "prose": [model.encode(topics["types"])[:length]],
        "code": [model.encode(inspect.getsource(argparse.HelpFormatter))[:length]],
        "recall": [recall],
    }


def _as_text(shares: dict[int, list[float]]) -> str:
    top = max(map(max, shares.values()))

    def shade(share: float) -> str:
        halvings = int(math.log2(top / share)) if share else len(_SHADES)
        return 2 * _SHADES[max(0, len(_SHADES) - 1 - halvings)]

    lines = [f"{layer:5} |{' '.join(map(shade, heads))}|" for layer, heads in shares.items()]
    return "\n".join([f"layer  KV heads; each step of '{_SHADES}' doubles how much a head's error matters", *lines])


def _draw(shares: dict[int, list[float]], title: str, path: Path) -> None:
    figure, (axes,) = panels_of(1, 1, 8, 3.5)
    image = axes.imshow(torch.tensor(list(shares.values())).T.clamp_min(1e-9).numpy(), norm="log", aspect="auto")
    axes.set_xticks(range(len(shares)), map(str, shares), fontsize=7)
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel="layer", ylabel="KV head", title=literal(title))
    figure.colorbar(image, label="share of the harm")
    figure.savefig(path)
