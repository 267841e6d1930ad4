"""Marginalise a variable: its factors become one on their other variables, as rows with no tape."""

import numpy as np

from factorgraphs.arrays import Ints
from factorgraphs.engines.gaussian.exchange import CONSTANT, EXTRA_CELLS, STEP_ROWS, VARIANCE, clear_row
from factorgraphs.engines.incremental.fronts import fold_factor
from factorgraphs.engines.incremental.heap import (
    COLUMN,
    END,
    OWNER,
    PLACE,
    Heap,
    body,
    release,
    rounded,
    save,
)
from factorgraphs.engines.incremental.nodes import RIGID, attach, new_factor, point_of
from factorgraphs.engines.incremental.tree import list_variables
from factorgraphs.runtime.kernels import inline, kernel, leaf

NO_ROOM = -1


@leaf
def detach(heap: Heap, variable: int) -> int:
    """Take out a variable that is eliminated before any other that it touches. The tree's numbers still hold.

    Returns the clique that now has its factors, or zero if it is no such leaf.
    """
    clique = heap.variables[variable]["home"]
    own, freedom = heap.cliques[clique], heap.variables[variable]["freedom"]
    if own["children"] or heap.ints[own["columns"]] != body(variable):
        return 0
    save(heap, clique)
    own["columns"], own["front"] = own["columns"] + freedom, own["front"] + freedom * (own["pitch"] + 1)
    own["span"], own["width"] = own["span"] - freedom, own["width"] - freedom
    if own["width"] or not own["parent"]:
        return clique  # type: ignore[no-any-return]
    parent, factor = own["parent"], own["factors"]
    while factor:
        following = heap.factors[factor]["next"]
        attach(heap, factor, parent)
        factor = following
    save(heap, parent)
    if heap.cliques[parent]["children"] == clique:
        heap.cliques[parent]["children"] = own["next"]
    else:
        sibling = heap.cliques[parent]["children"]
        while heap.cliques[sibling]["next"] != clique:
            sibling = heap.cliques[sibling]["next"]
        save(heap, sibling)
        heap.cliques[sibling]["next"] = own["next"]
    release(heap, clique)
    return parent  # type: ignore[no-any-return]


@inline
def _holds(heap: Heap, factor: int, variable: int) -> bool:
    own = heap.factors[factor]
    for column in heap.ints[own["columns"] : own["columns"] + own["span"]]:  # noqa: SIM110
        if column == body(variable):
            return True
    return False


@inline
def _is_covered(heap: Heap, factor: int, time: int) -> bool:
    """Whether it is a marginal on variables that are all listed. Left alone, those would pile up."""
    own = heap.factors[factor]
    for column in heap.ints[own["columns"] : own["columns"] + own["span"]]:
        if heap.variables[heap.ints[column + OWNER]]["numbered"] != time:
            return False
    return not own["tape"]


@kernel
def marginalise(heap: Heap, variable: int, clique: int, time: int, used: Ints) -> int:
    """Its factors are all in this clique. Lists the marginal, or zero, and then those that it replaces.

    Returns the length of that list. If the heap is too small, nothing changes.
    """
    variables, count, listed = heap.queue, np.int64(1), 1
    variables[0], heap.variables[variable]["numbered"], used[0] = variable, time, 0
    for is_own in (True, False):
        factor = heap.cliques[clique]["factors"]
        while factor:
            if _holds(heap, factor, variable) == is_own and (is_own or _is_covered(heap, factor, time)):
                count = list_variables(heap, factor, time, variables, count, used[listed:])[1]  # type: ignore[arg-type, assignment]
                used[listed], listed = factor, listed + 1
            factor = heap.factors[factor]["next"]
    span, freedom = 0, heap.variables[variable]["freedom"]
    for member in variables[:count]:
        for column in range(body(member), point_of(heap, member), COLUMN):
            heap.ints[column + PLACE], span = span, span + 1
    if heap.ledger[END] + rounded((span + 2) * (span + 3))[0] > len(heap.cliques):
        return NO_ROOM

    triangle, row = np.empty((span, span + EXTRA_CELLS, 1)), np.empty((span + EXTRA_CELLS, 1))
    steps, places, height = np.zeros((STEP_ROWS + 1, 1)), np.empty(span, np.int64), np.int64(0)
    for j in range(span):
        clear_row(triangle[j])
    for factor in used[1:listed]:
        fold_factor(heap, factor, places, triangle, row, steps)
        save(heap, factor)
        heap.factors[factor]["is_removed"] = 1
    save(heap, clique)
    factor, heap.cliques[clique]["factors"] = heap.cliques[clique]["factors"], 0
    while factor:
        following = heap.factors[factor]["next"]
        if heap.factors[factor]["is_removed"]:
            release(heap, factor)
        else:
            attach(heap, factor, clique)
        factor = following
    for j in range(freedom, span):
        if triangle[j, j, 0]:
            places[height], height = j, height + 1
    if count > 1:
        used[0] = new_factor(heap, variables[1:count], np.int64(0), height)  # type: ignore[arg-type]
        own = heap.factors[used[0]]
        heap.cells[own["target"]] = 0.0
        for i in range(height):
            source, values = triangle[places[i]], heap.cells[own["target"] + 1 + i :]
            scale = 1 / np.sqrt(source[VARIANCE, 0]) if source[VARIANCE, 0] > 0 else 1.0
            heap.cells[own["variances"] + i], values[0] = (
                np.sign(source[VARIANCE, 0]),
                -scale * source[CONSTANT, 0],
            )
            own["care"] = own["care"] if source[VARIANCE, 0] > 0 else RIGID
            for j in range(freedom, span):
                values[(1 + j - freedom) * height] = scale * source[j, 0]
        attach(heap, used[0], clique)
    elif heap.variables[variable]["home"] == clique and not heap.cliques[clique]["width"]:
        release(heap, clique)
    release(heap, variable)
    return listed
