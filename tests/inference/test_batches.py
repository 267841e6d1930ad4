import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import factorgraphs as fg
from tests.oracle import chain

ASIA = fg.examples.asia()


def cases(rows, seed=0):
    frame = fg.sample(ASIA, rows, rng=seed).to_frame("pandas")
    return frame.mask(np.random.default_rng(seed).random(frame.shape) < 0.5)


@pytest.mark.parametrize(
    "convert",
    [
        lambda f: f,
        lambda f: f.astype(object),
        lambda f: f.astype("category"),
        lambda f: f.astype("string[python]"),
        lambda f: f.map(lambda cell: {"yes": "yes", "no": "no"}.get(cell)).astype(object),
        pl.from_pandas,
        lambda f: pl.from_pandas(f).cast(pl.Categorical),
        lambda f: pl.from_pandas(f).cast(pl.Enum(["maybe", "no", "yes"])),
    ],
)
def test_each_row_uses_what_it_has(convert):
    frame = cases(300)
    batch = fg.infer(ASIA, convert(frame))
    for row in range(0, 300, 7):
        single = fg.infer(ASIA, frame.iloc[row])
        assert batch.log_evidence[row] == pytest.approx(single.log_evidence, abs=1e-12)
        assert_allclose([batch[name].probs[row] for name in single], [m.probs for m in single.values()])


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"x[0]": [1, np.nan, 0], "x[1]": [None] * 3}),
        pd.DataFrame({"x[0]": pd.array([1, None, 0], "Int8")}),
        pd.DataFrame({"x[0]": ["1", pd.NA, 0]}),
        pd.DataFrame({"x[0]": [True, None, False]}),
        pl.DataFrame({"x[0]": [1, None, 0], "x[1]": [None] * 3}),
        pl.DataFrame({"x[0]": [1.0, np.nan, 0.0]}),
        pl.DataFrame({"x[0]": [True, None, False]}),
    ],
)
def test_numbers_with_gaps(frame):
    graph, x = chain(2, np.log([[3, 1], [1, 3]]))
    probs = fg.infer(graph, frame)[x].probs
    assert probs.shape == (3, 2, 2)
    assert_allclose(probs[:, 1, 1], [0.75, 0.5, 0.25])


def test_results_do_not_depend_on_the_threads():
    frame, fractions = cases(120_000), []
    one, three = fg.infer(ASIA, frame, threads=1), fg.infer(ASIA, frame, threads=3, progress=fractions.append)
    assert_array_equal(one.to_frame(), three.to_frame())
    assert_array_equal(one.log_evidence, three.log_evidence)
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


def test_frames_come_back_in_kind():
    frame = cases(3).set_axis(["p", "q", "r"])
    marginals = fg.infer(ASIA, frame, targets=["tub", "asia"]).to_frame()
    assert list(marginals.columns) == ["tub=yes", "tub=no", "asia=yes", "asia=no"]
    assert list(marginals.index) == list(fg.most_probable(ASIA, frame).to_frame().index) == ["p", "q", "r"]
    assert list(fg.sample(ASIA, 2, frame).to_frame().index) == list("ppqqrr")
    assert fg.infer(ASIA, pl.from_pandas(frame)).to_frame().shape == (3, 16)
    assert isinstance(fg.most_probable(ASIA, pl.from_pandas(frame)).to_frame(), pl.DataFrame)
    assert fg.infer(ASIA, targets="smoke").to_frame("polars").rows() == [
        ("smoke", "yes", pytest.approx(0.5)),
        ("smoke", "no", pytest.approx(0.5)),
    ]


def test_no_rows_and_no_columns():
    assert fg.infer(ASIA, cases(3)[:0])["tub"].probs.shape == (0, 2)
    assert fg.most_probable(ASIA, cases(3)[:0]).to_frame().shape == (0, 8)
    assert_allclose(fg.infer(ASIA, cases(3)[[]])["smoke"].probs, np.full((3, 2), 0.5))


def test_impossible_rows_are_named_or_flagged():
    frame = pd.DataFrame({"tub": ["no", "yes", "yes"], "either": ["no", "no", None]}, index=["p", "q", "r"])
    with pytest.raises(fg.ImpossibleEvidence, match=r"Row 1 \(index q\).*tub=yes, either=no") as caught:
        fg.infer(ASIA, frame)
    assert caught.value.rows == (1,)
    flagged = fg.infer(ASIA, frame, on_impossible="flag")
    assert flagged.possible.tolist() == [True, False, True]
    assert_allclose(flagged["xray"]["yes"], [0.05, np.nan, 0.98])


def test_a_bad_cell_or_column_is_named():
    with pytest.raises(fg.ModelError, match="Row 2: 'tub' has no state 'yse'"):
        fg.infer(ASIA, pl.DataFrame({"tub": ["yes", None, "yse"]}))
    with pytest.raises(fg.ModelError, match="no variable named 'id'"):
        fg.infer(ASIA, pd.DataFrame({"id": [1], "tub": ["yes"]}))


def test_rows_of_a_graph_that_only_their_evidence_makes_narrow():
    graph = fg.FactorGraph()
    x = graph.discrete("x", 2, shape=80)
    first, second = np.triu_indices(80, 1)
    graph.add(fg.Table([x[first], x[second]], log=0.1 * np.eye(2)))
    cells = np.random.default_rng(0).integers(2, size=(40, 80)).astype(float)
    rows = np.arange(40)
    cells[rows, rows] = np.nan
    batch = fg.infer(graph, pd.DataFrame(cells, columns=[v.name for v in x]))
    lead = 0.1 * (2 * np.nansum(cells, axis=1) - 79)
    assert_allclose(batch[x].probs[rows, rows, 1], 1 / (1 + np.exp(-lead)))


def test_working_memory_does_not_grow_with_the_rows():
    graph, x = chain(300, np.log(np.arange(1, 101).reshape(10, 10)))
    frame = pd.DataFrame({"x[299]": np.arange(20_000) % 10})
    plan = fg.plan(graph, targets=x[0], max_memory="2MB")
    plan.infer(frame[:100])
    tracemalloc.start()
    plan.infer(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6  # Every row's messages together would take 500 MB.
