"""A model as a factor graph."""

from typing import Any

import numpy as np

from factorgraphs.apps.hmm.sequences import Sequences
from factorgraphs.apps.kalman.parameters import Parameters, picked, places_of
from factorgraphs.arrays import Floats
from factorgraphs.model.graph import FactorGraph
from factorgraphs.model.normal import Normal


def unroll(model: Parameters, data: Sequences, drift: Floats) -> tuple[FactorGraph, dict[str, Any]]:
    """`drift` is what the move out of each row adds."""
    graph, (m, n) = FactorGraph(), model.observation.shape[-2:]
    values = data.by_step(data.values) if data.form == "array" else data.values
    x = graph.real("state", dim=n, shape=values.shape[:-1]).reshape(-1)
    y = graph.real("observation", dim=m, shape=values.shape[:-1]).reshape(-1)
    series, step = places_of(data)
    firsts, later, known = (
        np.flatnonzero(step == 0),
        np.flatnonzero(step),
        np.flatnonzero(~model.is_diffuse),
    )
    if len(known):
        mean = picked(model.initial_mean[..., known], 1, firsts, series[firsts])
        cov = picked(model.initial_cov[..., known[:, None], known], 2, firsts, series[firsts])
        graph.add(Normal(x[firsts] if len(known) == n else np.eye(n)[known] @ x[firsts], mean, cov=cov))
    moves, cov = (picked(a, 2, series[later], step[later] - 1) for a in (model.transition, model.process_cov))
    if len(later):
        graph.add(
            Normal(x[later], moves @ x[later - 1] + (drift[later - 1] if drift.ndim > 1 else drift), cov=cov)
        )
    reads, cov = (picked(a, 2, series, step) for a in (model.observation, model.observation_cov))
    graph.add(Normal(y, reads @ x + picked(model.bias, 1, series, step), cov=cov))
    return graph, {"observation": values}
