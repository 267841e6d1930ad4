"""iSAM's files, and the Victoria Park layout that GTSAM ships, which has the same records.

Each record ends in an upper triangle, row by row. In iSAM it is the square root R of the information R'R.
In the Victoria Park layout it is the covariance.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.formats.slam.building import Contents, Options, build
from factorgraphs.formats.slam.graph import Block, SlamGraph
from factorgraphs.formats.slam.records import Records, refuse, symmetric
from factorgraphs.formats.slam.toro import from_angles, solid_edges

VICTORIA_TAGS = ("ODOMETRY", "LANDMARK")
_FLAT = (*VICTORIA_TAGS, "EDGE2", "EDGE_SE2", "LANDMARK2")


def parse(text: str, **given: Any) -> SlamGraph:
    options, records = Options(**given), Records(text)
    records.require_known((*_FLAT, "EDGE3"), "iSAM", {})
    if records.space(_FLAT, ["EDGE3"]) == 2:
        return build(_flat(records, _from_root), options)
    ids, values, lines = solid_edges(records)
    edges = Block(
        "edge", ids, from_angles(values[:, :6]), _from_root(symmetric(values[:, 6:], 6), lines), lines
    )
    return build(Contents(3, {}, [edges]), options)


def parse_victoria(text: str, **given: Any) -> SlamGraph:
    options, records = Options(**given), Records(text)
    records.require_known(VICTORIA_TAGS, "Victoria Park", {})
    return build(_flat(records, _from_covariance), options)


def _flat(records: Records, to_information: Callable[[Floats, Ints], Floats]) -> Contents:
    ids, values, lines = records.take("ODOMETRY EDGE2 EDGE_SE2", 2, 9)
    edges = Block("edge", ids, values[:, :3], to_information(symmetric(values[:, 3:], 3), lines), lines)
    ids, values, lines = records.take("LANDMARK LANDMARK2", 2, 5)
    seen = Block("sighting", ids, values[:, :2], to_information(symmetric(values[:, 2:], 2), lines), lines)
    return Contents(2, {}, [edges, seen])


def _from_root(matrices: Floats, lines: Ints) -> Floats:
    root = np.triu(matrices)
    return root.swapaxes(1, 2) @ root


def _from_covariance(matrices: Floats, lines: Ints) -> Floats:
    variances, message = np.diagonal(matrices, axis1=1, axis2=2), "this covariance is not positive definite."
    refuse((variances < 1e-100).any(axis=1), lines, message)
    scales = np.sqrt(variances[:, :, None] * variances[:, None, :])
    refuse(np.linalg.eigvalsh(matrices / scales)[:, 0] < 1e-14, lines, message)
    inverse = np.linalg.inv(matrices)
    return (inverse + inverse.swapaxes(1, 2)) / 2
