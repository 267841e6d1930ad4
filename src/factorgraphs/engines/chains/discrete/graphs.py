"""Recognising chains in a graph, and answering its queries with their kernels.

Each declared array must be wholly *hidden*, or wholly children of hidden variables. The hidden ones have one
number of states, and their factors link them into paths.
"""

import math
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factorgraphs.arrays import Codes, Flags, Floats, Ints
from factorgraphs.engines.chains import Chain, Found
from factorgraphs.engines.chains.discrete import queries
from factorgraphs.engines.chains.discrete.layout import Chains, Emissions, Transitions
from factorgraphs.engines.chains.discrete.leaves import (
    Readings,
    Symbols,
    Term,
    are_distinct,
    merge,
    unless_in_order,
)
from factorgraphs.engines.discrete.execution import Resources
from factorgraphs.model.assignments import Assigned
from factorgraphs.model.equations import GaussianFactor
from factorgraphs.model.evidence import Evidence
from factorgraphs.model.posterior import Deferred
from factorgraphs.model.selection import as_slice
from factorgraphs.model.snapshot import Snapshot
from factorgraphs.model.wiring import Group
from factorgraphs.runtime import limits
from factorgraphs.structure.paths import Paths, find_paths

_FEWEST_VARIABLES, _FEWEST_PER_GROUP = 100, 16
"""With fewer, the general engine is as quick, since each query, group and array costs some Python here."""


class _Block(NamedTuple):
    """A declared array, with `width` numbers in the marginal of each element."""

    name: str
    ids: slice
    width: int

    @property
    def size(self) -> int:
        return int(self.ids.stop - self.ids.start)


def recognise(snapshot: Snapshot) -> Chain | None:
    catalog = snapshot.catalog
    if catalog.count < max(
        _FEWEST_VARIABLES, _FEWEST_PER_GROUP * max(len(snapshot.groups), len(catalog.declared))
    ):
        return None
    groups = [group for group in snapshot.groups if len(group.ids)]
    if (
        snapshot.has_automata
        or any(group.ids.shape[1] not in (1, 2) or group.factor.scope[0].is_real for group in groups)
        or sum(len(group.ids) for group in groups if group.ids.shape[1] == 2) >= catalog.count
    ):
        return None
    blocks = {}
    for name, (whole, first) in catalog.declared.items():
        dim = whole.declaration.reals.size if whole.is_real else 0
        if whole.size:
            blocks[name] = _Block(
                name, slice(first, first + whole.size), whole.declaration.domain.count + dim + dim**2
            )
    degrees, is_hidden = np.diff(snapshot.wiring.touching.start), np.ones(catalog.count, bool)
    hanging: dict[str, tuple[Group, int]] = {}
    own = []
    for group in groups:
        for side in (1, 0) if group.ids.shape[1] == 2 else ():
            block = blocks[group.factor.scope[side].declaration.name]
            if block.size == len(group.ids) and (degrees[block.ids] == 1).all():
                hanging[block.name], is_hidden[block.ids] = (group, side), False
                break
        else:
            own.append(group)
    hidden = [catalog.declared[name][0] for name in blocks if name not in hanging]
    if any(variable.is_real for variable in hidden) or len({v.cardinality for v in hidden}) != 1:
        return None
    pairs = np.vstack([np.empty((0, 2), np.int64), *(group.ids for group in own if group.ids.shape[1] == 2)])
    paths = find_paths(pairs, is_hidden)
    if paths is None or len(pairs) != len(paths.variables.items) - (len(paths.variables.start) - 1):
        return None
    children = {name: _children(snapshot, blocks[name], *hanging[name], paths) for name in hanging}
    if None in children.values():
        return None
    return _ChainGraph(snapshot, list(blocks.values()), own, paths, hidden[0].cardinality, children)  # type: ignore[arg-type]


def _children(
    snapshot: Snapshot, block: _Block, group: Group, side: int, paths: Paths
) -> Symbols | Readings | None:
    factor, order = group.factor, np.argsort(group.ids[:, side], kind="stable")
    common = block.ids, paths.steps[group.ids[order, 1 - side]], len(paths.variables.items)
    if not isinstance(factor, GaussianFactor):
        return Symbols(*common, factor, side, factor.table_numbers().ravel()[order])
    first = snapshot.catalog.columns(snapshot.catalog.element(block.ids.start)).min()
    normals = Readings.normals_of(factor) if side else None
    return Readings(*common, normals, int(first)) if normals else None


def _at_steps(array: NDArray[Any], steps: Ints | None) -> NDArray[Any]:
    return array if steps is None else array.take(steps, axis=0)


