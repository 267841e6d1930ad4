"""The kernels of Gaussian belief propagation.

A message or a belief is exp(-x'Kx/2 - g'x) in its variable's step x, stored as the matrix [K | g]. A factor
is rows r + Jx of unit variance. To integrate a variable out, those rows are folded into the triangle of its
cavity by Gentleman's rotations, which never subtract from a precision and take improper cavities.
"""

from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Floats, Ints, Ragged
from factorgraphs.engines.propagation.serial import Tournament, play_match, replay_matches
from factorgraphs.engines.sparse.layout import Jacobian
from factorgraphs.runtime.kernels import inline, leaf

_CANCELLED = 1e-14
"""A difference of this share of its terms is only rounding."""
u = np.uint64


class Network(NamedTuple):
    jacobian: Jacobian
    values: Floats
    first: Ints
    """Of each variable, among the components."""
    belief_start: Ints
    message_start: Ints
    """For each item of the scopes."""
    messages: Floats
    are_pairs: bool
    """Whether every factor that links variables is one row on two scalars."""


class Scratch(NamedTuple):
    rows: Floats
    """For each level of halving, a factor's rows: the weight, the residual, and the Jacobian."""
    pivots: Floats
    squares: Floats
    """A variable's matrix, for each variable of a factor."""
    columns: Ints


@inline
def _size(net: Network, variable: int) -> int:
    return net.first[variable + 1] - net.first[variable]  # type: ignore[no-any-return]


@leaf
def _triangulate(square: Floats, at: int, size: int, beliefs: Floats, own: int) -> float:
    """[K | g] = U'D [U | b], with D on the diagonal. Returns the least pivot over the belief's diagonal."""
    least, width = 1.0, size + 1
    for c in range(size):
        row = at + c * width
        pivot, scale = square[row + c], beliefs[own + c * width + c]
        pivot = square[row + c] = pivot if pivot > _CANCELLED * scale and pivot > 0 else 0.0
        least = min(least, pivot / scale if pivot else 0.0)
        for i in range(c + 1, size):
            share = square[row + i] / pivot if pivot else 0.0
            for k in range(i, width):
                square[at + i * width + k] -= share * square[row + k]
        for k in range(c + 1, width):
            square[row + k] = square[row + k] / pivot if pivot else 0.0
    return least


@leaf
def _load(net: Network, scratch: Scratch, factor: int, beliefs: Floats, level: int) -> None:
    """Its rows, and the triangles of its cavities."""
    scopes, blocks, residuals, heights = net.jacobian
    rows, begin, column = scratch.rows[level], scopes.start[factor], 2
    for i in range(heights[factor]):
        rows[i, 0], rows[i, 1] = 1.0, net.values[residuals[factor] + i]
    for edge in range(begin, scopes.start[factor + 1]):
        size, own = _size(net, scopes.items[edge]), net.belief_start[scopes.items[edge]]
        for c in range(size):
            for i in range(heights[factor]):
                rows[i, column + c] = net.values[blocks[edge] + c * heights[factor] + i]
        at = net.message_start[edge] - net.message_start[begin]
        for k in range(size * (size + 1)):
            scratch.squares[at + k] = beliefs[own + k] - net.messages[net.message_start[edge] + k]
        _triangulate(scratch.squares, at, size, beliefs, own)
        scratch.columns[edge - begin] = column
        scratch.columns[edge - begin + 1] = column = column + size


@leaf
def _integrate(net: Network, scratch: Scratch, factor: int, axis: int, level: int) -> None:
    """Leaves the pivots' weights in their first column."""
    begin, stop = net.jacobian.scopes.start[factor], net.jacobian.scopes.start[factor + 1]
    column, width = scratch.columns[axis], scratch.columns[stop - begin]
    size, at = scratch.columns[axis + 1] - column, net.message_start[begin + axis] - net.message_start[begin]
    for c in range(size):
        pivot, own = scratch.pivots[c], at + c * (size + 1)
        for k in range(width):
            pivot[k] = scratch.squares[own + k - column] if c < k - column < size else 0.0
        pivot[0], pivot[1], pivot[column + c] = scratch.squares[own + c], scratch.squares[own + size], 1.0
        for i in range(net.jacobian.heights[factor]):
            row = scratch.rows[level, i]
            x = row[column + c]
            gain = row[0] * x * x
            if gain > 0:
                total = pivot[0] + gain
                kept, taken = pivot[0] / total, row[0] * x / total
                pivot[0], row[0] = total, row[0] * kept
                for k in range(1, width):
                    old, rest = row[k], row[k] - x * pivot[k]
                    row[k] = 0.0 if k > 1 and abs(rest) < _CANCELLED * abs(old) else rest
                    pivot[k] = kept * pivot[k] + taken * old


