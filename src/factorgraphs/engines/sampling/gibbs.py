"""Gibbs sampling in several chains, with the checks that say whether to believe it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Codes, Flags, Floats, spans
from factorgraphs.engines.estimates import Drawn, Estimate, Request
from factorgraphs.engines.sampling.chains import Keep, Walker
from factorgraphs.engines.sampling.starts import Starter
from factorgraphs.model.accounts import Account
from factorgraphs.model.approximations import Gibbs
from factorgraphs.runtime.budget import Budget
from factorgraphs.runtime.threads import crew

BATCHES = 8
"""For each chain. The spread of their means gives the standard errors."""
_SETTLED = 1.01
_LIGHT = 1e7


class _Chain(NamedTuple):
    halves: Floats
    """The mean conditional probability of each state, in each half of the sweeps."""
    squares: Floats
    """The mean square of its batches' means."""
    allowed: Flags
    trace: Codes


class Runs(NamedTuple):
    """Those of all the chains."""

    halves: Floats
    squares: Floats
    traces: Codes
    sweeps: int
    is_trapped: bool

    def summary(self) -> Estimate:
        """Each state's indicator has the variance p (1 - p). R-hat adds that of the half-chains' means."""
        halves, squares, sweeps = self.halves, self.squares, self.sweeps
        probs, count = halves.mean(axis=(0, 1)), len(halves)
        within, between = (halves * (1 - halves)).mean(axis=(0, 1)), halves.var(axis=(0, 1), ddof=1)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            r_hat = np.sqrt(1 + (between / abs(within))[between > 1e-24].max(initial=0))
        of_batches = np.maximum(squares.mean(axis=0) - probs**2, 0) / (count * BATCHES - 1)
        variances = np.maximum(of_batches, halves.mean(axis=1).var(axis=0, ddof=1) / count)
        is_varied = variances > 1e-15
        effective = ((probs * (1 - probs))[is_varied] / variances[is_varied]).min(initial=sweeps)
        account = Account(
            converged=bool(r_hat < _SETTLED and not self.is_trapped),
            r_hat=float(r_hat),
            effective_sample_size=float(effective),
        )
        return Estimate(probs, None, account, np.sqrt(variances))


class GibbsSampler(Starter[Gibbs]):
    def marginals(self, request: Request) -> Estimate:
        runs = self.run(self._walker(request), self.method.samples, request, False)
        return runs.summary() if runs else Estimate.impossible()

    def sample(self, count: int, request: Request) -> Drawn | None:
        runs = self.run(self._walker(request), count, request, True)
        return Drawn(in_turns(runs.traces, count), None, runs.summary().account) if runs else None

    def _walker(self, request: Request) -> Walker:
        return Walker(self.flat(), self.flat().with_evidence(request.evidence)[:, 0])

    def run(self, walker: Walker, count: int, request: Request, traced: bool) -> Runs | None:
        """None if the case is proved impossible."""
        method, budget = self.method, request.budget
        length = max(-(-count // (method.chains * BATCHES)), 1)
        budget.require(
            40.0 * method.chains * len(walker.prior) + 16.0 * max(length, method.burn_in),
            "Gibbs sampling",
            " Use fewer chains or sweeps, or raise max_memory.",
        )
        seeds = request.seed.spawn(method.chains + 1)
        if not (starts := self.starts(request, walker, method.chains, np.random.default_rng(seeds[-1]))):
            return None
        done, chains = np.zeros(method.chains), {}

        def run_chain(number: int, worker: int) -> None:
            def advance(fraction: float) -> None:
                done[number] = fraction
                (budget.silent() if worker else budget).tick(done.mean())

            rng = np.random.default_rng(seeds[number])
            chains[number] = self._chain(walker, starts[number], length, traced, rng, advance)

        is_light = walker.sweep_cost * (count + method.chains * method.burn_in) < _LIGHT
        with crew(1 if is_light else budget.threads, budget.pulse) as run:
            run(run_chain, method.chains)
        in_order = [chains[number] for number in range(method.chains)]
        halves, squares, _, traces = map(np.array, zip(*in_order, strict=True))
        is_trapped = walker.has_zeros and self._is_trapped(request, in_order)
        return Runs(halves, squares, traces, length * BATCHES * method.chains, is_trapped)

    def _chain(
        self,
        walker: Walker,
        states: Codes,
        length: int,
        traced: bool,
        rng: np.random.Generator,
        advance: Callable[[float], None],
    ) -> _Chain:
        burn_in = self.method.burn_in

        def sweeps(before: int, count: int, keep: Keep) -> None:
            watched = Budget(
                report=lambda part: advance((before + part * count) / (burn_in + BATCHES * length))
            )
            walker.wander(states, count, keep, rng, watched)

        sweeps(0, burn_in, Keep())
        size, fixed = len(walker.prior), walker.fixed_states
        trace = np.empty((BATCHES * length * traced, len(states)), np.int32)
        chain = _Chain(np.zeros((2, size)), np.zeros(size), np.zeros(size, bool), trace)
        for batch in range(BATCHES):
            means = np.zeros(size)
            sweeps(
                burn_in + batch * length,
                length,
                Keep(means, chain.allowed, trace[batch * length : (batch + 1) * length]),
            )
            means /= length
            means[fixed] = chain.allowed[fixed] = True
            chain.halves[2 * batch // BATCHES] += means * (2 / BATCHES)
            chain.squares[:] += means * means / BATCHES
        return chain

    def _is_trapped(self, request: Request, chains: list[_Chain]) -> bool:
        """Whether some chain was never free to take a state that is not known to be impossible."""
        problem = self.problem(request.evidence, None)
        assert problem
        start, sizes, kept = problem.domains
        count = self.snapshot.catalog.count
        live = start[:count].repeat(sizes[:count]) + kept[spans(start[:count], sizes[:count])]
        return not all(chain.allowed[live].all() for chain in chains)


def in_turns(traces: Codes, count: int) -> Codes:
    """Shaped `(variables, count)`, so that any leading part of the draws comes from all the chains."""
    turns = np.arange(count)
    return np.asarray(traces[turns % len(traces), turns // len(traces) % traces.shape[1]].T)
