"""The text files of g2o.

A measurement lists its ids, its value, and the upper triangle of its information, row by row. Some in 3D also
give the id of a PARAMS_SE3OFFSET, the pose of the sensor on the robot.
"""

from typing import Any, NamedTuple

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.formats.slam import toro
from factorgraphs.formats.slam.building import Contents, Options, build, require_rotations
from factorgraphs.formats.slam.graph import ENDS, Block, Kind, SlamGraph
from factorgraphs.formats.slam.records import Records, Rows, read_id, refuse, symmetric, triangle
from factorgraphs.model.motions import SE3


class Layout(NamedTuple):
    kind: Kind
    space: int
    size: int
    """The numbers of the value."""
    dim: int
    """The rows of the information."""
    has_offset: bool = False


MEASUREMENTS = {
    "EDGE_SE2": Layout("edge", 2, 3, 3),
    "EDGE_SE2_XY": Layout("sighting", 2, 2, 2),
    "EDGE_BEARING_SE2_XY": Layout("bearing", 2, 1, 1),
    "EDGE_PRIOR_SE2": Layout("prior", 2, 3, 3),
    "EDGE_PRIOR_SE2_XY": Layout("position", 2, 2, 2),
    "EDGE_PRIOR_XY": Layout("landmark prior", 2, 2, 2),
    "EDGE_SE3:QUAT": Layout("edge", 3, 7, 6),
    "EDGE_SE3_TRACKXYZ": Layout("sighting", 3, 3, 3, has_offset=True),
    "EDGE_SE3_PRIOR": Layout("prior", 3, 7, 6, has_offset=True),
    "EDGE_SE3_XYZ_PRIOR": Layout("position", 3, 3, 3, has_offset=True),
    "EDGE_SE3_PRIORXYZ": Layout("position", 3, 3, 3),
    "EDGE_POINTXYZ_PRIOR": Layout("landmark prior", 3, 3, 3),
}
VERTICES = {
    2: {"poses": ("VERTEX_SE2", 3), "landmarks": ("VERTEX_XY", 2)},
    3: {"poses": ("VERTEX_SE3:QUAT", 7), "landmarks": ("VERTEX_TRACKXYZ", 3)},
}
OFFSET = "PARAMS_SE3OFFSET"
_BY_SPACE = [
    [*(tag for tag, _ in tags.values()), *(tag for tag, each in MEASUREMENTS.items() if each.space == space)]
    for space, tags in VERTICES.items()
]
_NO_CONSTRAINT = ("ROBOTLASER1", "PARAMS_SE2OFFSET", "PARAMS_CAMERACALIB", "PARAMS_STEREOCAMERACALIB")
TAGS = (*_BY_SPACE[0], *_BY_SPACE[1], OFFSET, "FIX", *_NO_CONSTRAINT)
_HINTS = dict.fromkeys(toro.TAGS, " It is one of TORO's.") | {
    "LANDMARK2": " GTSAM's files with it hold square roots of information: use format='isam' (--format isam)."
}


def parse(text: str, **given: Any) -> SlamGraph:
    options, records = Options(**given), Records(text)
    records.require_known(TAGS, "g2o", _HINTS)
    space = records.space(*_BY_SPACE)
    vertices = {name: records.take(tag, 1, size) for name, (tag, size) in VERTICES[space].items()}
    offsets, blocks = records.take(OFFSET, 1, SE3.size), []
    for tag, (kind, _, size, dim, has_offset) in MEASUREMENTS.items():
        if tag in records.places:
            ends = len(ENDS[kind])
            ids, values, lines = records.take(tag, ends + has_offset, size + triangle(dim))
            block = Block(
                kind, ids[:, :ends], values[:, :size].copy(), symmetric(values[:, size:], dim), lines
            )
            if has_offset and kind != "position":  # There, g2o's own error ignores the offset.
                _move_to_robot(block, _sensors(offsets, ids[:, -1], lines), options)
            blocks.append(block)
    fixed = [(read_id(word, line), line) for line, words in records.words("FIX") for word in words]
    return build(Contents(space, vertices, blocks, fixed), options)


def _sensors(offsets: Rows, ids: Ints, lines: Ints) -> Floats:
    known = offsets.ids[:, 0]
    require_rotations(offsets.values, offsets.lines)
    refuse(~np.isin(ids, known), lines, f"the file has no {OFFSET} with the id {{}}.", ids)
    names, firsts, inverse = np.unique(known, return_index=True, return_inverse=True)
    differs = (offsets.values[firsts[inverse]] != offsets.values).any(axis=1)
    refuse(differs, offsets.lines, f"{OFFSET} {{}} already has another value.", known)
    return offsets.values[firsts[names.searchsorted(ids)]]


def _move_to_robot(block: Block, sensors: Floats, options: Options) -> None:
    """Restate what a sensor measured in the robot's frame, at the same cost for any values."""
    if not (is_moved := sensors[:, :6].any(axis=1)).any():
        return
    sensor, measured = SE3.read(sensors[is_moved]), block.measured[is_moved]
    turn = sensor.inverse().rotation.matrix()
    if block.kind == "sighting":
        block.measured[is_moved], to_sensor = sensor @ measured, turn
    else:
        if options.convention == "g2o":
            refuse(is_moved, block.lines, "a prior with a sensor offset needs the convention 'log'.")
        require_rotations(block.measured, block.lines)
        block.measured[is_moved] = (SE3.read(measured) @ sensor.inverse()).values
        lever = np.cross(sensor.inverse().translation[:, :, None], turn, axis=1)
        to_sensor = np.block([[turn, lever], [np.zeros_like(turn), turn]])  # The adjoint.
    moved = to_sensor.swapaxes(1, 2) @ block.information[is_moved] @ to_sensor
    block.information[is_moved] = (moved + moved.swapaxes(1, 2)) / 2
