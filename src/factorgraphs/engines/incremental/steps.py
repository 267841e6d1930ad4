"""Substitute through the regressions, from the roots down."""

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.gaussian.exchange import EXTRA_CELLS, VARIANCE
from factorgraphs.engines.incremental.fronts import fit_of
from factorgraphs.engines.incremental.heap import (
    COLUMN,
    DRAW,
    EXACT,
    MOVED,
    OWNER,
    SENT,
    STEP,
    STIFFNESS,
    Heap,
    body,
    save,
)
from factorgraphs.engines.incremental.nodes import CARE, accept_estimate, magnitude_of, play_blocks, point_of
from factorgraphs.runtime.kernels import inline, kernel, leaf, reassociating

_NOISE = np.random.default_rng(0).uniform(0.5, 1.5, 251) * np.random.default_rng(1).choice([-1, 1], 251)
"""Never near zero, which would hide a large variance."""
_FIT = 6.0
_QUIET, _NEAR = 0.04, 0.4
"""Shares of the threshold: below which a change does not spread, and above which a variable moves too."""
u = np.uint64


@reassociating
def inner(a: Floats, b: Floats) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@leaf
def _substitute(heap: Heap, clique: int, cell: int) -> None:
    own, vector = heap.cliques[clique], heap.vector
    span, columns = own["span"], heap.ints[own["columns"] :]
    for i in range(u(own["width"]), u(span)):
        vector[i] = heap.cells[u(columns[i] + cell)]
    for j in range(own["width"] - 1, -1, -1):
        row = heap.cells[own["front"] + j * own["pitch"] :]
        given = row[span]
        if cell == DRAW:
            noise = _NOISE[(heap.variables[heap.ints[columns[j] + OWNER]]["id"] * 7 + j) % len(_NOISE)]
            given = noise * np.sqrt(max(row[span + EXTRA_CELLS + VARIANCE], 0.0))
        vector[j] = heap.cells[columns[j] + cell] = (given - inner(row[j + 1 : span], vector[j + 1 :])) / row[
            j
        ]


@leaf
def largest_inflation(heap: Heap, count: int) -> float:
    """In the new cliques: about a variance, over what that would be with all other components known."""
    largest = 0.0
    for i in range(count - 1, -1, -1):
        own = heap.cliques[heap.queue[i]]
        _substitute(heap, heap.queue[i], np.int64(DRAW))  # type: ignore[arg-type]
        for column in heap.ints[own["columns"] : own["columns"] + own["width"]]:
            inflation = (heap.cells[column + DRAW] * (heap.cells[column + STIFFNESS] or 1.0)) ** 2
            largest = max(largest, inflation) if inflation == inflation else np.inf
    return largest


@leaf
def _scatter(heap: Heap, count: int) -> float:
    """The root mean square of the residuals, in the new tree where that is least. Zero if no row is spare."""
    least = np.inf
    for clique in heap.queue[:count]:
        if not heap.cliques[clique]["parent"]:
            square, spare = heap.cells[fit_of(heap, clique)], heap.cells[fit_of(heap, clique) + 1]
            least = min(least, np.sqrt(square / spare) if square > 0 and spare > 0 else 0.0)
    return least


@leaf
def spread(heap: Heap, count: int, time: int, threshold: float, follows_fit: bool, stale: Ints) -> int:
    """Solve the new cliques, and those below for as far as their steps change.

    If a variable has moved by more than the threshold, list all that have come near it. Returns how many.
    """
    queue, found, worst = heap.queue, 0, 0.0
    if follows_fit:  # Where the stated noise is far too large, a standard deviation is a long way.
        threshold *= min(max(_FIT * _scatter(heap, count), 1e-3), 1.0)
    for i in range(count // 2):
        queue[i], queue[count - 1 - i] = queue[count - 1 - i], queue[i]
    done = 0
    while done < count:
        clique, done = queue[done], done + 1
        own = heap.cliques[clique]
        pivots = heap.ints[own["columns"] : own["columns"] + own["width"]]
        for column in pivots:
            if not heap.variables[heap.ints[column + OWNER]]["status"]:
                save(heap, heap.ints[column + OWNER])
        _substitute(heap, clique, np.int64(STEP))  # type: ignore[arg-type]
        for column in pivots:
            variable, cells = heap.ints[column + OWNER], heap.cells[column:]
            scale = _firmness(heap, variable, column) * CARE[heap.variables[variable]["care"]] / threshold
            if abs(cells[STEP] - cells[SENT]) * scale > _QUIET:
                cells[SENT], heap.ints[column + MOVED] = cells[STEP], time
            if abs(cells[STEP]) * scale > _NEAR and abs(cells[STEP]) > 1e-14 * magnitude_of(heap, variable):
                worst = max(worst, abs(cells[STEP]) * scale)
                if not found or stale[found - 1] != variable:
                    stale[found], found = variable, found + 1
        child = own["children"]
        while child:
            if heap.cliques[child]["born"] != time and _has_moved(heap, child, time):
                queue[count], count = child, count + 1
            child = heap.cliques[child]["next"]
    return found if worst > 1 else 0


@inline
def _firmness(heap: Heap, variable: int, column: int) -> float:
    """A point's axes are alike. Along one that its ranges happen not to see, a step is no less risky."""
    own = firmest = heap.cells[column + STIFFNESS]
    if heap.variables[variable]["is_point"]:
        for other in range(body(variable), point_of(heap, variable), COLUMN):
            firmest = max(firmest, heap.cells[other + STIFFNESS])
    return min(firmest, 1e3 * own)  # type: ignore[no-any-return]


@inline
def _has_moved(heap: Heap, clique: int, time: int) -> bool:
    own = heap.cliques[clique]
    for column in heap.ints[own["columns"] + own["width"] : own["columns"] + own["span"]]:
        if heap.ints[u(column + MOVED)] == time:
            return True
    return False


@leaf
def solve_exactly(heap: Heap, variables: Ints, time: int) -> None:
    """Along their paths from the roots. A clique is solved once for each state of the tree."""
    for variable in variables:
        clique, count = heap.variables[variable]["home"], 0
        while clique and heap.cliques[clique]["solved"] != time:
            heap.cliques[clique]["solved"], heap.queue[count], count = time, clique, count + 1
            clique = heap.cliques[clique]["parent"]
        for i in range(count - 1, -1, -1):
            _substitute(heap, heap.queue[i], np.int64(EXACT))  # type: ignore[arg-type]


@kernel
def estimate(heap: Heap, variables: Ints, time: int, out: Floats) -> None:
    solve_exactly(heap, variables, time)
    play_blocks(heap, variables)
    for i in range(len(variables)):
        for k in range(out.shape[1]):
            out[i, k] = heap.cells[heap.variables[variables[i]]["target"] + k]


@kernel
def cost(heap: Heap, variables: Ints, factors: Ints, time: int) -> float:
    """At the estimates. The caller must undo what this changes."""
    solve_exactly(heap, variables, time)
    play_blocks(heap, variables)
    for variable in variables:
        save(heap, variable)
        accept_estimate(heap, variable)
    for factor in factors:
        save(heap, factor)
    play_blocks(heap, factors)
    total = 0.0
    for factor in factors:
        total += heap.cells[heap.factors[factor]["target"]]
    return total
