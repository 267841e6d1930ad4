"""Sum-product on fixed particles, which stand in for the states of each node."""

from typing import Any, NamedTuple

import numpy as np

from factorgraphs.arrays import Floats, Ints, blocks
from factorgraphs.engines.particles.clouds import log_sum
from factorgraphs.engines.particles.targets import Target, Terms
from factorgraphs.runtime.budget import Budget

_SWEEPS, _SETTLED = 40, 2e-3
_LOWEST = -600.0
_APART = 0.05
"""Two fixed points are separate modes if their beliefs at some node overlap by less."""


class Wiring:
    """A target's factors, merged by the nodes that they hold."""

    def __init__(self, target: Target) -> None:
        self.target, self.terms = target, dict[tuple[int, ...], list[Terms]]()
        for terms in target.terms:
            patterns, which = np.unique(target.node_of[terms.columns], axis=0, return_inverse=True)
            for number, pattern in enumerate(patterns):
                scope = tuple(np.unique(pattern[pattern >= 0]).tolist())
                self.terms.setdefault(scope, []).append(terms.take(which.ravel() == number))
        self.touching: list[list[tuple[int, ...]]] = [[] for _ in target.nodes]
        for scope in self.terms:
            for node in scope * (len(scope) > 1):
                self.touching[node].append(scope)
        self.order, seen, scopes = [0], {0}, dict[tuple[int, ...], None]()
        for node in self.order:
            for scope in self.touching[node]:
                scopes[scope] = None
                self.order += [other for other in scope if other not in seen]
                seen.update(scope)
        self.scopes = list(scopes)
        """Those of several nodes. Like `order`, they lead outward from the first node."""
        self.is_tree = sum(len(scope) - 1 for scope in scopes) < len(target.nodes)

    def logs(self, scope: tuple[int, ...], values: Floats, picks: dict[int, Any]) -> Floats:
        """Of the factors on these nodes. Each node picks its particles by an index with two axes."""
        total = np.zeros(np.broadcast_shapes(*(picks[node].shape for node in scope)))
        for terms in self.terms.get(scope, ()):
            indices = [picks.get(node, [[0]]) for node in self.target.node_of[terms.columns[0]].tolist()]
            for some in blocks(len(terms.columns), total.size):
                part = terms.take(some)
                inputs = [values[rows][:, index] for rows, index in zip(part.columns.T, indices, strict=True)]
                total += part.logs(inputs).sum(axis=0)
        return total


class Table:
    """Every pair of particles of the first two nodes. Those of any others follow Latin squares."""

    def __init__(
        self, wiring: Wiring, scope: tuple[int, ...], values: Floats, rng: np.random.Generator
    ) -> None:
        first, second = np.ogrid[: (count := values.shape[1]), :count]
        self._others = [
            (rng.permutation(count)[first] + rng.permutation(count)[second]) % count for _ in scope[2:]
        ]
        logs = wiring.logs(scope, values, dict(zip(scope, [first, second, *self._others], strict=True)))
        top = max(float(logs.max()), -1e300)
        self._table = np.exp(np.maximum(logs - top, _LOWEST))
        self.scale = top + len(self._others) * np.log(count)

    def messages(self, cavities: list[Floats]) -> list[Floats]:
        """In logs, with a column for each start."""
        tops = [cavity.max(axis=0) for cavity in cavities]
        given = [np.exp(np.maximum(cavity - top, -100)) for cavity, top in zip(cavities, tops, strict=True)]
        if self._others:
            sums = list(
                np.stack([self._by_squares([each[:, k] for each in given]) for k in range(len(tops[0]))], -1)
            )
        else:
            sums = [self._table @ given[1], self._table.T @ given[0]]
        return [
            np.log(each + 1e-305) + sum(tops) - top + self.scale for each, top in zip(sums, tops, strict=True)
        ]

    def _by_squares(self, given: list[Floats]) -> Floats:
        products = self._table * np.outer(*given[:2])
        for weights, index in zip(given[2:], self._others, strict=True):
            products *= weights[index]
        others = [np.bincount(index.ravel(), products.ravel(), len(products)) for index in self._others]
        return np.array([products.sum(axis=1), products.sum(axis=0), *others]) / given


