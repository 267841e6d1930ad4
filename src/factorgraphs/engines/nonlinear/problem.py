"""A model with some variables held: its cost and Jacobian at a state, and the state that a step leads to."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from factorgraphs.arrays import Flags, Floats, Ints, Ragged, spans, starts
from factorgraphs.engines.nonlinear.batches import Batch, Model
from factorgraphs.engines.nonlinear.programs import retraction
from factorgraphs.engines.nonlinear.tape import LANES, Inputs, play
from factorgraphs.engines.sparse.layout import Jacobian
from factorgraphs.engines.sparse.system import SINGULAR, Analysis, System, Team
from factorgraphs.errors import ModelError, Underdetermined

_SHARED_WORK, _SLICE = 1.5e6, 4e8
"""In steps of a tape: what is worth sharing among threads, and what is done between two chances to stop."""
FROZEN = 1e150
"""The damping that keeps a component where it is."""
NO_LOSS = 1e100
"""The width at which a loss is a square."""
_NO_DATA = np.empty((0, 0))


class Part(NamedTuple):
    """Some factors of a batch, and where each one's values begin."""

    batch: Batch
    numbers: Ints
    inputs: Inputs
    targets: Ints

    def table(self, values: Floats) -> Floats:
        """A row for each factor."""
        width = self.batch.block_start[-1]
        return values[self.targets[0] :][: len(self.targets) * width].reshape(-1, width)


class Structure:
    """Only the factors whose variables are all `active` count."""

    def __init__(self, model: Model, is_free: Flags, is_active: Flags | None = None) -> None:
        self.model, self.is_free, self.parts, self.value_count = model, is_free, list[Part](), 0
        for batch in model.batches:
            numbers, inputs, width = np.arange(len(batch.ids)), batch.inputs, int(batch.block_start[-1])
            if is_active is not None:
                numbers = numbers[is_active[batch.ids].all(axis=1)]
                inputs = inputs._replace(places=inputs.places[numbers], own=inputs.own[numbers])
            if len(numbers):
                self.parts.append(
                    Part(batch, numbers, inputs, self.value_count + width * np.arange(len(numbers)))
                )
                self.value_count += width * len(numbers)
        self.free: Ints = np.flatnonzero(is_free)
        self.number: Ints = is_free.cumsum() - 1
        """Of each free variable among those."""
        pieces = [
            (
                batch.ids if is_active is None else batch.ids[numbers],
                targets + 1,
                batch.block_start[:-1] - 1,
                batch.height,
            )
            for batch, numbers, _, targets in self.parts
        ]
        self.analysis = Analysis(self.jacobian(pieces), model.freedoms[self.free])
        self.memory = self.analysis.memory + 16.0 * self.value_count
        self.rows = int(self.analysis.jacobian.heights.sum())
        self.moves = [
            (
                retraction(reals),
                np.stack([model.column_start[own], self.first(own)], axis=1),
                model.column_start[own],
            )
            for reals, ids in model.domains.items()
            if len(own := ids[is_free[ids]])
        ]

    def jacobian(self, pieces: list[tuple[Ints, Ints, Ints, int]]) -> Jacobian:
        """From factors' variables, the places of their residuals, each block's offset, and a height."""
        columns: list[list[Ints]] = [[np.empty(0, np.int64)] for _ in range(5)]
        for ids, residuals, offsets, height in pieces:
            is_free = self.is_free[ids]
            parts = (
                is_free @ np.ones(ids.shape[1], np.int64),
                self.number[ids[is_free]],
                (residuals[:, None] + offsets)[is_free],
            )
            for column, part in zip(columns, (*parts, residuals, np.full(len(ids), height)), strict=True):
                column.append(part)
        lengths, items, *rest = map(np.concatenate, columns)
        return Jacobian(Ragged(starts(lengths), items), *rest)

    def first(self, ids: Ints) -> Ints:
        """Where these free variables lie in a step."""
        return self.analysis.first[self.number[ids]]

    def components(self, ids: Ints) -> Ints:
        return spans(self.first(ids), self.model.freedoms[ids])


class Point(NamedTuple):
    state: Floats
    values: Floats
    cost: float
    """Infinite where a residual is not finite."""


