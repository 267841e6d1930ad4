"""A tour of a tree of real variables, on which each discrete variable is weighed at a cost of its own.

Every edge holds one message, which points towards the *focus*, so the node there knows the whole integral.
Moving the focus along an edge turns that one message round. Changing a discrete variable spoils only those
between its factors and the focus. On a chain this is the sampler of Gerlach, Carter and Kohn (2000).
"""

from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Ints, Ragged, starts
from factorgraphs.engines.gaussian.exchange import EXTRA_CELLS
from factorgraphs.engines.gaussian.ordering import strong_tree
from factorgraphs.engines.hybrid.parts import Parts
from factorgraphs.model.wiring import barren_factors
from factorgraphs.structure.search import free_search

UP, DOWN, TOTAL = range(3)
"""Task 3n + UP is node n's message to its parent, DOWN is the reply, and TOTAL integrates everything at n."""
OPENING, WEIGHING, CLOSING, FIRST_VISIT = range(4)
"""The first stages. Each variable then has two: one brings the focus, and one is done for each state."""
_MOST_ATTACHED = 3
"""Factors and children of one node. With more, a turn about a hub would take quadratic time."""


class Tour(NamedTuple):
    variables: Ints
    stages: Ragged
    """Of tasks."""
    columns: Ragged
    """For each task, with those that it keeps last."""
    inputs: Ragged
    """For each task, the edges whose messages it takes. An edge has the number of its lower node."""
    factors: Ragged
    """For each task."""
    separators: Ragged
    """The columns of each edge."""
    slot_start: Ints


def _ragged(lists: list[list[int]]) -> Ragged:
    items = np.array([item for each in lists for item in each], np.int64)
    return Ragged(starts(np.array([len(each) for each in lists], np.int64)), items)


class _Forest:
    """Parents come after their children."""

    def __init__(self, parts: Parts, is_hidden: Flags) -> None:
        self.parent: list[int] = []
        self.children: list[list[int]] = []
        self.factors: list[list[int]] = []
        self.columns: list[list[int]] = []
        self.shared: list[list[int]] = []
        needed, active = ~parts.is_real, np.ones(len(parts.wiring.child), bool)
        needed[parts.column_owners[~is_hidden]] = True
        barren_factors(parts.wiring, needed, active)
        own: list[list[int]] = [[] for _ in needed]
        for column in np.flatnonzero(is_hidden).tolist():
            own[parts.column_owners[column]].append(column)
        factors = np.flatnonzero(active)
        links = parts.wiring.scopes.take(factors)
        links = links.where(np.array(list(map(bool, own)))[links.items])
        tree = strong_tree(links, parts.bank.sizes, free_search(len(own)))
        homes = np.full(len(factors), len(own))
        np.minimum.at(homes, links.owners(), tree.position[links.items])

        attached: list[list[tuple[bool, int]]] = [[] for _ in range(len(own) + 1)]
        for factor, home in zip(factors.tolist(), homes.tolist(), strict=True):
            attached[home].append((False, factor))
        for each in attached.pop():
            self._add([each], [], [])
        for bucket, waiting in enumerate(attached):
            shared = [c for variable in tree.order[tree.separators.row(bucket)] for c in own[variable]]
            columns, below = own[tree.order[bucket]] + shared, list[tuple[bool, int]]()
            for first in range(0, len(waiting), _MOST_ATTACHED):
                is_last = first + _MOST_ATTACHED >= len(waiting)
                some = below + waiting[first : first + _MOST_ATTACHED]
                below = [(True, self._add(some, columns, shared if is_last else columns))]
            if tree.parent[bucket] >= 0:
                attached[tree.parent[bucket]] += below

    def _add(self, attached: list[tuple[bool, int]], columns: list[int], shared: list[int]) -> int:
        self.children.append([number for is_node, number in attached if is_node])
        self.factors.append([number for is_node, number in attached if not is_node])
        for child in self.children[-1]:
            self.parent[child] = len(self.parent)
        self.parent.append(-1)
        self.columns.append(columns)
        self.shared.append(shared)
        return len(self.parent) - 1

    def depth_first(self) -> dict[int, int]:
        """The root of each node, in that order."""
        roots, waiting = dict[int, int](), [node for node, parent in enumerate(self.parent) if parent < 0]
        while waiting:
            node = waiting.pop()
            roots[node] = roots.get(self.parent[node], node)
            waiting += self.children[node]
        return roots

    def gather(self, nodes: list[int], focus: int) -> list[int]:
        """The messages on the paths from these nodes to the focus, each after those that it takes."""
        ups, above, reached = set[int](), [focus], {focus}
        for node in nodes:
            while node not in reached:
                if node > above[-1]:
                    above.append(self.parent[above[-1]])
                    reached.add(above[-1])
                else:
                    ups.add(node)
                    reached.add(node)
                    node = self.parent[node]
        return [3 * node + UP for node in sorted(ups)] + [3 * node + DOWN for node in above[-2::-1]]

    def tasks(self) -> tuple[Ragged, Ragged, Ragged]:
        columns, inputs, factors = [], [], []
        for node, parent in enumerate(self.parent):
            for where, edge in ((node, node), (parent if parent >= 0 else node, node), (node, -1)):
                kept = self.shared[edge] if edge >= 0 else []
                edges = self.children[where] + [where] * (self.parent[where] >= 0)
                columns.append(sorted(set(self.columns[where]).difference(kept)) + kept)
                inputs.append([each for each in edges if each != edge])
                factors.append(self.factors[where])
        return _ragged(columns), _ragged(inputs), _ragged(factors)


def plan_tour(parts: Parts, is_hidden: Flags, free: Ints) -> Tour:
    """`is_hidden` is for each column, and `free` lists the discrete variables to visit."""
    forest = _Forest(parts, is_hidden)
    roots = forest.depth_first()
    homes: dict[int, dict[int, list[int]]] = {}
    """For each variable and tree, the nodes that it sways."""
    for node, root in roots.items():
        for factor in forest.factors[node]:
            for variable in parts.wiring.scopes.row(factor).tolist():
                homes.setdefault(variable, {}).setdefault(root, []).append(node)
    focus = {root: root for root in roots.values()}
    opening = [3 * node + UP for node, parent in enumerate(forest.parent) if parent >= 0]
    stages = [opening, [3 * root + TOTAL for root in focus], []]

    # The largest tree that a variable sways gives its turn, so that the focus there moves little.
    sizes = np.bincount(np.array(list(roots.values()), np.int64))
    place = {node: (-sizes[root], i) for i, (node, root) in enumerate(roots.items())}
    turns = {v: min(place[nodes[0]] for nodes in trees.values()) for v, trees in homes.items()}
    variables = sorted(free.tolist(), key=lambda variable: turns.get(variable, (0, 0)))
    for variable in variables:
        moves, trial = [], []
        for root, nodes in homes.get(variable, {}).items():
            moves += forest.gather([focus[root]], nodes[0])
            focus[root] = nodes[0]
            trial += [*forest.gather(nodes, nodes[0]), 3 * nodes[0] + TOTAL]
        stages += [moves, trial]
    stages[CLOSING] = [3 * node + TOTAL for node in focus.values()]
    separators = _ragged(forest.shared)
    widths = np.diff(separators.start)
    slot_start = starts((widths + 1) * (widths + EXTRA_CELLS))
    return Tour(np.array(variables, np.int64), _ragged(stages), *forest.tasks(), separators, slot_start)
