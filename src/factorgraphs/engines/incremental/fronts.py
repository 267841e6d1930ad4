"""Eliminate the pivots of new cliques.

A front is an upper triangle in the layout of `gaussian.exchange`. Its first rows become the regressions of
the pivots. The others hold what is left for the separator, so a parent can be redone without its children: as
normal equations, or as rows where those would lose too many digits. One more row has the fit of the whole
subtree: its least sum of squares, and how many more rows than pivots it has.
"""

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.gaussian.exchange import CONSTANT, MAGNITUDE, STEP_ROWS, VARIANCE, clear_row, fold
from factorgraphs.engines.incremental.heap import OWNER, PLACE, STIFFNESS, Heap
from factorgraphs.engines.incremental.nodes import magnitude_of
from factorgraphs.engines.sparse.cholesky import dot
from factorgraphs.runtime import blas
from factorgraphs.runtime.kernels import fusing, inline, kernel, leaf

_FOR_BLAS = 4000
_FROZEN = 1e150
"""The weight of an exact row in normal equations. It serves only for a prior on a whole variable."""
_TRACE = 1e-16
"""Stands in for a missing pivot, so that a draw can show which variables are loose."""
u = np.uint64


@inline
def _note_places(heap: Heap, block: int, places: Ints) -> int:
    """Of a factor's columns, or of a clique's separator, in the front in hand. Returns how many."""
    own = heap.cliques[block]
    columns = heap.ints[own["columns"] + own["width"] : own["columns"] + own["span"]]
    for i in range(len(columns)):
        places[i] = heap.ints[u(columns[i] + PLACE)]
    return len(columns)


@inline
def _take_in_hand(heap: Heap, clique: int) -> None:
    own = heap.cliques[clique]
    for i in range(own["span"]):
        heap.ints[u(heap.ints[u(own["columns"] + i)] + PLACE)] = i


@inline
def fit_of(heap: Heap, clique: int) -> int:
    own = heap.cliques[clique]
    return own["front"] + own["span"] * (own["pitch"] + 1)  # type: ignore[no-any-return]


@leaf
def _gather_fit(heap: Heap, clique: int) -> None:
    own, fit = heap.cliques[clique], heap.cells[fit_of(heap, clique) :]
    factor, child, fit[0], fit[1] = own["factors"], own["children"], 0.0, -own["width"]
    while factor:
        factor, fit[1] = heap.factors[factor]["next"], fit[1] + heap.factors[factor]["height"]
    while child:
        below, child = heap.cells[fit_of(heap, child) :], heap.cliques[child]["next"]
        fit[0], fit[1] = fit[0] + below[0], fit[1] + below[1]


@leaf
def by_cholesky(heap: Heap, count: int, places: Ints) -> bool:
    """For the first cliques of the queue. False if a pivot is not positive."""
    for clique in heap.queue[:count]:
        own = heap.cliques[clique]
        span, pitch, front = own["span"], own["pitch"], heap.cells[own["front"] :]
        _take_in_hand(heap, clique)
        for i in range(span):
            row = front[i * pitch + i : i * pitch + span + 1]
            for j in range(len(row)):
                row[j] = 0.0
        factor, child = own["factors"], own["children"]
        _gather_fit(heap, clique)
        while factor:
            _note_places(heap, factor, places)
            _add_factor(heap, factor, places, span, pitch, front)
            factor = heap.factors[factor]["next"]
        while child:
            below, size = heap.cliques[child], _note_places(heap, child, places)
            places[size] = span
            rest = heap.cells[below["front"] + below["width"] * (below["pitch"] + 1) :]
            _add_triangle(size, rest, below["pitch"], places, pitch, front)
            child = below["next"]
        if not _eliminate(own["width"], span, pitch, front):
            return False
    return True


@leaf
def _add_factor(heap: Heap, factor: int, places: Ints, span: int, pitch: int, front: Floats) -> None:
    own, cells = heap.factors[factor], heap.cells
    height, at, weight = own["height"], own["target"] + 1, _FROZEN if cells[own["variances"]] < 0 else 1.0
    front[span * pitch + span] += weight * dot(height, cells, at, cells, at)
    for i in range(own["span"]):
        column = at + (i + 1) * height
        front[u(places[i] * pitch + span)] -= weight * dot(height, cells, column, cells, at)
        for j in range(i + 1):
            other = at + (j + 1) * height
            product = (
                dot(3, cells, column, cells, other)
                if height == 3
                else dot(height, cells, column, cells, other)
            )
            front[u(min(places[i], places[j]) * pitch + max(places[i], places[j]))] += weight * product


