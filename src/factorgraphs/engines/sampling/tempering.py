"""Annealed importance sampling with resampling (Del Moral, Doucet and Jasra, 2006), on separate islands.

The draws begin from the discrete factors alone. The integral over the real variables then comes in by
degrees, as a rising power, so that the weights of no step collapse. Islands share only those powers, and
their disagreement gives the standard errors.
"""

import math
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Codes, Floats, Ints
from factorgraphs.engines.estimates import Estimate, Request
from factorgraphs.engines.sampling.chains import Keep
from factorgraphs.engines.sampling.integrated import PER_RANK, IntegratingWalker
from factorgraphs.engines.sampling.weighted import TRUSTED, Proposal, none_positive
from factorgraphs.model.accounts import Account
from factorgraphs.runtime.threads import crew

ISLANDS = 32
_ENOUGH_ISLANDS = 10
_KEPT = 0.7
"""The share of the effective samples that a step leaves."""
_MOST_RETREATS = 300
_LIGHT = 1e7


class Population(NamedTuple):
    states: Codes
    """Shaped `(islands, draws, variables)`. Those of one island weigh the same."""
    probs: Floats
    """Each island's mean conditional probability of each state."""
    log_z: Floats
    steps: int
    is_settled: bool

    @property
    def shares(self) -> Floats:
        return _normalised(self.log_z)

    def summary(self, values: Floats) -> Estimate:
        """From each island's `values`, which are like probabilities."""
        shares = self.shares
        overlap, means = float(shares @ shares), shares @ values
        # One island that outweighs all says nothing of the error, which can then be as large as any.
        spread = (
            shares**2 @ (values - means) ** 2 / (1 - overlap) if overlap < 0.9 else np.full(len(means), 0.25)
        )
        is_varied = spread > 1e-15
        effective = ((means * (1 - means))[is_varied] / spread[is_varied]).min(
            initial=self.states.shape[1] / overlap
        )
        account = Account(
            converged=bool(self.is_settled and effective >= TRUSTED and overlap * _ENOUGH_ISLANDS < 1),
            iterations=self.steps,
            effective_sample_size=max(float(effective), 1),
            log_evidence_error=math.sqrt(max(ISLANDS * overlap - 1, 0) / (ISLANDS - 1)),
        )
        log_z = float(np.logaddexp.reduce(self.log_z)) - math.log(ISLANDS)
        return Estimate(means, log_z if self.is_settled else None, account, np.sqrt(spread))


def _normalised(logs: Floats) -> Floats:
    weights = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)  # type: ignore[no-any-return]


def _longest_step(weights: Floats, scores: Floats, most: float) -> float:
    weights, scores = weights[weights > 0], scores[weights > 0]
    scores = scores - scores.max()

    def is_short(step: float) -> bool:
        gains = np.exp(step * scores)
        return bool((weights @ gains) ** 2 >= _KEPT * (weights @ gains**2))

    if is_short(most):
        return most
    low, high = math.log(-0.1 / scores.min()), math.log(most)
    while high - low > 0.01:
        low, high = (middle, high) if is_short(math.exp(middle := (low + high) / 2)) else (low, middle)
    return math.exp(low)


def _resample(logs: Floats, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Systematically, on each island. Returns an index."""
    islands, size = logs.shape
    ends = _normalised(logs).cumsum(axis=1)
    points = (np.arange(size) + rng.random((islands, 1))) / size * ends[:, -1:]
    picks = np.array([each.searchsorted(own, "right") for each, own in zip(ends, points, strict=True)])
    return np.arange(islands)[:, None], picks


class Tempering:
    def __init__(self, walker: IntegratingWalker, count: int, request: Request) -> None:
        self._walker, self._budget, self._size = walker, request.budget, -(-count // ISLANDS)
        each = 13.0 * len(walker.flat.sizes) + 100
        self._budget.require(
            ISLANDS * (self._size * each + 32 * len(walker.prior)) + walker.lanes * walker.lane_bytes,
            "Importance sampling",
            " Take fewer samples, or raise max_memory.",
        )
        self._rng, *self._rngs = map(np.random.default_rng, request.seed.spawn(ISLANDS + 1))
        self._power = 0.0

    def _sweep(self, states: Codes, power: float, count: int) -> tuple[Floats, Floats, Floats]:
        """Moves the states, and returns their log weights, their ranks and the islands' probabilities."""
        walker, budget, size = self._walker, self._budget, self._size
        totals, sums = np.empty((2, ISLANDS, size)), np.zeros((ISLANDS, len(walker.prior)))
        length = -(-size // -(-size // walker.lanes))

        def work(island: int, worker: int) -> None:
            for first in range(0, size, length):
                some = slice(first, first + length)
                totals[:, island, some] = walker.sweep(
                    states[island, some], power, count, Keep(sums[island]), self._rngs[island]
                )
                (budget.silent() if worker else budget).tick(self._power**0.5)

        is_light = walker.sweep_cost * size * ISLANDS < _LIGHT
        with crew(1 if is_light else budget.threads, budget.pulse) as run:
            run(work, ISLANDS)
        sums[:, walker.fixed_states] = size
        return totals[0], totals[1], sums / size

    def _first_draws(self, proposal: Proposal) -> tuple[Codes, Floats]:
        """With their log weights. One that is impossible gives way to another, with no weight."""
        states = np.empty((ISLANDS, self._size, len(self._walker.flat.sizes)), np.int32)
        logs = np.empty((ISLANDS, self._size))
        for island, rng in enumerate(self._rngs):
            drawn, logs[island] = proposal.draw(self._size, rng)
            states[island] = drawn[:, : states.shape[2]]
            self._budget.tick()
        if not (is_possible := logs > -np.inf).any():
            raise none_positive(logs.size)
        states[~is_possible] = states[np.unravel_index(is_possible.argmax(), logs.shape)]
        return states, np.maximum(logs, -1e300)

    def run(self, proposal: Proposal) -> Population:
        states, pending = self._first_draws(proposal)
        logs, ranks, probs = self._sweep(states, 0.0, 0)
        top, most, steps, retreats, is_settled = ranks.max(), 1.0, 0, 0, True
        while self._power < 1:
            scores, rest = logs + PER_RANK * (ranks - top), 1 - self._power
            step = _longest_step(_normalised(pending.ravel()), scores.ravel(), min(most, rest))
            power, weighed = 1.0 if step == rest else self._power + step, pending + step * scores
            log_z = np.logaddexp.reduce(weighed, axis=1) - math.log(self._size)
            picks, shares = _resample(weighed, self._rng), _normalised(log_z)
            new_logs, new_ranks, probs = self._sweep(moved := states[picks], power, 1)
            # A sweep keeps the distribution. If it does not, the step has passed over states that were too
            # rare to be drawn, and now matter.
            rises = new_logs - logs[picks] + PER_RANK * (new_ranks - ranks[picks])
            drift = abs(step * shares @ rises.mean(axis=1))
            if drift > 0.01 + 5 * math.sqrt(shares @ shares / self._size):
                if retreats < _MOST_RETREATS:
                    most, retreats = step * min(0.5, 2 / drift), retreats + 1
                    continue
                is_settled = False
            lift = power * PER_RANK * max(new_ranks.max() - top, 0)
            is_settled &= lift < 50
            states, logs, ranks, top = moved, new_logs, new_ranks, max(new_ranks.max(), top)
            pending = np.broadcast_to(log_z[:, None] - lift, logs.shape)
            self._power, most, steps = power, 1.0, steps + 1
        return Population(states, probs, pending[:, 0], steps, bool(is_settled))
