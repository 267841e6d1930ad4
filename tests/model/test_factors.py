import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import factorgraphs as fg


@pytest.fixture
def graph():
    graph = fg.FactorGraph()
    graph.discrete("a", ["z", "y"])
    graph.discrete("b", 3)
    graph.discrete("c", ["no", "yes"])
    graph.discrete("x", 2, shape=(2, 3))
    return graph


def test_the_forms_of_a_table_agree(graph):
    scope, values = [graph["a"], graph["b"]], np.array([[1, 2, 3], [2, 4, 6]])
    for table in (
        fg.Table(scope, values),
        fg.Table(scope, log=np.log(values)),
        fg.Table(scope, lambda a, b: (b + 1) * {"z": 1, "y": 2}[a]),
        fg.Table(scope, np.asfortranarray(values, np.float32)),
        fg.Table(scope, np.broadcast_to(values.repeat(2, axis=1), (2, 6))[:, ::2]),
    ):
        assert_allclose(table.values, values)


def test_the_forms_of_a_conditional_agree(graph):
    a, b, c = graph["a"], graph["b"], graph["c"]
    yes = {(s, n): 0.1 * n + 0.5 * (s == "y") for n in (2, 0, 1) for s in "yz"}
    expected = [[[1 - yes[s, n], yes[s, n]] for n in range(3)] for s in "zy"]
    for probs in (
        expected,
        {key: [1 - p, p] for key, p in yes.items()},
        {key: {"yes": p, "no": 1 - p} for key, p in yes.items()},
        lambda s, n: [1 - yes[s, n], yes[s, n]],
    ):
        assert_allclose(fg.Categorical(c, probs, given=[a, b]).values, expected)
    swapped = fg.Categorical(c, {(n, s): [1 - p, p] for (s, n), p in yes.items()}, given=[b, a])
    assert_allclose(swapped.values.swapaxes(0, 1), expected)


def test_indicators(graph):
    scope, expected = [graph["a"], graph["b"]], [[0, 0, 1], [1, 0, 0]]
    assert_array_equal(fg.Indicator(scope, [("y", 0), ("z", 2)]).values, expected)
    assert_array_equal(fg.Indicator(scope, lambda a, b: b == {"y": 0, "z": 2}[a]).values, expected)
    assert_array_equal(fg.Indicator(graph["b"], [0, 2]).values, [1, 0, 1])


def test_a_boolean_table_is_no_list_of_states(graph):
    scope = list(graph["x"][0, :2])
    for mask in (np.eye(2, dtype=bool), [[True, False], [False, True]]):
        assert_array_equal(fg.Indicator(scope, mask).values, np.eye(2))
    assert_array_equal(fg.Indicator(graph.discrete("flag", [False, True]), [True]).values, [0, 1])
    with pytest.raises(fg.ModelError, match="could be a table"):
        fg.Indicator(scope, np.eye(2))


def test_pandas_tables_are_read_by_label_or_refused(graph):
    a, c = graph["a"], graph["c"]
    row = pd.Series({"yes": 0.9, "no": 0.1})
    assert_allclose(fg.Categorical(c, row).values, [0.1, 0.9])
    assert_allclose(fg.infer(graph, {c: fg.Likelihood(row)})[c].probs, [0.1, 0.9])
    table = pd.DataFrame({"yes": [1, 0.25], "no": [0, 0.75]}, index=["y", "z"])
    assert_allclose(fg.Categorical(c, table, given=a).values, [[0.75, 0.25], [0, 1]])
    for values in (table, [row, row]):
        with pytest.raises(fg.ModelError, match="labels"):
            fg.Table([a, c], values)


def test_a_factor_keeps_its_own_numbers(graph):
    values = np.array([1.0, 3.0])
    factor = graph.add(fg.Table([graph["a"]], values))
    values[:] = 1
    assert fg.infer(graph)["a"]["y"] == 0.75
    with pytest.raises(ValueError, match="read-only"):
        factor.values[0] = 2


def test_tables_broadcast_over_a_group(graph):
    by_column = np.array([[1, 1], [1, 3], [4, 1]])
    graph.add(fg.Table([graph["x"]], by_column))
    graph.add(fg.Table([graph["x"]], [[[1, 1]], [[1, 2]]]))
    assert_allclose(fg.infer(graph)["x"][1], [[1 / 2, 3 / 4, 1 / 5], [2 / 3, 6 / 7, 1 / 3]])


