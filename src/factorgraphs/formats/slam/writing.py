"""What the writers share: an id for each variable, and a row for each factor."""

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.errors import FormatError
from factorgraphs.formats.slam.graph import SlamGraph
from factorgraphs.model.graph import FactorGraph
from factorgraphs.model.reals import Reals
from factorgraphs.model.residuals import Residual, for_each


class Numbering:
    """Variables keep the ids of their file. Others are counted on from the highest, in declared order.

    `roles` names each domain that the format holds. With `apart`, each role is counted on its own.
    """

    def __init__(
        self, graph: FactorGraph, roles: dict[Reals, str], refusal: str, apart: bool = False
    ) -> None:
        self._graph = graph
        self.ids: dict[str, Ints] = dict(graph.ids) if isinstance(graph, SlamGraph) else {}
        self.roles: dict[str, str] = {}
        for variable in graph.variables:
            if (domain := variable.declaration.domain) not in roles:
                raise FormatError(f"{refusal}, and {variable.name!r} is neither.")
            self.roles[variable.name] = roles[domain]  # type: ignore[index]
        following: dict[str, int] = {}
        # Those of the file were declared first.
        for variable in graph.variables:
            first = following.get(count := self.roles[variable.name] * apart, 0)
            if variable.name not in self.ids:
                self.ids[variable.name] = first + np.arange(variable.size)
            following[count] = max(first, int(self.ids[variable.name].max(initial=-1)) + 1)

    def ids_of(self, factor: Residual) -> Ints:
        """A row for each factor of the group."""
        ends = [
            self.ids[v.declaration.name][np.broadcast_to(v.positions, factor.shape)] for v in factor.scope
        ]
        return np.stack(ends, axis=-1).reshape(-1, len(ends))

    def guesses(self, role: str) -> tuple[Ints, Floats]:
        """The ids, which ascend, and the initial values."""
        chosen = [v for v in self._graph.variables if self.roles[v.name] == role]
        if not chosen:
            return np.empty(0, np.int64), np.empty((0, 0))
        values = [self._graph.initial(v).reshape(-1, v.declaration.reals.size) for v in chosen]
        return np.concatenate([self.ids[v.name] for v in chosen]), np.concatenate(values)


def information_of(factor: Residual) -> Floats:
    if factor.loss:
        raise FormatError(f"the format has no place for the robust loss of {factor.title}.")
    if factor.noise.is_exact.any():
        raise FormatError(f"{factor.title} has zero noise, which has no information matrix.")
    mixing, variances = factor.noise.mixing, factor.noise.variances
    mixing = np.eye(variances.shape[-1]) if mixing is None else mixing
    return np.asarray(for_each(factor, mixing.swapaxes(-1, -2) @ (mixing / variances[..., None]), 2))
