"""A join graph over discrete and real variables, whose bound counts the discrete ones."""

from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Ints, Ragged, chain, grouped, singletons
from factorgraphs.structure.joins import Clusters, partition

_DISCRETE_BITS = 32
"""`partition` bounds a product of sizes. With sizes 2**32 and 2, that counts the discrete variables alone."""
MOST_DISCRETE = 30


class ClusterGraph(NamedTuple):
    """The clusters and edges that hold any one variable form a tree. The last cluster is empty."""

    scopes: Ragged
    ends: Ints
    """The clusters of edge e are at 2e and 2e + 1, the earlier one first."""
    labels: Ragged
    """The variables that each edge carries."""
    factor_homes: Ints
    variable_homes: Ints


def join_graph(links: Ragged, is_real: Flags, order: Ints, i_bound: int, most_reals: int) -> ClusterGraph:
    """Mini-buckets along `order`, each linked to its parent and to the next of its bucket.

    A cluster has at most `i_bound` discrete variables and `most_reals` more, unless one factor passes that.
    """
    i_bound, count = min(i_bound, MOST_DISCRETE), len(is_real)
    sizes = np.where(is_real, 2, 1 << _DISCRETE_BITS)
    minis = partition(links, sizes, order, i_bound + most_reals, 2.0 ** (_DISCRETE_BITS * (i_bound + 1) - 1))
    scopes, firsts = minis.scopes, minis.bucket_start[:-1]
    cluster = _merged(minis, is_real, i_bound)
    empty = int(cluster.max(initial=-1)) + 1
    cluster = np.append(cluster, empty)

    children = np.flatnonzero((minis.parent >= 0) & (cluster[minis.parent] != cluster[:-1]))
    siblings = np.setdiff1d(np.arange(len(minis.parent)), firsts, assume_unique=True)
    is_passed_on = np.ones(len(scopes.items), bool)
    is_passed_on[scopes.start[:-1]] = False
    labels = chain(
        scopes.where(is_passed_on).take(children), singletons(scopes.items[scopes.start[siblings]])
    )
    pairs = np.column_stack([np.append(children, siblings - 1), np.append(minis.parent[children], siblings)])
    members = np.unique(cluster[scopes.owners()] * count + scopes.items)
    variable_homes = np.full(count, empty)
    variable_homes[order] = cluster[firsts]
    return ClusterGraph(
        grouped(members // count, members % count, empty + 1),
        np.sort(cluster[pairs], axis=1).ravel(),
        labels,
        cluster[minis.homes],
        variable_homes,
    )


def _merged(minis: Clusters, is_real: Flags, i_bound: int) -> Ints:
    """The cluster of each mini-bucket. One joins its parent if that adds nothing, or if both stay small.

    Only the first of a bucket may, or a variable's clusters could close a loop.
    """
    scopes, parents = minis.scopes, minis.parent.tolist()
    is_discrete = (~is_real[scopes.items]).astype(np.int64)
    discrete, total = scopes.sums(is_discrete), np.diff(scopes.start)
    shared_discrete, shared = (discrete - is_discrete[scopes.start[:-1]]).tolist(), (total - 1).tolist()
    discretes, totals, top = discrete.tolist(), total.tolist(), np.arange(len(parents))
    for child in minis.bucket_start[:-1].tolist():
        if (parent := parents[child]) >= 0:
            both_discrete = discretes[child] + discretes[parent] - shared_discrete[child]
            both = totals[child] + totals[parent] - shared[child]
            if both == totals[child] or (both_discrete <= i_bound and both <= 2 * i_bound):
                discretes[parent], totals[parent], top[child] = both_discrete, both, parent
    while not np.array_equal(jumped := top[top], top):
        top = jumped
    return np.asarray(np.cumsum(top == np.arange(len(top)))[top] - 1)
