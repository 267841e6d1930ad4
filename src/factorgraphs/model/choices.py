"""A factor that a discrete variable selects."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from factorgraphs.errors import ModelError, listing
from factorgraphs.model.factors import Factor
from factorgraphs.model.normal import Normal
from factorgraphs.model.residuals import Residual
from factorgraphs.model.variables import Variable, as_variables


class Choice(Factor):
    """The alternative that `switch` selects, with its normaliser.

    `alternatives` maps each state to a nonlinear factor or a `Normal`, to a list of those, or to None for
    the factor 1. They may be on different variables. Arrays of switches broadcast with them.
    """

    may_repeat = True

    def __init__(
        self, switch: Variable, alternatives: Mapping[Any, Factor | Sequence[Factor] | None]
    ) -> None:
        self.scope = as_variables(switch)
        if not isinstance(switch, Variable) or switch.is_real:
            raise ModelError(f"The switch of a Choice is one discrete variable or array, not {switch!r}.")
        if not isinstance(alternatives, Mapping):
            raise ModelError(f"{self.title} takes a dict from the states of {switch.name!r} to factors.")
        self.alternatives = [
            (state, self._sound(factor))
            for (state,), given in sorted(self._keyed([switch], alternatives).items())
            for factor in (() if given is None else given if isinstance(given, list | tuple) else [given])
        ]
        """Each factor, after the position of its state."""
        if not self.alternatives:
            raise ModelError(f"{self.title} needs a factor for at least one state.")
        shapes = dict.fromkeys([switch.shape, *(factor.shape for _, factor in self.alternatives)])
        try:
            self.shape = np.broadcast_shapes(*shapes)
        except ValueError:
            raise ModelError(
                f"{self.title} joins shapes {listing(shapes)}, which do not broadcast."
            ) from None
        self.scope = (switch, *dict.fromkeys(v for _, factor in self.alternatives for v in factor.scope))

    def _sound(self, factor: Any) -> Factor:
        if not isinstance(factor, Residual | Normal) or not all(v.is_real for v in factor.scope):
            raise ModelError(
                f"An alternative of {self.title} is a nonlinear factor or a Normal without given=, "
                f"not {factor!r}. Add factors among the switches to the graph itself."
            )
        if not (factor.noise if isinstance(factor, Residual) else factor.rows()).variances.all():
            raise ModelError(
                f"{factor.title} has zero noise, so its density cannot be compared with the other "
                f"alternatives of {self.title}. Give it a small sigma."
            )
        return factor

    def entries(self) -> NoReturn:
        raise ModelError(f"{self.title} has real variables, so it is no table.")

    def repeated(self, scope: Sequence[Variable], count: int) -> "Choice":
        twin, renamed = copy.copy(self), dict(zip(self.scope, scope, strict=True))
        twin.scope, twin.shape = tuple(scope), (count, *self.shape)
        twin.alternatives = [
            (state, factor.repeated([renamed[variable] for variable in factor.scope], count))
            for state, factor in self.alternatives
        ]
        for _, factor in twin.alternatives:
            factor.shape = twin.shape
        return twin
