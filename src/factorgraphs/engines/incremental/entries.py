"""Factors as a smoother keeps them."""

from functools import lru_cache

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.incremental.bayes_tree import NONE
from factorgraphs.engines.incremental.nodes import CURVED, LINEAR, RIGID, ROBUST
from factorgraphs.engines.nonlinear.batches import as_residual, kind_of, parameters_of, side_by_side
from factorgraphs.model.factors import Factor
from factorgraphs.model.measurements import Between, Prior
from factorgraphs.model.wiring import Group


class Entry:
    """A group of factors. Once it is in the tree, `handles` has one for each, or zero after it has left."""

    __slots__ = ("factor", "handles", "ids", "kind", "residual", "tape")

    def __init__(self, factor: Factor, ids: Ints) -> None:
        self.factor, self.ids, self.handles, self.tape = factor, ids, NONE, 0
        self.residual = as_residual(factor)[0]
        self.kind = kind_of(self.residual)

    def numbers(self) -> Floats:
        """For each factor its parameters, and then -1 for each exact row and 1 for each other."""
        noise = self.residual.noise
        signs = (
            np.where(noise.is_exact, -1.0, 1.0)
            if self.kind.has_constraints
            else _ones(noise.variances.shape[-1])
        )
        return side_by_side([*parameters_of(self.kind, self.residual), signs], self.residual.shape)

    @property
    def care(self) -> int:
        if self.kind.has_constraints or self.kind.loss:
            return ROBUST if self.kind.loss else RIGID
        is_flat = isinstance(self.factor, Between | Prior) and not self.kind.domains[0].manifold
        return LINEAR if is_flat or self.residual is not self.factor else CURVED

    @property
    def holds(self) -> bool:
        """Whether it fixes whole variables."""
        return isinstance(self.residual, Prior) and bool(self.residual.noise.is_exact.all())

    def remaining(self) -> Group:
        """The part that has not left."""
        if self.handles.all():
            return Group(self.factor, self.ids)
        return Group(
            self.residual[(self.handles > 0).reshape(self.residual.shape)], self.ids[self.handles > 0]
        )


@lru_cache(64)
def _ones(count: int) -> Floats:
    return np.ones(count)
