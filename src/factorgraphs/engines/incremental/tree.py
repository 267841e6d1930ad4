"""Take down the cliques that a change reaches, and grow new ones over the subtrees that are left."""

import numpy as np

from factorgraphs.arrays import Ints, Ragged
from factorgraphs.engines.gaussian.exchange import EXTRA_CELLS
from factorgraphs.engines.incremental.heap import (
    COLUMN,
    END,
    OWNER,
    TOP,
    Heap,
    allocate,
    body,
    release,
    rounded,
    save,
)
from factorgraphs.engines.incremental.nodes import attach, point_of
from factorgraphs.runtime.kernels import inline, kernel, leaf
from factorgraphs.structure.degrees import order_by_degree
from factorgraphs.structure.supernodes import join_buckets


@inline
def adopt(heap: Heap, child: int, parent: int) -> None:
    save(heap, child)
    save(heap, parent)
    own, above = heap.cliques[child], heap.cliques[parent]
    own["parent"], own["next"], above["children"] = parent, above["children"], child


@leaf
def dissolve(heap: Heap, touched: Ints, stale: Ints) -> None:
    """All cliques from the homes of the touched variables up, and all that hold a stale one."""
    heap.queue[0], count = TOP, 1
    for i in range(len(touched) + len(stale)):
        variable = touched[i] if i < len(touched) else stale[i - len(touched)]
        save(heap, variable)
        heap.variables[variable]["is_stale"] |= i >= len(touched)
        clique = heap.variables[variable]["home"]
        while clique > TOP and not heap.cliques[clique]["is_marked"]:
            save(heap, clique)
            heap.cliques[clique]["is_marked"], heap.queue[count], count = 1, clique, count + 1
            clique = heap.cliques[clique]["parent"]
    done = 0
    while done < count:
        save(heap, heap.queue[done])
        own, done = heap.cliques[heap.queue[done]], done + 1
        child, factor, own["children"], own["factors"] = own["children"], own["factors"], 0, 0
        while child:
            below, following = heap.cliques[child], heap.cliques[child]["next"]
            if below["is_marked"]:
                pass
            elif len(stale) and _holds_stale(heap, child):
                heap.queue[count], count = child, count + 1
            else:
                adopt(heap, child, TOP)
            child = following
        while factor:
            following = heap.factors[factor]["next"]
            attach(heap, factor, TOP)
            factor = following
    for clique in heap.queue[1:count]:
        own = heap.cliques[clique]
        for column in heap.ints[own["columns"] : own["columns"] + own["width"]]:
            save(heap, heap.ints[column + OWNER])
            heap.variables[heap.ints[column + OWNER]]["home"] = 0
        release(heap, clique)


@inline
def _holds_stale(heap: Heap, clique: int) -> bool:
    own = heap.cliques[clique]
    for column in heap.ints[own["columns"] + own["width"] : own["columns"] + own["span"]]:
        if heap.variables[heap.ints[column + OWNER]]["is_stale"]:
            return True
    return False


@leaf
def list_variables(
    heap: Heap, block: int, time: int, variables: Ints, count: int, out: Ints
) -> tuple[int, int]:
    """The numbers of those in a factor, or in a clique's separator. New ones join `variables`.

    Returns how many were listed, and the new count.
    """
    own, length = heap.cliques[block], 0
    at = own["columns"] + own["width"]
    while at < own["columns"] + own["span"]:
        variable = heap.ints[heap.ints[at] + OWNER]
        member = heap.variables[variable]
        if member["numbered"] != time:
            member["numbered"], member["number"], variables[count], count = time, count, variable, count + 1
        out[length], length, at = member["number"], length + 1, at + member["freedom"]
    return length, count


