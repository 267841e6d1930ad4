"""Weighted draws: forward sampling, likelihood weighting and importance sampling, and their estimates."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from factorgraphs.arrays import Codes, Flags, Floats, Ints
from factorgraphs.engines.estimates import Drawn, Estimate, Request
from factorgraphs.engines.minibuckets.buckets import Buckets, bounded_shape
from factorgraphs.engines.minibuckets.methods import OnBuckets
from factorgraphs.engines.sampling.choices import pick
from factorgraphs.engines.terms import Terms, table_entry
from factorgraphs.errors import Inconclusive, ModelError
from factorgraphs.model.accounts import Account
from factorgraphs.model.approximations import (
    ForwardSampling,
    ImportanceSampling,
    LikelihoodWeighting,
    Sampler,
)
from factorgraphs.model.wiring import barren_factors
from factorgraphs.runtime.elementary import exp, log
from factorgraphs.runtime.kernels import call_fixed, leaf
from factorgraphs.runtime.threads import crew

Options = TypeVar("Options", bound=Sampler)
Result = TypeVar("Result")

_CHUNK_CELLS = 1 << 18
TRUSTED = 100
"""With fewer effective samples, the standard errors are themselves unreliable."""
_PROPOSAL_ITERATIONS = 10


class Proposal(NamedTuple):
    draw: Callable[[int, np.random.Generator], tuple[Codes, Floats]]
    """States shaped `(draws, variables)`, and log weights whose mean is Z."""
    state_start: Ints
    bound: float = math.inf


def _chunks(
    proposal: Proposal, count: float, request: Request, use: Callable[[Codes, Floats], Result]
) -> Iterator[Result]:
    """Draws up to a count or a deadline. Each chunk has its own seed, so the threads have no say."""
    budget, length = request.budget, max(_CHUNK_CELLS // len(proposal.state_start), 1)
    first = 0
    with crew(budget.threads if count > 4 * length else 1, budget.pulse) as run:
        while first < count:
            seeds = request.seed.spawn(int(min(budget.threads, np.ceil((count - first) / length))))
            results: dict[int, Result] = {}

            def work(
                i: int,
                _: int,
                first: int = first,
                seeds: list[np.random.SeedSequence] = seeds,
                results: dict[int, Result] = results,
            ) -> None:
                results[i] = use(
                    *proposal.draw(
                        int(min(length, count - first - i * length)), np.random.default_rng(seeds[i])
                    )
                )

            run(work, len(seeds))
            yield from (results[i] for i in range(len(seeds)))
            first += length * len(seeds)
            if not budget.tick(first / count):
                return


class _Tally(NamedTuple):
    """Sums of the weights and their squares, over all draws and then for each state, relative to `peak`."""

    draws: int
    peak: float
    sums: Floats

    def plus(self, other: "_Tally") -> "_Tally":
        peak = max(self.peak, other.peak)
        sums = [each.sums * np.exp((each.peak - peak) * np.array([[1], [2]])) for each in (self, other)]
        return _Tally(self.draws + other.draws, peak, sums[0] + sums[1])


def _tally(state_start: Ints, states: Codes, log_weights: Floats) -> _Tally:
    peak, sums = float(log_weights.max(initial=-1e300)), np.zeros((2, 1 + state_start[-1]))
    call_fixed(add_weights, 10.0 * states.size, state_start, states, np.exp(log_weights - peak), sums)
    return _Tally(len(states), peak, sums)


@leaf
def add_weights(state_start: Ints, states: Codes, weights: Floats, sums: Floats) -> None:
    for i in range(len(weights)):
        for variable in range(-1, states.shape[1] if weights[i] > 0 else -1):
            state = 1 + state_start[variable] + states[i, variable] if variable >= 0 else 0
            sums[0, state] += weights[i]
            sums[1, state] += weights[i] * weights[i]


def none_positive(count: int) -> Inconclusive:
    return Inconclusive(
        f"None of {count:,} draws has positive weight, so the evidence is unlikely or impossible. "
        "Take more samples, or use ImportanceSampling with a larger i_bound, or Anytime."
    )


def _account(count: int, total: float, squares: float, bound: float) -> Account:
    if not total:
        raise none_positive(count)
    effective = total * total / squares
    return Account(
        converged=effective >= min(TRUSTED, count / 2),
        effective_sample_size=effective,
        log_evidence_error=math.sqrt(max(1 / effective - 1 / count, 0)),
        log_evidence_bounds=(-math.inf, bound) if bound < math.inf else None,
    )


def estimate(proposal: Proposal, count: float, request: Request) -> Estimate:
    """The error of a weighted mean p is  sqrt(sum of w w (x - p) (x - p)) / sum of w."""
    tally = _Tally(0, -1e300, np.zeros((2, 1)))
    for part in _chunks(proposal, count, request, lambda *drawn: _tally(proposal.state_start, *drawn)):
        tally = tally.plus(part)
    (total, squares), by_state = tally.sums[:, 0].tolist(), tally.sums[:, 1:]
    account, probs = _account(tally.draws, total, squares, proposal.bound), by_state[0] / total
    account.converged = account.effective_sample_size >= TRUSTED  # However few were drawn.
    errors = (
        np.sqrt(np.maximum(by_state[1] * (1 - probs) ** 2 + (squares - by_state[1]) * probs**2, 0)) / total
    )
    return Estimate(probs, tally.peak + math.log(total / tally.draws), account, errors)


def draw_weighted(proposal: Proposal, count: int, request: Request) -> Drawn:
    parts = list(_chunks(proposal, count, request, lambda *drawn: drawn)) or [
        proposal.draw(0, np.random.default_rng(0))
    ]
    states, log_weights = (np.concatenate(each) for each in zip(*parts, strict=True))
    weights = np.exp(log_weights - log_weights.max(initial=-1e300))
    account = (
        _account(count, float(weights.sum()), float(weights @ weights), proposal.bound)
        if count
        else Account()
    )
    return Drawn(states.T, weights / weights.sum(), account)


class Weighted(OnBuckets[Options]):
    @abstractmethod
    def proposal(self, request: Request, needed: Flags | None) -> Proposal | None:
        """None if the case is proved impossible."""

    def marginals(self, request: Request) -> Estimate:
        proposal = self.proposal(request, request.needed)
        return estimate(proposal, self.method.samples, request) if proposal else Estimate.impossible()

    def sample(self, count: int, request: Request) -> Drawn | None:
        proposal = self.proposal(request, None)
        return proposal and draw_weighted(proposal, count, request)


class Importance(Weighted[ImportanceSampling]):
    def proposal(self, request: Request, needed: Flags | None) -> Proposal | None:
        problem = self.problem(request.evidence, needed)
        if not problem:
            return None
        return bucket_proposal(Buckets(bounded_shape(problem, self.method.i_bound), request.budget.quiet()))


def bucket_proposal(buckets: Buckets, iterations: int = _PROPOSAL_ITERATIONS) -> Proposal | None:
    bound, _ = buckets.tighten(iterations, 1e-5)
    return Proposal(buckets.draw, buckets.problem.domains.start, bound) if bound > -math.inf else None


class Ancestral(Weighted[ForwardSampling | LikelihoodWeighting]):
    def proposal(self, request: Request, needed: Flags | None) -> Proposal | None:
        flat = self.flat_tables()
        if not np.array_equal(np.sort(flat.wiring.child), np.arange(len(flat.sizes))):
            raise ModelError(
                f"{type(self.method).__name__} needs a Bayesian network: one conditional for each variable, "
                "and no other factor. Use ImportanceSampling or Gibbs."
            )
        if not self.problem(request.evidence, None):
            return None
        order = barren_factors(flat.wiring, np.zeros(len(flat.sizes), bool), np.ones(len(flat.sizes), bool))[
            ::-1
        ].copy()
        likelihoods = flat.with_evidence(request.evidence, alone=True)[:, 0]
        looks_first = isinstance(self.method, LikelihoodWeighting)

        def draw(count: int, rng: np.random.Generator) -> tuple[Codes, Floats]:
            states, log_weights = np.zeros((count, len(order)), np.int32), np.zeros(count)
            arguments = (
                order,
                likelihoods,
                looks_first,
                rng.random(states.shape),
                np.empty(flat.sizes.max(initial=0)),
            )
            call_fixed(draw_forward, 100.0 * states.size, flat.terms, *arguments, states, log_weights)
            return states, log_weights

        return Proposal(draw, flat.state_start)


@leaf
def draw_forward(
    terms: Terms,
    order: Ints,
    likelihoods: Floats,
    looks_first: bool,
    uniforms: Floats,
    spare: Floats,
    states: Codes,
    log_weights: Floats,
) -> None:
    """Conditionals in turn, parents first. If it `looks_first`, each is weighted by its child's evidence."""
    for k in range(len(order)):
        scope = terms.scopes.items[terms.scopes.start[order[k]] : terms.scopes.start[order[k] + 1]]
        own = likelihoods[terms.state_start[scope[-1]] : terms.state_start[scope[-1] + 1]]
        chances, is_observed = spare[: len(own)], False
        for state in range(len(own)):
            is_observed |= own[state] != 0
        for i in range(len(states)):
            row, peak, total = (
                terms.numbers[terms.offset[order[k]] + table_entry(terms, scope, states[i], scope[-1])[0] :],
                -1e300,
                0.0,
            )
            for state in range(len(own)):
                chances[state] = row[state] + own[state] if looks_first else row[state]
                peak = max(peak, chances[state])
            for state in range(len(own)):
                chances[state] = exp(chances[state] - peak)
                total += chances[state]
            states[i, scope[-1]] = pick(chances, total * uniforms[i, k])
            if is_observed:
                log_weights[i] += peak + log(total) if looks_first else own[states[i, scope[-1]]]
