"""The entries of the covariance Z = inverse(L L') that lie in some clique (Takahashi and others, 1973).

From the roots down, with p a clique's pivots, s its separator, and U = L(s, p) inverse(L(p, p)):

    Z(s, p) = -Z(s, s) U
    Z(p, p) = inverse(L(p, p) L(p, p)') - U' Z(s, p)
"""

import numpy as np

from factorgraphs.arrays import Floats, Ints, Ragged
from factorgraphs.engines.sparse.layout import Panels, Scratch, shape_of
from factorgraphs.runtime import blas, tickets
from factorgraphs.runtime.kernels import fusing, inline, leaf

u = np.uint64


@leaf
def invert_tasks(
    panels: Panels,
    lower: Floats,
    homes: Ints,
    scratch: Scratch,
    tasks: Ints,
    status: Ints,
    counters: Ints,
    out: Floats,
) -> None:
    """Serve a desk whose tasks are ranges of cliques, parents first."""
    ticket = tickets.take(counters)
    while not tickets.is_over(counters, ticket):
        for clique in range(tasks[ticket, 1] - 1, tasks[ticket, 0] - 1, -1):
            if panels.tree.parent[clique] >= tasks[ticket, 1]:
                tickets.await_mark(status, panels.tree.parent[clique])
            invert(panels, lower, homes, scratch, clique, clique + 1, out)
            tickets.mark(status, clique, 1)
        tickets.finish(counters, ticket, False)
        ticket = tickets.take(counters)


@leaf
def invert(
    panels: Panels, lower: Floats, homes: Ints, scratch: Scratch, first: int, stop: int, out: Floats
) -> None:
    """For these cliques, whose ancestors are done. `homes` has each variable's clique."""
    for clique in range(stop - 1, first - 1, -1):
        height, width = shape_of(panels, clique)
        rest, panel, own = height - width, lower[panels.start[clique] :], out[panels.start[clique] :]
        inverse, gains, known = scratch.cells, scratch.cells[width * width :], scratch.cells[height * width :]
        below = own[width * width :]
        if width == 3:
            _invert_triangle(3, panel, inverse)
            _multiply_by_three(rest, panel[9:], inverse, gains)
            for i in range(3 * rest):
                below[i] = 0.0
        else:
            _invert_triangle(width, panel, inverse)
            blas.multiply((width, width, width), inverse, True, inverse, False, 1.0, 0.0, own)
        _gather(panels, out, homes, clique, scratch.targets, gains, below if width == 3 else known)
        if width == 3:
            _finish_three(rest, inverse, gains, below, own)
        elif rest:
            blas.multiply(
                (rest, width, width), panel[width * width :], False, inverse, False, 1.0, 0.0, gains
            )
            blas.multiply((rest, rest, width), known, False, gains, False, -1.0, 0.0, below)
            blas.multiply((width, rest, width), gains, True, below, False, -1.0, 1.0, own)


@fusing
def _invert_triangle(width: int, panel: Floats, inverse: Floats) -> None:
    for i in range(width):
        row, scale = inverse[u(i * width) :], 1 / panel[u(i * width + i)]
        for j in range(width):
            row[j] = 0.0
        for k in range(i):
            weight, earlier = -scale * panel[u(i * width + k)], inverse[u(k * width) :]
            for j in range(k + 1):
                row[j] += weight * earlier[j]
        row[i] = scale


@fusing
def _multiply_by_three(count: int, rows: Floats, triangle: Floats, out: Floats) -> None:
    for i in range(count):
        a, b, c = rows[u(3 * i)], rows[u(3 * i + 1)], rows[u(3 * i + 2)]
        for j in range(3):
            out[u(3 * i + j)] = a * triangle[j] + b * triangle[3 + j] + c * triangle[6 + j]


