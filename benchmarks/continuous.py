"""A sweep of Gaussian belief propagation against one sparse product, and the growth of both methods."""

import time
from functools import partial

import numpy as np
from scipy import sparse

import factorgraphs as fg
from benchmarks.timing import duration, header, timed


def grid(side):
    """A smooth field seen in noise: its graph, its variable, its precision matrix and the readings."""
    readings, graph = np.random.default_rng(0).normal(size=(side, side)), fg.FactorGraph()
    x = graph.real("x", shape=(side, side))
    graph.add(fg.Normal(x, readings, sigma=1))
    graph.add(fg.Normal(x[:, 1:] - x[:, :-1], sigma=1))
    graph.add(fg.Normal(x[1:] - x[:-1], sigma=1))
    steps = sparse.eye_array(side - 1, side, k=1) - sparse.eye_array(side - 1, side)
    matrix = sparse.kronsum(steps.T @ steps, steps.T @ steps) + sparse.eye_array(side * side)
    return graph, x, sparse.csr_array(matrix), readings.ravel()


def sweep_seconds(graph, sweeps=30):
    """The median, from the times at which progress moves on."""
    marks, method = {}, fg.BeliefPropagation(tolerance=0, max_iterations=sweeps)
    fg.infer(
        graph, method=method, threads=1, progress=lambda done: marks.setdefault(done, time.perf_counter())
    )
    return np.median(np.diff([when for done, when in marks.items() if 0 < done < 0.99]))


def gaussian_propagation(options):
    """Gaussian belief propagation on a scalar grid, on one thread"""
    yield header("Grid", "One sweep", "SciPy's CSR product", "Sweep over product", "Sweeps", "Whole call")
    fg.infer(grid(100)[0], method="belief-propagation")
    for side in (100, 300, 1000):
        graph, x, matrix, readings = grid(side)
        whole, posterior = timed(partial(fg.infer, graph, method="belief-propagation"))
        assert posterior.converged
        assert abs(matrix @ posterior[x].mean.ravel() - readings).max() < 1e-9
        ours, theirs = sweep_seconds(graph), np.median([timed(matrix.dot, readings)[0] for _ in range(30)])
        cells = (
            duration(ours),
            duration(theirs),
            f"{ours / theirs:.1f}",
            str(posterior.iterations),
            duration(whole),
        )
        yield f"| {side} x {side} | {' | '.join(cells)} |"


def expectation_propagation(options):
    """Expectation propagation by quadrature"""
    yield header("Poisson counts of a random walk", "Iterations", "Time")
    counts = fg.density(lambda x, count: count * x - np.exp(x))
    for length in (10, 1000, 10_000):
        graph, seen = (
            fg.FactorGraph(),
            np.random.default_rng(0).poisson(np.exp(np.sin(np.arange(length) / 20))),
        )
        x = graph.real("x", shape=length)
        graph.add(fg.Normal(x[0], sigma=3))
        graph.add(fg.Normal(x[1:], x[:-1], sigma=0.1))
        graph.add(counts(x, seen))
        seconds, posterior = timed(fg.infer, graph)
        assert posterior.converged
        if length > 10:
            yield f"| {length:,} | {posterior.iterations} | {duration(seconds)} |"


BENCHMARKS = {"gaussian-propagation": gaussian_propagation, "quadrature-messages": expectation_propagation}
