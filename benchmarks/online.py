"""Pose by pose from Python, beside GTSAM's iSAM2. Both sides make their factors from numbers at each step."""

import time

import numpy as np

import factorgraphs as fg
from benchmarks import rivals
from benchmarks.nonlinear import load
from benchmarks.timing import duration, header

GRAPHS = ["M3500.g2o", "sphere2500.g2o", "city10000.g2o", "intel.g2o", "parking-garage.g2o"]
SETTINGS = [(0.1, 10), (0.1, 1), (0.01, 1)]
"""iSAM2's threshold and interval for relinearising: its defaults, and then ever more careful ones."""


def steps_of(graph):
    steps = [[] for _ in graph["poses"]]
    for edge in zip(*rivals.edges_of(graph), strict=True):
        steps[max(edge[:2])].append(edge)
    return steps


def ours(kind, steps, lag=None, clock=time.perf_counter):
    smoother, x, times = fg.Smoother(lag), [], [clock()]
    for k, edges in enumerate(steps):
        x.append(smoother.variable(f"x{k}", kind))
        if not k:
            smoother.add(fg.Prior(x[0], kind.identity(), sigma=1e-3))
        for i, j, measured, information in edges:
            smoother.add(fg.Between(x[i], x[j], measured, information=information))
        smoother.update()
        smoother.estimate(x[k])
        times.append(clock())
    return np.diff(times), smoother.cost


def isam2(kind, steps, threshold, skip, clock=time.perf_counter):
    import gtsam

    is_flat, options = kind is fg.SE2, gtsam.ISAM2Params()
    options.setRelinearizeThreshold(threshold)
    options.relinearizeSkip = skip
    order = [0, 1, 2] if is_flat else [3, 4, 5, 0, 1, 2]
    steps = [[(*edge[:3], edge[3][np.ix_(order, order)]) for edge in edges] for edges in steps]
    solver, newest, times = gtsam.ISAM2(options), gtsam.Pose2() if is_flat else gtsam.Pose3(), [clock()]
    between, prior, read = (
        (gtsam.BetweenFactorPose2, gtsam.PriorFactorPose2, solver.calculateEstimatePose2)
        if is_flat
        else (gtsam.BetweenFactorPose3, gtsam.PriorFactorPose3, solver.calculateEstimatePose3)
    )
    for k, edges in enumerate(steps):
        factors, guess = gtsam.NonlinearFactorGraph(), gtsam.Values()
        if not k:
            factors.add(prior(0, newest, gtsam.noiseModel.Isotropic.Sigma(kind.dim, 1e-3)))
        start = newest
        for i, j, m, information in edges:
            motion = gtsam.Pose2(*m) if is_flat else gtsam.Pose3(gtsam.Rot3.Quaternion(m[6], *m[3:6]), m[:3])
            factors.add(between(i, j, motion, gtsam.noiseModel.Gaussian.Information(information)))
            start = newest.compose(motion) if (i, j) == (k - 1, k) else start
        guess.insert(k, start)
        solver.update(factors, guess)
        newest = read(k)
        times.append(clock())
    return np.diff(times), solver.getFactorsUnsafe().error(solver.calculateEstimate())


def pose_by_pose(options):
    """Pose by pose, reading the newest"""
    yield header("Graph", "Solver", "Cost above the optimum", "Total", "Ratio", "99th percentile", "Ratio")
    for name in GRAPHS:
        graph = load(name)[0]
        kind, steps, best = graph["poses"].manifold, steps_of(graph), fg.most_probable(graph).cost
        ours(kind, steps[:300])
        before, cost = ours(kind, steps)
        for setting in SETTINGS:
            theirs, their_cost = isam2(kind, steps, *setting)
            if their_cost < 1.01 * best:
                break
        times = (before + ours(kind, steps)[0]) / 2
        assert cost < 1.01 * best
        (total, tail), (their_total, their_tail) = ((t.sum(), np.quantile(t, 0.99)) for t in (times, theirs))
        yield (
            f"| {name} | factorgraphs | {cost / best - 1:.3%} | {duration(total)} "
            f"| {their_total / total:.1f} | {duration(tail)} | {their_tail / tail:.1f} |"
        )
        yield (
            f"| | iSAM2, {setting[0]} every {setting[1]} | {their_cost / best - 1:.3%} "
            f"| {duration(their_total)} | | {duration(their_tail)} | |"
        )


BENCHMARKS = {"pose_by_pose": pose_by_pose}
