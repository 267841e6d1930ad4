"""Values for variables with no guess: from priors, along relative measurements, and from sightings."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Floats, Ints, Ragged
from factorgraphs.engines.nonlinear.batches import Model
from factorgraphs.engines.nonlinear.intersections import triangulate, trilaterate
from factorgraphs.engines.nonlinear.programs import composition
from factorgraphs.engines.nonlinear.tape import Inputs, play
from factorgraphs.errors import ModelError
from factorgraphs.model.manifolds import LieGroup, join
from factorgraphs.model.measurements import (
    Bearing,
    BearingRange,
    Between,
    LandmarkPosition,
    Prior,
    Projection,
    Range,
)
from factorgraphs.model.reals import Reals
from factorgraphs.model.residuals import Residual, for_each
from factorgraphs.model.wiring import holders_of
from factorgraphs.runtime.kernels import leaf, ready
from factorgraphs.structure.forests import span

_MOST_ROUNDS = 200


class Measured(NamedTuple):
    """Built-in factors of one class whose variables have the same domains."""

    domains: tuple[Reals, ...]
    factors: list[Residual]
    ids: Ints

    def data(self, which: int = 0) -> Floats:
        rows = np.concatenate([for_each(factor, factor.data[which].flat) for factor in self.factors])
        return rows if self.factors[0].data[which].form.axes else rows[:, 0]


def measurements(model: Model, kind: type[Residual]) -> Iterator[Measured]:
    """Those with a robust loss come last, since they may be false."""
    found: dict[tuple[Reals, ...], list[Any]] = {}
    for source in sorted(
        (s for s in model.recognised if isinstance(s.factor, kind)), key=lambda s: bool(s.factor.loss)
    ):
        found.setdefault(tuple(v.declaration.reals for v in source.factor.scope), []).append(source)
    for domains, sources in found.items():
        yield Measured(
            domains, [factor for factor, _ in sources], np.concatenate([ids for _, ids in sources])
        )


def reckon(model: Model, state: Floats, is_known: Flags) -> Floats:
    """Complete a state. A variable that nothing reaches starts at zero, or at the identity."""
    state, is_known = state.copy(), is_known.copy()

    def assign(ids: Ints, reals: Reals, values: Floats) -> None:
        new = np.flatnonzero(~is_known[ids])[::-1]  # The first measurement of each wins.
        state[model.columns(ids[new], reals)], is_known[ids[new]] = values[new], True

    for priors in measurements(model, Prior):
        assign(priors.ids[:, 0], priors.domains[0], priors.data())
    for reals, ids in model.domains.items():
        if len(new := ids[~is_known[ids]]):
            columns = model.columns(new, reals)
            state[columns] = np.where(np.isnan(state[columns]), _origin(model, new, reals), state[columns])
    for edges in measurements(model, Between):
        if not is_known[edges.ids].all():
            _compose(model, state, is_known, edges)
    for kind in (LandmarkPosition, BearingRange):
        for seen in measurements(model, kind):
            if not seen.domains[1].manifold and not is_known[seen.ids[:, 1]].all():
                offsets = (
                    _directions(seen.data()) * seen.data(1)[:, None] if kind is BearingRange else seen.data()
                )
                assign(
                    seen.ids[:, 1],
                    seen.domains[1],
                    model.points(state, seen.ids[:, 0], seen.domains[0]) @ offsets,
                )
    _intersect(model, state, is_known)
    return state


def _intersect(model: Model, state: Floats, is_known: Flags) -> None:
    """Points where the rays from known poses meet, and then those at ranges from known places."""
    views = [view for view in _views(model, state, is_known) if len(view[0])]
    for space in {rays.shape[1] for *_, rays in views}:
        targets, origins, rays = map(
            np.concatenate, zip(*(v for v in views if v[2].shape[1] == space), strict=True)
        )
        ids, which = np.unique(targets, return_inverse=True)
        _place(model, state, is_known, ids, triangulate(which, origins, rays))
    ranges = list(measurements(model, Range))
    for space in {_space(seen.domains[0]) for seen in ranges}:
        chosen = [seen for seen in ranges if _space(seen.domains[0]) == space]
        ends = np.concatenate([seen.ids[:, ::way] for seen in chosen for way in (1, -1)])
        distances = np.concatenate([seen.data() for seen in chosen for _ in range(2)])
        # A survey grows from the points that are fixed best, by one more range than coordinates at least.
        for _ in range(_MOST_ROUNDS):
            is_used = is_known[ends[:, 0]] & ~is_known[ends[:, 1]]
            if not (counts := np.bincount(ends[is_used, 1], minlength=len(is_known))).any():
                break
            is_used &= counts[ends[:, 1]] >= min(counts.max(), max(space + 1, counts.max() * 3 // 4))
            ids, which = np.unique(ends[is_used, 1], return_inverse=True)
            centres = state[model.column_start[ends[is_used, :1]] + np.arange(space)]
            _place(model, state, is_known, ids, trilaterate(which, centres, distances[is_used]))


def _views(model: Model, state: Floats, is_known: Flags) -> Iterator[tuple[Ints, Floats, Floats]]:
    """Unknown points, the places that they are seen from, and the directions. Distortion is left out."""
    for factor, all_ids in model.sources:
        if not isinstance(factor, Bearing | Projection):
            continue
        is_used = is_known[np.delete(all_ids, 1, axis=1)].all(axis=1) & ~is_known[all_ids[:, 1]]
        ids, (seen, *others) = all_ids[is_used], (for_each(factor, d.flat)[is_used] for d in factor.data)
        poses, _, *lenses = (
            model.points(state, ids[:, i], v.declaration.reals) for i, v in enumerate(factor.scope)
        )
        if isinstance(factor, Projection):
            lens = (others + lenses)[0] if others or lenses else poses.intrinsics
            seen = seen / lens[:, :1] if lens.shape[1] == 3 else (seen - lens[:, 2:4]) / lens[:, :2]
            seen, poses = join(*seen.T, 1.0), getattr(poses, "pose", poses)
        yield (
            ids[:, 1],
            poses.translation,
            poses.rotation @ _directions(seen if seen.shape[1] > 1 else seen[:, 0]),
        )


def _place(model: Model, state: Floats, is_known: Flags, ids: Ints, positions: Floats) -> None:
    """A pose's numbers begin with its position."""
    state[model.column_start[ids, None] + np.arange(positions.shape[1])], is_known[ids] = positions, True


