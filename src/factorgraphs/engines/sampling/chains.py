"""Markov chains that redraw one variable at a time, for Gibbs sampling and for annealing."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Codes, Flags, Floats, Ints
from factorgraphs.engines.sampling import crossover
from factorgraphs.engines.sampling.choices import pick
from factorgraphs.engines.terms import TABLE, Flat, Terms, log_value, score_links, table_entry
from factorgraphs.runtime.budget import Budget
from factorgraphs.runtime.elementary import exp
from factorgraphs.runtime.kernels import call_fixed, inline, leaf

_SLICE = 5e7
_MOST_UNIFORMS = 1 << 18
_REPAIR_SWEEPS = 60


class Keep(NamedTuple):
    """What to keep of the sweeps. An empty array is skipped."""

    sums: Floats = np.empty(0)
    """Gathers each state's conditional probability."""
    allowed: Flags = np.empty(0, bool)
    """Set for each state that no hard zero forbade at some time."""
    trace: Codes = np.empty((0, 0), np.int32)
    """The states after each sweep."""
    best: Codes = np.empty(0, np.int32)
    """The best states after any sweep."""


class Walker:
    """The chains of one case. `prior` holds its evidence."""

    def __init__(self, flat: Flat, prior: Floats) -> None:
        self.flat, self.prior = flat, prior
        self._live = np.flatnonzero(prior > -np.inf)
        self._live_start = np.searchsorted(self._live, flat.state_start)
        self.free = np.flatnonzero(np.diff(self._live_start) > 1)
        self.fixed_states = self._live[self._live_start[:-1][np.diff(self._live_start) == 1]]
        self.is_refuted = flat.constant == -np.inf or not np.diff(self._live_start).all()
        forms = flat.terms.shapes.forms[flat.terms.form[flat.linking]]
        each = np.where(
            forms["nodes"] > 0, forms["work"] * forms["rows"], (forms["arity"] ** 2 + forms["rows"]) * 3
        )
        self.sweep_cost = float(each.sum()) + 12 * len(prior) + 1
        """About, in nanoseconds."""

    @property
    def has_zeros(self) -> bool:
        return self.flat.has_zeros

    def start(self, points: Floats | float) -> Codes:
        """Each variable at this point, from 0 to 1, among the states that its prior allows."""
        counts = np.diff(self._live_start)
        places = np.minimum((points * counts).astype(np.int64), counts - 1)
        return np.asarray(self._live[self._live_start[:-1] + places] - self.flat.state_start[:-1], np.int32)

    def score(self, states: Codes) -> float:
        return self.flat.score(self.prior, states)

    def run(
        self,
        states: Codes,
        powers: Floats,
        fines: Floats,
        keep: Keep,
        rng: np.random.Generator,
        budget: Budget,
    ) -> None:
        """A sweep for each power, to which the factors are raised. Each hard zero costs that sweep's fine."""
        flat, free = self.flat, self.free
        spare, nodes, best = np.empty((2, flat.sizes.max(initial=0))), flat.node_scratch(), -np.inf
        step = max(int(min(_SLICE / self.sweep_cost, _MOST_UNIFORMS / (len(free) + 1))), 1)
        for first in range(0, len(powers), step):
            some = slice(first, first + step)
            uniforms, own = (
                rng.random((len(powers[some]), len(free))),
                keep._replace(trace=keep.trace[some]),
            )
            arguments = (
                flat.terms,
                self.prior,
                free,
                states,
                uniforms,
                powers[some],
                fines[some],
                own,
                spare,
                nodes,
            )
            best = call_fixed(sweep, 20 * self.sweep_cost * len(powers), *arguments, best)
            if not budget.tick((first + step) / len(powers)):
                return

    def wander(self, states: Codes, count: int, keep: Keep, rng: np.random.Generator, budget: Budget) -> None:
        """So many plain Gibbs sweeps."""
        self.run(states, np.ones(count), np.full(count, np.inf), keep, rng, budget)

    def repair(self, states: Codes, rng: np.random.Generator, budget: Budget) -> bool:
        """Walk towards an assignment of positive weight, minding only the hard zeros."""
        for sweeps in (_REPAIR_SWEEPS // 10, _REPAIR_SWEEPS, 0):
            if self.score(states) > -np.inf:
                return True
            self.run(states, np.zeros(sweeps), np.geomspace(2, 20, sweeps), Keep(), rng, budget)
        return False

    def anneal(self, states: Codes, sweeps: int, rng: np.random.Generator, budget: Budget) -> Codes:
        """The best states met while heating these, by a random amount, and cooling them again."""
        best, (hottest, coldest) = states.copy(), self._powers
        first = hottest * (coldest / hottest) ** (rng.random() / 2)
        powers = np.append(np.geomspace(first, coldest, sweeps), [1e4 * coldest] * 2)
        self.run(states.copy(), powers, 2 * powers / hottest, Keep(best=best), rng, budget)
        return best

    def combine(self, ours: Codes, theirs: Codes) -> Codes:
        return crossover.combine(self.flat, self.prior, ours, theirs)

    @cached_property
    def _powers(self) -> tuple[float, float]:
        """From one at which a variable's factors hardly matter, to one at which weak ones do."""
        terms, gaps = self.flat.terms, [np.empty(0)]
        for factor in np.linspace(0, len(terms.form) - 1, min(len(terms.form), 500), dtype=np.int64):
            logs = terms.numbers[terms.offset[factor] :][: terms.shapes.forms[terms.form[factor]]["size"]]
            logs = logs[logs > -np.inf]
            gaps.append(np.ptp(logs, keepdims=True) if len(logs) > 1 else abs(logs))
        found = np.concatenate(gaps)
        found = found[found > 1e-9] if (found > 1e-9).any() else np.ones(1)
        degree = terms.shapes.forms["arity"][terms.form[self.flat.linking]].sum() / max(len(self.free), 1)
        return 1 / float(np.quantile(found, 0.9) * max(degree / 4, 1) ** 0.5), 8 / float(np.median(found))


@leaf
def sweep(
    terms: Terms,
    prior: Floats,
    free: Ints,
    states: Codes,
    uniforms: Floats,
    powers: Floats,
    fines: Floats,
    keep: Keep,
    spare: Floats,
    nodes: Floats,
    best: float,
) -> float:
    """Returns the best score recorded, less that of the factors without variables."""
    for i in range(len(powers)):
        for j in range(len(free)):
            variable = free[j]
            first, count = (
                terms.state_start[variable],
                terms.state_start[variable + 1] - terms.state_start[variable],
            )
            logs = spare[0, :count]
            conditional(terms, variable, states, powers[i], fines[i], prior[first:], logs, nodes)
            states[variable] = redraw(logs, uniforms[i, j], keep, first)
        for variable in range(len(states) if len(keep.trace) else 0):
            keep.trace[i, variable] = states[variable]
        if len(keep.best):
            score = score_links(terms, states, nodes)
            for variable in range(len(states)):
                score += prior[terms.state_start[variable] + states[variable]]
            for variable in range(len(states) if score > best else 0):
                keep.best[variable] = states[variable]
            best = max(best, score)
    return best


@inline
def redraw(logs: Floats, uniform: float, keep: Keep, first: int) -> int:
    """A state by its log weight. `first` is the place of the variable's states in `keep`."""
    count, peak, total = len(logs), -np.inf, 0.0
    for state in range(count):
        peak = max(peak, logs[state])
    for state in range(count if len(keep.allowed) else 0):
        keep.allowed[first + state] |= logs[state] > -np.inf
    for state in range(count):
        logs[state] = exp(logs[state] - peak)
        total += logs[state]
    for state in range(count if len(keep.sums) else 0):
        keep.sums[first + state] += logs[state] / total
    return pick(logs, total * uniform)


@inline
def conditional(
    terms: Terms,
    variable: int,
    states: Codes,
    power: float,
    fine: float,
    prior: Floats,
    logs: Floats,
    nodes: Floats,
) -> None:
    for state in range(len(logs)):
        logs[state] = power * prior[state] if prior[state] > -np.inf else -np.inf
    for k in range(terms.touching.start[variable], terms.touching.start[variable + 1]):
        factor = terms.touching.items[np.uint64(k)]
        scope = terms.scopes.items[terms.scopes.start[factor] : terms.scopes.start[factor + 1]]
        if len(scope) < 2:
            continue
        if terms.shapes.forms[terms.form[factor]]["kind"] == TABLE:
            entry, stride = table_entry(terms, scope, states, variable)
            for state in range(len(logs)):
                value = terms.numbers[np.uint64(terms.offset[factor] + entry + state * stride)]
                logs[state] += power * value if value > -np.inf else -fine
        else:
            for state in range(len(logs)):
                states[variable] = state
                value = log_value(terms, factor, states, nodes)
                logs[state] += power * value if value > -np.inf else -fine
