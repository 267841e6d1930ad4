"""The discrete part of a slice: bucket elimination in logs, so that a belief can lie far below 1e-308.

All tables lie in one pool. The outward pass is the gradient of log Z, which for each table is the posterior
of its variables.
"""

from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Floats, Ints, Records
from factorgraphs.engines.chains.discrete.layout import FORWARD, Transitions
from factorgraphs.engines.chains.discrete.sums import log_product
from factorgraphs.runtime.elementary import exp, log
from factorgraphs.runtime.kernels import inline, leaf

NODE = np.dtype(
    [
        ("states", np.int64),  # Of the variable that it sums over.
        ("evidence", np.int64),  # Where the logs of those states lie, or -1.
        ("message", np.int64),
        ("entries", np.int64),  # Of the message.
        ("weights", np.int64),
        ("first", np.int64),  # Its operands.
        ("stop", np.int64),
        ("outward", np.int64),  # Whether anything behind it needs a posterior.
        ("link", np.int64),  # The transition matrix that does its work, or -1.
    ]
)
OPERAND = np.dtype([("table", np.int64), ("stride", np.int64), ("index", np.int64), ("outward", np.int64)])
"""For state s and entry i of the message, it reads  table + s * stride + indices[index + i]."""

_POSSIBLE = -1e-300
"""The weight of a state that underflowed or was outweighed. Only a hard zero has weight zero."""
u = np.uint64


class Buckets(NamedTuple):
    nodes: Records
    operands: Records
    indices: Ints
    roots: Ints
    """The tables of one entry, which add up to log Z."""
    transitions: Transitions


class Pool(NamedTuple):
    """The tables that change come first, and only `logs` goes on to the fixed ones."""

    logs: Floats
    masses: Floats
    """How many observations fell on point masses. More outweigh fewer. Empty if that cannot matter."""
    sums: Floats
    posterior: Floats
    support: Floats
    """Positive wherever the posterior is, however small."""
    weights: Floats
    scratch: Floats


@leaf
def collect(buckets: Buckets, pool: Pool) -> float:
    """Returns log Z."""
    logs = pool.logs
    for number in range(len(buckets.nodes)):
        node = buckets.nodes[number]
        count = node["entries"]
        peaks, sums = logs[node["message"] :], pool.sums[node["message"] :]
        if node["link"] >= 0 and not len(pool.masses):
            before = logs[buckets.operands[node["first"]]["table"] :][:count]
            shift = log_product(
                buckets.transitions, node["link"], FORWARD, before, peaks[:count], pool.scratch
            )
            for i in range(count):
                peaks[i] += shift
            continue
        if len(pool.masses):
            _gather(buckets, pool, number, pool.masses, False)
            _keep_most(buckets, pool, number)
        else:
            _gather(buckets, pool, number, logs, True)
        for i in range(count):
            peaks[i], sums[i] = -1e300, 0.0
        for state in range(node["states"]):
            weights = pool.weights[node["weights"] + state * count :]
            for i in range(count if _evidence(logs, node["evidence"], state) > -np.inf else 0):
                peaks[i] = weights[i] if weights[i] > peaks[i] else peaks[i]
        for state in range(node["states"]):
            weights = pool.weights[node["weights"] + state * count :]
            for i in range(count if _evidence(logs, node["evidence"], state) > -np.inf else 0):
                gap = weights[i] - peaks[i]
                is_plain = (gap > -700) & (weights[i] > -1e299)
                weight = exp(gap if is_plain else -np.inf)
                sums[i] += weight
                weights[i] = weight if is_plain | (gap == -np.inf) else _POSSIBLE
        for i in range(count):
            peaks[i] += log(sums[i])
    total = 0.0
    for root in buckets.roots:
        total += logs[root]
    return total


@inline
def _evidence(logs: Floats, start: int, state: int) -> float:
    return logs[u(start + state)] if start >= 0 else 0.0


@leaf
def _gather(buckets: Buckets, pool: Pool, number: int, source: Floats, are_logs: bool) -> None:
    """Add up a node's operands, for each state that its evidence allows."""
    node = buckets.nodes[number]
    count = node["entries"]
    for state in range(node["states"]):
        evidence = _evidence(pool.logs, node["evidence"], state)
        if evidence == -np.inf:
            continue
        weights = pool.weights[u(node["weights"] + state * count) :]
        for i in range(count):
            weights[i] = evidence if are_logs else 0.0
        for k in range(node["first"], node["stop"]):
            operand = buckets.operands[u(k)]
            if operand["table"] < len(source):
                table = source[u(operand["table"] + state * operand["stride"]) :]
                index = buckets.indices[u(operand["index"]) :]
                for i in range(count):
                    weights[i] += table[u(index[i])]


@leaf
def _keep_most(buckets: Buckets, pool: Pool, number: int) -> None:
    """Turn weights that count masses into logs. A possible state with too few gets the lowest finite one."""
    node = buckets.nodes[number]
    count, size = node["entries"], node["entries"] * node["states"]
    weights, masses = pool.weights[node["weights"] :], pool.weights[len(pool.weights) - size :]
    for i in range(size):
        masses[i] = weights[i]
    _gather(buckets, pool, number, pool.logs, True)
    for i in range(count):
        most = -np.inf
        for state in range(node["states"]):
            if _evidence(pool.logs, node["evidence"], state) + weights[state * count + i] > -np.inf:
                most = max(most, masses[state * count + i])
        pool.masses[node["message"] + i] = most if most > -np.inf else 0.0
        for at in range(i, size, count):
            weights[at] = -1e300 if (masses[at] < most) & (weights[at] > -np.inf) else weights[at]


@leaf
def distribute(buckets: Buckets, pool: Pool, out: Floats, only_support: bool) -> None:
    for i in range(len(out)):
        out[i] = 0.0
    for root in buckets.roots:
        out[root] = 1.0
    for number in range(len(buckets.nodes) - 1, -1, -1):
        node = buckets.nodes[number]
        count, above, sums = node["entries"], out[node["message"] :], pool.sums[node["message"] :]
        for state in range(node["states"] if node["outward"] else 0):
            if _evidence(pool.logs, node["evidence"], state) == -np.inf:
                continue
            weights, total = pool.weights[node["weights"] + state * count :], 0.0
            shares = pool.weights[len(pool.weights) - count :]
            for i in range(count):
                if only_support:
                    shares[i] = 1.0 if (weights[i] != 0) & (above[i] > 0) else 0.0
                else:
                    shares[i] = weights[i] * above[i] / sums[i] if weights[i] > 0 else 0.0
                total += shares[i]
            if node["evidence"] >= 0:
                out[node["evidence"] + state] = total
            for k in range(node["first"], node["stop"]):
                operand = buckets.operands[k]
                if operand["outward"]:
                    table = out[operand["table"] + state * operand["stride"] :]
                    index = buckets.indices[operand["index"] :]
                    for i in range(count):
                        table[u(index[i])] += shares[i]
