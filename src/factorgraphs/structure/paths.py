"""Whether pairs of variables link up into separate paths, and in what order."""

from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Ints, Ragged
from factorgraphs.runtime.kernels import leaf, ready


class Paths(NamedTuple):
    """Paths end to end. A *step* is a place in `variables.items`."""

    variables: Ragged
    steps: Ints
    """For each variable of the graph, its step, or -1 if it is on no path."""

    def arrivals(self, pairs: Ints) -> tuple[Ints, Flags]:
        """For each linked pair, the later of its two steps, and whether it lists that one first."""
        first, second = self.steps[pairs[:, 0]], self.steps[pairs[:, 1]]
        return np.maximum(first, second), first > second


def find_paths(pairs: Ints, members: Flags) -> Paths | None:
    """The paths that `pairs`, shaped (links, 2), make of the flagged variables. None for a fork or a ring.

    Pairs hold only members, and may repeat or point either way. A member without any is a path of its own.
    A path whose pairs all point one way runs that way.
    """
    count = len(members)
    start, items = np.empty(count + 1, np.int64), np.empty(int(members.sum()), np.int64)
    steps, neighbours = np.full(count, -1), np.full((count, 2), -1)
    starts_here = members.copy()
    starts_here[pairs[:, 1]] = False
    firsts = np.concatenate([np.flatnonzero(starts_here), np.flatnonzero(members & ~starts_here)])
    walk = ready(walk_paths, 10 * (len(pairs) + count))
    found = walk(np.ascontiguousarray(pairs), firsts, neighbours, Ragged(start, items), steps)
    return None if found < 0 else Paths(Ragged(start[: found + 1].copy(), items), steps)


@leaf
def walk_paths(pairs: Ints, firsts: Ints, neighbours: Ints, paths: Ragged, steps: Ints) -> int:
    """Walk from each end among `firsts` that is not yet reached. Returns the number of paths, or -1."""
    for link in range(len(pairs)):
        for side in range(2):
            own, other = pairs[link, side], pairs[link, 1 - side]
            slot = 0 if neighbours[own, 0] < 0 or neighbours[own, 0] == other else 1
            if neighbours[own, slot] >= 0 and neighbours[own, slot] != other:
                return -1
            neighbours[own, slot] = other
    count = step = 0
    for first in firsts:
        if steps[first] < 0 and neighbours[first, 1] < 0:
            paths.start[count] = step
            count += 1
            behind, here = -1, first
            while here >= 0:
                paths.items[step], steps[here] = here, step
                step += 1
                behind, here = here, neighbours[here, 1 if neighbours[here, 0] == behind else 0]
    paths.start[count] = step
    return count if step == len(firsts) else -1
