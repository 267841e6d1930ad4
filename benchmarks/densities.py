"""Quadrature over links, and particles, against independent answers."""

from functools import partial

import numpy as np
from scipy import integrate, special, stats

import factorgraphs as fg
from benchmarks.timing import duration, header, timed


def separate(count, slope):
    graph, means = fg.FactorGraph(), np.linspace(-3, 3, count)
    x, y = graph.real("x", shape=count), graph.discrete("y", 2, shape=count)
    graph.add(fg.Normal(x, means, sigma=1))
    graph.add(fg.Probit(y, slope * x))
    return graph, {y: np.ones(count, int)}, special.log_ndtr(means / np.hypot(1, 1 / slope)).sum()


def regression(weights, rows):
    """With SciPy's evidence for a single weight."""
    rng, graph = np.random.default_rng(0), fg.FactorGraph()
    features = rng.normal(size=(rows, weights))
    labels = (features[:, 0] + rng.logistic(size=rows) > 0).astype(int)
    w, y = graph.real("w", weights), graph.discrete("y", 2, shape=rows)
    graph.add(fg.Normal(w, np.zeros(weights), sigma=3))
    graph.add(fg.Logistic(y, features @ w))

    def density(w):
        return stats.norm.pdf(w, 0, 3) * special.expit((2 * labels - 1) * features[:, 0] * w).prod()

    exact = np.log(integrate.quad(density, -1, 3, epsabs=0)[0]) if weights == 1 else None
    return graph, {y: labels}, exact


def links(options):
    """Quadrature over logistic and probit links"""
    yield header("Model", "Time", "Estimated error", "Error of the log evidence")
    models = {f"One probit, slope {slope:g}": separate(1, slope) for slope in (1, 25, 1e6)}
    models |= {f"10,000 separate probits, slope {slope}": separate(10_000, slope) for slope in (1, 25)}
    models |= {f"Regression on 500 rows, dimension {k}": regression(k, 500) for k in (1, 3, 5)}
    for _ in range(20):
        fg.infer(*separate(1, 1)[:2])
    for name, (graph, evidence, exact) in models.items():
        seconds, posterior = timed(fg.infer, graph, evidence)
        error = np.nan if exact is None else abs(posterior.log_evidence - exact)
        assert posterior.converged
        assert not error > 1e-6 * max(abs(exact or 0), 1)
        yield f"| {name} | {duration(seconds)} | {posterior.residual:.0e} | {f'{error:.0e}' * bool(exact)} |"


def mirrored(count, ties):
    """Points that are ranged from two beacons. Only the prior of the first tells north from south."""
    graph, beacons = fg.FactorGraph(), np.array([[0.0, 0.0], [6.0, 0.0]])
    truth = np.column_stack([np.linspace(1, 5, count), np.full(count, 4.0)])
    truth[:, 1] += np.sin(2 * np.arange(count)) * (ties == "network")
    x, ends = graph.real("x", 2, shape=count), graph.real("beacons", 2, shape=2)
    graph.add(fg.Range(x[:, None], ends, np.linalg.norm(truth[:, None] - beacons, axis=2), sigma=0.05))
    graph.add(fg.Prior(x[0], [3, -1], sigma=3))
    if ties == "chain":
        graph.add(fg.Between(x[:-1], x[1:], np.diff(truth, axis=0), sigma=0.1))
    elif ties == "network":
        i, j = np.triu_indices(count, 1)
        graph.add(fg.Range(x[i], x[j], np.linalg.norm(truth[i] - truth[j], axis=1), sigma=0.05))
    return graph, {ends: beacons}


def particles(options):
    """Particle belief propagation on positions that have a mirror image"""
    yield header("Model", "Time", "Rounds", "Error of the mirror's weight")
    for count, ties in ((1, "point"), (10, "chain"), (100, "chain"), (8, "network")):
        graph, evidence = mirrored(count, ties)
        seconds, posterior = timed(partial(fg.infer, graph, evidence, method=fg.ParticleBeliefPropagation()))
        modes = posterior["x[0]"].components
        error = abs(modes.weight[modes.mean[:, 1] > 0].sum() - special.expit(-8 / 9))
        assert error < 0.05
        name = f"{ties.capitalize()} of {count}"
        yield f"| {name} | {duration(seconds)} | {posterior.iterations} | {error:.4f} |"


BENCHMARKS = {"links": links, "particles": particles}
