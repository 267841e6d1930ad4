"""Index patterns: where each entry of a node's table finds its operand.

A node's table is walked in blocks that fit the first-level cache. Entry `i` of block `b` reads the operand at

    outer[b] + inner[i // run] + step * (i % run)

so a run is either contiguous (step 1) or one repeated number (step 0). Patterns lie end to end in one pool
as `run, step, len(inner), *inner, *outer`, each after the axes that it was made from. Equal ones are shared.
"""

import numpy as np

from factorgraphs.arrays import Codes, Ints
from factorgraphs.runtime.kernels import inline, leaf

RUN, STEP, COUNT, INNER = range(4)

MOST_ENTRIES = 2**31 - 1
"""Offsets within one table or message are 32-bit."""

SHORTEST_RUN = 8
"""Below this, looking up every entry is faster than starting a vector loop."""

SIZE, STRIDE, STATES = range(3)
"""The columns of an array of axes. STATES is where a pruned axis lists the states it keeps, or -1."""


@inline
def _split_off_run(axes: Ints, inner_from: int) -> tuple[int, int, int]:
    """The run, its step, and the first of the axes that it covers."""
    step = 1 if axes[len(axes) - 1, STRIDE] else 0
    run, first = 1, len(axes)
    while first > inner_from and axes[first - 1, STRIDE] == step * run and axes[first - 1, STATES] < 0:
        first -= 1
        run *= axes[first, SIZE]
    return (run, step, first) if run >= SHORTEST_RUN else (1, 0, len(axes))


@leaf
def find_pattern(
    axes: Ints, inner_from: int, kept: Ints, pool: Codes, end: int, recent: Ints
) -> tuple[int, int]:
    """The place of the pattern for these axes, and the pool's new end. The place is -1 if the pool is full.

    The axes from `inner_from` on make up a block. `recent` is a small hash table of earlier patterns.
    """
    length = 2 + 3 * len(axes)
    digest = inner_from
    for axis in range(len(axes)):
        digest = (
            digest * 8191 + axes[axis, SIZE] * 127 + axes[axis, STRIDE] * 31 + axes[axis, STATES]
        ) & 0xFFFFFFF
    cell = (digest ^ (digest >> 11)) & (len(recent) - 1)
    if recent[cell] and _describes(pool[recent[cell] - 1 :], axes, inner_from):
        return recent[cell] - 1 + length, end

    run, step, run_from = _split_off_run(axes, inner_from)
    inner = outer = 1
    for axis in range(run_from):
        if axis < inner_from:
            outer *= axes[axis, SIZE]
        else:
            inner *= axes[axis, SIZE]
    place = end + length
    new_end = place + INNER + inner + outer
    if new_end > len(pool):
        return -1, end
    recent[cell] = end + 1
    pool[end], pool[end + 1] = len(axes), inner_from
    for axis in range(len(axes)):
        for column in range(3):
            pool[end + 2 + 3 * axis + column] = axes[axis, column]
    pool[place + RUN], pool[place + STEP], pool[place + COUNT] = run, step, inner
    _list_offsets(axes[inner_from:run_from], kept, pool[place + INNER :])
    _list_offsets(axes[:inner_from], kept, pool[place + INNER + inner :])
    return place, new_end


@inline
def _describes(header: Codes, axes: Ints, inner_from: int) -> bool:
    if header[0] != len(axes) or header[1] != inner_from:
        return False
    for axis in range(len(axes)):
        for column in range(3):
            if header[2 + 3 * axis + column] != axes[axis, column]:
                return False
    return True


@leaf
def _list_offsets(axes: Ints, kept: Ints, offsets: Codes) -> None:
    """The offset of every configuration of the axes, the last varying fastest."""
    offsets[0] = 0
    count = 1
    for axis in range(len(axes) - 1, -1, -1):
        size, states = axes[axis, SIZE], axes[axis, STATES]
        for j in range(size - 1, -1, -1):
            shift = np.int32(axes[axis, STRIDE] * (j if states < 0 else kept[states + j]))
            copy = offsets[j * count :]
            for i in range(count):
                copy[i] = offsets[i] + shift
        count *= size


@inline
def block_offset(pattern: Codes, block: int) -> int:
    return int(pattern[INNER + pattern[COUNT] + block])


@inline
def entry_offset(pattern: Codes, block: int, entry: int) -> int:
    run = pattern[RUN]
    within = (
        pattern[INNER + entry] if run == 1 else pattern[INNER + entry // run] + pattern[STEP] * (entry % run)
    )
    return block_offset(pattern, block) + int(within)
