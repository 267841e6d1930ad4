"""The two passes over mini-buckets, in logs (Liu and Ihler, 2011).

A cluster's table t is the sum of its factors, its children's messages, and a shift on its own variable x. It
sends  w log sum_x exp(t / w).  If the weights w of a bucket add up to one and its shifts to zero, Hölder's
inequality makes the roots' messages an upper bound. The bound is tightest when the clusters agree on x.

With every weight one, and shifts that are the other clusters' messages, this is join-graph propagation.
"""

from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Floats, Ints, Ragged
from factorgraphs.engines.discrete.reduction import Domains
from factorgraphs.runtime.elementary import exp, log
from factorgraphs.runtime.kernels import inline, leaf, reassociating
from factorgraphs.runtime.reductions import sum_of

INNER = 256
"""An operand is found through two lists of offsets: one for the last axes, up to about this many entries."""
_TINY = 1e-300
"""The least probability sent outward. Only an inward message may say that something is impossible."""


class Source(NamedTuple):
    scopes: Ragged
    offset: Ints
    logs: Floats
    likelihoods: Floats
    domains: Domains


class Tree(NamedTuple):
    """A cluster's table is shaped (states of its variable, entries of its message)."""

    scopes: Ragged
    bucket_start: Ints
    children: Ragged
    factors: Ragged
    table_start: Ints
    message_start: Ints
    state_start: Ints


class Values(NamedTuple):
    tables: Floats
    inward: Floats
    outward: Floats
    shifts: Floats
    marginals: Floats
    """Of each cluster's own variable."""
    weights: Floats
    """A weight of zero maximises."""
    entropies: Floats
    """Of each cluster's variable given its others."""
    maximise: bool


class Scratch(NamedTuple):
    table: Floats
    pooled: Floats
    inner: Ints
    outer: Ints
    strides: Ints
    """For each variable. Zero between uses."""


@leaf
def inward(
    source: Source,
    tree: Tree,
    values: Values,
    scratch: Scratch,
    first: int,
    stop: int,
    step: float,
    is_loopy: bool,
) -> None:
    """Over these buckets. Shifts go `step` of the way to making each bucket's clusters agree."""
    for bucket in range(first, stop):
        begin, end = tree.bucket_start[bucket], tree.bucket_start[bucket + 1]
        for cluster in range(begin, end):
            _assemble(source, tree, values, scratch, cluster, cluster == begin)
        if end - begin > 1 and step > 0:
            for cluster in range(begin, end):
                _find_marginal(tree, values, scratch, cluster)
            _match(tree, values, scratch.pooled, begin, end, step, is_loopy)
        for cluster in range(begin, end):
            _eliminate(tree, values, scratch.table, cluster)


@leaf
def _assemble(
    source: Source, tree: Tree, values: Values, scratch: Scratch, cluster: int, is_first: bool
) -> None:
    scope = tree.scopes.items[tree.scopes.start[cluster] : tree.scopes.start[cluster + 1]]
    table = values.tables[tree.table_start[cluster] : tree.table_start[cluster + 1]]
    start, sizes, kept = source.domains
    entries = len(table) // sizes[scope[0]]
    for state in range(sizes[scope[0]]):
        likelihood = source.likelihoods[start[scope[0]] + kept[start[scope[0]] + state]] if is_first else 0.0
        row = table[state * entries :]
        for i in range(entries):
            row[i] = likelihood
    for factor in tree.factors.items[tree.factors.start[cluster] : tree.factors.start[cluster + 1]]:
        base = locate(source, factor, scratch.strides)
        inner = _find_offsets(source.domains, scope, True, scratch)
        _add(table, source.logs[base:], scratch.inner[:inner], scratch.outer)
    for child in tree.children.items[tree.children.start[cluster] : tree.children.start[cluster + 1]]:
        inner = _message_offsets(source.domains, tree, scratch, scope, child)
        _add(table, values.inward[tree.message_start[child] :], scratch.inner[:inner], scratch.outer)


@leaf
def locate(source: Source, factor: int, strides: Ints) -> int:
    """Note the strides of a factor's free variables. Returns its first entry given the others."""
    start, sizes, kept = source.domains
    base, stride = source.offset[factor], 1
    for k in range(source.scopes.start[factor + 1] - 1, source.scopes.start[factor] - 1, -1):
        variable = source.scopes.items[k]
        if sizes[variable] > 1:
            strides[variable] = stride
        else:
            base += stride * kept[start[variable]]
        stride *= start[variable + 1] - start[variable]
    return base  # type: ignore[no-any-return]