def _space(reals: Reals) -> int:
    return int(getattr(reals.manifold, "space", reals.size))


def _directions(bearings: Floats) -> Floats:
    if bearings.ndim == 1:
        return np.asarray(join(np.cos(bearings), np.sin(bearings)))
    return np.asarray(bearings / np.linalg.norm(bearings, axis=1, keepdims=True))


def _origin(model: Model, ids: Ints, reals: Reals) -> Any:
    if not reals.manifold:
        return 0.0
    if not issubclass(reals.manifold, LieGroup):
        raise ModelError(f"{model.catalog.element(int(ids[0])).name!r} needs a guess. Give it initial=.")
    return reals.manifold.identity().values


def _compose(model: Model, state: Floats, is_known: Flags, edges: Measured) -> None:
    """Along the earliest edges that reach everything. Where nothing is known, the first variable stays."""
    count, reals, ids = len(is_known), edges.domains[0], edges.ids
    scopes, taken = Ragged(2 * np.arange(len(ids) + 1), ids.ravel()), np.empty(len(ids), bool)
    leaders = np.where(is_known, is_known.argmax(), np.arange(count))
    ready(span, 20 * ids.size)(
        scopes, np.arange(len(ids)), np.zeros(count, bool), leaders, np.full(count, -1), taken
    )
    touching = holders_of(scopes, count)
    roots = np.argsort(~is_known, kind="stable")
    ends = np.empty(taken.sum(), np.int64)
    ready(walk_outward, 10 * ids.size)(scopes, touching, roots, taken, ends)
    motions, is_reversed = edges.data()[ends // 2], ends % 2 == 0
    backward = motions[is_reversed]
    motions[is_reversed] = reals.manifold(backward).inverse().values if reals.manifold else -backward  # type: ignore[attr-defined]
    inputs = Inputs(
        model.column_start[scopes.items[ends ^ 1, None]], motions.reshape(-1, reals.size), np.empty(0)
    )
    play(
        composition(reals),
        state,
        inputs,
        state,
        model.column_start[scopes.items[ends]],
        range(len(ends)),
        lanes=1,
    )
    is_known[ids] = True


@leaf
def walk_outward(pairs: Ragged, touching: Ragged, roots: Ints, waiting: Flags, ends: Ints) -> None:
    """List the far end of each waiting pair, as a place in `pairs.items`, from the roots outward."""
    head = tail = 0
    for variable in roots:
        while True:
            for pair in touching.items[touching.start[variable] : touching.start[variable + 1]]:
                if waiting[pair]:
                    waiting[pair], ends[tail], tail = (
                        False,
                        2 * pair + (pairs.items[2 * pair] == variable),
                        tail + 1,
                    )
            if head == tail:
                break
            variable, head = pairs.items[ends[head]], head + 1
