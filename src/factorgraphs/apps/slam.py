"""A recorded pose graph, fed to a smoother as the robot met it."""

import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.nonlinear.batches import Model
from factorgraphs.engines.nonlinear.reckoning import reckon
from factorgraphs.errors import ModelError, Underdetermined
from factorgraphs.inference.smoother import Smoother, Update
from factorgraphs.inference.verbs import most_probable
from factorgraphs.model.assignments import Solution
from factorgraphs.model.graph import FactorGraph
from factorgraphs.model.measurements import Bearing, BearingRange, Between, LandmarkPosition, Range
from factorgraphs.model.optimisers import LevenbergMarquardt
from factorgraphs.model.residuals import Residual
from factorgraphs.model.variables import Key, Variable
from factorgraphs.runtime.threads import Progress, reporter


def replay(graph: FactorGraph, smoother: Smoother, poses: Key = "poses") -> Iterator[tuple[Variable, Update]]:
    """Add each pose in turn with the factors that end at it, and update. Yields the pose and the update.

    The smoother gets the graph's variables. A guess counts only where no measurement gives one, since it
    does not follow corrections. Poses that are not yet determined wait, and are not yielded.
    """
    path, groups = graph[poses], [(factor, ids) for factor, ids in graph.snapshot().groups if len(ids)]
    if len(path.shape) != 1 or not all(isinstance(factor, Residual) for factor, _ in groups):
        raise ModelError("replay needs one row of poses, and factors that are all residuals.")
    catalog = graph.snapshot().catalog
    times = _times(groups, catalog.ids(path), catalog.count)  # type: ignore[arg-type]
    is_reached = np.zeros(catalog.count, bool)
    for factor, ids in groups:
        if isinstance(factor, Between | BearingRange | LandmarkPosition):
            is_reached[ids if isinstance(factor, Between) else ids[:, 1]] = True
    is_reached[catalog.ids(path)[:1]] = False
    for variable in graph.variables:
        guess = graph.initial(variable)
        guess[is_reached[catalog.ids(variable)]] = np.nan
        smoother.variable(variable.name, variable.declaration.reals, variable.shape, initial=guess)
    due: list[list[tuple[Any, Any]]] = [[] for _ in path]
    for (factor, _), steps in zip(groups, times, strict=True):
        order = np.argsort(steps, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(steps[order])) + 1):
            index = np.unravel_index(rows if len(rows) > 1 else rows[0], factor.shape)
            due[steps[rows[0]]].append((factor, index))
    retry = updated = 0
    for step, pose in enumerate(path):
        for factor, index in due[step]:
            smoother.add(factor[index] if index else factor)
        if (is_last := step == len(path) - 1) or (step >= retry and due[step]):
            try:
                update, updated = smoother.update(), step
            except Underdetermined:
                if is_last:
                    raise
                retry = step + (step - updated) // 2  # Each try costs as much as all that waits.
                continue
            yield pose, update


def _times(groups: list[tuple[Residual, Ints]], poses: Ints, count: int) -> list[Ints]:
    """For each factor, that of its latest pose. Lone bearings and ranges wait until they can fix a point."""
    is_pose, start = np.zeros(count, bool), np.full(count, len(poses) - 1)
    is_pose[poses], start[poses] = True, np.arange(len(poses))
    partial: list[Ints] = [np.empty((0, 2), np.int64)]
    for factor, ids in groups:
        latest = np.where(is_pose[ids], start[ids], -1).max(axis=1)
        for others in ids.T:
            pairs = np.stack([others, latest], axis=1)[~is_pose[others] & (latest >= 0)]
            if isinstance(factor, Bearing | Range):
                partial.append(pairs)
            else:
                np.minimum.at(start, pairs[:, 0], pairs[:, 1])
    points, times = np.unique(np.concatenate(partial), axis=0).T
    is_third = points[2:] == points[:-2]
    np.minimum.at(start, points[2:][is_third], times[2:][is_third])
    return [start[ids].max(axis=1) for _, ids in groups]


def solve_incrementally(
    graph: FactorGraph, poses: Key = "poses", *, progress: Progress = None
) -> tuple[Solution, float]:
    """Replay a graph, reading each newest pose. Returns the last estimates, and the seconds of that loop."""
    for pose, _ in islice(replay(graph, trial := Smoother(), poses), 3):  # This loads the kernels.
        trial.estimate(pose)
    smoother, iterations, converged, began = Smoother(), 0, True, time.perf_counter()
    with reporter(progress) as report:
        for pose, update in replay(graph, smoother, poses):
            smoother.estimate(pose)
            iterations, converged = iterations + update.iterations, update.converged
            report((int(pose.positions) + 1) / len(graph[poses]))
    seconds = time.perf_counter() - began
    estimates = {variable: smoother.estimate(variable) for variable in graph.variables}
    held = most_probable(graph, estimates, method=LevenbergMarquardt(initialise=False))
    start = most_probable(graph, completed_guesses(graph), method=LevenbergMarquardt(initialise=False))
    held.method, held.iterations, held.converged = "incremental", iterations, converged
    held.initial_cost = start.cost
    held.reason = (
        "no variable moved by more than the threshold" if converged else "the last update did not settle"
    )
    return held, seconds


def completed_guesses(graph: FactorGraph) -> dict[str, Floats]:
    """The initial values, with dead reckoning where there are none."""
    guesses = {variable.name: graph.initial(variable) for variable in graph.variables}
    is_known = np.concatenate([~np.isnan(rows).any(axis=-1).ravel() for rows in guesses.values()])
    if is_known.all():
        return guesses
    model = Model(graph.snapshot())
    state = reckon(model, model.guess, is_known)
    return {variable.name: state[model.catalog.columns(variable)] for variable in graph.variables}