@leaf
def sum_fixed(source: Source, factors: Ints, strides: Ints) -> float:
    """Over factors that have no free variable."""
    total = 0.0
    for factor in factors:
        total += source.logs[locate(source, factor, strides)]
    return total


@leaf
def _message_offsets(domains: Domains, tree: Tree, scratch: Scratch, scope: Ints, child: int) -> int:
    stride = 1
    for k in range(tree.scopes.start[child + 1] - 1, tree.scopes.start[child], -1):
        scratch.strides[tree.scopes.items[k]] = stride
        stride *= domains.sizes[tree.scopes.items[k]]
    return _find_offsets(domains, scope, False, scratch)


@leaf
def _find_offsets(domains: Domains, scope: Ints, has_dead_states: bool, scratch: Scratch) -> int:
    """Entry e of a table meets entry outer[e // n] + inner[e % n] of an operand. Returns n."""
    offsets, count, inner = scratch.inner, 1, 0
    scratch.inner[0] = scratch.outer[0] = 0
    for axis in range(len(scope) - 1, -1, -1):
        if count >= INNER and not inner:
            offsets, count, inner = scratch.outer, 1, count
        variable = scope[axis]
        stride, scratch.strides[variable] = scratch.strides[variable], 0
        for state in range(domains.sizes[variable] - 1, -1, -1):
            move = stride * (domains.kept[domains.start[variable] + state] if has_dead_states else state)
            out = offsets[state * count :]
            for i in range(count):
                out[i] = offsets[i] + move
        count *= domains.sizes[variable]
    return inner or count