@pytest.mark.parametrize(
    "row",
    [
        [0.33, 0.33, 0.33],
        [0.3333, 0.3333, 0.3333],
        [0.167, 0.167, 0.667],
        [0.13, 0.88, 0],
        [0.9999, 0, 0],
        np.float32([0.1, 0.2, 0.7]),
    ],
)
def test_rounded_rows_are_normalised(graph, row):
    assert_allclose(
        fg.Categorical(graph["b"], row).values, np.float64(row) / np.float64(row).sum(), rtol=1e-15
    )


@pytest.mark.parametrize(
    "row", [[0.3, 0.3, 0.3], [0.5, 0.49, 0], [0.333, 0.333, 0.331], [0, 0, 0], [20, 30, 50], [1e308] * 3]
)
def test_rows_that_are_really_off(graph, row):
    with pytest.raises(fg.ModelError, match=r"Categorical\(b \| a\), the row for a=y sums to"):
        fg.Categorical(graph["b"], [[1, 0, 0], row], given=graph["a"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda g: fg.Table([g["a"], g["c"]], [[1, 1], [np.nan, 1]]), r"Table\(a, c\) has nan at a=y, c=no"),
        (lambda g: fg.Table([g["a"]], [1, -2]), "has -2.0 at a=y"),
        (lambda g: fg.Table([g["a"]], log=[np.inf, 0]), "has inf at a=z"),
        (lambda g: fg.Table([g["x"][0]], [[1, 1], [1, 1], [1, -1]]), r"table \[2\], x=1"),
        (lambda g: fg.Table([g["a"], g["b"]], np.ones((3, 2))), r"shape \(2, 3\), not \(3, 2\)"),
        (lambda g: fg.Table([g["a"]], np.ones((4, 2))), r"shape \(2,\), not \(4, 2\)"),
        (lambda g: fg.Table([g["a"], g["c"]], [1, 2]), r"shape \(2, 2\), not \(2,\)"),
        (lambda g: fg.Table([g["a"], g["c"]], [[1, 2], [3]]), "rectangular"),
        (lambda g: fg.Table([g["a"]], np.array([1j, 1])), "real numbers"),
        (lambda g: fg.Table([g["a"]], [1, 1], log=[0, 0]), "either"),
        (lambda g: fg.Table(["a"], [1, 1]), "takes variables"),
        (lambda g: fg.Table([g["x"][0], g["x"][:, 0]], np.ones((2, 2))), "do not broadcast"),
        (lambda g: g.add(fg.Table([g["a"], g["a"]], np.ones((2, 2)))), "holds 'a' twice"),
        (lambda g: g.add(fg.Table([g["x"][0], g["x"][0, ::-1]], np.ones((2, 2)))), r"holds 'x\[0,1\]' twice"),
        (lambda g: g.add(fg.Table([fg.FactorGraph().discrete("a", 2)], [1, 1])), "another graph"),
        (lambda g: fg.Categorical(g["c"], {"z": [1, 0]}, given=g["a"]), "nothing for a=y"),
        (lambda g: fg.Categorical(g["c"], [1.5, -0.5]), "has -0.5"),
        (lambda g: g.discrete("a", 2), "already in use"),
        (lambda g: g.discrete("x[0,1]", 2), "already in use"),
        (lambda g: g.discrete("d", ["p", "p"]), "twice"),
        (lambda g: g.discrete("d", [1, "1"]), "twice"),
        (lambda g: g.discrete("d", []), "at least one"),
        (lambda g: g.discrete("d", "yes"), "ordered list"),
        (lambda g: g.discrete("d", ["p", None]), "write it as text"),
        (lambda g: g.discrete("d", 2, shape=-1), "whole numbers"),
    ],
)
def test_mistakes_are_named(graph, make, message):
    with pytest.raises(fg.ModelError, match=message):
        make(graph)
    assert not graph.factors


def test_a_function_over_too_many_states_is_refused_before_it_is_called():
    graph = fg.FactorGraph()
    with pytest.raises(fg.TooLarge):
        fg.Table(list(graph.discrete("x", 2, shape=50)), lambda *states: 1 / 0)
