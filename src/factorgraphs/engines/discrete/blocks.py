"""The inner loops: fold an operand into a block, and a block into an operand.

The semiring is a parameter. Each loop is written once, and compiled once for each operation.
"""

import numpy as np

from factorgraphs.arrays import Codes, Floats
from factorgraphs.engines.discrete.patterns import COUNT, INNER, RUN, STEP
from factorgraphs.runtime.kernels import inline, leaf, reassociating

MULTIPLY, ADD, MAXIMUM = range(3)


@inline
def apply(operation: int, a: float, b: float) -> float:
    if operation == MULTIPLY:
        return a * b
    if operation == ADD:
        return a + b
    return max(a, b)


@leaf
def spread(block: Floats, operand: Floats, pattern: Codes, logs: bool, is_first: bool, seed: float) -> None:
    """Multiply the block by the operand. The first operand replaces the block, times `seed`."""
    if logs:
        if is_first:
            _spread(block, operand, pattern, ADD, True, seed)
        else:
            _spread(block, operand, pattern, ADD, False, seed)
    elif is_first:
        _spread(block, operand, pattern, MULTIPLY, True, seed)
    else:
        _spread(block, operand, pattern, MULTIPLY, False, seed)


@inline
def _spread(
    block: Floats, operand: Floats, pattern: Codes, operation: int, is_first: bool, seed: float
) -> None:
    run, offsets = pattern[RUN], pattern[INNER:]
    if run == 1:
        for i in range(len(block)):
            block[i] = apply(operation, seed if is_first else block[i], operand[np.uint32(offsets[i])])
    elif pattern[STEP]:
        for j in range(pattern[COUNT]):
            part, source = block[np.uint64(j * run) :], operand[np.uint32(offsets[j]) :]
            for i in range(run):
                part[i] = apply(operation, seed if is_first else part[i], source[i])
    else:
        for j in range(pattern[COUNT]):
            part, value = block[np.uint64(j * run) :], operand[np.uint32(offsets[j])]
            for i in range(run):
                part[i] = apply(operation, seed if is_first else part[i], value)


@leaf
def gather(block: Floats, operand: Floats, pattern: Codes, maximise: bool) -> None:
    """Add the block into the operand, or keep the larger."""
    if maximise:
        _gather(block, operand, pattern, MAXIMUM)
    else:
        _gather(block, operand, pattern, ADD)


@inline
def _gather(block: Floats, operand: Floats, pattern: Codes, operation: int) -> None:
    run, offsets = pattern[RUN], pattern[INNER:]
    if run == 1:
        for i in range(len(block)):
            k = np.uint32(offsets[i])
            operand[k] = apply(operation, operand[k], block[i])
    elif pattern[STEP]:
        for j in range(pattern[COUNT]):
            part, target = block[np.uint64(j * run) :], operand[np.uint32(offsets[j]) :]
            for i in range(run):
                target[i] = apply(operation, target[i], part[i])
    else:
        for j in range(pattern[COUNT]):
            k = np.uint32(offsets[j])
            operand[k] = _reduce(block[np.uint64(j * run) :], run, operand[k], operation)


@reassociating
def _reduce(part: Floats, count: int, total: float, operation: int) -> float:
    for i in range(count):
        total = total + part[i] if operation == ADD else max(total, part[i])
    return total


@inline
def fill(array: Floats, value: float) -> None:
    for i in range(len(array)):
        array[i] = value


@inline
def ratio(above: float, below: float) -> float:
    """With 0 / 0 = 0."""
    return above / (below if below > 0 else np.inf)


@inline
def times(a: float, b: float, logs: bool) -> float:
    return a + b if logs else a * b
