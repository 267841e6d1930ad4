"""One array that holds the variables, factors and cliques, with a journal that can undo any change.

A block is a record and then its numbers. Its handle counts units of 16 cells, and zero stands for none.
"""

from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Floats, Ints, Records
from factorgraphs.runtime.kernels import inline, leaf

UNIT = 16
TOP = 1
"""The clique that holds the factors and the subtrees that wait to be eliminated. Roots have no parent."""
END, DYING, LOGGED, FREE = range(4)
"""The ledger: the first unit never used, the blocks to free at a commit, the length of the journal, and from
there on the free blocks of each size."""
STEP, SENT, MOVED, EXACT, DRAW, STIFFNESS, PLACE, OWNER, COLUMN = range(9)
"""The cells of each component of a variable, which is known by their address:

STEP: from the point of linearisation to the estimate. It may lag behind by a small tolerance.
SENT, MOVED: the step that the cliques below have seen, and the time when that last changed.
EXACT, DRAW: the step with no tolerance, and a random error of it.
STIFFNESS: the longest column of any factor's Jacobian.
PLACE: where it lies in the front in hand.
"""


def _record(*names: str) -> np.dtype[np.void]:
    common = ("next", "size_class", "kept", "status")
    return np.dtype(
        {"names": [*common, *names], "formats": [np.int64] * (4 + len(names)), "itemsize": 8 * UNIT}
    )


_PLAYED, _SPANNING = ("tape", "places", "slots", "target"), ("columns", "span", "width")
VARIABLE = _record(*_PLAYED, "freedom", "id", "home", "is_stale", "care", "number", "numbered", "is_point")
FACTOR = _record(*_PLAYED, *_SPANNING, "height", "variances", "care", "is_fresh", "is_removed")
CLIQUE = _record("parent", "children", "factors", "is_marked", *_SPANNING, "front", "pitch", "born", "solved")
"""A factor and a clique list their `span` components at `columns`. A clique eliminates the first `width`."""
_SETTLED, _SAVED, _NEW = range(3)
u = np.uint64


class Heap(NamedTuple):
    """The first five are views of the same memory."""

    cells: Floats
    ints: Ints
    variables: Records
    factors: Records
    cliques: Records
    ledger: Ints
    journal: Ints
    queue: Ints
    work: Ints
    """These three have room for a number for each block or component."""
    vector: Floats


def new_heap(units: int, old: tuple[Floats, Ints, Ints] | None = None) -> Heap:
    """`old` is from `contents`. Memory that is never touched costs nothing."""
    cells, ledger, journal = (
        np.empty(UNIT * units),
        np.zeros(FREE + 200, np.int64),
        np.empty(18 * units, np.int64),
    )
    ledger[END], cells[: 2 * UNIT] = 2, 0
    cells.view(CLIQUE)[TOP]["kept"] = UNIT
    for array, part in zip((cells, ledger, journal), old or (), strict=False):
        array[: len(part)] = part
    views = (cells.view(kind) for kind in (np.int64, VARIABLE, FACTOR, CLIQUE))
    return Heap(cells, *views, ledger, journal, *np.empty((2, 2 * units), np.int64), np.empty(2 * units))  # type: ignore[call-arg, arg-type]


def contents(heap: Heap) -> tuple[Floats, Ints, Ints]:
    return heap.cells[: UNIT * heap.ledger[END]], heap.ledger, heap.journal[: heap.ledger[LOGGED]]


@inline
def body(block: int) -> int:
    return UNIT * (block + 1)


@inline
def rounded(cells: int) -> tuple[int, int]:
    """The units that a block takes, and its class. There are four classes for each doubling."""
    units, shift = (cells + 2 * UNIT - 1) // UNIT, 0
    while units > 8:
        units, shift = (units + 1) >> 1, shift + 1
    return units << shift, 4 * shift + units


@leaf
def allocate(heap: Heap, cells: int, kept: int) -> int:
    """There must be room. The journal will cover its record and the first `kept` cells."""
    units, size_class = rounded(cells)
    block = heap.ledger[FREE + size_class]
    if block:
        heap.ledger[FREE + size_class] = heap.cliques[block]["next"]
    else:
        block, heap.ledger[END] = heap.ledger[END], heap.ledger[END] + units
        heap.cliques[block]["status"], heap.cliques[block]["kept"] = _SETTLED, UNIT
    save(heap, block)
    for i in range(UNIT * block, body(block)):
        heap.ints[u(i)] = 0
    record = heap.cliques[block]
    record["size_class"], record["kept"], record["status"] = size_class, UNIT + kept, _NEW
    return block  # type: ignore[no-any-return]


@leaf
def save(heap: Heap, block: int) -> None:
    """Call this before a change."""
    record = heap.cliques[block]
    if record["status"] == _SETTLED:
        source, entry = heap.ints[UNIT * block :], heap.journal[heap.ledger[LOGGED] :]
        entry[0], entry[1], copy = block, record["kept"], entry[2:]
        for i in range(record["kept"]):
            copy[i] = source[i]
        heap.ledger[LOGGED] += 2 + record["kept"]
        record["status"] = _SAVED


@leaf
def release(heap: Heap, block: int) -> None:
    """A block from before this change stays as it is until the commit."""
    save(heap, block)
    record = heap.cliques[block]
    head = FREE + record["size_class"] if record["status"] == _NEW else DYING
    record["next"], record["kept"], heap.ledger[head] = heap.ledger[head], UNIT, block


@leaf
def conclude(heap: Heap, is_kept: bool) -> None:
    """Commit, or else undo. The caller then puts back the ledger."""
    at = 0
    while at < heap.ledger[LOGGED]:
        block, length = heap.journal[at], heap.journal[at + 1]
        for i in range(0 if is_kept else length):
            heap.ints[UNIT * block + i] = heap.journal[at + 2 + i]
        heap.cliques[block]["status"], at = _SETTLED, at + 2 + length
    block, heap.ledger[DYING], heap.ledger[LOGGED] = heap.ledger[DYING] * is_kept, 0, 0
    while block:
        record = heap.cliques[block]
        head = FREE + record["size_class"]
        block, record["next"], heap.ledger[head] = record["next"], heap.ledger[head], block
