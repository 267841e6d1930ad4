"""Writing g2o files. The vertices are the graph's initial values."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.errors import FormatError
from factorgraphs.formats.slam.g2o import MEASUREMENTS, OFFSET, VERTICES
from factorgraphs.formats.slam.graph import ENDS, Block, Kind, SlamGraph
from factorgraphs.formats.slam.records import render_rows
from factorgraphs.formats.slam.writing import Numbering, information_of
from factorgraphs.model.factors import Factor
from factorgraphs.model.graph import FactorGraph
from factorgraphs.model.measurements import Bearing, Between, LandmarkPosition, PositionFix, Prior
from factorgraphs.model.motions import SE2, SE3
from factorgraphs.model.reals import Reals, Vector
from factorgraphs.model.residuals import Residual, for_each

_KINDS: dict[type[Factor], tuple[Kind, ...]] = {
    Between: ("edge",),
    LandmarkPosition: ("sighting",),
    Bearing: ("bearing",),
    Prior: ("prior", "landmark prior"),
    PositionFix: ("position",),
}
_TAGS = {(layout.kind, layout.space): tag for tag, layout in reversed(MEASUREMENTS.items())}


def render(graph: FactorGraph) -> Iterator[str]:
    pose = next((v.manifold for v in graph.variables if v.manifold in (SE2, SE3) and v.size), None)
    if pose is None:
        raise FormatError("g2o holds graphs of SE2 or SE3 poses, and this one has none.")
    roles, space = {Reals(pose.size, pose): "poses", Vector(pose.space): "landmarks"}, pose.space
    numbering = Numbering(
        graph, roles, f"a {space}D file holds only {pose.__name__} poses and {space}D points"
    )
    vertices = {role: numbering.guesses(role) for role in roles.values()}
    origins = graph.origins if isinstance(graph, SlamGraph) else {}
    blocks, fixed = [], [np.empty((0, 1), np.int64)]
    for factor in graph.factors:
        if factor in origins and (origins[factor].kind, space) in _TAGS:
            blocks.append(origins[factor])
        elif type(factor) is Prior and factor.noise.is_exact.all():
            fixed.append(_hold(factor, numbering, vertices))
        else:
            blocks.append(_block(factor, numbering, space))
    if len({factor.convention for factor in graph.factors if isinstance(factor, Between)}) > 1:
        raise FormatError("the edges have both conventions, and a file is read with one.")

    parts: list[Iterator[str]] = []
    if any(MEASUREMENTS[_TAGS[block.kind, space]].has_offset for block in blocks):
        parts.append(iter([f"{OFFSET} 0 0 0 0 0 0 0 1\n"]))
    for role, (ids, values) in vertices.items():
        is_known = ~np.isnan(values).any(axis=1)
        _require_measured(role, ids[~is_known], blocks)
        parts.append(render_rows(VERTICES[space][role][0], ids[is_known, None], values[is_known]))
    parts += [_render_block(block, _TAGS[block.kind, space]) for block in blocks]
    # Last, since some readers stop at a record that they do not know.
    held = np.unique(np.concatenate(fixed))[:, None]
    return chain(*parts, render_rows("FIX", held, np.empty((len(held), 0))))


def _hold(factor: Prior, numbering: Numbering, vertices: dict[str, tuple[Ints, Floats]]) -> Ints:
    """FIX holds a vertex at its value, so that becomes the prior's mean."""
    role, held = numbering.roles[factor.scope[0].declaration.name], numbering.ids_of(factor)
    if role == "landmarks" and np.isin(held, vertices["poses"][0]).any():
        raise FormatError(
            f"{factor.title} holds a landmark with the id of a pose, which FIX cannot tell apart."
        )
    ids, values = vertices[role]
    values[ids.searchsorted(held[:, 0])] = for_each(factor, factor.data[0].flat)
    return held


def _block(factor: Factor, numbering: Numbering, space: int) -> Block:
    ends = tuple(numbering.roles[variable.declaration.name] for variable in factor.scope)
    kind = next((kind for kind in _KINDS.get(type(factor), ()) if ENDS[kind] == ends), None)
    if kind is None or (kind, space) not in _TAGS or not isinstance(factor, Residual):
        raise FormatError(f"there is no {space}D record for {factor.title}.")
    ids = numbering.ids_of(factor)
    return Block(
        kind, ids, for_each(factor, factor.data[0].flat), information_of(factor), np.zeros(len(ids), int)
    )


def _require_measured(role: str, ids: Ints, blocks: list[Block]) -> None:
    """A vertex without a value is left out, so something else must name it."""
    for block in blocks:
        ids = ids[~np.isin(ids, block.ids[:, [end == role for end in ENDS[block.kind]]])]
    if len(ids):
        raise FormatError(f"{role[:-1]} {ids[0]} has neither an initial value nor a factor.")


def _render_block(block: Block, tag: str) -> Iterator[str]:
    layout = MEASUREMENTS[tag]
    rows, columns = np.triu_indices(layout.dim)
    ids = np.pad(block.ids, [(0, 0), (0, int(layout.has_offset))])
    return render_rows(tag, ids, np.hstack([block.measured, block.information[:, rows, columns]]))
