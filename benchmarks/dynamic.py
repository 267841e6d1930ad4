"""Dynamic networks beside pyAgrum's, and the nonlinear filters beside FilterPy's."""

import sys
from functools import partial

import numpy as np

import factorgraphs as fg
from benchmarks.memory import peak_bytes
from benchmarks.timing import alternate, header, in_new_process, ratio_row
from factorgraphs.apps import kalman
from factorgraphs.runtime import kernels


def chains(count, states, symbols=4):
    """Each name's states and parents. A chain depends on itself and its neighbour; `-x` is the previous x."""
    hidden = {f"x{i}": (states, [f"-x{j}" for j in range(max(i - 1, 0), i + 1)]) for i in range(count)}
    return hidden | {f"y{i}": (symbols, [f"x{i}"]) for i in range(count)}


NETWORKS = {
    "HMM, 4 states": chains(1, 4),
    "HMM, 64 states": chains(1, 64),
    "3 coupled chains of 3 states": chains(3, 3),
    "10 coupled chains of 2 states": chains(10, 2),
}


def both_models(network, rng):
    from pyagrum import RangeVariable, ktbn

    ours, theirs = fg.DynamicGraph(), ktbn.KTBN(2)
    for name, (states, _) in network.items():
        ours.discrete(name, states)
        theirs.addTemporal(RangeVariable(name, "", 0, states - 1))

    def fill(name, time, parents, table):
        for parent in parents:
            theirs.addArc(parent.lstrip("-"), time - parent.startswith("-"), name, time)
        axes = [f"{parent.lstrip('-')}[{time - parent.startswith('-')}]" for parent in parents]
        axes.append(f"{name}[{time}]")
        cpt = theirs.cpt(name, time)
        cpt.fillWith(table.transpose([axes.index(axis) for axis in cpt.names[::-1]]).ravel().tolist())

    for name, (states, parents) in network.items():
        given = [ours.previous(parent[1:]) if parent[0] == "-" else ours[parent] for parent in parents]
        table = rng.dirichlet(np.ones(states), [variable.cardinality for variable in given])
        fill(name, 1, parents, table)
        if name.startswith("y"):
            ours.add(fg.Categorical(ours[name], table, given=given))
            fill(name, 0, parents, table)
        else:
            ours.add_step(fg.Categorical(ours[name], table, given=given))
            ours.add_first(fg.Categorical(ours[name], prior := rng.dirichlet(np.ones(states))))
            fill(name, 0, [], prior)
    return ours, theirs


