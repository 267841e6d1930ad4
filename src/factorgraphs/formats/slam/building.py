"""From the vertices and measurements of any pose graph format to a graph."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.errors import FormatError, ModelError
from factorgraphs.formats.slam import information
from factorgraphs.formats.slam.graph import ENDS, Block, SlamGraph
from factorgraphs.formats.slam.records import Rows, refuse
from factorgraphs.model.losses import Loss
from factorgraphs.model.measurements import (
    Bearing,
    BearingRange,
    Between,
    LandmarkPosition,
    PositionFix,
    Prior,
    g2o_error,
)
from factorgraphs.model.motions import SE2, SE3
from factorgraphs.model.reals import Vector
from factorgraphs.model.residuals import Form, Residual
from factorgraphs.model.variables import Variable


@dataclass(frozen=True, kw_only=True)
class Options:
    convention: Literal["log", "g2o"] = "log"
    loop_loss: Loss | None = None
    repair: bool = False
    bearing_range: bool = False

    def __post_init__(self) -> None:
        if self.convention not in ("log", "g2o"):
            raise ModelError(f"convention is 'log' or 'g2o', not {self.convention!r}.")
        if not isinstance(self.loop_loss, Loss | None):
            raise ModelError(f"loop_loss must be an object such as Huber(1.0), not {self.loop_loss!r}.")


@dataclass
class Contents:
    space: int
    vertices: dict[str, Rows]
    """By the name of the array."""
    blocks: list[Block]
    fixed: list[tuple[int, int]] = field(default_factory=list)
    """Each is an id and its line."""
    notes: list[str] = field(default_factory=list)


def build(contents: Contents, options: Options) -> SlamGraph:
    graph = SlamGraph()
    graph.notes = contents.notes
    blocks = [block for block in contents.blocks if len(block.ids)]
    for block in blocks:
        if block.kind == "edge":
            first, second = block.ids.T
            refuse(first == second, block.lines, "this edge joins pose {} to itself.", first)
        if block.kind in ("edge", "prior"):
            require_rotations(block.measured, block.lines)
    information.require_semidefinite(blocks, options.repair, graph.notes)
    try:
        _declare(graph, contents, blocks)
        for block in blocks:
            _add(graph, block, options)
        _hold(graph, contents.fixed, has_prior=any(len(ENDS[block.kind]) == 1 for block in blocks))
    except ModelError as error:
        raise FormatError(str(error)) from None
    if options.loop_loss and not any(getattr(factor, "loss", None) for factor in graph.factors):
        graph.notes.append("there is no loop closure between poses, so the robust loss does nothing.")
    return graph


def require_rotations(poses: Floats, lines: Ints) -> None:
    if poses.shape[1] == SE3.size:
        refuse((poses[:, 3:] ** 2).sum(axis=1) < 1e-100, lines, "a quaternion of zeros is no rotation.")


def _declare(graph: SlamGraph, contents: Contents, blocks: list[Block]) -> None:
    listed = {name: rows.ids[:, 0] for name, rows in contents.vertices.items()}
    nothing = np.empty(0, np.int64)
    for name, other in (("poses", "landmarks"), ("landmarks", "poses")):
        own = listed.get(name, nothing)
        uses = [(b.ids[:, i], b.lines) for b in blocks for i, end in enumerate(ENDS[b.kind]) if end == name]
        # GTSAM numbers poses and landmarks apart, so an id may be both, but not by a slip.
        if len(foreign := np.setdiff1d(listed[other], own) if len(listed.get(other, ())) else nothing):
            for used, lines in uses:
                refuse(np.isin(used, foreign), lines, f"{{}} is a {other[:-1]}, not a {name[:-1]}.", used)
        ids = np.sort(np.concatenate([own, *(used for used, _ in uses)]))
        if not len(ids):
            continue
        graph.ids[name] = ids = ids[np.append(True, ids[1:] != ids[:-1])]
        guess = _guess(ids, contents.vertices[name]) if len(own) else None
        domain: Any = Vector(contents.space) if name == "landmarks" else SE2 if contents.space == 2 else SE3
        graph.variable(name, domain, len(ids), initial=guess)
    if "poses" not in graph.ids:
        raise FormatError("the file has no poses.")


def _guess(ids: Ints, vertices: Rows) -> Floats:
    require_rotations(vertices.values, vertices.lines)
    guess, places = (
        np.full((len(ids), vertices.values.shape[1]), np.nan),
        ids.searchsorted(vertices.ids[:, 0]),
    )
    guess[places[::-1]] = vertices.values[::-1]
    differs = (guess[places] != vertices.values).any(axis=1)
    refuse(differs, vertices.lines, "vertex {} already has another value.", vertices.ids[:, 0])
    return guess


def _add(graph: SlamGraph, block: Block, options: Options) -> None:
    parts: list[tuple[Block, Loss | None]] = [(block, None)]
    if block.kind == "edge" and options.loop_loss:
        # By rank, since ids may have gaps.
        is_odometry = abs(np.diff(graph.ids["poses"].searchsorted(block.ids))[:, 0]) == 1
        parts = [(block.where(is_odometry), None), (block.where(~is_odometry), options.loop_loss)]
    for part, loss in parts:
        if len(part.ids):
            scope = [graph.by_id(name, ids) for name, ids in zip(ENDS[part.kind], part.ids.T, strict=True)]
            graph.origins[graph.add(_factor(part, scope, loss, options))] = part


def _factor(block: Block, scope: list[Variable], loss: Loss | None, options: Options) -> Residual:
    first, last, measured, noise = (
        scope[0],
        scope[-1],
        block.measured,
        information.as_noise(block.information),
    )
    match block.kind:
        case "edge":
            return Between(first, last, measured, convention=options.convention, loss=loss, **noise)
        case "sighting" if options.bearing_range:
            return _as_bearing_range(block, first, last)
        case "sighting":
            return LandmarkPosition(first, last, measured, **noise)
        case "bearing":
            return Bearing(first, last, measured[:, 0], **noise)
        case "bearing and range":
            return BearingRange(first, last, *measured.T, **noise)
        case "position":
            return PositionFix(first, measured, **noise)
        case "prior" if options.convention == "g2o":
            return G2oPrior(first, measured, **noise)
    return Prior(first, measured, **noise)


def _as_bearing_range(block: Block, poses: Variable, landmarks: Variable) -> Residual:
    """GTSAM's model: the file's variance for the range, and a tenth of it for the bearing."""
    (x, y), weights = block.measured.T, block.information[:, 0, 0]
    is_round = np.isclose(block.information, weights[:, None, None] * np.eye(2), 1e-9, 0).all(axis=(1, 2))
    message = "the bearing-range model needs a noise that is the same in every direction."
    refuse(~is_round | (weights == 0), block.lines, message)
    refuse((x == 0) & (y == 0), block.lines, "a landmark at a range of zero has no bearing.")
    return BearingRange(
        poses, landmarks, np.arctan2(y, x), np.hypot(x, y), variance=[0.1, 1] / weights[:, None]
    )


def _hold(graph: SlamGraph, fixed: list[tuple[int, int]], has_prior: bool) -> None:
    poses = graph["poses"]
    has_guess = ~np.isnan(graph.initial(poses)[:, 0])
    origin = poses.manifold.identity().values
    if not fixed:
        if not has_prior:
            first = poses[int(has_guess.argmax())]
            graph.add(Prior(first, graph.initial(first) if has_guess.any() else origin, sigma=0))
        return
    ids, lines = np.array(fixed, np.int64).T
    is_known = np.isin(ids, np.concatenate(list(graph.ids.values())))
    refuse(~is_known, lines, "FIX names vertex {}, which is not in the file.", ids)
    is_pose = np.isin(ids, graph.ids["poses"])
    for name, chosen in (("poses", is_pose), ("landmarks", ~is_pose)):
        if chosen.any():
            held, firsts = np.unique(ids[chosen], return_index=True)
            values = graph.initial(variables := graph.by_id(name, held))
            if name == "poses" and len(held) == 1 and not has_guess.any() and not has_prior:
                values = origin[None]
            message = "FIX names vertex {}, whose value is not in the file."
            refuse(np.isnan(values[:, 0]), lines[chosen][firsts], message, held)
            graph.add(Prior(variables, values, sigma=0))


class G2oPrior(Prior):
    """With the error of `Between(convention="g2o")`."""

    def __init__(self, variable: Variable, mean: Any, **options: Any) -> None:
        self._make(g2o_error, [variable], [(mean, Form.of(variable.declaration.reals))], options)