@leaf
def _update(
    net: Network,
    scratch: Scratch,
    factor: int,
    beliefs: Floats,
    sums: Floats,
    damping: float,
    replaced: float,
) -> None:
    """Level l holds the rows with all integrated out but the block of 2^l variables in hand."""
    begin = net.jacobian.scopes.start[factor]
    count, height, top = net.jacobian.scopes.start[factor + 1] - begin, net.jacobian.heights[factor], 0
    while 1 << top < count:
        top += 1
    _load(net, scratch, factor, beliefs, top)
    for axis in range(count):
        for level in range(top - 1, -1, -1):
            if axis % (1 << level) == 0:
                for i in range(height):
                    for k in range(scratch.columns[count]):
                        scratch.rows[level, i, k] = scratch.rows[level + 1, i, k]
                sibling = axis ^ (1 << level)
                for other in range(sibling, min(sibling + (1 << level), count)):
                    _integrate(net, scratch, factor, other, level)
        rows, column, size = scratch.rows[0], scratch.columns[axis], scratch.columns[axis + 1]
        size, at = size - column, net.message_start[begin + axis]
        own = net.belief_start[net.jacobian.scopes.items[begin + axis]]
        for c in range(size):
            for k in range(size + 1):
                new, cell = 0.0, c * (size + 1) + k
                for i in range(height):
                    new += rows[i, 0] * rows[i, column + c] * rows[i, column + k if k < size else 1]
                _send(net.messages, at + cell, sums, own + cell, new, damping, replaced)


@inline
def _send(
    messages: Floats, at: int, sums: Floats, own: int, new: float, damping: float, replaced: float
) -> None:
    old = messages[u(at)]
    messages[u(at)] = new = damping * old + (1 - damping) * new
    sums[u(own)] += new - replaced * old


@inline
def _through(a: float, b: float, r: float, K: float, g: float) -> tuple[float, float]:
    """The message to x from the row r + ax + by, given the cavity of y."""
    K = max(K, 0.0)
    total = K + b * b
    if total == 0:
        return a * a, a * r
    scale = 1 / total
    return a * a * (K * scale), a * (r * (K * scale) - b * scale * g)


@leaf
def update(
    net: Network,
    scratch: Scratch,
    factors: Ints,
    beliefs: Floats,
    sums: Floats,
    damping: float,
    in_place: bool,
) -> None:
    """Add each factor's new messages to the sums. In place, those are the beliefs, and lose the old ones."""
    replaced, values, messages = 1.0 if in_place else 0.0, net.values, net.messages
    if not net.are_pairs:
        for factor in factors:
            _update(net, scratch, factor, beliefs, sums, damping, replaced)
        return
    scopes, blocks, residuals, _ = net.jacobian
    for factor in factors:
        edge = scopes.start[u(factor)]
        x, y, at = 2 * scopes.items[u(edge)], 2 * scopes.items[u(edge + 1)], 2 * edge
        a, b, r = values[u(blocks[u(edge)])], values[u(blocks[u(edge + 1)])], values[u(residuals[u(factor)])]
        to_x = _through(a, b, r, beliefs[u(y)] - messages[u(at + 2)], beliefs[u(y + 1)] - messages[u(at + 3)])
        to_y = _through(b, a, r, beliefs[u(x)] - messages[u(at)], beliefs[u(x + 1)] - messages[u(at + 1)])
        _send(messages, at, sums, x, to_x[0], damping, replaced)
        _send(messages, at + 1, sums, x + 1, to_x[1], damping, replaced)
        _send(messages, at + 2, sums, y, to_y[0], damping, replaced)
        _send(messages, at + 3, sums, y + 1, to_y[1], damping, replaced)