@kernel
def regrow(heap: Heap, last: Ints, time: int, room: Ints) -> int:
    """Queue new cliques for all that waits at the top, children first, and return how many.

    `room` gets the units that they need and the largest span. If the heap is too small, nothing changes.
    """
    blocks = factors = spans = 0
    for is_factor in (True, False):
        block = heap.cliques[TOP]["factors"] if is_factor else heap.cliques[TOP]["children"]
        while block:
            heap.queue[blocks], blocks, factors = block, blocks + 1, factors + is_factor
            block, spans = heap.cliques[block]["next"], spans + heap.cliques[block]["span"]
    waiting, variables, count = heap.queue[:blocks].copy(), np.empty(spans, np.int64), np.int64(0)
    start, items = np.zeros(blocks + 1, np.int64), np.empty(spans, np.int64)
    for i in range(blocks):
        length, count = list_variables(heap, waiting[i], time, variables, count, items[start[i] :])  # type: ignore[arg-type, assignment]
        start[i + 1] = start[i] + length
    scopes, freedoms, order = (
        Ragged(start, items[: start[blocks]]),
        np.empty(count, np.int64),
        np.empty(count, np.int64),
    )
    for i in range(count):
        freedoms[i] = heap.variables[variables[i]]["freedom"]
    numbers = np.empty(len(last), np.int64)
    for i in range(len(last)):
        numbers[i] = heap.variables[last[i]]["number"]
    order_by_degree(scopes, freedoms, numbers, order, np.zeros(2))

    final, pivot_start = np.empty(count, np.int64), np.empty(count + 1, np.int64)
    start, cliques = np.full(count + 1, 4 * (count + len(scopes.items))), 0
    while True:
        members = Ragged(start, np.empty(start[cliques], np.int64))
        cliques = join_buckets(scopes, freedoms, order, final, pivot_start, members)
        if start[cliques] <= len(members.items):
            break
    for i in range(count):
        order[i], heap.variables[variables[final[i]]]["number"] = variables[final[i]], i
    if not _plant(heap, order, pivot_start[: cliques + 1], members, time, room):
        return -1
    save(heap, TOP)
    heap.cliques[TOP]["factors"] = heap.cliques[TOP]["children"] = 0
    for i in range(blocks + cliques):
        block = waiting[i] if i < blocks else heap.queue[i - blocks]
        home = _first_home(heap, block)
        if i < factors:
            attach(heap, block, home)
        elif home:
            adopt(heap, block, home)
    return cliques


@leaf
def _plant(heap: Heap, order: Ints, pivot_start: Ints, members: Ragged, time: int, room: Ints) -> bool:
    room[0] = room[1] = 0
    for i in range(len(pivot_start) - 1):
        span = 0
        for member in members.items[members.start[i] : members.start[i + 1]]:
            span += heap.variables[order[member]]["freedom"]
        heap.queue[i], room[1] = span, max(room[1], span)
        room[0] += rounded(span + (span + 1) * (span + EXTRA_CELLS))[0]
    if heap.ledger[END] + room[0] > len(heap.cliques):
        return False
    for i in range(len(pivot_start) - 1):
        span = heap.queue[i]
        clique = heap.queue[i] = allocate(heap, span + (span + 1) * (span + EXTRA_CELLS), np.int64(0))  # type: ignore[arg-type]
        own, at = heap.cliques[clique], body(clique)
        own["columns"], own["span"], own["born"] = at, span, time
        own["front"], own["pitch"] = at + span, span + EXTRA_CELLS
        for member in members.items[members.start[i] : members.start[i + 1]]:
            variable = order[member]
            if member < pivot_start[i + 1]:
                save(heap, variable)
                heap.variables[variable]["home"] = clique
                own["width"] += heap.variables[variable]["freedom"]
            for column in range(body(variable), point_of(heap, variable), COLUMN):
                heap.ints[at], at = column, at + 1
    return True


@leaf
def _first_home(heap: Heap, block: int) -> int:
    """Of the variables in a factor or a separator, that of the first to be eliminated."""
    own, first, home = heap.cliques[block], len(heap.ints), 0
    at = own["columns"] + own["width"]
    while at < own["columns"] + own["span"]:
        member = heap.variables[heap.ints[heap.ints[at] + OWNER]]
        if member["number"] < first:
            first, home = member["number"], member["home"]
        at += member["freedom"]
    return home
