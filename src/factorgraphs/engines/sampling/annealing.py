"""A search for the mode of a hybrid graph, with the real variables at their best throughout."""

import math

import numpy as np

from factorgraphs.engines.estimates import Found, Request
from factorgraphs.engines.sampling.chains import Keep
from factorgraphs.engines.sampling.collapsed import CollapsedGibbs
from factorgraphs.engines.sampling.gibbs import GibbsSampler
from factorgraphs.errors import ModelError
from factorgraphs.model.accounts import Account
from factorgraphs.model.equations import GaussianFactor

_CHAINS, _STALLS = 16, 4
_HOT, _COLD, _FROZEN = 0.7, 20, 1e4
"""Powers of the distribution."""


def anneal(engine: CollapsedGibbs, request: Request) -> Found | None:
    """Each round is twice as long as the last, until several gain nothing. None if the case is impossible."""
    for factor, _ in engine.snapshot.groups:
        if isinstance(factor, GaussianFactor) and factor.given:
            _refuse_switched_constraints(factor)
    walker, rng = engine.walker(request), np.random.default_rng(request.seed)
    walker.integrates = False
    starter = GibbsSampler(engine.halves.discrete, engine.method)
    if not (first := starter.starts(request, walker, min(_CHAINS, walker.lanes), rng)):
        return None
    states, best, kept = np.array(first), (-math.inf, -math.inf), first[0]
    sweeps, stalls, has_time = 0, 0, True
    while has_time and stalls < _STALLS:
        stalls += 1
        for power in np.append(np.geomspace(_HOT, _COLD, sweeps), [_FROZEN] * 2).tolist():
            logs, ranks = walker.sweep(states, power, 1, Keep(), rng)
            has_time = request.budget.tick()
            if power >= _COLD or not has_time:
                scores = logs + np.array([walker.score(each) for each in states])
                i = np.lexsort((scores, ranks))[-1]
                if (ranks[i], scores[i] - 1e-9) > best:
                    best, kept, stalls = (ranks[i], scores[i]), states[i].copy(), 0
            if not has_time:
                break
        sweeps = max(2 * sweeps, 4)
    return Found(kept, best[1], account=Account(method="annealing", converged=stalls == _STALLS))


def _refuse_switched_constraints(factor: GaussianFactor) -> None:
    coefficients, _, variances, _ = factor.rows()
    exact = coefficients * (variances == 0)[..., None]
    if np.ptp(exact.reshape(-1, math.prod(factor.table_shape), math.prod(exact.shape[-2:])), axis=1).any():
        raise ModelError(
            f"Exact inference is out of reach, and a search cannot compare the modes of {factor.title}, "
            "whose zero variance changes with a state. Use infer or sample."
        )
