"""Covariances from the regressions  R x = b + noise(V),  at the points of linearisation."""

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.gaussian.exchange import EXTRA_CELLS, VARIANCE
from factorgraphs.engines.incremental.heap import COLUMN, OWNER, PLACE, Heap, body
from factorgraphs.engines.incremental.steps import inner
from factorgraphs.runtime.kernels import kernel, leaf


@leaf
def list_ancestors(heap: Heap, variables: Ints, out: Ints) -> int:
    """Their homes and all above, parents first. Returns how many, and marks each with its place plus one."""
    count = 0
    for variable in variables:
        clique, length = heap.variables[variable]["home"], 0
        while clique and not heap.cliques[clique]["is_marked"]:
            heap.queue[length], length, clique = clique, length + 1, heap.cliques[clique]["parent"]
        for i in range(length - 1, -1, -1):
            out[count], count = heap.queue[i], count + 1
            heap.cliques[heap.queue[i]]["is_marked"] = count
    return count


@kernel
def marginals(heap: Heap, variables: Ints, out: Floats) -> None:
    """Each clique's covariance follows from its parent's (Takahashi and others, 1973)."""
    cliques = heap.work
    count = list_ancestors(heap, variables, cliques)
    start = np.zeros(count + 1, np.int64)
    for i in range(count):
        start[i + 1] = start[i] + heap.cliques[cliques[i]]["span"] ** 2
    cells = np.empty(start[count])
    for i in range(count):
        own, known = heap.cliques[cliques[i]], cells[start[i] :]
        span, width, columns = own["span"], own["width"], heap.ints[own["columns"] :]
        if own["parent"]:
            above = heap.cliques[own["parent"]]
            for j in range(above["span"]):
                heap.ints[heap.ints[above["columns"] + j] + PLACE] = j
            for j in range(width, span):
                heap.queue[j] = heap.ints[columns[j] + PLACE]
            for j in range(width, span):
                source = cells[start[above["is_marked"] - 1] + heap.queue[j] * above["span"] :]
                for k in range(width, span):
                    known[j * span + k] = source[heap.queue[k]]
        for j in range(width - 1, -1, -1):
            row = heap.cells[own["front"] + j * own["pitch"] :]
            for k in range(span - 1, j - 1, -1):
                given = max(row[span + EXTRA_CELLS + VARIANCE], 0.0) / row[j] if k == j else 0.0
                value = (given - inner(row[j + 1 : span], known[k * span + j + 1 :])) / row[j]
                known[j * span + k] = known[k * span + j] = value
    for i in range(len(variables)):
        own, at = heap.cliques[heap.variables[variables[i]]["home"]], 0
        while heap.ints[heap.ints[own["columns"] + at] + OWNER] != variables[i]:
            at += 1
        for j in range(out.shape[1]):
            for k in range(out.shape[1]):
                out[i, j, k] = cells[start[own["is_marked"] - 1] + (at + j) * own["span"] + at + k]
    for clique in cliques[:count]:
        heap.cliques[clique]["is_marked"] = 0


@leaf
def place_ancestors(heap: Heap, variables: Ints) -> int:
    """Number the components on their paths to the roots, and return how many."""
    cliques, total = heap.work, 0
    count = list_ancestors(heap, variables, cliques)
    for clique in cliques[:count]:
        own = heap.cliques[clique]
        for column in heap.ints[own["columns"] : own["columns"] + own["width"]]:
            heap.ints[column + PLACE], total = total, total + 1
        own["is_marked"] = 0
    return total


@leaf
def joint(heap: Heap, variables: Ints, roots: Floats, out: Floats) -> None:
    """With R'Y = I for their components, it is Y'VY. Y is zero but for the ancestors just placed."""
    at = 0
    for variable in variables:
        for component in range(heap.variables[variable]["freedom"]):
            root, at, clique = roots[at], at + 1, heap.variables[variable]["home"]
            root[heap.ints[body(variable) + COLUMN * component + PLACE]] = 1.0
            while clique:
                own = heap.cliques[clique]
                columns, clique = heap.ints[own["columns"] :], own["parent"]
                for j in range(own["width"]):
                    row, place = heap.cells[own["front"] + j * own["pitch"] :], heap.ints[columns[j] + PLACE]
                    value = root[place] / row[j]
                    for k in range(j + 1, own["span"]):
                        root[heap.ints[columns[k] + PLACE]] -= row[k] * value
                    root[place] = value * np.sqrt(max(row[own["span"] + EXTRA_CELLS + VARIANCE], 0.0))
    for j in range(len(out)):
        for k in range(j + 1):
            out[j, k] = out[k, j] = inner(roots[j], roots[k])