@leaf
def follow_residuals(
    net: Network,
    scratch: Scratch,
    links: Ragged,
    queue: Tournament,
    beliefs: Floats,
    old: Floats,
    damping: float,
    updates: int,
) -> None:
    """Again and again, update the links of the variable whose messages changed most since its last turn."""
    scopes = net.jacobian.scopes
    for node in range(len(queue.keys) - 1, 0, -1):
        play_match(queue, node)
    while updates > 0 and queue.keys[queue.winners[1]] > 0:
        chosen = queue.winners[1]
        replay_matches(queue, chosen, 0.0)
        for factor in links.items[links.start[chosen] : links.start[chosen + 1]]:
            begin, updates = net.message_start[scopes.start[factor]], updates - 1
            for k in range(begin, net.message_start[scopes.start[factor + 1]]):
                old[k - begin] = net.messages[k]
            _update(net, scratch, factor, beliefs, beliefs, damping, 1.0)
            for edge in range(scopes.start[factor], scopes.start[factor + 1]):
                variable, at, change = scopes.items[edge], net.message_start[edge], 0.0
                size = _size(net, variable)
                for c in range(size):
                    K, g = at + c * (size + 2), at + c * (size + 1) + size
                    scale = max(beliefs[net.belief_start[variable] + K - at], 1e-300)
                    change += abs(net.messages[K] - old[K - begin]) / scale
                    change += abs(net.messages[g] - old[g - begin]) / np.sqrt(scale)
                degree = links.start[variable + 1] - links.start[variable]
                replay_matches(queue, variable, queue.keys[variable] + change / degree)


@leaf
def condition(net: Network, factors: Ints, out: Floats) -> None:
    """The messages that these factors would send if all their other variables were known."""
    scopes, blocks, residuals, heights = net.jacobian
    for factor in factors:
        height = heights[factor]
        for edge in range(scopes.start[factor], scopes.start[factor + 1]):
            size = _size(net, scopes.items[edge])
            for c in range(size):
                for k in range(size + 1):
                    other, total = blocks[edge] + k * height if k < size else residuals[factor], 0.0
                    for i in range(height):
                        total += net.values[blocks[edge] + c * height + i] * net.values[other + i]
                    out[net.message_start[edge] + c * (size + 1) + k] = total


@leaf
def collect(net: Network, factors: Ints, messages: Floats, sums: Floats) -> None:
    scopes = net.jacobian.scopes
    for factor in factors:
        for edge in range(u(scopes.start[u(factor)]), u(scopes.start[u(factor + 1)])):
            own, at = net.belief_start[u(scopes.items[edge])], net.message_start[edge]
            for k in range(net.message_start[edge + u(1)] - at):
                sums[u(own + k)] += messages[u(at + k)]


@leaf
def recentre(net: Network, steps: Floats) -> None:
    """Keep the messages where they are while the variables take these steps."""
    for edge, variable in enumerate(net.jacobian.scopes.items):
        size = _size(net, variable)
        for c in range(size):
            row = net.message_start[edge] + c * (size + 1)
            for k in range(size):
                net.messages[row + size] += net.messages[row + k] * steps[net.first[variable] + k]


