"""Lay out the first slice and the step, once for any evidence."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Floats, Ints, Ragged, chain, grouped, spans, starts, table_sizes
from factorgraphs.engines.chains.discrete.layout import Transitions
from factorgraphs.engines.chains.discrete.products import OVERRUN
from factorgraphs.engines.chains.slices.buckets import NODE, OPERAND, Buckets, Pool
from factorgraphs.engines.chains.slices.islands import ISLAND, Ground, Islands
from factorgraphs.engines.chains.slices.steps import Slice, Space
from factorgraphs.engines.gaussian.exchange import EXTRA_CELLS, STEP_ROWS
from factorgraphs.engines.hybrid.parts import Parts
from factorgraphs.errors import listing
from factorgraphs.model.dynamic import Template
from factorgraphs.model.lowering import lower
from factorgraphs.model.snapshot import Snapshot
from factorgraphs.model.wiring import connected
from factorgraphs.runtime.budget import Budget
from factorgraphs.structure.search import find_tree, free_search

_DENSE = 6
"""From so many states on, a product with a matrix beats a sum in logs."""
_ADVICE = " Unroll the model, and use an approximate method such as BeliefPropagation."


class Interface:
    """What one slice hands to the next, and where that lies in a belief.

    Variable `count + v` is the previous self of `v`. A variable is carried if the step reads that.
    """

    def __init__(self, template: Template, budget: Budget) -> None:
        catalog, count = template.catalog, template.catalog.count
        self.catalog, self.count, self.sizes = catalog, count, template.step.catalog.cardinalities()
        self.dimensions = catalog.dimensions()
        self.is_real: Flags = self.dimensions > 0
        self.is_carried: Flags = np.diff(template.step.wiring.touching.start)[count:] > 0
        scopes = chain(template.first.wiring.scopes, template.step.wiring.scopes)
        scopes = scopes._replace(items=scopes.items % max(count, 1))

        labels = _components(scopes, count)
        self.tables = _lists(labels, self.is_carried & ~self.is_real)
        """The variables of each table of the belief."""
        on_reals = scopes.where(self.is_real[scopes.items])
        self.islands = _lists(_components(on_reals, count), self.is_real)
        self.island_of = np.full(count, -1)
        self.island_of[self.islands.items] = self.islands.owners()

        of_factor = np.full(len(scopes.start) - 1, -1)
        of_factor[on_reals.owners()] = self.island_of[on_reals.items]
        island = of_factor[scopes.owners()]
        widths = self.islands.sums((self.dimensions * self.is_carried)[self.islands.items])
        kept = (island >= 0) & (self.is_carried & ~self.is_real)[scopes.items]
        kept[kept] = widths[island[kept]] > 0
        pairs = np.unique(np.c_[island, scopes.items][kept], axis=0)
        self.switches = grouped(pairs[:, 0], pairs[:, 1], len(widths))
        """An island's belief has a triangle for each configuration of these."""

        entries = table_sizes(self.tables, self.sizes)
        cells = table_sizes(self.switches, self.sizes) * widths * (widths + EXTRA_CELLS)
        names = listing(map(repr, catalog.names(np.flatnonzero(self.is_carried))))
        budget.require(48 * entries.sum() + 24 * cells.sum(), f"The joint belief over {names}", _ADVICE)
        self.widths, self.entries = widths, entries.astype(np.int64)
        self.start = starts(np.append(2 * entries, cells).astype(np.int64))
        """Of each table, which is logs and then masses, and then of each island."""
        self.size = int(self.start[-1]) + 1


def _components(scopes: Ragged, count: int) -> Ints:
    return connected(scopes.items, scopes.items[scopes.start[scopes.owners()]], count)


def _lists(labels: Ints, chosen: Flags) -> Ragged:
    distinct, which = np.unique(labels[chosen], return_inverse=True)
    return grouped(which, np.flatnonzero(chosen), len(distinct))


class _Table(NamedTuple):
    scope: list[int]
    place: int
    is_fixed: bool = False
    outward: bool = False


