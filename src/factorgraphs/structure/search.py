"""The search for a good elimination order.

It counts steps and never reads a clock, so the same graph always gets the same order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Ints, Ragged
from factorgraphs.errors import ModelError
from factorgraphs.model.methods import Order
from factorgraphs.model.variables import Catalog, Keys
from factorgraphs.model.wiring import transpose
from factorgraphs.runtime.kernels import kernel, ready
from factorgraphs.structure import greedy
from factorgraphs.structure.buckets import BucketTree, eliminate, sort_separators
from factorgraphs.structure.greedy import HOPELESS, greedy_order

_EVERY_RULE = -1
_RULES = {
    "auto": _EVERY_RULE,
    "weighted-min-fill": greedy.WEIGHTED_MIN_FILL,
    "min-fill": greedy.MIN_FILL,
    "min-weight": greedy.MIN_WEIGHT,
    "min-degree": greedy.MIN_DEGREE,
}

_MOST_STEPS = 1e8
"""About a second, for work that will take several."""
_OUT_OF_REACH = 1e12
"""Work that no luckier order will make practical, so that the search may be brief."""
_MOST_ITEMS = 5_000_000
"""How far the separators of a hopeless order are followed, to report its width."""


class Search(NamedTuple):
    """What a user asked of the order."""

    stages: Ints
    """Each variable is eliminated before all those of a higher stage."""
    rule: int
    tries: int
    """Exactly this many greedy runs, or -1 for as many as pay."""
    seed: int

    @property
    def is_free(self) -> bool:
        return self.rule == _EVERY_RULE and self.tries < 0 and not self.stages.any()

    def with_last(self, last: np.ndarray) -> "Search":
        """The same search, with the flagged variables after all the others."""
        return self._replace(stages=self.stages + last * (self.stages.max(initial=0) + 1))


def read_order(catalog: Catalog, order: Order | Keys | None) -> Search:
    stages = np.zeros(catalog.count, np.int64)
    if order is None:
        return Search(stages, _EVERY_RULE, -1, 0)
    if isinstance(order, Order):
        first, last = catalog.flat_ids(order.first), catalog.flat_ids(order.last)
        _refuse_repeats(catalog, np.concatenate([first, last]))
        stages[first], stages[last] = -1, 1
        stages -= stages.min(initial=0)
        return Search(stages, _RULES[order.heuristic], int(order.tries or -1), int(order.seed) % 2**31)
    listed = catalog.flat_ids(order)
    _refuse_repeats(catalog, listed)
    stages[:] = len(listed)
    stages[listed] = np.arange(len(listed))
    return Search(stages, _EVERY_RULE, 0 if len(listed) >= catalog.count - 1 else -1, 0)


def _refuse_repeats(catalog: Catalog, ids: Ints) -> None:
    if len(repeated := np.flatnonzero(np.bincount(ids) > 1)):
        raise ModelError(f"The order lists {catalog.element(int(repeated[0])).name!r} twice.")


def find_tree(
    scopes: Ragged,
    sizes: Ints,
    search: Search,
    hints: Sequence[Ints] = (),
    *,
    least_tries: int,
    effort: float,
) -> BucketTree:
    """The cheapest tree among the hinted orders (default: the declared one) and some greedy ones.

    After `least_tries`, runs go on until the steps since the last clear gain reach `effort` times the
    best tree's work.
    """
    orders = np.array(hints if hints else [np.argsort(search.stages, kind="stable")], np.int64)
    if search.rule != _EVERY_RULE:
        least_tries = max(least_tries, 1)
    if search.tries >= 0:
        least_tries, effort = search.tries, 0.0
    steps = 25 * (len(sizes) + len(scopes.items)) * (2 + least_tries)
    return ready(search_orders, steps)(scopes, sizes, search, orders, least_tries, float(effort))


@kernel
def search_orders(
    scopes: Ragged, sizes: Ints, search: Search, orders: Ints, least_tries: int, effort: float
) -> BucketTree:
    touching = transpose(scopes, len(sizes))
    unbounded = np.int64(1) << 62
    best = eliminate(scopes, touching, sizes, orders[0], HOPELESS, unbounded)
    for i in range(1, len(orders)):
        tree = eliminate(scopes, touching, sizes, orders[i], min(best.work, HOPELESS), unbounded)
        if tree.work < best.work:
            best = tree
    # A heuristic that was asked for by name does not compete with the declared order.
    work = min(best.work, 4 * HOPELESS) if search.rule == _EVERY_RULE else np.inf
    order = best.order
    room = 64
    while room < 2 * len(scopes.items):
        room *= 2
    tries = spent = 0
    steps = 16 * len(sizes) + 8 * len(scopes.items)
    while tries < least_tries or spent + steps < _budget(work, effort):
        rule, seed = _trial(search, tries)
        status, found, steps = greedy_order(scopes, sizes, search.stages, orders[0], rule, seed, work, room)
        spent += steps
        if status == greedy.OUT_OF_ROOM:
            room *= 4
            continue
        tries += 1
        if status == greedy.FINISHED:
            order = found
            best = eliminate(scopes, touching, sizes, order, HOPELESS, unbounded)
            if best.work < 0.8 * work < HOPELESS:
                spent = 0
            work = min(best.work, HOPELESS)
    if best.work == np.inf:
        best = eliminate(scopes, touching, sizes, order, np.inf, np.int64(_MOST_ITEMS))
    sort_separators(best, sizes)
    return best


@kernel
def _budget(work: float, effort: float) -> float:
    if effort == 0:
        return 0.0
    return min(work * effort, _MOST_STEPS if work < _OUT_OF_REACH else _MOST_STEPS / 20)


@kernel
def _trial(search: Search, number: int) -> tuple[int, int]:
    """The rule and the seed of a greedy run. Each rule's first run has no noise, unless a seed was given."""
    if search.rule != _EVERY_RULE:
        return search.rule, number + 1009 * search.seed
    if number < 3:
        return number, 1009 * search.seed
    return number % 3, number + 1009 * search.seed
