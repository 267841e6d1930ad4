"""A sparse least-squares system: analysed once, and factorised for each new set of numbers.

Vectors are in the order of elimination, and `Analysis.first` finds a variable in them.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from factorgraphs.arrays import Floats, Ints, Ragged, spans
from factorgraphs.engines.sparse import cholesky
from factorgraphs.engines.sparse.inverse import invert_tasks, read_blocks
from factorgraphs.engines.sparse.layout import Jacobian, Scratch, lay_out
from factorgraphs.engines.sparse.roots import factorise_rows
from factorgraphs.model.wiring import holders_of
from factorgraphs.runtime import blas, tickets
from factorgraphs.runtime.budget import Budget
from factorgraphs.runtime.kernels import call_fixed, leaf
from factorgraphs.runtime.threads import crew, interruptibly, new_pulse, thread_count
from factorgraphs.structure.degrees import minimum_degree
from factorgraphs.structure.supernodes import Supernodes, find_supernodes

_SLICE, _THREADED = 2e8, 5e5
"""Nanoseconds: between two chances to stop, and of work that is worth sharing."""
SINGULAR = 1e23
"""An inflation that only rounding keeps finite."""
_TRACE = 1e-32


class Analysis:
    """`like` has the same variables, and at least these scopes."""

    def __init__(self, jacobian: Jacobian, dimensions: Ints, like: "Analysis | None" = None) -> None:
        scopes, count = jacobian.scopes, len(dimensions)
        self.tree: Supernodes = (
            like.tree if like else find_supernodes(scopes, dimensions, minimum_degree(scopes, dimensions))
        )
        self.dimensions, self.position = dimensions, np.empty(count, np.int64)
        self.position[self.tree.order] = np.arange(count)
        self.jacobian = jacobian._replace(scopes=Ragged(scopes.start, self.position[scopes.items]))
        self.touching = holders_of(self.jacobian.scopes, count)
        self.panels = panels = lay_out(self.tree, dimensions[self.tree.order])
        self.first: Ints = panels.column_start[self.position]
        self.size = int(panels.column_start[-1])
        self.widths = np.diff(panels.column_start[self.tree.pivot_start])
        self.heights = np.diff(panels.row_start[self.tree.members.start])
        self.costs = 300 + self.heights * (self.heights * (0.4 + self.widths / 25) + 3.0 * self.widths)
        """About the nanoseconds that each clique causes."""
        self.work = float(self.costs.sum())
        self.memory = 8.0 * (panels.start[-1] + panels.row_start[-1] + 8 * self.size)

    @cached_property
    def columns(self) -> Ints:
        return spans(self.panels.column_start[self.tree.members.items], np.diff(self.panels.row_start))

    @cached_property
    def tasks(self) -> Ints:
        """Ranges of cliques: runs of whole subtrees, and then the cliques above those, one by one."""
        count = len(self.costs)
        if self.work < _THREADED:
            return np.array([[0, count]])
        totals, each = self.costs.copy(), min(self.work / 16, _SLICE / 4)
        call_fixed(sum_subtrees, count, self.tree.parent, totals)
        is_top = totals > each
        roots = np.flatnonzero(~is_top & (is_top[self.tree.parent] | (self.tree.parent < 0)))
        is_end = np.append((np.diff(totals[roots].cumsum() // each) > 0), True)[: len(roots)]
        tops = np.flatnonzero(is_top)
        cuts = np.unique(np.concatenate([[0, count], roots[is_end] + 1, tops, tops + 1]))
        ranges = np.stack([cuts[:-1], cuts[1:]], axis=1)
        return ranges[np.argsort(is_top[cuts[:-1]], kind="stable")]

    @cached_property
    def noise(self) -> Floats:
        return np.random.default_rng(0).standard_normal(self.size)

    def new_scratch(self, cells: int) -> Scratch:
        most = int(self.heights.max(initial=0))
        return Scratch(
            np.empty(len(self.position), np.int64), np.empty(most, np.int64), np.empty(most * cells)
        )


@leaf
def sum_subtrees(parent: Ints, totals: Floats) -> None:
    for clique in range(len(parent)):
        if parent[clique] >= 0:
            totals[parent[clique]] += totals[clique]


class Team:
    """The threads and the limits of one query."""

    def __init__(
        self, budget: Budget, run: Callable[[Callable[[int, int], object], int], None], size: int
    ) -> None:
        self.budget, self.run, self.size, self.fraction = budget, run, size, 0.0

    def tick(self) -> None:
        self.budget.tick(self.fraction)


@contextlib.contextmanager
def teamwork(budget: Budget) -> Iterator[Team]:
    size = min(budget.threads, thread_count(None))  # They spin while they wait, so each needs a core.
    with blas.single_threaded(), crew(size, budget.pulse) as run:
        yield Team(budget, run, size)


class System:
    """`values` holds the numbers of the Jacobian and the residuals."""

    def __init__(self, analysis: Analysis, team: Team) -> None:
        team.budget.require(analysis.memory, "The sparse factor")
        self.analysis, self.team, self._steps = analysis, team, 3 * analysis.work
        self._lower = np.empty(analysis.panels.start[-1])
        workers = min(team.size, len(analysis.tasks))
        self._scratches = [analysis.new_scratch(analysis.widths.max(initial=0)) for _ in range(workers)]
        self.needs_rows = False
        self.label: Any = None
        """What a caller noted about the factor. The next factorisation wipes it."""

    def gradient(self, values: Floats) -> tuple[Floats, Floats]:
        """J'r, and the diagonal of J'J."""
        analysis = self.analysis
        slopes, diagonal = np.zeros((2, analysis.size))
        arguments = (analysis.jacobian, analysis.panels.column_start, values)
        call_fixed(cholesky.gradient, self._steps, *arguments, slopes, diagonal)
        return slopes, diagonal

    def curvature(self, values: Floats, step: Floats) -> float:
        arguments = (self.analysis.jacobian, self.analysis.panels.column_start, values, step)
        return float(call_fixed(cholesky.curvature, self._steps, *arguments))

    def _share(
        self, kernel: Callable[..., None], tasks: Ints, scratches: list[Scratch], before: Any, *after: Any
    ) -> Ints:
        """Run a kernel that serves a desk, and return the mark that it left on each clique."""
        desk, status = tickets.Desk(), np.zeros(len(self.analysis.costs), np.int64)

        def serve(_: int, worker: int) -> None:
            call_fixed(kernel, self._steps, *before, scratches[worker], tasks, status, desk.counters, *after)

        stride = max(int(len(tasks) * _SLICE / (self.analysis.work + 1)), 2 * len(scratches))
        while desk.finished < len(tasks):
            self.team.tick()
            desk.open(min(desk.finished + stride, len(tasks)))
            self.team.run(serve, len(scratches))
        return status

    def by_cholesky(self, values: Floats, damping: Floats) -> bool:
        analysis, self.label = self.analysis, None
        arguments = (analysis.panels, analysis.jacobian, analysis.touching, values, damping, self._lower)
        status = self._share(cholesky.factorise, analysis.tasks, self._scratches, arguments)
        return bool(status.max(initial=0) < cholesky.FAILED)

    def by_rows(self, values: Floats, damping: Floats) -> None:
        analysis, self.label = self.analysis, None
        self.team.budget.require(
            analysis.memory + 32.0 * analysis.heights.max(initial=0) ** 2, "The sparse factor"
        )
        arguments = (analysis.panels, analysis.jacobian, analysis.touching, values, damping, self._lower)
        run = partial(call_fixed, factorise_rows, 10 * self._steps, *arguments, self._scratches[0])
        interruptibly(run) if analysis.work > _SLICE / 100 else run(new_pulse())

    def factorise(self, values: Floats, damping: Floats, diagonal: Floats, limit: float) -> float:
        """By Cholesky, unless the inflation passes the limit: rounding is magnified by that. Returns it."""
        scale = np.where(diagonal > 0, diagonal, 1)
        if (damping * limit >= scale).all() and self.by_cholesky(values, damping):
            return limit
        is_factorised = not self.needs_rows and self.by_cholesky(values, damping)
        if is_factorised and (inflation := self.inflations(scale).max(initial=0)) <= limit:
            return float(inflation)
        self.by_rows(values, damping + _TRACE * scale)
        inflation = self.inflations(scale).max(initial=0)
        self.needs_rows = not inflation < limit / 10
        return float(inflation)

    def inflations(self, diagonal: Floats) -> Floats:
        """About each component's variance over what it would be with all others known, from a random draw."""
        with np.errstate(over="ignore", invalid="ignore"):
            return np.fmin(diagonal * self.draw(self.analysis.noise) ** 2, math.inf)  # Infinite for NaN.

    def _substitute(self, vector: Floats, is_backward: bool) -> Floats:
        arguments = (self.analysis.panels, self._lower, self.analysis.columns, vector, is_backward)
        call_fixed(cholesky.substitute, self._steps, *arguments)
        return vector

    def solve(self, vector: Floats) -> Floats:
        return self._substitute(self._substitute(vector.copy(), False), True)

    def draw(self, noise: Floats) -> Floats:
        """From independent standard normals to a draw with the covariance inverse(L L')."""
        return self._substitute(noise.copy(), True)

    def pivots(self) -> Floats:
        widths = self.analysis.widths
        within = spans(0 * widths, widths) * (widths + 1).repeat(widths)
        return np.asarray(self._lower[self.analysis.panels.start[:-1].repeat(widths) + within])

    def covariances(self, lists: Ragged, places: Ints, out: Floats) -> None:
        """Write the square of each list of components at its place. NaN where no clique holds a pair."""
        analysis, panels = self.analysis, self.analysis.panels
        most, workers = int(analysis.heights.max(initial=0)), len(self._scratches)
        self.team.budget.require(
            2 * analysis.memory + 8.0 * workers * most**2 + out.nbytes, "The covariances"
        )
        cliques, scratches = (
            np.arange(len(analysis.costs)),
            [analysis.new_scratch(most) for _ in range(workers)],
        )
        inverse, homes = np.empty_like(self._lower), cliques.repeat(np.diff(analysis.tree.pivot_start))
        self._share(
            invert_tasks, analysis.tasks[::-1].copy(), scratches, (panels, self._lower, homes), inverse
        )
        arguments = (panels, cliques.repeat(analysis.widths), analysis.columns, inverse)
        call_fixed(read_blocks, self._steps, *arguments, lists, places, out)