class Phase(NamedTuple):
    """A fixed point. With loops, each joint mode can be one, and together they give the posterior."""

    log_z: float
    beliefs: Floats
    """Logs, shaped `(nodes, particles)`."""
    messages: dict[tuple[int, ...], Floats]
    is_settled: bool


def propagate(
    wiring: Wiring, values: Floats, volumes: Floats, starts: Floats, rng: np.random.Generator, budget: Budget
) -> list[Phase]:
    """`starts` has log weights shaped `(nodes, particles, starts)`, which only the first sweep sees."""
    everyone, tables = np.arange(values.shape[1])[None], {}
    own = volumes + [wiring.logs((node,), values, {node: everyone})[0] for node in range(len(volumes))]
    for scope in wiring.scopes:
        budget.tick()
        tables[scope] = Table(wiring, scope, values, rng)
    beliefs = np.maximum(own, -1e250)[..., None] + starts
    messages = {scope: np.zeros((len(scope), *starts.shape[1:])) for scope in tables}
    last, change = np.zeros_like(beliefs), np.zeros(starts.shape[2])
    for sweep in range(2 if wiring.is_tree else _SWEEPS):
        for scope in wiring.scopes[:: 1 if sweep % 2 else -1]:
            budget.tick()
            cavities = beliefs[scope, :] - messages[scope]
            new = np.array(tables[scope].messages(list(cavities)))
            messages[scope] = new - new.max(axis=1, keepdims=True)
            beliefs[scope, :] = cavities + messages[scope]
        if sweep == 1:
            beliefs -= starts
        if sweep % 2 and not wiring.is_tree:
            now = np.exp(beliefs - log_sum(beliefs.swapaxes(0, 1))[:, None])
            change, last = abs(now - last).sum(axis=1).max(axis=0), now
            if change.max() < _SETTLED:
                break
    totals = log_sum(beliefs.swapaxes(0, 1))
    log_z = np.array([1 - len(scopes) for scopes in wiring.touching]) @ totals  # Bethe's.
    for scope, table in tables.items():
        cavities = beliefs[scope, :] - messages[scope]
        log_z += log_sum(cavities[0] + table.messages(list(cavities))[0])
    beliefs -= totals[:, None]
    phases: list[Phase] = []
    for k in np.argsort(-log_z):
        overlaps = (np.exp(np.minimum(beliefs[..., k], other.beliefs)).sum(axis=1).min() for other in phases)
        if (log_z[k] > log_z.max() - 50 and all(overlap < _APART for overlap in overlaps)) or not phases:
            own_messages = {scope: each[..., k].copy() for scope, each in messages.items()}
            phases.append(Phase(log_z[k], beliefs[..., k].copy(), own_messages, change[k] < 10 * _SETTLED))
    return phases


def draw(wiring: Wiring, values: Floats, phase: Phase, count: int, rng: np.random.Generator) -> Ints:
    """A particle of each node for each draw: node by node, given those before it."""
    drawn, everyone = dict[int, Ints](), np.arange(values.shape[1])[None]
    for node in wiring.order:
        logs = phase.beliefs[node, None]
        for scope in wiring.touching[node]:
            if drawn.keys() & scope:
                cavities = dict(zip(scope, phase.beliefs[scope, :] - phase.messages[scope], strict=True))
                later, tries = [other for other in scope if other != node and other not in drawn], []
                for _ in range(
                    16 if later else 1
                ):  # Nodes that are still to come are summed out by sampling.
                    picks = {other: _choose(cavities[other][None], count, rng)[:, None] for other in later}
                    picks |= {other: drawn[other][:, None] for other in drawn.keys() & scope}
                    tries.append(wiring.logs(scope, values, picks | {node: everyone}))
                summed = log_sum(np.array(tries)) if later else np.maximum(tries[0], -1e250)
                logs = logs + summed - phase.messages[scope][scope.index(node)]
        drawn[node] = _choose(logs, count, rng)
    return np.array([drawn[node] for node in range(len(drawn))])


def _choose(logs: Floats, count: int, rng: np.random.Generator) -> Ints:
    """From one row of log weights, or a row for each draw."""
    sums = np.exp(logs - logs.max(axis=1, keepdims=True)).cumsum(axis=1)
    marks = rng.random(count) * sums[:, -1]
    return np.asarray(np.searchsorted(sums[0], marks) if len(sums) == 1 else (sums < marks[:, None]).sum(1))
