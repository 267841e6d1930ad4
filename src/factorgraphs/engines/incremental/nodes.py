"""Variables and factors in the heap, and the tapes that move the ones and linearise the others.

A variable's numbers are its components, its point of linearisation, its estimate and its tape's places.
A factor's are its columns, its tape's places, the parameters, the variances of its rows, and its values.
"""

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.incremental.heap import (
    COLUMN,
    EXACT,
    OWNER,
    SENT,
    STEP,
    STIFFNESS,
    TOP,
    Heap,
    allocate,
    body,
    release,
    save,
)
from factorgraphs.engines.nonlinear import tape as tapes
from factorgraphs.engines.nonlinear.tape import LANES, Inputs, Tape, run_tape
from factorgraphs.engines.sparse.cholesky import dot
from factorgraphs.runtime.kernels import inline, kernel, leaf

LINEAR, CURVED, ROBUST, RIGID = range(4)
CARE = np.array([1e-3, 1, 4, 1e5])
"""How much a variable's move counts, by its most demanding factor. A linear one can only gain digits."""


def packed(tape: Tape, slots: int) -> Ints:
    """With every input in the heap: parameters at the last of the places, and a step in its components."""
    steps = tape.steps.copy()
    steps[steps[:, 0] == tapes.STEP, 3] *= COLUMN
    steps[steps[:, 0] == tapes.OWN, 2] = slots - 1
    steps[np.isin(steps[:, 0], (tapes.STEP, tapes.OWN)), 0] = tapes.STATE
    counts = [len(steps), len(tape.constants), tape.registers]
    return np.concatenate([counts, steps.ravel(), tape.constants.view(np.int64)])


@leaf
def enter_tape(heap: Heap, tape: Ints) -> int:
    block = allocate(heap, len(tape), 0)
    for i in range(len(tape)):
        heap.ints[body(block) + i] = tape[i]
    return block


@inline
def point_of(heap: Heap, variable: int) -> int:
    return body(variable) + COLUMN * heap.variables[variable]["freedom"]  # type: ignore[no-any-return]


@inline
def magnitude_of(heap: Heap, variable: int) -> float:
    largest = 0.0
    for value in heap.cells[point_of(heap, variable) : heap.variables[variable]["target"]]:
        largest = max(largest, abs(value))
    return largest


@inline
def accept_estimate(heap: Heap, variable: int) -> None:
    point, estimate = point_of(heap, variable), heap.variables[variable]["target"]
    for k in range(estimate - point):
        heap.cells[point + k] = heap.cells[estimate + k]


@leaf
def enter_variables(
    heap: Heap, tape: int, freedom: int, is_point: bool, ids: Ints, points: Floats, out: Ints
) -> None:
    size = points.shape[1]
    for i in range(len(ids)):
        cells = COLUMN * freedom + 2 * size + 2
        variable = out[i] = allocate(heap, cells, cells)
        own, point = heap.variables[variable], body(variable) + COLUMN * freedom
        own["tape"], own["freedom"], own["id"], own["is_point"] = tape, freedom, ids[i], is_point
        own["target"], own["places"], own["slots"] = point + size, point + 2 * size, 2
        for k in range(COLUMN * freedom):
            heap.ints[body(variable) + k] = variable if k % COLUMN == OWNER else 0
        for k in range(size):
            heap.cells[point + k] = points[i, k]
        heap.ints[own["places"]], heap.ints[own["places"] + 1] = point, body(variable) + EXACT


@leaf
def new_factor(heap: Heap, scope: Ints, parameters: int, height: int) -> int:
    span = 0
    for variable in scope:
        span += heap.variables[variable]["freedom"]
    cells = span + len(scope) + 1 + parameters + height + 1 + height * (1 + span)
    factor = allocate(heap, cells, cells)
    own, at = heap.factors[factor], body(factor)
    own["columns"], own["span"], own["height"] = at, span, height
    own["places"], own["slots"] = at + span, len(scope) + 1
    own["variances"] = own["places"] + own["slots"] + parameters
    own["target"], heap.ints[own["places"] + len(scope)] = (
        own["variances"] + height,
        own["places"] + own["slots"],
    )
    for slot in range(len(scope)):
        heap.ints[own["places"] + slot] = point_of(heap, scope[slot])
        for column in range(body(scope[slot]), point_of(heap, scope[slot]), COLUMN):
            heap.ints[at], at = column, at + 1
    return factor


@inline
def attach(heap: Heap, factor: int, clique: int) -> None:
    save(heap, factor)
    save(heap, clique)
    heap.factors[factor]["next"], heap.cliques[clique]["factors"] = heap.cliques[clique]["factors"], factor