class Problem:
    """One query's work on a structure. It may change its `parts`, for constraints and graduated losses."""

    def __init__(self, structure: Structure, team: Team) -> None:
        team.budget.require(structure.memory, "The nonlinear problem")
        self.structure, self.team, self.parts = structure, team, list(structure.parts)
        self.system = System(structure.analysis, team)
        self.frozen = np.zeros(structure.analysis.size)
        """The damping of the components that are held within free variables."""
        self.is_determined = False
        self.spare: list[Floats] = []
        """Arrays of values that are no longer needed. Fresh memory is slow to touch."""

    def values_at(self, state: Floats, parts: Iterable[Part]) -> Floats:
        """Only those of these parts are filled in."""
        values = self.spare.pop() if self.spare else np.empty(self.structure.value_count)
        for batch, _, inputs, targets in parts:
            run, factors = partial(play, batch.tape, state, inputs, values, targets), range(len(targets))
            if (work := len(batch.tape.steps) * len(factors)) > _SHARED_WORK:
                self._share(run, factors, math.ceil(work / _SLICE))
            else:
                run(factors)
        self.team.tick()
        return values

    def _share(self, run: Callable[[range], None], factors: range, rounds: int) -> None:
        length = LANES * math.ceil(len(factors) / (self.team.size * rounds) / LANES)
        jobs = [factors[first : first + length] for first in factors[::length]]
        while jobs:
            self.team.run(lambda i, _: run(jobs[i]), min(len(jobs), self.team.size))
            del jobs[: self.team.size]
            self.team.tick()

    def at(self, state: Floats) -> Point:
        values = self.values_at(state, self.parts)
        with np.errstate(over="ignore", invalid="ignore"):
            cost = float(sum(part.table(values)[:, 0].sum() for part in self.parts))
        return Point(state, values, cost if math.isfinite(cost) else math.inf)

    def widen(self, width: float) -> None:
        """Multiply the squared scale of every loss."""
        for i, part in enumerate(self.structure.parts):
            if part.batch.kind.loss:
                own = part.inputs.own * np.append(np.ones(part.inputs.own.shape[1] - 1), width)
                self.parts[i] = part._replace(inputs=part.inputs._replace(own=own))

    def lower_of(self, first: Point, second: Point) -> Point:
        """The other one is used up."""
        kept, dropped = (second, first) if second.cost < first.cost else (first, second)
        self.spare.append(dropped.values)
        return kept

    def moved(self, state: Floats, step: Floats) -> Floats:
        out = state.copy()
        for tape, places, targets in self.structure.moves:
            play(tape, state, Inputs(places, _NO_DATA, step), out, targets, range(len(targets)))
        return out

    def refuse_values(self, point: Point, where: str) -> NoReturn:
        """Name the first factor with a residual, or else a derivative, that is not finite."""
        for what, stop in (("residual", 1), ("derivative", None)):
            for part in self.parts:
                if len(
                    faulty := np.flatnonzero(~(abs(part.table(point.values)[:, :stop]) < 1e300).all(axis=1))
                ):
                    others = f", and so do {len(faulty) - 1:,} more of its kind" * (len(faulty) > 1)
                    title = part.batch.title(int(part.numbers[faulty[0]]))
                    raise ModelError(f"{title} has a {what} that is NaN or infinite {where}{others}.")
        raise ModelError(f"The cost or its slope passes the range of double precision {where}.")

    def require_determined(self, point: Point, limit: float, diagonal: Floats | None = None) -> None:
        """Leaves the factor at this point."""
        if (label := self.system.label) and label[0] is point and label[1] <= limit:
            return
        diagonal = self.system.gradient(point.values)[1] if diagonal is None else diagonal
        if (inflation := self.system.factorise(point.values, self.frozen, diagonal, limit)) < SINGULAR:
            return
        structure, inflations = self.structure, self.system.inflations(np.where(diagonal > 0, diagonal, 1))
        owners = structure.free[structure.analysis.tree.order].repeat(
            np.diff(structure.analysis.panels.column_start)
        )
        loose = np.unique(owners[inflations >= min(inflation, 1e30) * 1e-10])
        names = list(structure.model.catalog.names(loose[:10_000]))
        raise Underdetermined.of(names)