@fusing
def _finish_three(rest: int, inverse: Floats, gains: Floats, below: Floats, out: Floats) -> None:
    for i in range(3):
        a = b = c = 0.0
        for k in range(3):
            weight = inverse[3 * k + i]
            a, b, c = (
                a + weight * inverse[3 * k],
                b + weight * inverse[3 * k + 1],
                c + weight * inverse[3 * k + 2],
            )
        for k in range(rest):
            weight = gains[u(3 * k + i)]
            a, b, c = (
                a - weight * below[u(3 * k)],
                b - weight * below[u(3 * k + 1)],
                c - weight * below[u(3 * k + 2)],
            )
        out[3 * i], out[3 * i + 1], out[3 * i + 2] = a, b, c


@leaf
def _gather(
    panels: Panels, covariance: Floats, homes: Ints, clique: int, rows: Ints, gains: Floats, out: Floats
) -> None:
    """Z(s, s), from the panels that have those variables as pivots. Each holds all the later ones.

    For three pivot components, as of a pose in the plane, it subtracts Z(s, s) U from `out` instead.
    """
    (start, items), row_start, pivots = panels.tree.members, panels.row_start, panels.tree.pivot_start
    k, stop = start[clique] + pivots[clique + 1] - pivots[clique], start[clique + 1]
    base, size, is_three = row_start[k], row_start[stop] - row_start[k], shape_of(panels, clique)[1] == 3
    while k < stop:
        home, low = homes[items[k]], row_start[k] - base
        at, width, panel = start[home], shape_of(panels, home)[1], covariance[panels.start[home] :]
        for later in range(u(k), u(stop)):
            while items[u(at)] != items[later]:
                at += 1
            k += items[later] < pivots[home + 1]
            shift = row_start[u(at)] - row_start[start[home]] - row_start[later] + base
            for i in range(row_start[later] - base, row_start[later + u(1)] - base):
                rows[u(i)] = i + shift
        for j in range(low, row_start[k] - base):
            column = panel[u(rows[u(j)]) :]
            if is_three:
                _subtract_column(j, size, width, column, rows, gains, out)
            else:
                for i in range(j, size):
                    out[u(i * size + j)] = out[u(j * size + i)] = column[u(rows[u(i)] * width)]


@fusing
def _subtract_column(
    j: int, size: int, width: int, column: Floats, rows: Ints, gains: Floats, out: Floats
) -> None:
    """Each entry below the diagonal serves its mirror image too."""
    p, q, r, z = gains[u(3 * j)], gains[u(3 * j + 1)], gains[u(3 * j + 2)], column[u(rows[u(j)] * width)]
    a, b, c = z * p, z * q, z * r
    for i in range(j + 1, size):
        z = column[u(rows[u(i)] * width)]
        a, b, c = a + z * gains[u(3 * i)], b + z * gains[u(3 * i + 1)], c + z * gains[u(3 * i + 2)]
        out[u(3 * i)] -= z * p
        out[u(3 * i + 1)] -= z * q
        out[u(3 * i + 2)] -= z * r
    out[u(3 * j)] -= a
    out[u(3 * j + 1)] -= b
    out[u(3 * j + 2)] -= c


@leaf
def read_blocks(
    panels: Panels,
    homes: Ints,
    components: Ints,
    covariance: Floats,
    lists: Ragged,
    places: Ints,
    out: Floats,
) -> None:
    """For each list of components, a square from its place on. A negative component is skipped."""
    for n in range(len(places)):
        own, square = lists.items[lists.start[n] : lists.start[n + 1]], out[places[n] :]
        for i in range(len(own)):
            for j in range(i + 1):
                if own[i] >= 0 and own[j] >= 0:
                    entry = _entry(panels, homes, components, covariance, own[i], own[j])
                    square[u(i * len(own) + j)] = square[u(j * len(own) + i)] = entry


@inline
def _entry(
    panels: Panels, homes: Ints, components: Ints, covariance: Floats, first: int, second: int
) -> float:
    """NaN where no clique holds both."""
    row, column = max(first, second), min(first, second)
    home = homes[u(column)]
    (height, width), own = (
        shape_of(panels, home),
        components[panels.row_start[panels.tree.members.start[home]] :],
    )
    high = min(height - 1, row - own[0])
    low = min(high, width)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if own[middle] < row else (low, middle)
    return covariance[u(panels.start[home] + low * width + column - own[0])] if own[low] == row else np.nan