def dynamic_networks(options):
    """Dynamic networks, 1,000 slices: microseconds a slice, planning included"""
    import pandas as pd
    from pyagrum import ktbn

    kernels.expect_more_work()
    rng, steps = np.random.default_rng(options.seed), 1000
    yield header(
        "Model", "Filter a frame", "Filter dict by dict", "Unroll and smooth", "pyAgrum, smooth", "Ratio"
    )
    for title, network in NETWORKS.items():
        model, peer = both_models(network, rng)
        hidden, seen = ([name for name in network if name[0] == letter] for letter in "xy")

        def by_frame(case, model=model):
            return fg.Filter(model).update(case["frame"])["x0"].probs

        def by_dict(case, model=model):
            return [posterior["x0"].probs for posterior in fg.Filter(model).stream(case["records"])]

        def smooth(case, model=model):
            return fg.infer(model.unroll(steps), case["arrays"])["x0"].probs

        def agrum(case, peer=peer, hidden=hidden):
            engine = ktbn.KTBNInference(peer)
            engine.addObservations(case["cells"])
            for name in hidden:
                engine.addTarget(name)
            engine.makeInference(steps)
            return [engine.posterior("x0", time).toarray() for time in (steps // 2, steps - 1)]

        def draw(seen=seen):
            frame = pd.DataFrame(arrays := {name: rng.integers(4, size=steps) for name in seen})
            cells = {(name, time): y for name, ys in arrays.items() for time, y in enumerate(ys.tolist())}
            return {"frame": frame, "arrays": arrays, "records": frame.to_dict("records"), "cells": cells}

        def agree(ours, theirs, rows=(steps - 1,)):
            np.testing.assert_allclose([ours[row] for row in rows], theirs[-len(rows) :], atol=1e-9)

        cases = [draw() for _ in range(4)]
        smoothing, theirs = alternate(smooth, [agrum], cases, partial(agree, rows=(steps // 2, -1)), 0)
        framed, single = alternate(by_frame, [by_dict], cases, agree, 0)
        agree(by_frame(cases[0]), smooth(cases[0]))
        cells = " | ".join(f"{seconds / steps * 1e6:,.1f}" for seconds in (framed, single, smoothing, theirs))
        yield f"| {title} | {cells} | {theirs / smoothing:,.1f} |"


def stream_memory(options):
    """A filter's peak memory, on three coupled chains in frames of 10,000 rows"""
    yield header("Slices", "Peak resident memory")
    peaks = in_new_process("dynamic", options.seed)
    for slices, peak in zip((10**5, 10**6, 10**7), peaks, strict=True):
        yield f"| {slices:,} | {peak / 1e6:,.1f} MB |"


def _stream(seed):
    import pandas as pd

    rng = np.random.default_rng(seed)
    tracker = fg.Filter(both_models(chains(3, 3), rng)[0])
    while tracker.steps < 10**7:
        tracker.update(pd.DataFrame(rng.integers(4, size=(10_000, 3)), columns=["y0", "y1", "y2"]))
        if tracker.steps in (10**5, 10**6, 10**7):
            print(peak_bytes())


def _drive(x):
    return np.array([x[0] + 0.1 * x[2] * np.cos(x[3]), x[1] + 0.1 * x[2] * np.sin(x[3]), x[2], x[3] + 0.01])


def _drive_slopes(x):
    cosine, sine = 0.1 * np.cos(x[3]), 0.1 * np.sin(x[3])
    return np.array([[1, 0, cosine, -x[2] * sine], [0, 1, sine, x[2] * cosine], [0, 0, 1, 0], [0, 0, 0, 1]])


def _sight(x):
    return np.array([np.hypot(x[0] + 1000, x[1]), np.arctan2(x[1], x[0] + 1000)])


def _sight_slopes(x):
    east, north, distance = x[0] + 1000, x[1], np.hypot(x[0] + 1000, x[1])
    return np.array([[east * distance, north * distance, 0, 0], [-north, east, 0, 0]]) / distance**2


_RADAR = {
    "process_cov": np.diag([1e-3, 1e-3, 1e-4, 1e-4]),
    "observation_cov": np.diag([0.1, 1e-7]),
    "initial_mean": np.array([0, 0, 5.0, 0]),
    "initial_cov": 0.01 * np.eye(4),
}


def _filterpy(method, y):
    from filterpy.kalman import ExtendedKalmanFilter, MerweScaledSigmaPoints, UnscentedKalmanFilter

    if method == "extended":
        peer = ExtendedKalmanFilter(4, 2)
        peer.predict_x = lambda u: setattr(peer, "x", _drive(peer.x))
    else:
        points = MerweScaledSigmaPoints(4, 1, 2, 0)
        peer = UnscentedKalmanFilter(4, 2, 1, _sight, lambda x, dt: _drive(x), points)
    peer.Q, peer.R, peer.x, peer.P = (value.copy() for value in _RADAR.values())
    means = []
    for time, reading in enumerate(y):
        if time:
            peer.F = _drive_slopes(peer.x) if method == "extended" else None
            peer.predict()
        if method == "extended":
            peer.update(reading, _sight_slopes, _sight)
        else:  # Its points would otherwise leave out the process noise.
            peer.sigmas_f = points.sigma_points(peer.x, peer.P)
            peer.update(reading)
        means.append(peer.x)
    return np.array(means)


def _numpy_particles(count, y):
    """FilterPy has only the resampling, so the rest is vectorised NumPy."""
    from filterpy.monte_carlo import systematic_resample

    rng, logs, means = np.random.default_rng(0), np.zeros(count), []
    x = _RADAR["initial_mean"][:, None] + 0.1 * rng.standard_normal((4, count))
    noise, weight = np.sqrt(_RADAR["process_cov"]), 0.5 / _RADAR["observation_cov"].diagonal()
    for time, reading in enumerate(y):
        x = _drive(x) + noise @ rng.standard_normal(x.shape) if time else x
        logs -= weight @ (_sight(x) - reading[:, None]) ** 2
        weights = np.exp(logs - logs.max())
        weights /= weights.sum()
        means.append(x @ weights)
        if weights @ weights > 2 / count:
            x, logs = x[:, systematic_resample(weights)], np.zeros(count)
    return np.array(means)


def nonlinear_filters(options):
    """Nonlinear filters on a radar track: 4 states, 2 sensors"""
    rng, noise = np.random.default_rng(options.seed), np.sqrt(_RADAR["process_cov"].diagonal())
    kernels.expect_more_work()

    def track(steps):
        x = [_RADAR["initial_mean"]]
        for _ in range(steps - 1):
            x.append(rng.normal(_drive(x[-1]), noise))
        return rng.normal(_sight(np.transpose(x)).T, np.sqrt(_RADAR["observation_cov"].diagonal()))

    traced = kalman.Nonlinear(transition=_drive, observation=_sight, **_RADAR)
    plain = kalman.Nonlinear(
        transition=lambda x: _drive(x.astype(float)), observation=lambda x: _sight(x.astype(float)), **_RADAR
    )
    rows = [
        (f"{method.title()}, {steps:,} steps{note}", model, method, partial(_filterpy, method), steps, 1e-5)
        for method in ("extended", "unscented")
        for model, steps, note in ((traced, 100, ""), (traced, 5000, ""), (plain, 1000, ", not traceable"))
    ] + [
        (
            f"{n:,} particles, {steps:,} steps",
            traced,
            kalman.Particles(n),
            partial(_numpy_particles, n),
            steps,
            0.5,
        )
        for n, steps in ((1000, 1000), (100_000, 30))
    ]
    yield header("Filter", "factorgraphs", "FilterPy", "Ratio")
    for title, model, method, peer, steps, tolerance in rows:

        def ours(y, model=model, method=method):
            return model.filter(y, method=method, rng=0).mean

        def agree(first, second, tolerance=tolerance):
            np.testing.assert_allclose(first, second, atol=tolerance)

        yield ratio_row(title, *alternate(ours, [peer], [track(steps) for _ in range(6)], agree, 0))


BENCHMARKS = {
    "dynamic": dynamic_networks,
    "dynamic-memory": stream_memory,
    "nonlinear-filters": nonlinear_filters,
}

if __name__ == "__main__":
    _stream(int(sys.argv[1]))
