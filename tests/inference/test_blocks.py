"""Graphs whose tables span many blocks: every kind of index pattern, held operands and skipped zeros."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import factorgraphs as fg
from tests.oracle import Model, log_sum, marginal, random_evidence


def check_many_blocks(seed, cardinalities, rows=0):
    rng = np.random.default_rng(seed)
    model = Model(cardinalities)
    for _ in range(12):
        scope = rng.permutation(len(cardinalities))[: rng.integers(1, 5)].tolist()
        logs = rng.normal(0, 300 if seed % 3 == 2 else 1, [cardinalities[i] for i in scope])
        logs[rng.random(logs.shape) < 0.05] = -np.inf
        if len(logs) > 4:
            logs[rng.integers(len(logs))] = -np.inf
        logs.flat[0] = 0  # So that some assignment is possible.
        model.graph.add(fg.Table([model.variables[i] for i in scope], log=logs))
        model.logs = model.logs + model.spread(scope, logs)
    plan = fg.plan(model.graph, method=fg.JunctionTree(order=list(rng.permutation(model.names))))
    posterior = plan.infer()
    for i, name in enumerate(model.names):
        assert_allclose(posterior[name].probs, marginal(model.logs, [i]), 1e-9, 1e-12)
    assert_allclose(posterior.joint("v4", "v1").probs, marginal(model.logs, [4, 1]), 1e-9, 1e-12)
    best = plan.most_probable()
    assert_allclose([best.log_score, model.logs[tuple(map(best.indices, model.names))]], model.logs.max())

    cases = [random_evidence(rng, model, hard=0.1, soft=0.03) for _ in range(rows)]
    batch = plan.infer(pd.DataFrame(cases, columns=model.names, dtype=object), on_impossible="flag")
    for row, case in enumerate(cases):
        logs = model.given(case)
        assert_allclose(batch.log_evidence[row], log_sum(logs), 1e-9)
        if batch.possible[row]:
            assert_allclose(batch["v2"].probs[row], marginal(logs, [2]), 1e-9, 1e-12)


@pytest.mark.parametrize("seed", range(45))
def test_against_the_joint_table(seed):
    sizes = np.random.default_rng(seed).permutation([2, 2, 2, 3, 3, 4, 5, 9, 17])
    check_many_blocks(seed, sizes[:8].tolist(), rows=9)
