"""An order by approximate minimum degree (Amestoy, Davis and Duff, 1996), for wide graphs of real variables.

It never lists the links of a clique, as `greedy` does. A scope is a clique, and eliminating a variable joins
its cliques into one. Variables that lie in the same cliques are merged, and leave together.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Floats, Ints, Ragged, Records
from factorgraphs.model.wiring import transpose
from factorgraphs.runtime.kernels import inline, kernel, leaf, ready
from factorgraphs.runtime.threads import STOP, interruptibly, new_pulse

_SLOW = 200_000
_VARIABLE = np.dtype(
    [
        ("weight", np.int32),  # With those merged into it. Zero once it is merged, eliminated or put off.
        ("degree", np.int32),
        ("length", np.int32),  # How many cliques hold it.
        ("seen", np.int32),
        ("before", np.int32),  # Among those of its degree,
        ("after", np.int32),
        ("follower", np.int32),  # those that leave with it, in a ring,
        ("alike", np.int32),  # and those of its hash.
        ("hash", np.int64),
        ("is_last", np.int64),
    ]
)
_CLIQUE = np.dtype(
    [
        ("first", np.int64),
        ("length", np.int32),
        ("weight", np.int32),  # Negative once it is absorbed.
        ("outside", np.int32),  # Its weight outside the newest clique.
        ("seen", np.int32),
    ]
)


class _Graph(NamedTuple):
    variables: Records
    cliques: Records
    members: Ints
    holders: Ragged
    by_degree: Ints
    by_hash: Ints


def minimum_degree(scopes: Ragged, weights: Ints) -> Ints:
    order, run = (
        np.empty(len(weights), np.int64),
        ready(order_by_degree, 120 * (len(scopes.items) + len(weights))),
    )
    attempt = partial(run, scopes, weights, np.empty(0, np.int64), order)
    interruptibly(attempt) if len(weights) > _SLOW else attempt(new_pulse())
    return order


@kernel
def order_by_degree(scopes: Ragged, weights: Ints, last: Ints, order: Ints, pulse: Floats) -> None:
    """It ends with `last`. A variable in very many scopes would make this quadratic, so it is put off too."""
    count, room, buckets = len(weights), 3 * (len(scopes.items) + len(weights)), 1
    while buckets <= count:
        buckets *= 2
    while True:
        graph = _Graph(
            np.zeros(count, _VARIABLE),
            np.zeros(len(scopes.start) + count, _CLIQUE),
            np.empty(room, np.int64),
            Ragged(np.empty(count + 1, np.int64), np.empty(len(scopes.items), np.int64)),
            np.full(weights.sum() + 1, -1),
            np.full(buckets, -1),
        )
        if _attempt(scopes, weights, last, graph, order, pulse):
            return
        room *= 3


@leaf
def _attempt(scopes: Ragged, weights: Ints, last: Ints, graph: _Graph, order: Ints, pulse: Floats) -> bool:
    """False if the room for members runs out."""
    variables, members = graph.variables, graph.members
    stop, left = _start(scopes, weights, last, graph, order)
    used, new, done, least = len(scopes.items), len(scopes.start) - 1, 0, 0
    while done < stop and not pulse[STOP]:
        while graph.by_degree[least] < 0:
            least += 1
        pivot, new = graph.by_degree[least], new + 1
        if used + min(least, len(order) - done) > len(members):
            return False
        _unlist(graph, pivot)
        left -= variables[pivot]["weight"]
        done = _emit(graph, pivot, order, done)
        around = members[used : _join(graph, pivot, new, used)]
        for variable in around:
            # One that lies in the new clique alone adds no fill.
            if not _rescore(graph, variable, new) and not variables[variable]["is_last"]:
                left -= variables[variable]["weight"]
                done = _emit(graph, variable, order, done)
        _merge_alike(graph, around)
        clique, length = graph.cliques[new], 0
        for variable in around:
            if variables[variable]["weight"]:
                around[length], length = variable, length + 1
                clique["weight"] += variables[variable]["weight"]
        clique["first"], clique["length"], used = used, length, used + length
        for variable in around[:length]:
            own = variables[variable]
            own["degree"] = min(own["degree"] + clique["weight"], left) - own["weight"]
            least = min(least, own["degree"])
            _list(graph, variable)
    return True


@leaf
def _start(scopes: Ragged, weights: Ints, last: Ints, graph: _Graph, order: Ints) -> tuple[int, int]:
    """How many variables are to be chosen, and the weight of those that count in a degree."""
    transpose(scopes, graph.holders)
    stop, total, most_scopes = len(order) - len(last), 0, max(100, 4 * len(order) ** 0.5)
    for i in range(len(last)):
        order[stop + i], graph.variables[last[i]]["is_last"] = last[i], 1
    for variable in range(len(order) - 1, -1, -1):
        own = graph.variables[variable]
        own["length"] = graph.holders.start[variable + 1] - graph.holders.start[variable]
        own["follower"] = variable
        if own["length"] <= most_scopes:
            own["weight"], total = weights[variable], total + weights[variable]
        elif not own["is_last"]:
            stop -= 1
            order[stop] = variable
    for number in range(len(scopes.start) - 1):
        clique = graph.cliques[number]
        clique["first"], clique["length"] = (
            scopes.start[number],
            scopes.start[number + 1] - scopes.start[number],
        )
        for k in range(scopes.start[number], scopes.start[number + 1]):
            graph.members[k] = scopes.items[k]
            clique["weight"] += graph.variables[scopes.items[k]]["weight"]
    for variable in range(len(order)):
        own, degree = graph.variables[variable], 0
        if own["weight"]:
            for number in graph.holders.items[_held(graph, variable)]:
                degree += graph.cliques[number]["weight"] - own["weight"]
            own["degree"] = min(degree, total - own["weight"])
            _list(graph, variable)
    return stop, total


@inline
def _held(graph: _Graph, variable: int) -> slice:
    """Where its cliques are listed."""
    return slice(
        graph.holders.start[variable], graph.holders.start[variable] + graph.variables[variable]["length"]
    )


@inline
def _list(graph: _Graph, variable: int) -> None:
    own = graph.variables[variable]
    if own["is_last"]:
        return
    own["before"], own["after"] = -1, graph.by_degree[own["degree"]]
    if own["after"] >= 0:
        graph.variables[own["after"]]["before"] = variable
    graph.by_degree[own["degree"]] = variable


@inline
def _unlist(graph: _Graph, variable: int) -> None:
    own = graph.variables[variable]
    if own["is_last"]:
        return
    if own["after"] >= 0:
        graph.variables[own["after"]]["before"] = own["before"]
    if own["before"] >= 0:
        graph.variables[own["before"]]["after"] = own["after"]
    else:
        graph.by_degree[own["degree"]] = own["after"]


@inline
def _emit(graph: _Graph, variable: int, order: Ints, done: int) -> int:
    graph.variables[variable]["weight"], each = 0, variable
    while True:
        order[done], done, each = each, done + 1, graph.variables[each]["follower"]
        if each == variable:
            return done


@leaf
def _join(graph: _Graph, pivot: int, new: int, used: int) -> int:
    """List the pivot's neighbours after the members in use, and weigh what other cliques have beyond them."""
    for number in graph.holders.items[_held(graph, pivot)]:
        clique = graph.cliques[number]
        for k in range(clique["first"], clique["first"] + clique["length"] * (clique["weight"] >= 0)):
            variable = graph.members[k]
            own = graph.variables[variable]
            if own["weight"] and own["seen"] != new:
                own["seen"], graph.members[used], used = new, variable, used + 1
                _unlist(graph, variable)
                for held in graph.holders.items[_held(graph, variable)]:
                    other = graph.cliques[held]
                    before = other["outside"] if other["seen"] == new else other["weight"]
                    other["seen"], other["outside"] = new, before - own["weight"]
        clique["weight"] = -1
    return used