@leaf
def _add(table: Floats, operand: Floats, inner: Ints, outer: Ints) -> None:
    for j in range(len(table) // len(inner)):
        part, source = table[j * len(inner) :], operand[outer[j] :]
        for i in range(len(inner)):
            part[i] += source[np.uint64(inner[i])]


@leaf
def _find_marginal(tree: Tree, values: Values, scratch: Scratch, cluster: int) -> None:
    """Row by row, so that a state is given zero only if it is impossible."""
    marginal = values.marginals[tree.state_start[cluster] : tree.state_start[cluster + 1]]
    belief = scratch.table[: tree.message_start[cluster + 1] - tree.message_start[cluster]]
    for state in range(len(marginal)):
        peak = marginal[state] = _belief_row(
            tree, values, cluster, state, values.shifts[tree.state_start[cluster] + state], belief
        )
        if not values.maximise and peak > -np.inf:
            marginal[state] += log(_exponentiate(belief, peak))
    peak = _largest(marginal)
    for state in range(len(marginal) if peak > -np.inf else 0):
        marginal[state] -= peak


@leaf
def _belief_row(tree: Tree, values: Values, cluster: int, state: int, shift: float, out: Floats) -> float:
    """Returns its peak."""
    row, back = (
        values.tables[tree.table_start[cluster] + state * len(out) :],
        values.outward[tree.message_start[cluster] :],
    )
    power = 1 / values.weights[cluster]
    for i in range(len(out)):
        out[i] = (row[i] + shift + back[i]) * power
    return _largest(out)


@leaf
def _largest(logs: Floats) -> float:
    """Doubles order as these integers do, and a maximum of integers vectorises."""
    bits, best = logs.view(np.int64), -(1 << 63)
    for i in range(len(bits)):
        best = max(best, bits[i] ^ (bits[i] >> 63 & (1 << 63) - 1))
    return np.int64(best ^ (best >> 63 & (1 << 63) - 1)).view(np.float64)


@leaf
def _exponentiate(logs: Floats, peak: float) -> float:
    for i in range(len(logs)):
        logs[i] = exp(logs[i] - peak)
    return sum_of(logs)


@leaf
def _match(
    tree: Tree, values: Values, pooled: Floats, begin: int, end: int, step: float, is_loopy: bool
) -> None:
    """A state that one cluster finds impossible is so for all."""
    first, states = tree.state_start[begin], tree.state_start[begin + 1] - tree.state_start[begin]
    marginals, shifts = values.marginals[first:], values.shifts[first:]
    for state in range(states):
        pooled[state] = 0.0
        for k in range(end - begin):
            own, shift = marginals[k * states + state], shifts[k * states + state]
            pooled[state] += own - shift if is_loopy and own > -np.inf else values.weights[begin + k] * own
    for k in range(end - begin):
        own_shifts = shifts[k * states : (k + 1) * states]
        for state in range(states):
            gap = pooled[state] - marginals[k * states + state]
            own_shifts[state] += (
                step * values.weights[begin + k] * gap if pooled[state] > -np.inf else -np.inf
            )
        peak = _largest(own_shifts) if is_loopy else -np.inf
        for state in range(states if peak > -np.inf else 0):
            own_shifts[state] = (
                max(own_shifts[state] - peak, -1e9) if own_shifts[state] > -np.inf else -np.inf
            )


@leaf
def _eliminate(tree: Tree, values: Values, spare: Floats, cluster: int) -> None:
    message = values.inward[tree.message_start[cluster] : tree.message_start[cluster + 1]]
    shifts, weight = (
        values.shifts[tree.state_start[cluster] : tree.state_start[cluster + 1]],
        values.weights[cluster],
    )
    table, entries = values.tables[tree.table_start[cluster] :], len(message)
    for i in range(entries):
        message[i], spare[i] = -np.inf, 0.0
    for state in range(len(shifts)):
        row, shift = table[state * entries :], shifts[state]
        for i in range(entries):
            row[i] += shift
            message[i] = row[i] if row[i] > message[i] else message[i]
    if values.maximise or weight == 0:
        return
    power = 1 / weight
    for state in range(len(shifts)):
        row = table[state * entries :]
        for i in range(entries):
            spare[i] += exp((row[i] - message[i]) * power if row[i] > -np.inf else -np.inf)
    for i in range(entries):
        message[i] += weight * log(spare[i])


@leaf
def outward(source: Source, tree: Tree, values: Values, scratch: Scratch, first: int, stop: int) -> None:
    """Give each child its separator's marginal. Sums leave each cluster's marginal as probabilities."""
    for cluster in range(tree.bucket_start[stop] - 1, tree.bucket_start[first] - 1, -1):
        scope = tree.scopes.items[tree.scopes.start[cluster] : tree.scopes.start[cluster + 1]]
        belief = scratch.table[: tree.table_start[cluster + 1] - tree.table_start[cluster]]
        entries, peak = tree.message_start[cluster + 1] - tree.message_start[cluster], -np.inf
        for state in range(len(belief) // entries):
            peak = max(
                peak,
                _belief_row(
                    tree, values, cluster, state, 0.0, belief[state * entries : (state + 1) * entries]
                ),
            )
        total = 1.0 if values.maximise else _exponentiate(belief, peak)
        if not values.maximise:
            _summarise(tree, values, cluster, belief, total)
        for child in tree.children.items[tree.children.start[cluster] : tree.children.start[cluster + 1]]:
            back = values.outward[tree.message_start[child] : tree.message_start[child + 1]]
            inner = _message_offsets(source.domains, tree, scratch, scope, child)
            _project(belief, back, scratch.inner[:inner], scratch.outer, values.maximise)
            sent, weight = values.inward[tree.message_start[child] :], values.weights[child]
            for i in range(len(back)):
                share = max(back[i] - peak, -1e9) if values.maximise else log(max(back[i] / total, _TINY))
                back[i] = weight * share - sent[i] if sent[i] > -np.inf else -np.inf


@leaf
def _summarise(tree: Tree, values: Values, cluster: int, belief: Floats, total: float) -> None:
    message = values.inward[tree.message_start[cluster] : tree.message_start[cluster + 1]]
    surprise = 0.0
    for state in range(len(belief) // len(message)):
        row = belief[state * len(message) : (state + 1) * len(message)]
        values.marginals[tree.state_start[cluster] + state] = sum_of(row) / total
        surprise += _expected_gap(
            row, message, values.tables[tree.table_start[cluster] + state * len(message) :]
        )
    values.entropies[cluster] = surprise / (total * values.weights[cluster])


@reassociating
def _expected_gap(probs: Floats, above: Floats, below: Floats) -> float:
    total = 0.0
    for i in range(len(probs)):
        total += probs[i] * (above[i] - below[i]) if probs[i] > 0 else 0.0
    return total


@inline
def _project(belief: Floats, out: Floats, inner: Ints, outer: Ints, maximise: bool) -> None:
    for i in range(len(out)):
        out[i] = -np.inf if maximise else 0.0
    for j in range(len(belief) // len(inner)):
        part, target = belief[j * len(inner) :], out[outer[j] :]
        for i in range(len(inner)):
            k = np.uint64(inner[i])
            target[k] = max(target[k], part[i]) if maximise else target[k] + part[i]
