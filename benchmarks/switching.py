"""Switching linear systems: the filters against filterpy, and the smoother's accuracy and growth."""

import itertools
import tracemalloc

import numpy as np
from numpy.testing import assert_allclose

import factorgraphs as fg
from benchmarks.timing import duration, header, ratio_row, timed
from tests.weak.models import filterpy_imm, kim_smoother, random_model, tracker


def imm(options):
    """Filtering 100,000 steps of a track with two modes, four states and two sensors"""
    model = tracker()
    readings = model.sample(100_000, options.seed).observations
    theirs, (probs, mean, cov) = timed(filterpy_imm, model, readings)
    found = model.filter(readings)
    assert_allclose(found.probs, probs, atol=1e-5)
    assert_allclose(found.mean, mean, rtol=1e-9, atol=1e-5)
    assert_allclose(found.cov, cov, atol=1e-5)
    yield header("Filter", "factorgraphs", "filterpy's IMM", "Ratio")
    for method in ("imm", "gpb2"):
        ours = np.median([timed(lambda m=method: model.filter(readings, method=m))[0] for _ in range(5)])
        yield ratio_row(method.upper(), ours, theirs)


def switching_growth(options):
    """Expectation propagation on a random chain with two modes and two states, graph building included"""
    model = random_model(np.random.default_rng(0))
    model.smooth(model.sample(100, options.seed).observations)
    yield header("Steps", "Time", "For each step", "Peak memory", "Iterations", "Converged", "Skipped")
    for steps in (10_000, 30_000, 100_000):
        readings = model.sample(steps, options.seed).observations
        seconds, found = timed(model.smooth, readings)
        tracemalloc.start()
        model.smooth(readings, method=fg.ExpectationPropagation(max_iterations=1))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield (
            f"| {steps:,} | {duration(seconds)} | {seconds / steps * 1e6:.0f} µs | {peak / 1e6:.0f} MB | "
            f"{found.iterations} | {found.converged} | {found.skipped} |"
        )


def switching_errors(options):
    """Errors in the mode probabilities of 200 random chains of 12 steps, against exact inference"""
    methods = {"`ExpectationPropagation()`": fg.ExpectationPropagation()}
    for strong, i_bound in itertools.product((False, True), (4, 8)):
        name = f"`JoinGraph(i_bound={i_bound}{', strong=True' * strong})`"
        methods[name] = fg.JoinGraph(i_bound=i_bound, strong=strong)
    methods["`MiniBucket(i_bound=4)`"] = fg.MiniBucket(i_bound=4)
    methods["`MiniBucket(i_bound=4, weighted=False)`"] = fg.MiniBucket(i_bound=4, weighted=False)
    rng, results = np.random.default_rng(options.seed), {name: [] for name in ("Kim's smoother", *methods)}
    for _ in range(200):
        model = random_model(rng)
        readings = model.sample(12, rng).observations
        exact = model.smooth(readings, method="junction-tree")
        probs, log = kim_smoother(model, readings)
        results["Kim's smoother"].append((abs(probs - exact.probs).mean(), log - exact.log_likelihood, True))
        for name, method in methods.items():
            found = model.smooth(readings, method=method)
            error = abs(found.probs - exact.probs).mean()
            results[name].append((error, found.log_likelihood - exact.log_likelihood, found.converged))
    yield header(
        "Method", "Mean error", "Worst chain", "Times better than Kim, median", "Log evidence", "Converged"
    )
    kim = np.array(results["Kim's smoother"])[:, 0]
    for name, rows in results.items():
        errors, logs, converged = np.transpose(rows)
        yield (
            f"| {name} | {errors.mean():.2g} | {errors.max():.2g} | {np.median(kim / errors):.1f} | "
            f"{abs(logs).mean():.2g} | {converged.sum():.0f} |"
        )


BENCHMARKS = {function.__name__: function for function in (imm, switching_growth, switching_errors)}