class Layout:
    """One kind of slice, ready for the kernel."""

    def __init__(
        self, interface: Interface, snapshot: Snapshot, is_first: bool, slots: Ints, budget: Budget
    ) -> None:
        self._interface, self._is_first, self._budget = interface, is_first, budget
        self._parts = parts = Parts(lower(snapshot).snapshot)
        self._sizes: list[int] = parts.catalog.cardinalities().tolist()
        self._state_start = starts(interface.sizes[: interface.count] * ~interface.is_real)
        self._used = int(self._state_start[-1])
        self._tables: list[_Table] = []
        self._lists: list[Ints] = [np.empty(0, np.int64)]
        self._listed = self._blocks = self._largest_block = self._weights = self._largest_node = 0
        self.switches: list[list[int]] = []
        """The discrete variables of each island."""
        islands = self._lay_islands()
        self._lists, self._listed = [np.empty(0, np.int64)], 0
        buckets, tables = self._lay_buckets()
        needs_support = bool(((islands.records["lanes"] > 1) & (islands.records["carried"] > 0)).any())
        self.plan = Slice(buckets, islands, tables, self._state_start, slots, needs_support)
        widths = islands.records["width"].astype(float)
        self.work = 100 + 10.0 * self._weights + float(islands.records["lanes"] @ (widths + 4) ** 3)

    def _reserve(self, size: int) -> int:
        self._used += size
        return self._used - size

    def _list(self, items: Sequence[int] | Ints) -> int:
        self._lists.append(np.asarray(items, np.int64))
        self._listed += len(items)
        return self._listed - len(items)

    def _strides(self, scope: Sequence[int]) -> dict[int, int]:
        strides, stride = {}, 1
        for variable in reversed(scope):
            strides[variable], stride = stride, stride * self._sizes[variable]
        return strides

    def _index(self, axes: Sequence[int], scope: Sequence[int]) -> int:
        """List the entry of a table over `scope` for each configuration of `axes`."""
        strides, index = self._strides(scope), np.zeros(1, np.int64)
        for axis in axes:
            index = (index[:, None] + strides.get(axis, 0) * np.arange(self._sizes[axis])).ravel()
        return self._list(index)

    def _lay_islands(self) -> Islands:
        face, parts, bank = self._interface, self._parts, self._parts.bank
        records = np.zeros(len(face.widths), ISLAND)
        last = bank.scopes.items[bank.scopes.start[1:] - 1] % max(face.count, 1)
        by_rank = np.argsort(bank.factors["rank"], kind="stable")
        factors = grouped(face.island_of[last[by_rank]], by_rank, len(records))
        given = bank.scopes.where(~parts.is_real[bank.scopes.items])
        has_conditional = np.isin(np.arange(face.count), parts.wiring.child)
        for number in range(len(records)):
            variables, own, after = face.islands.row(number), factors.row(number), face.switches.row(number)
            carried, rest = variables[face.is_carried[variables]], variables[~face.is_carried[variables]]
            earlier, before = (ids[: 0 if self._is_first else None] + face.count for ids in (carried, after))
            # A hidden reading then takes its own row as its pivot, and touches nothing else.
            order = np.r_[rest[has_conditional[rest]][::-1], earlier, rest[~has_conditional[rest]], carried]
            columns = spans(bank.column_start[order], parts.dimensions[order])
            axes = np.unique(np.r_[given.take(own).items, before, after]).tolist()
            lanes = math.prod(self._sizes[axis] for axis in axes)
            cells = lanes * (len(columns) + 2) * (len(columns) + EXTRA_CELLS)
            needed = 8 * (self._blocks + 2 * cells + self._listed + lanes * (len(own) + 12))
            names = listing(map(repr, face.catalog.names(variables)))
            self._budget.require(min(needed, 1e300), f"One slice of {names}")
            indices = [self._index(axes, given.row(factor).tolist()) for factor in own]
            records[number] = (
                *(lanes, self._reserve(lanes), self._blocks),
                *(self._list(columns), len(columns), face.widths[number]),
                *(self._list(variables), len(variables), self._list(np.c_[own, indices].ravel()), len(own)),
                *(face.start[len(face.entries) + number], face.sizes[after].prod()),
                *(
                    -1 if self._is_first else self._index(axes, before.tolist()),
                    self._index(axes, after.tolist()),
                ),
            )
            self._tables.append(_Table(axes, int(records[number]["table"]), outward=True))
            self.switches.append(axes)
            self._blocks, self._largest_block = self._blocks + cells, max(self._largest_block, cells)
        return Islands(records, np.concatenate(self._lists), bank)

    def _fixed_tables(self) -> Floats:
        logs, place = [np.empty(0)], 0
        for factor, ids in self._parts.discrete_groups:
            places = place + factor.table_numbers().ravel() * math.prod(factor.table_shape)
            self._tables += [_Table(*each, True) for each in zip(ids.tolist(), places.tolist(), strict=True)]
            logs.append(factor.log_values.ravel())
            place += len(logs[-1])
        return np.concatenate(logs)

    def _lay_buckets(self) -> tuple[Buckets, Ints]:
        face, count = self._interface, self._interface.count
        self._fixed = self._fixed_tables()
        beliefs = [face.tables.row(i).tolist() for i in range(len(face.entries))]
        olds = [self._reserve(size) for size in face.entries.tolist()]
        for scope, place in zip(beliefs, olds if not self._is_first else (), strict=False):
            self._tables.append(_Table([variable + count for variable in scope], place))
        self._tables += [
            _Table([v], int(self._state_start[v]), outward=True) for v in face.tables.items.tolist()
        ]

        order = self._order(beliefs)
        position = {variable: i for i, variable in enumerate(order)}
        position |= {variable: len(order) + i for i, scope in enumerate(beliefs) for variable in scope}
        waiting: list[list[_Table]] = [[] for _ in range(len(order) + len(beliefs) + 1)]
        self._matrices: list[Floats] = []
        self._nodes: list[tuple[int, ...]] = []
        self._operands: list[tuple[int, int, int, bool, bool]] = []

        def place_in_bucket(table: _Table) -> None:
            waiting[min(map(position.__getitem__, table.scope), default=-1)].append(table)

        for table in self._tables:
            place_in_bucket(table)
        for variable, tables in zip(order, waiting, strict=False):
            others = sorted({other for table in tables for other in table.scope} - {variable})
            place_in_bucket(self._node(variable, others, tables, variable < count))
        records = []
        for i, scope in enumerate(beliefs):
            total = new = self._node(-1, scope, waiting[len(order) + i], False)
            for k, variable in enumerate(scope):
                total = self._node(variable, scope[k + 1 :], [total], False)
            waiting[-1].append(total)
            records.append((face.start[i], face.entries[i], olds[i], new.place, total.place))

        roots = [self._node(-1, [], [t], False).place if t.is_fixed else t.place for t in waiting[-1]]
        operands = [(place + self._used * fixed, *rest) for place, *rest, fixed in self._operands]
        buckets = Buckets(
            np.array(self._nodes, NODE),
            np.array(operands, OPERAND),
            np.concatenate(self._lists),
            np.array(roots, np.int64),
            Transitions.of(np.array(self._matrices or [np.zeros((1, 1))])),
        )
        return buckets, np.array(records, np.int64).reshape(-1, 5)

    def _order(self, beliefs: list[list[int]]) -> list[int]:
        """The discrete variables that are summed out before the belief is formed."""
        face, sizes = self._interface, np.array(self._sizes, np.int64)
        listed = [table.scope for table in self._tables] + beliefs
        scopes = Ragged(
            starts(np.array(list(map(len, listed)), np.int64)),
            np.array([variable for scope in listed for variable in scope], np.int64),
        )
        is_last, is_summed = np.zeros((2, len(sizes)), bool)
        is_last[face.tables.items] = is_summed[scopes.items] = is_summed[: face.count] = True
        is_summed &= ~is_last & ~self._parts.is_real
        if is_summed.sum() < 2:
            return np.flatnonzero(is_summed).tolist()
        tree = find_tree(scopes, sizes, free_search(len(sizes)).with_last(is_last), least_tries=8, effort=1)
        self._budget.require(min(16 * tree.work, 1e300), "One slice", _ADVICE)
        return [variable for variable in tree.order.tolist() if is_summed[variable]]

    def _node(self, variable: int, others: list[int], tables: list[_Table], has_evidence: bool) -> _Table:
        """Sum a variable (or none, for -1) out of a product of tables."""
        states = self._sizes[variable] if variable >= 0 else 1
        entries = math.prod(self._sizes[other] for other in others)
        needed = 2 * (self._weights + states * entries + self._listed + entries * len(tables))
        self._budget.require(8 * (needed + 5 * (self._used + entries) + self._blocks), "One slice", _ADVICE)
        first, outward = len(self._operands), has_evidence or any(table.outward for table in tables)
        tables = sorted(tables, key=lambda table: table.is_fixed)
        link = self._link(variable, tables) if states == entries >= _DENSE and not outward else -1
        for scope, place, is_fixed, is_wanted in tables:
            stride = self._strides(scope).get(variable, 0)
            self._operands.append((place, stride, self._index(others, scope), is_wanted, is_fixed))
        evidence, message = int(self._state_start[variable]) if has_evidence else -1, self._reserve(entries)
        self._nodes.append(
            (states, evidence, message, entries, self._weights, first, len(self._operands), outward, link)
        )
        self._weights += states * entries
        self._largest_node = max(self._largest_node, states * entries)
        return _Table(others, message, outward=outward)

    def _link(self, variable: int, tables: list[_Table]) -> int:
        """A belief times a square table goes to the chain kernel, which takes far fewer exponentials."""
        size = self._sizes[variable]
        if [table.is_fixed for table in tables] != [False, True] or tables[0].scope != [variable]:
            return -1
        if self._matrices and len(self._matrices[0]) != size:
            return -1
        scope, place, *_ = tables[1]
        logs = self._fixed[place : place + size * size].reshape([self._sizes[each] for each in scope])
        axes = sorted(range(len(scope)), key=lambda axis: (scope[axis] != variable, scope[axis]))
        self._matrices.append(logs.transpose(axes).reshape(size, size))
        return len(self._matrices) - 1

    @property
    def has_point_masses(self) -> bool:
        return bool((self._parts.bank.variances == 0).any() and any(self.switches))

    def allocate(self, counts_masses: bool) -> Space:
        islands, used = self.plan.islands.records, self._used
        columns = 2 * self._interface.catalog.column_count
        pool = Pool(
            np.append(np.zeros(used), self._fixed),
            np.zeros(used * counts_masses),
            sums=np.zeros(used),
            posterior=np.zeros(used),
            support=np.zeros(used),
            weights=np.zeros(self._weights + self._largest_node),
            scratch=np.zeros((3, self.plan.buckets.transitions.bands.shape[1] + OVERRUN)),
        )
        ground = Ground(
            np.zeros(columns),
            np.zeros(columns, np.int64),
            np.zeros(len(islands), np.int64),
            np.zeros(self._blocks),
            np.zeros(self._largest_block),
            np.zeros((STEP_ROWS, islands["lanes"].max(initial=1))),
        )
        return Space(pool, ground, np.zeros(self._interface.size))
