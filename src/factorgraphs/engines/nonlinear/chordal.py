"""A start for a pose graph that needs no guess (Martinec and Pajdla, 2007).

Without the condition that they be rotations, R(j) = R(i) Z is linear in the rows of the matrices. The nearest
rotations to its solution then make the true cost quadratic in the translations. Position fixes hold
no rotation, so with those the rows take in the translation too, as in a homogeneous matrix.
"""

from typing import Any

import numpy as np

from factorgraphs.arrays import Flags, Floats
from factorgraphs.engines.nonlinear.problem import FROZEN, Problem
from factorgraphs.engines.nonlinear.reckoning import Measured, measurements
from factorgraphs.engines.sparse.system import Analysis, System
from factorgraphs.model.manifolds import join
from factorgraphs.model.measurements import Between, PositionFix, Prior
from factorgraphs.model.motions import SO2, SO3, Motion, Pose
from factorgraphs.model.residuals import for_each

_FIRM = 1e8


def pose_graph(problem: Problem) -> Measured | None:
    """The relative measurements, if all the free variables are poses or rotations of one kind."""
    model, is_free = problem.structure.model, problem.structure.is_free
    kinds = [reals for reals, ids in model.domains.items() if is_free[ids].any()]
    if len(kinds) != 1 or not (kinds[0].manifold and issubclass(kinds[0].manifold, Motion)):
        return None
    return next((edges for edges in measurements(model, Between) if edges.domains[0] == kinds[0]), None)


def chordal_start(problem: Problem, state: Floats, edges: Measured) -> Floats | None:
    """None if some poses are not linked to one that is held or has a prior."""
    structure, model, reals, state = (
        problem.structure,
        problem.structure.model,
        edges.domains[0],
        state.copy(),
    )
    is_anchor, kind = ~structure.is_free, reals.manifold
    assert kind
    for priors in measurements(model, Prior):
        if priors.domains[0] == reals:
            chosen = structure.is_free[priors.ids[:, 0]]
            state[model.columns(priors.ids[chosen, 0], reals)] = priors.data()[chosen]
            is_anchor[priors.ids[:, 0]] = True
    fixes = next((each for each in measurements(model, PositionFix) if each.domains[0] == reals), None)
    is_anchor[edges.ids.min()] |= not (fixes or is_anchor[edges.ids].any())
    if (rotations := _rotations(problem, state, edges, is_anchor, fixes)) is None:
        return None
    columns = model.columns(structure.free, reals).reshape(len(structure.free), -1)
    state[columns[:, -rotations.size :]] = join(*rotations.parts)
    if not issubclass(kind, Pose):
        return state
    damping = np.tile(np.where(np.arange(kind.dim) < kind.space, 0, FROZEN), len(structure.free))
    point = problem.at(state)
    problem.spare.append(point.values)
    if not problem.system.by_cholesky(point.values, damping):
        return None
    return problem.moved(state, -problem.system.solve(problem.system.gradient(point.values)[0]))


def _information(measured: Measured, components: slice) -> Floats:
    parts = [for_each(f, f.noise.information_diagonal()[..., components]) for f in measured.factors]
    return np.asarray(np.concatenate(parts).mean(axis=1))


def _rotations(
    problem: Problem, state: Floats, edges: Measured, is_anchor: Flags, fixes: Measured | None
) -> Any:
    structure, model, reals = problem.structure, problem.structure.model, edges.domains[0]
    measured = reals.manifold(edges.data())  # type: ignore[misc]
    space, turns = _rotation_of(measured).space, _rotation_of(measured).dim
    size = space + bool(fixes)

    def matrix_of(points: Any) -> Any:
        return (points if fixes else _rotation_of(points)).matrix()

    columns = [_information(edges, slice(-turns, None))] * space
    weights = np.stack(columns + ([_information(edges, slice(space))] if fixes else []), axis=1)[:, None]
    weights, firmest = np.sqrt(weights / weights.max()), weights.max()
    # A factor's values are its columns for i and then for j, in the residual x(j) - Z' x(i).
    values = np.concatenate([-weights * matrix_of(measured), weights * np.eye(size)], axis=1)
    pieces = [(edges.ids, values[0].size * np.arange(len(values)), np.array([0, size * size]), size)]
    analysis = Analysis(structure.jacobian(pieces), np.full(len(structure.free), size), structure.analysis)
    anchors = np.intersect1d(np.flatnonzero(is_anchor), model.domains[reals], True)
    known, damping = np.zeros((len(is_anchor), size, size)), np.zeros((len(is_anchor), size))
    known[anchors], damping[anchors] = matrix_of(model.points(state, anchors, reals)).swapaxes(1, 2), _FIRM
    pulls = _FIRM * known
    if fixes:
        holds = _information(fixes, slice(None)) / firmest
        np.add.at(damping[:, -1], fixes.ids[:, 0], holds)
        np.add.at(pulls[:, -1, :space], fixes.ids[:, 0], holds[:, None] * fixes.data())
        damping[:, :-1] += 1 / firmest / len(structure.free)  # A straight track says nothing of its sides.
    for end in range(2):
        # Held poses are not in the system, so their part of each residual moves to its right side.
        tied = np.flatnonzero(~structure.is_free[edges.ids[:, 1 - end]])
        ours, theirs = (values[tied, k * size : (k + 1) * size] for k in (end, 1 - end))
        np.subtract.at(
            pulls, edges.ids[tied, end], ours @ theirs.swapaxes(1, 2) @ known[edges.ids[tied, 1 - end]]
        )
    ids, system = structure.free[analysis.tree.order], System(analysis, problem.team)
    if not system.by_cholesky(values.ravel(), damping[ids].ravel()):
        return None

    def row(k: int) -> Floats:
        return np.asarray(system.solve(pulls[ids, :, k].ravel()).reshape(-1, size)[analysis.position, :space])

    if space == 3:
        return _nearest(*map(row, range(3)))
    cosine, sine = (row(0) * [1, -1] + (row(1)[:, ::-1] if fixes else 0)).T
    return SO2.of(np.arctan2(sine, cosine))


def _rotation_of(points: Any) -> Any:
    return getattr(points, "rotation", points)


def _nearest(*rows: Floats) -> SO3:
    """The quaternion is the leading eigenvector of a 4 by 4 matrix (Horn, 1987), found by squaring."""
    (a, b, c), (d, e, f), (g, h, i) = (row.T for row in rows)
    shift = np.sqrt(sum((row * row).sum(axis=1) for row in rows) / 3) + 1e-300
    cells = [a - e - i, b + d, c + g, h - f, b + d, e - a - i, f + h, c - g]
    cells += [c + g, f + h, i - a - e, d - b, h - f, c - g, d - b, a + e + i]
    matrices = join(*cells).reshape(-1, 4, 4) / (4 * shift[:, None, None]) + np.eye(4) / 4
    for _ in range(3):
        matrices = matrices @ matrices
    best = np.einsum("nii->ni", matrices).argmax(axis=1)
    return SO3(matrices[np.arange(len(best)), best]).normalised()
