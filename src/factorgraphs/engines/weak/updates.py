"""The one kernel behind expectation propagation, join graphs and mini-buckets.

A cluster sends the weak marginal of its belief, divided by the message that came the other way. The quotient
need not be normalisable, and may spoil the belief of the cluster that gets it. That one then takes it back.
"""

import math
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.engines.weak.beliefs import (
    FLAT,
    IMPROPER,
    PROPER,
    block_start,
    collapse,
    configuration,
    solve,
    solve_lane,
)
from factorgraphs.engines.weak.forms import (
    LOG_TAU,
    begin_probe,
    clear,
    diagonalise,
    integrate,
    is_zero,
    multiply,
    store,
)
from factorgraphs.engines.weak.layout import Inboxes, Network, Ports, Scratch
from factorgraphs.runtime.kernels import inline, leaf

INWARD, OUTWARD, ANSWER = range(3)

_RETREATS = 4
"""How often a step is halved before it is taken back whole."""
_MOST_DOUBTS = 2
"""After so many failures, a block no longer carries a negative precision."""
_SINGULAR = 1e-11
"""A covariance with a smaller pivot than this share of its diagonal has no inverse worth sending."""


class Task(NamedTuple):
    kind: int
    first: int
    stop: int
    tolerance: float
    """An end sends only if its cluster has heard of this much change since it last did."""
    damping: float
    may_guess: bool


@leaf
def visit(
    net: Network, state: Inboxes, work: Scratch, task: Task, queries: Ports, answers: Floats
) -> tuple[int, int, float]:
    """A range of clusters, which send to later ones, send to earlier ones, or answer their queries.

    Returns a status, the cluster to blame, and with answers the clusters' share of the Bethe estimate.
    """
    ends, log_z = net.ends.of_cluster, 0.0
    for step in range(task.stop - task.first):
        cluster = task.stop - 1 - step if task.kind == OUTWARD else task.first + step
        is_due = task.kind == ANSWER
        for i in range(ends.start[cluster], ends.start[cluster + 1]):
            is_due |= _is_due(state, task, cluster, ends.items[i])
        if not is_due:
            continue
        status, log_weight = _settle(net, state, work, cluster)
        if status > IMPROPER or (status == IMPROPER and task.kind == ANSWER):
            return status, cluster, 0.0
        if task.kind == ANSWER:
            _answer(net, work, cluster, queries, answers)
            log_z += log_weight
        must_guess = False
        for i in range(ends.start[cluster], ends.start[cluster + 1]):
            end = ends.items[i]
            if task.kind == ANSWER and end & 1:
                log_z -= _log_overlap(net.ends, state.cells, work, end)
            elif _is_due(state, task, cluster, end):
                is_sent = status == PROPER and _send(net, state, work, cluster, end, task.damping)
                state.skipped[0] += not is_sent and state.is_matched[end ^ 1]
                must_guess |= not state.is_matched[end ^ 1]
        for i in range(ends.start[cluster], ends.start[cluster + 1] if must_guess and task.may_guess else 0):
            if _is_due(state, task, cluster, ends.items[i]) and not state.is_matched[ends.items[i] ^ 1]:
                _guess(net, state, work, cluster, ends.items[i])
    return PROPER, -1, log_z


@inline
def _is_due(state: Inboxes, task: Task, cluster: int, end: int) -> bool:
    is_stale = state.heard[cluster] - state.passed_on[end] >= task.tolerance or not state.is_matched[end ^ 1]
    return bool(end & 1 == task.kind and is_stale)


