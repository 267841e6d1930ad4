"""Factors that settle what a bundle adjustment's images leave free.

Each takes away exactly as many freedoms as it has rows, and is met at the start, so it costs nothing there
or at the optimum.
"""

from typing import Any

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.formats.slam.graph import SlamGraph
from factorgraphs.model.measurements import Prior
from factorgraphs.model.residual_calls import residual
from factorgraphs.model.wiring import connected

_SLACK = 1e-3
"""Their noise, in radians or as a share of the length. It leaves the optimum as it is, but against the
damping of thousands of pixels a weaker pull lets the scene drift, which slows the optimiser severalfold."""


@residual
def baseline(first: Any, second: Any, length: Any) -> Any:
    return np.linalg.norm(first.pose.translation - second.pose.translation) - length


@residual
def depth(camera: Any, point: Any, length: Any) -> Any:
    return np.linalg.norm(point - camera.pose.translation) - length


def fix_gauge(graph: SlamGraph, observations: Ints) -> None:
    """Each observation is a camera and a point."""
    cameras, points = graph["cameras"], graph["points"]
    views, places = graph.initial(cameras), graph.initial(points)
    by, of = observations.T
    viewer = np.full(len(points), -1)
    viewer[of] = by
    is_shared = np.bincount(of[by != viewer[of]], minlength=len(points)) > 0
    is_linked = np.bincount(by[is_shared[of]], minlength=len(cameras)) > 0

    # A scene can be moved, turned and scaled: hold its first camera, and the distance to its farthest one.
    linked = np.flatnonzero(is_linked)
    scenes = connected(by, viewer[of], len(cameras))[linked]
    _, firsts, scenes = np.unique(scenes, return_index=True, return_inverse=True)
    lengths = np.linalg.norm(views[linked, :3] - views[linked[firsts[scenes]], :3], axis=1)
    lasts = np.lexsort((lengths, scenes))[np.bincount(scenes).cumsum() - 1]
    first, last, lengths = linked[firsts], linked[lasts], lengths[lasts]
    is_apart = lengths > 0

    single, unseen = np.flatnonzero(~is_shared & (viewer >= 0)), viewer < 0
    depths = np.linalg.norm(places[single] - views[viewer[single], :3], axis=1)
    factors = graph.gauge
    if len(first):
        weights = np.zeros((len(first), 9))  # None on the intrinsics.
        weights[:, :3], weights[:, 3:6] = _sigmas(lengths)[:, None] ** -2, _SLACK**-2
        factors.append(Prior(cameras[first], views[first], information=weights[:, :, None] * np.eye(9)))
    if is_apart.any():
        first, last, lengths = first[is_apart], last[is_apart], lengths[is_apart]
        factors.append(baseline(cameras[first], cameras[last], lengths, sigma=_sigmas(lengths)))
    if len(single):
        factors.append(depth(cameras[viewer[single]], points[single], depths, sigma=_sigmas(depths)))
    if unseen.any():
        factors.append(Prior(points[unseen], places[unseen], sigma=0))
    if not is_linked.all():
        factors.append(Prior(cameras[~is_linked], views[~is_linked], sigma=0))
    for factor in factors:
        graph.add(factor)


def _sigmas(lengths: Floats) -> Floats:
    return np.asarray(_SLACK * np.where(lengths > 0, lengths, 1).clip(1e-50, 1e50))
