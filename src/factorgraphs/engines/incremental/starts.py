"""First values for new variables that have no guess."""

import math
from collections.abc import Callable

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.engines.incremental.batch import reckoned
from factorgraphs.engines.incremental.entries import Entry
from factorgraphs.engines.incremental.nodes import LINEAR
from factorgraphs.engines.nonlinear.programs import composition
from factorgraphs.engines.nonlinear.tape import Inputs, play
from factorgraphs.model.catalog import Catalog
from factorgraphs.model.measurements import Between
from factorgraphs.model.wiring import Group

_FEW_ROWS = 40
_AT_ZERO, _ONE_PLACE = np.zeros(1, np.int64), np.zeros((1, 1), np.int64)


def complete(
    catalog: Catalog, added: list[Entry], starts: dict[int, Floats], point: Callable[[int], Floats]
) -> bool:
    """Replace the starts that have NaN. False if some may be no better than a default."""
    unknown = {i for i, start in starts.items() if math.isnan(sum(start.tolist()))}

    def known(i: int) -> Floats:
        return starts[i] if i in starts else point(i)

    for entry in added if unknown else ():
        if isinstance(factor := entry.residual, Between) and not factor.loss and len(entry.ids) <= _FEW_ROWS:
            for row, ends in enumerate(entry.ids.tolist()):
                if (ends[0] in unknown) != (end := int(ends[1] in unknown)):
                    starts[ends[end]] = _follow(factor, row, end, known(ends[1 - end]))
                    unknown.remove(ends[end])
    open_entries = [entry for entry in added if not unknown.isdisjoint(entry.ids.flat)] if unknown else []
    if all(entry.care == LINEAR for entry in open_entries):
        starts |= {i: np.where(np.isnan(starts[i]), 0, starts[i]) for i in unknown}
        return True
    groups = [Group(entry.residual, entry.ids) for entry in open_entries]
    points = reckoned(catalog, groups, {i: known(i) for _, ids in groups for i in ids.ravel().tolist()})
    starts |= {i: points[i] for i in unknown}
    return False


def _follow(factor: Between, row: int, end: int, start: Floats) -> Floats:
    """The point at one end of a measurement, from that at the other."""
    reals, datum = factor.scope[0].declaration.reals, factor.data[0]
    motion = (datum.values if datum.lead == factor.shape else factor.measured).reshape(-1, reals.size)[row]
    if end == 0:
        motion = reals.manifold.of(*motion).inverse().parts if reals.manifold else -motion  # type: ignore[attr-defined]
    out = np.empty(reals.size)
    play(composition(reals), start, Inputs(_ONE_PLACE, np.array([motion]), out), out, _AT_ZERO, range(1))
    return out