@leaf
def read_beliefs(
    net: Network, square: Floats, beliefs: Floats, steps: Floats, pivots: Floats
) -> tuple[float, float, float]:
    """Renew the means and pivots. Returns the largest change of a mean in standard deviations, the largest
    relative change of a pivot, and the least pivot over its diagonal.
    """
    moved, tightened, least = 0.0, 0.0, 1.0
    if net.are_pairs:
        for i in range(u(len(steps))):
            K = beliefs[u(2) * i]
            variance = 1 / K if K > 0 else 0.0
            step = -beliefs[u(2) * i + u(1)] * variance
            moved, tightened = (
                max(moved, K * (step - steps[i]) ** 2),
                max(tightened, abs(K - pivots[i]) * variance),
            )
            steps[i], pivots[i], least = step, K, least if K > 0 else 0.0
        return np.sqrt(moved), tightened, least
    for variable in range(len(net.first) - 1):
        size, own, first = _size(net, variable), net.belief_start[variable], net.first[variable]
        for k in range(size * (size + 1)):
            square[k] = beliefs[own + k]
        least = min(least, _triangulate(square, np.int64(0), size, beliefs, own))  # type: ignore[arg-type]
        for c in range(size - 1, -1, -1):
            row = c * (size + 1)
            step, pivot = -square[row + size], square[row + c]
            for k in range(c + 1, size):
                step -= square[row + k] * steps[first + k]
            moved = max(moved, pivot * (step - steps[first + c]) ** 2)
            tightened = max(tightened, abs(pivot - pivots[first + c]) / pivot if pivot else 0.0)
            steps[first + c], pivots[first + c] = step, pivot
    return np.sqrt(moved), tightened, least


@leaf
def log_determinants(net: Network, scratch: Scratch, factors: Ints, beliefs: Floats) -> float:
    """Summed over the precisions of these factors' beliefs."""
    total = 0.0
    for factor in factors:
        _load(net, scratch, factor, beliefs, np.int64(0))  # type: ignore[arg-type]
        for axis in range(net.jacobian.scopes.start[factor + 1] - net.jacobian.scopes.start[factor]):
            _integrate(net, scratch, factor, axis, np.int64(0))  # type: ignore[arg-type]
            for c in range(scratch.columns[axis + 1] - scratch.columns[axis]):
                total += np.log(scratch.pivots[c, 0])
    return total


@leaf
def slopes_at(net: Network, steps: Floats, with_residuals: bool, out: Floats) -> None:
    """Add J'(r + J steps), or J'J steps."""
    scopes, blocks, residuals, heights = net.jacobian
    for factor in range(u(len(heights))):
        begin, stop, height = u(scopes.start[factor]), u(scopes.start[factor + u(1)]), heights[factor]
        for i in range(height):
            row = net.values[u(residuals[factor] + i)] if with_residuals else 0.0
            for is_back in range(2):
                for edge in range(begin, stop):
                    at, variable = blocks[edge] + i, u(scopes.items[edge])
                    for c in range(u(net.first[variable]), u(net.first[variable + u(1)])):
                        if is_back:
                            out[c] += net.values[u(at)] * row
                        else:
                            row += net.values[u(at)] * steps[c]
                        at += height


@leaf
def pin(
    net: Network, square: Floats, links: Ragged, own: Floats, sums: Floats, found: Ints, left: Ints
) -> int:
    """List variables that are surely determined: their factors on variables found before have full rank.

    `own` has the conditional messages, `sums` the beliefs without links, and `left` the factors' arities.
    """
    scopes, count, done = net.jacobian.scopes, 0, 0
    for variable in range(len(found)):
        if _pins(net, square, sums, variable):
            found[count], count = variable, count + 1
    while done < count < len(found):
        for factor in links.items[links.start[found[done]] : links.start[found[done] + 1]]:
            left[factor] -= 1
            for edge in range(scopes.start[factor], scopes.start[factor + 1] if left[factor] == 1 else 0):
                variable = scopes.items[edge]
                if sums[net.belief_start[variable]] >= 0:
                    for k in range(net.message_start[edge + 1] - net.message_start[edge]):
                        sums[net.belief_start[variable] + k] += own[net.message_start[edge] + k]
                    if _pins(net, square, sums, variable):
                        found[count], count = variable, count + 1
        done += 1
    return count


@leaf
def _pins(net: Network, square: Floats, sums: Floats, variable: int) -> bool:
    """If so, it marks the variable with a negative precision."""
    size, own = _size(net, variable), net.belief_start[variable]
    for k in range(size * (size + 1)):
        square[k] = sums[own + k]
    is_pinned = _triangulate(square, np.int64(0), size, sums, own) > 1e-9  # type: ignore[arg-type]
    if is_pinned:
        sums[own] = -1.0
    return is_pinned
