import numpy as np
import pytest

from tq_eval.inputs.vectors import embed_sentences, sentences
from tq_eval.running.runs import Run
from tq_eval.tasks.distortion.report import bounds


def test_distortion_lies_between_the_bounds(cli, tmp_path):
    cli("distortion", "--dim", 96, "--out", tmp_path)
    rows = Run.open(tmp_path / "distortion").rows()
    assert all(bounds(row["bits"])[0] < row["mse"] < bounds(row["bits"])[1] for row in rows[:8])
    assert [row["gain"] for row in rows[8:]] == pytest.approx([1] * 8, abs=0.03)


def test_recall_rises_with_bits_for_every_index(cli, tmp_path):
    np.save(tmp_path / "vectors.npy", np.asfortranarray(np.random.default_rng(0).normal(size=(700, 14))))
    cli("recall", "--vectors", tmp_path / "vectors.npy", "--queries", 200, "--out", tmp_path)
    rows = Run.open(tmp_path / "recall").rows()
    assert len(rows) == 14
    for two, four in zip(rows[::2], rows[1::2], strict=True):
        assert two["recall"][0] < four["recall"][0] < four["recall"][-1] == 1
        assert two["bytes"] < four["bytes"]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones(5), "shape (5,)"),
        (np.array([[1, 2], [np.nan, 1]]), "row 1 is zero or not finite"),
        (np.array([{}, {}]), "not a whole .npy file of numbers"),
        (np.ones((50, 8)), "needs at least 256"),
    ],
)
def test_bad_vectors_are_refused(refusal, tmp_path, array, message):
    np.save(tmp_path / "vectors.npy", array)
    assert message in refusal("recall", "--vectors", tmp_path / "vectors.npy", "--out", tmp_path)


def test_sentences_embed_by_meaning():
    cat, stocks, kitten = embed_sentences(
        "A cat is on the bed. Stock prices fell sharply today. The kitten sleeps on a soft pillow."
    )
    assert cat @ kitten > 0.4 > 0.1 > cat @ stocks
    assert cat @ cat == pytest.approx(1, abs=1e-5)


def test_sentences_are_distinct_and_long_enough():
    assert sentences("= Title =\nOne two  three four five. Short one. One two three four five.") == [
        "One two three four five."
    ]
