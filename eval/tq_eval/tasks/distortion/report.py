"""The table and the plot of a distortion run."""

import math
from collections.abc import Iterator

import numpy as np

from ...report.looks import Looks
from ...report.plots import Figure, panels_of
from ...report.scores import Methods
from ...report.table import Section
from ...running.runs import Run

_LOWER_BOUND, _UPPER_BOUND = 1.0, math.sqrt(3) * math.pi / 2


def bounds(bits: int) -> tuple[float, float]:
    """The paper's bounds on the MSE of a unit vector. For d × the inner-product error, the upper one is 2π higher."""
    return _LOWER_BOUND / 4**bits, _UPPER_BOUND / 4**bits


def section(run: Run, methods: Methods, against: str) -> Section:
    table = [
        [
            "Bits",
            "Lower bound",
            "MSE",
            "Upper bound",
            "d × IP error, mse",
            "d × IP error, prod",
            "Gain, mse",
            "Gain, prod",
        ]
    ]
    for plain, product in zip(methods["mse"], methods["prod"], strict=True):
        lowest, highest = bounds(plain["bits"])
        errors = (lowest, plain["mse"], highest, plain["product_error"], product["product_error"])
        gains = (f"{row['gain']:.3f}" for row in (plain, product))
        table.append([str(plain["bits"]), *(f"{error:.4g}" for error in errors), *gains])
    notes = [
        "{count} unit vectors of {dim} dimensions. MSE is that of TurboQuantMSE.".format(**run.settings),
        "The gain is the slope of estimated against true inner products (IP): 1 is unbiased.",
    ]
    return Section("Distortion", notes, table)


def plots(run: Run, methods: Methods, looks: Looks) -> Iterator[tuple[str, Figure]]:
    figure, (squared, product, gain) = panels_of(1, 3, 4, 3.5)
    bits = [row["bits"] for row in methods["mse"]]
    lowest, highest = np.array([bounds(one) for one in bits]).T
    for axes, upper in ((squared, highest), (product, 2 * math.pi * highest)):
        axes.semilogy(bits, upper, "--", color="grey", label="upper bound")
        axes.semilogy(bits, lowest, ":", color="grey", label="lower bound")
    gain.axhline(1, color="grey", linestyle=":")
    for axes, field, title in (
        (squared, "mse", "squared error"),
        (product, "product_error", "d × inner-product error"),
        (gain, "gain", "estimated over true inner product"),
    ):
        for method, rows in methods.items():
            if field != "mse" or method == "mse":  # the bounds on squared error are not the product variant's
                axes.plot(bits, [row[field] for row in rows], **looks.of_method(method))
        axes.set(xlabel="bits", title=title)
        axes.legend()
    yield "errors", figure