@leaf
def enter_factors(
    heap: Heap, tape: int, height: int, care: int, scopes: Ints, numbers: Floats, out: Ints
) -> None:
    """A row of `numbers` is the parameters and the variances, which are -1 for exact rows and else 1."""
    for i in range(len(scopes)):
        factor = out[i] = new_factor(heap, scopes[i], numbers.shape[1] - height, height)
        own = heap.factors[factor]
        own["tape"], own["care"], own["is_fresh"] = tape, care, 1
        for k in range(numbers.shape[1]):
            heap.cells[own["places"] + own["slots"] + k] = numbers[i, k]
        attach(heap, factor, TOP)


@kernel
def play_blocks(heap: Heap, given: Ints) -> None:
    """Variables find their estimates, and factors their values. Near ones with one tape share its lanes."""
    blocks, first, nothing = given.copy(), 0, np.empty((0, 0))
    while first < len(blocks):
        own, count = heap.factors[blocks[first]], 0
        for i in range(first, min(first + 2 * LANES, len(blocks))):
            if heap.factors[blocks[i]]["tape"] == own["tape"] and count < LANES:
                blocks[first + count], blocks[i], count = blocks[i], blocks[first + count], count + 1
        places, targets = np.empty((count, own["slots"]), np.int64), np.empty(count, np.int64)
        for i in range(count):
            targets[i] = heap.factors[blocks[first + i]]["target"]
            for slot in range(own["slots"]):
                places[i, slot] = heap.ints[heap.factors[blocks[first + i]]["places"] + slot]
        at = body(own["tape"])
        end = at + 3 + 5 * heap.ints[at]
        steps = heap.ints[at + 3 : end].reshape(-1, 5)
        tape = Tape(steps, heap.cells[end : end + heap.ints[at + 1]], heap.ints[at + 2])
        inputs, registers = Inputs(places, nothing, heap.cells), np.empty((tape.registers, count))
        run_tape(tape, heap.cells, inputs, heap.cells, targets, np.int64(0), np.int64(count), registers)  # type: ignore[arg-type]
        first += count


@kernel
def relinearise(heap: Heap, stale: Ints) -> int:
    """Move these variables, whose factors are all at the top. Returns a factor that is not finite, if any."""
    count, factor = 0, heap.cliques[TOP]["factors"]
    heap.cliques[TOP]["factors"] = 0
    while factor:
        own, following = heap.factors[factor], heap.factors[factor]["next"]
        if own["is_removed"]:
            release(heap, factor)
        else:
            attach(heap, factor, TOP)
            if _follow(heap, factor) or own["is_fresh"]:
                heap.queue[count], count, own["is_fresh"] = factor, count + 1, 0
        factor = following
    for variable in stale:
        for column in range(body(variable), point_of(heap, variable), COLUMN):
            heap.cells[column + EXACT] = heap.cells[column + STEP]
            heap.cells[column + STEP] = heap.cells[column + SENT] = heap.cells[column + STIFFNESS] = 0.0
    play_blocks(heap, stale)
    for variable in stale:
        heap.variables[variable]["is_stale"] = heap.variables[variable]["care"] = 0
        accept_estimate(heap, variable)
    taped = 0
    for i in range(count):
        if heap.factors[heap.queue[i]]["tape"]:
            heap.queue[taped], heap.queue[i], taped = heap.queue[i], heap.queue[taped], taped + 1
    play_blocks(heap, heap.queue[:taped])
    for factor in heap.queue[:count]:
        if not _stiffen(heap, factor):
            return factor  # type: ignore[no-any-return]
    return 0


@leaf
def _follow(heap: Heap, factor: int) -> bool:
    """Whether a variable is stale. A marginal has no tape, so its residuals follow along its Jacobian."""
    own, is_stale = heap.factors[factor], False
    height, residuals = own["height"], heap.cells[own["target"] + 1 :]
    for k in range(own["span"]):
        column = heap.ints[own["columns"] + k]
        if heap.variables[heap.ints[column + OWNER]]["is_stale"]:
            is_stale = True
            for i in range(0 if own["tape"] else height):
                residuals[i] += residuals[(k + 1) * height + i] * heap.cells[column + STEP]
    return is_stale


@leaf
def _stiffen(heap: Heap, factor: int) -> bool:
    """Note how firmly it holds its variables. False if a value is not finite."""
    own, cells = heap.factors[factor], heap.cells
    height, at = own["height"], own["target"] + 1
    total = dot(height, cells, at, cells, at)
    # A loss shrinks an outlier's rows. This ratio about undoes that, so its variables still count as moving.
    gain = min(2 * cells[at - 1] / total, 1e3) if own["tape"] and total > 1e-6 else 1.0
    for k in range(own["span"]):
        column, at = heap.ints[own["columns"] + k], at + height
        square, owner = dot(height, cells, at, cells, at), heap.ints[column + OWNER]
        save(heap, owner)
        cells[column + STIFFNESS], total = (
            max(cells[column + STIFFNESS], gain * np.sqrt(square)),
            total + square,
        )
        heap.variables[owner]["care"] = max(heap.variables[owner]["care"], own["care"])
    return bool(total < 1e300)