@leaf
def _settle(net: Network, state: Inboxes, work: Scratch, cluster: int) -> tuple[int, float]:
    """Solve a cluster. If its new messages leave it with no normaliser, go back towards the last that did."""
    ends, status, log_weight = net.ends, IMPROPER, 0.0
    for retreat in range(_RETREATS + 2):
        status, log_weight = solve(net, state.cells, work, cluster)
        if status > IMPROPER or (status == IMPROPER and not state.is_proper[cluster]):
            break
        state.is_proper[cluster] = True
        state.skipped[0] += status == IMPROPER and retreat == 0
        for i in range(ends.of_cluster.start[cluster], ends.of_cluster.start[cluster + 1]):
            end = ends.of_cluster.items[i]
            port, m = ends.records[end], ends.records[end]["width"]
            if status == IMPROPER and retreat == 0:
                at = block_start(port, configuration(port, ends.axes, work.slots[0]))
                state.doubts[at] = min(state.doubts[at] + 1, _MOST_DOUBTS)
            if not state.is_fresh[end]:
                continue
            if status == PROPER or retreat == _RETREATS:
                for at in range(port["start"], block_start(port, port["configurations"])):
                    kept = state.cells[at] if status == PROPER else state.accepted[at]
                    state.cells[at] = state.accepted[at] = kept
                state.is_fresh[end] = False
                continue
            state.passed_on[end ^ 1] = state.heard[net.homes[end ^ 1]] - 1
            for slot in range(port["configurations"]):
                at, columns = block_start(port, slot), work.identity[:m]
                if not is_zero(state.cells, at, m):
                    clear(work.form, m)
                    multiply(work.form, m, state.cells[at:], columns, state.cells, at, 0.5)
                    multiply(work.form, m, state.cells[at:], columns, state.accepted, at, 0.5)
                    store(work.form, m, state.cells[at:], columns, state.cells, at)
        if status == PROPER:
            break
    return status, log_weight


@leaf
def _send(net: Network, state: Inboxes, work: Scratch, cluster: int, end: int, damping: float) -> bool:
    """False if a weak marginal is singular. Its configuration then keeps the old message."""
    collapse(work, net.lanes[cluster], net.widths[cluster], net.ends, end, net.values)
    port, target, cells, form = net.ends.records[end], net.ends.records[end ^ 1], state.cells, work.form
    m, old, change, is_sound = port["width"], work.rest, 0.0, True
    columns, keeps = work.identity[:m], damping if state.is_matched[end ^ 1] else 0.0
    for slot in range(port["configurations"]):
        at, centre = block_start(target, slot), work.origins[slot]
        if work.totals[slot] == 0:
            change = change if is_zero(cells, at, m) else 1.0
            cells[at + m + m * (m + 2)] = np.inf
            continue
        log_weight = work.peaks[slot] + math.log(work.totals[slot])
        if not _canonical(work, slot, m, log_weight):
            is_sound = False
            continue
        if state.doubts[at] == _MOST_DOUBTS:
            _narrow(work, slot, m, cells, block_start(port, slot))
            _canonical(work, slot, m, log_weight)
        multiply(form, m, centre, columns, cells, block_start(port, slot), -1.0)
        clear(old, m)
        multiply(old, m, centre, columns, cells, at, 1.0)
        # A step is measured within a standard deviation, and by the weight that it moves.
        size = abs(form[m, m] - old[m, m])
        for j in range(m):
            spread = math.sqrt(work.covs[slot, j, j])
            size += 2 * abs(form[j, m] - old[j, m]) * spread
            for k in range(m):
                size += abs(form[j, k] - old[j, k]) * spread * math.sqrt(work.covs[slot, k, k])
        change = max(change, math.exp(min(log_weight + size / 2, 0.0)) * min(size / 2, 1.0))
        for j in range(m + 1):
            for k in range(m + 1):
                form[j, k] += keeps * (old[j, k] - form[j, k])
        store(form, m, centre, columns, cells, at)
    state.is_fresh[end ^ 1] = True
    state.is_matched[end ^ 1] |= is_sound
    state.heard[net.homes[end ^ 1]] += change
    state.passed_on[end] = state.heard[cluster] - (change * keeps if is_sound else 1.0)
    return is_sound


@leaf
def _canonical(work: Scratch, slot: int, m: int, log_weight: float) -> bool:
    """Make `work.form` the weighted normal of a configuration, about its origin."""
    form, root = work.form, work.probes[len(work.probes) - 1]
    clear(form, m)
    for j in range(m):
        for k in range(m):
            form[j, k] = work.covs[slot, j, k]
    begin_probe(root, work.sizes, form, m)
    for j in range(m):  # With a covariance in place of K, this gives a root of its inverse, and its log det.
        if integrate(form, m, root, work.sizes, j, _SINGULAR) < 0:
            return False
    form[m, m] += 2 * (m * LOG_TAU - log_weight)
    for j in range(m):
        for k in range(m):
            for i in range(max(j, k), m):
                form[j, k] += root[j, i] * root[k, i]
            form[j, m] -= form[j, k] * work.means[slot, k]
        form[m, j] = form[j, m]
        form[m, m] -= form[j, m] * work.means[slot, j]
    return bool(abs(form[m, m]) < np.inf)