class _ChainGraph:
    def __init__(
        self,
        snapshot: Snapshot,
        blocks: list[_Block],
        groups: list[Group],
        paths: Paths,
        size: int,
        children: dict[str, Symbols | Readings],
    ) -> None:
        self._catalog, self._blocks, self._paths, self._size = snapshot.catalog, blocks, paths, size
        self._children, self._count = children, len(paths.variables.items)
        self._singles, self._pairs = ([g for g in groups if g.ids.shape[1] == n] for n in (1, 2))
        self._steps = {
            block.name: unless_in_order(paths.steps[block.ids], self._count)
            for block in blocks
            if block.name not in children
        }
        """Of each hidden array."""
        self._table_bytes = 48 * sum(
            math.prod(group.factor.batch_shape()) * math.prod(group.factor.table_shape)
            for group in snapshot.groups
        )

    @cached_property
    def _transitions(self) -> tuple[Transitions, Codes]:
        tables, links = [], np.full(self._count, -1, np.int32)
        count = 0
        for factor, ids in self._pairs:
            logs, numbers = (
                factor.log_values.reshape(-1, self._size, self._size),
                factor.table_numbers().ravel(),
            )
            is_new = np.append(True, (logs[1:] != logs[:-1]).any(axis=(1, 2)))  # Repeats stay in the cache.
            logs, numbers = logs[is_new], (is_new.cumsum() - 1)[numbers]
            steps, is_reversed = self._paths.arrivals(ids)
            for chosen, turned in (~is_reversed, logs), (is_reversed, logs.swapaxes(1, 2)):
                if chosen.any():
                    links[steps[chosen]] = count + numbers[chosen]
                    tables.append(turned)
                    count += len(logs)
        return Transitions.of(np.concatenate(tables or [np.zeros((1, self._size, self._size))])), links

    @cached_property
    def _unaries(self) -> tuple[Floats, list[Term]]:
        """The initial weights of each path, and any others."""
        start, terms = self._paths.variables.start, []
        initial = np.zeros((len(start) - 1, self._size))
        for factor, ids in self._singles:
            logs, numbers = factor.log_values.reshape(-1, self._size), factor.table_numbers().ravel()
            steps = self._paths.steps[ids[:, 0]]
            if (start[owners := start.searchsorted(steps)] == steps).all():
                np.add.at(initial, owners, logs[numbers])
            else:
                terms.append(Term(steps, np.array(logs), numbers.astype(np.int32)))
        return initial, terms and [Term(None, *merge(terms, self._count, self._size))]

    def _read(self, evidence: Evidence, resources: Resources, answer: int) -> Assigned | None:
        """The evidence by id and column. None for what the general engine must take: a batch, a variable
        observed twice, soft evidence on a child, or a job that does not fit.
        """
        needed = self._table_bytes + 8 * answer + queries.bytes_needed(self._count, self._size, 4)
        if evidence.layout or needed > limits.allowance(resources.max_memory, needed):
            return None
        if evidence.soft and self._children and (self._paths.steps[evidence.soft.variables] < 0).any():
            return None
        states = np.full((self._catalog.count, 1), -1, np.int32)
        values = np.full((self._catalog.column_count, 1), np.nan)
        for out, (places, given) in (
            (states, (evidence.variables, evidence.codes)),
            (values, evidence.measured),
        ):
            if len(places):
                if not (run := as_slice(places)) and not are_distinct(places):
                    return None
                out[run or places, 0] = given[:, 0]
        return Assigned(states, values)

    def _chains(
        self, evidence: Evidence, seen: Assigned, maximised: Flags | None, threads: int | None
    ) -> Chains:
        initial, unaries = self._unaries
        terms = [children.term(seen, maximised, threads) for children in self._children.values()] + unaries
        if soft := evidence.soft:
            steps = unless_in_order(self._paths.steps[soft.variables], self._count)
            terms.append(Term(steps, soft.logs.reshape(-1, self._size)))
        for block in self._blocks:
            if block.name in self._steps and (codes := seen.states[block.ids, 0]).max() >= 0:
                known = np.flatnonzero(codes >= 0)
                logs = np.where(np.eye(self._size, dtype=bool), 0, -np.inf)
                terms.append(Term(self._paths.steps[block.ids][known], logs, codes[known]))
        logs, rows = merge(terms, self._count, self._size)
        emissions = Emissions.of(logs, for_sums=maximised is None)
        return Chains(self._paths.variables.start, initial, *self._transitions, emissions, rows)

    def marginals(self, targets: Ints, evidence: Evidence, resources: Resources) -> Found | None:
        wanted = self._blocks
        if len(targets) < self._catalog.count:
            low, high = targets.min(initial=self._catalog.count), targets.max(initial=-1)
            wanted = [block for block in wanted if block.ids.start <= high and block.ids.stop > low]
        if (seen := self._read(evidence, resources, sum(b.size * b.width for b in wanted))) is None:
            return None
        probs, log_z, *_ = queries.smoothed(self._chains(evidence, seen, None, resources.threads), resources)
        makers = {block.name: partial(self._numbers, block, seen, probs) for block in self._blocks}
        return log_z.sum(keepdims=True), Deferred(makers)

    def _numbers(self, block: _Block, seen: Assigned, probs: Floats) -> Floats:
        if block.name in self._steps:
            return _at_steps(probs, self._steps[block.name])
        out = np.empty((block.size, block.width))
        self._children[block.name].marginals(seen, probs, out)
        return out

    def mode(
        self, maximised: Flags, evidence: Evidence, resources: Resources
    ) -> tuple[Floats, Assigned] | None:
        if (best := self._read(evidence, resources, self._catalog.count)) is None:
            return None
        hidden = [block for block in self._blocks if block.name in self._steps]
        if not all((maximised[block.ids] | (best.states[block.ids, 0] >= 0)).all() for block in hidden):
            return None
        states, scores = queries.best_paths(
            self._chains(evidence, best, maximised, resources.threads), resources
        )
        for block in hidden:
            steps = self._steps[block.name]
            best.states[block.ids, 0] = _at_steps(states, steps)
        for children in self._children.values():
            children.complete(best, states)
        return scores.sum(keepdims=True), best