@leaf
def _add_triangle(size: int, source: Floats, stride: int, places: Ints, pitch: int, front: Floats) -> None:
    """A subtree that is older than its parent may list their variables in another order."""
    least = places[size]
    for i in range(size - 1, -1, -1):
        place, row, later = places[i], source[i * stride + i : i * stride + size + 1], places[i:]
        if place < least:
            least, out = place, front[place * pitch :]
            for j in range(len(row)):
                out[u(later[j])] += row[j]
        else:
            for j in range(len(row)):
                front[u(min(place, later[j]) * pitch + max(place, later[j]))] += row[j]


@leaf
def _eliminate(width: int, span: int, pitch: int, front: Floats) -> bool:
    by_hand = width if width * (span - width) * span > _FOR_BLAS else span + 1
    for j in range(width):
        row = front[j * pitch : (j + 1) * pitch]
        if not 0 < row[j] < np.inf:
            return False
        scale, row[pitch + VARIANCE] = 1 / np.sqrt(row[j]), 1.0
        for k in range(u(j), u(by_hand)):
            row[k] *= scale
        for i in range(j + 1, by_hand):
            _subtract(row[i], row[i:by_hand], front[i * pitch + i :])
    if by_hand == width:
        blas.complete_square(width, span + 1 - width, pitch, front)
    return True


@fusing
def _subtract(multiple: float, row: Floats, out: Floats) -> None:
    for k in range(len(row)):
        out[k] -= multiple * row[k]


@kernel
def by_rows(heap: Heap, count: int, places: Ints) -> bool:
    """False if exact rows seem to contradict each other."""
    steps, is_sound = np.empty((STEP_ROWS + 1, 1)), True
    for clique in heap.queue[:count]:
        own = heap.cliques[clique]
        span, pitch = own["span"], own["pitch"]
        triangle = heap.cells[own["front"] : own["front"] + span * pitch].reshape(span, pitch, 1)
        row, factor, child = np.empty((pitch, 1)), own["factors"], own["children"]
        _take_in_hand(heap, clique)
        _gather_fit(heap, clique)
        steps[STEP_ROWS, 0] = 0.0
        for j in range(span):
            clear_row(triangle[j])
        while child:
            below, size = heap.cliques[child], _note_places(heap, child, places)
            for i in range(size):
                source = heap.cells[below["front"] + (below["width"] + i) * below["pitch"] + below["width"] :]
                clear_row(row)
                for j in range(i, size):
                    row[places[j], 0] = source[j]
                for j in range(pitch - span):
                    row[span + j, 0] = source[size + j]
                is_sound &= _fold_row(triangle, row, steps)
            child = below["next"]
        while factor:
            is_sound &= fold_factor(heap, factor, places, triangle, row, steps)
            factor = heap.factors[factor]["next"]
        heap.cells[fit_of(heap, clique)] += steps[STEP_ROWS, 0]
        for j in range(own["width"]):
            if not triangle[j, j, 0]:
                triangle[j, j, 0] = _TRACE * (heap.cells[heap.ints[own["columns"] + j] + STIFFNESS] or 1.0)
    return is_sound


@leaf
def fold_factor(heap: Heap, factor: int, places: Ints, triangle: Floats, row: Floats, steps: Floats) -> bool:
    own, is_sound = heap.factors[factor], True
    _note_places(heap, factor, places)
    for i in range(own["height"]):
        clear_row(row)
        values = heap.cells[own["target"] + 1 + i :]
        for j in range(own["span"]):
            row[places[j], 0] = values[(j + 1) * own["height"]]
        row[CONSTANT, 0], row[MAGNITUDE, 0] = -values[0], abs(values[0])
        row[VARIANCE, 0] = heap.cells[own["variances"] + i]
        for j in range(own["span"] * (row[VARIANCE, 0] < 0)):  # A residual has the rounding of its points.
            size = magnitude_of(heap, heap.ints[heap.ints[own["columns"] + j] + OWNER])
            row[MAGNITUDE, 0] += abs(row[places[j], 0]) * size
        is_sound &= _fold_row(triangle, row, steps)
    return is_sound


@leaf
def _fold_row(triangle: Floats, row: Floats, steps: Floats) -> bool:
    """The last row of `steps` sums the squares that are left over."""
    fold(triangle, row, np.int64(0), len(triangle), steps)  # type: ignore[arg-type]
    steps[STEP_ROWS, 0] += row[CONSTANT, 0] ** 2 / row[VARIANCE, 0] if row[VARIANCE, 0] > 0 else 0.0
    return bool(row[VARIANCE, 0] > 0 or abs(row[CONSTANT, 0]) <= 1e-12 * row[MAGNITUDE, 0])