@leaf
def _narrow(work: Scratch, slot: int, m: int, cells: Floats, at: int) -> None:
    """Shrink a configuration's covariance in just the directions where the block at `at` says more.

    Take a root L of the covariance whose columns make L'KL diagonal, and shorten those with an entry over 1.
    """
    cov, root, gram, inverse_root = work.covs[slot], work.form, work.rest, work.probes[len(work.probes) - 1]
    for j in range(m):
        for k in range(m):
            root[j, k] = 0.0
            for i in range(m):
                root[j, k] += cov[j, i] * inverse_root[i, k]
    for j in range(m):
        for k in range(m):
            gram[j, k] = 0.0
            for a in range(m):
                for b in range(m):
                    gram[j, k] += root[a, j] * cells[at + m + a * (m + 1) + b] * root[b, k]
    diagonalise(gram, root, m)
    for j in range(m):
        for k in range(m):
            cov[j, k] = 0.0
            for i in range(m):
                cov[j, k] += root[j, i] * root[k, i] / max(gram[i, i], 1.0)


@leaf
def _guess(net: Network, state: Inboxes, work: Scratch, cluster: int, end: int) -> None:
    """A belief without a normaliser has no moments. Its best lanes still tell what is known so far."""
    port, target, n = net.ends.records[end], net.ends.records[end ^ 1], net.widths[cluster]
    m, columns = port["width"], net.ends.columns[port["first_column"] : port["first_column"] + port["width"]]
    for j in range(m):
        work.kept[columns[j]] = True
    for slot in range(port["configurations"]):
        work.peaks[slot] = -np.inf
    for lane in range(net.lanes[cluster]):
        solve_lane(net, state.cells, work, cluster, lane, end)
        slot = configuration(port, net.ends.axes, lane)
        if work.peaks[slot] < work.logs[lane] < np.inf:
            work.peaks[slot] = work.logs[lane]
            store(work.rest, n, work.centres[lane], columns, state.cells, block_start(target, slot))
    best = -np.inf
    for slot in range(port["configurations"]):
        best = max(best, work.peaks[slot])
    for slot in range(port["configurations"]):
        at = block_start(target, slot) + m + m * (m + 2)
        state.cells[at] = state.cells[at] + 2 * best if work.peaks[slot] > -np.inf else np.inf
    for j in range(m):
        work.kept[columns[j]] = False
    state.is_fresh[end ^ 1] = True
    state.heard[net.homes[end ^ 1]] += 1


@inline
def _answer(net: Network, work: Scratch, cluster: int, queries: Ports, answers: Floats) -> None:
    for i in range(queries.of_cluster.start[cluster], queries.of_cluster.start[cluster + 1]):
        port = queries.records[queries.of_cluster.items[i]]
        collapse(
            work, net.lanes[cluster], net.widths[cluster], queries, queries.of_cluster.items[i], net.values
        )
        m = port["width"]
        for slot in range(port["configurations"]):
            at = port["start"] + slot * (1 + m + m * m)
            answers[at] = min(work.totals[slot] * math.exp(work.peaks[slot]), 1.0)
            for j in range(m):
                answers[at + 1 + j] = work.origins[slot, j] + work.means[slot, j]
                for k in range(m):
                    answers[at + 1 + m + j * m + k] = work.covs[slot, j, k]


@leaf
def _log_overlap(ends: Ports, cells: Floats, work: Scratch, end: int) -> float:
    """The log of the integral of an edge's two messages. NaN if there is none."""
    m, total, form, probe = ends.records[end]["width"], -np.inf, work.form, work.probes[len(work.probes) - 1]
    for slot in range(ends.records[end]["configurations"]):
        ours, theirs = block_start(ends.records[end], slot), block_start(ends.records[end ^ 1], slot)
        if is_zero(cells, ours, m) or is_zero(cells, theirs, m):
            continue
        clear(form, m)
        multiply(form, m, cells[ours:], work.identity[:m], cells, ours, 1.0)
        multiply(form, m, cells[ours:], work.identity[:m], cells, theirs, 1.0)
        begin_probe(probe, work.sizes, form, m)
        for j in range(m):
            if integrate(form, m, probe, work.sizes, j, FLAT) < 0:
                return np.nan
        log = -0.5 * form[m, m]
        total = max(total, log) + math.log1p(math.exp(-abs(total - log)))
    return total
