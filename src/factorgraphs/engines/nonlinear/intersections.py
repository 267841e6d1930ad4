"""Rough positions from rays or from ranges. `which` numbers the point that each measurement is of."""

import numpy as np

from factorgraphs.arrays import Floats, Ints

_SLIGHT = 1e-9


def _means(which: Ints, values: Floats) -> Floats:
    totals = np.zeros((which.max() + 1, *values.shape[1:]))
    np.add.at(totals, which, values)
    return np.asarray((totals.T / np.bincount(which)).T)


def triangulate(which: Ints, origins: Floats, rays: Floats) -> Floats:
    """The point nearest to the lines. Where they do not meet ahead, one a little way along them."""
    ahead, unit = _means(which, origins + rays), np.eye(rays.shape[1])
    across = unit - rays[:, :, None] * rays[:, None, :]
    pulls = _means(which, across @ (origins - ahead[which])[..., None])
    points = ahead + np.linalg.solve(_means(which, across) + _SLIGHT * unit, pulls)[..., 0]
    is_ahead = _means(which, np.sign(((points[which] - origins) * rays).sum(axis=1))) > 0
    return np.where(is_ahead[:, None], points, ahead)


def trilaterate(which: Ints, centres: Floats, distances: Floats) -> Floats:
    """About the mean of the centres c, 2 c.p = |c|² - d² + |p|², which is linear but for a constant.

    Across a track that is nearly straight or flat this gives only the side, and |p| gives the distance.
    """
    middle = _means(which, centres)
    offsets = centres - middle[which]
    excess = (offsets**2).sum(axis=1) - distances**2
    spreads, axes = np.linalg.eigh(_means(which, offsets[:, :, None] * offsets[:, None, :]))
    pulls = (_means(which, offsets * excess[:, None] / 2)[:, None] @ axes)[:, 0]
    along = np.divide(pulls, spreads, out=np.zeros(pulls.shape), where=spreads > _SLIGHT * spreads[:, -1:])
    square = -_means(which, excess) - (along[:, 1:] ** 2).sum(axis=1)
    along[:, 0] = np.copysign(np.sqrt(square.clip(min=0)), along[:, 0])
    return np.asarray(middle + (axes @ along[..., None])[..., 0])