@inline
def _rescore(graph: _Graph, variable: int, new: int) -> int:
    """Drop the cliques that lie within the new one. Returns the weight of the others outside it."""
    own, held, length, outside, key = (
        graph.variables[variable],
        graph.holders.items[_held(graph, variable)],
        0,
        0,
        0,
    )
    for number in held:
        clique = graph.cliques[number]
        if clique["weight"] >= 0 and clique["outside"] > 0:
            held[length], length, outside, key = number, length + 1, outside + clique["outside"], key + number
    held[length] = new
    own["length"], own["degree"], own["hash"] = length + 1, min(own["degree"], outside), key
    return outside


@leaf
def _merge_alike(graph: _Graph, around: Ints) -> None:
    variables, mask = graph.variables, len(graph.by_hash) - 1
    for variable in around:
        own = variables[variable]
        if own["is_last"] or not own["weight"]:
            continue
        other = graph.by_hash[own["hash"] & mask]
        while other >= 0 and not _are_alike(graph, variable, other):
            other = variables[other]["alike"]
        if other >= 0:
            twin = variables[other]
            twin["weight"], own["weight"] = twin["weight"] + own["weight"], 0
            twin["follower"], own["follower"] = own["follower"], twin["follower"]
        else:
            own["alike"], graph.by_hash[own["hash"] & mask] = graph.by_hash[own["hash"] & mask], variable
    for variable in around:
        graph.by_hash[variables[variable]["hash"] & mask] = -1


@inline
def _are_alike(graph: _Graph, a: int, b: int) -> bool:
    """Both lists are in ascending order."""
    ours, theirs = graph.holders.items[_held(graph, a)], graph.holders.items[_held(graph, b)]
    is_same = graph.variables[a]["hash"] == graph.variables[b]["hash"] and len(ours) == len(theirs)
    for k in range(len(ours) if is_same else 0):
        is_same &= ours[k] == theirs[k]
    return bool(is_same)
