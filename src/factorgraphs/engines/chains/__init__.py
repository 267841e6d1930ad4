"""Kernels for chains, which serve the applications and any graph that has their shape."""

from typing import Protocol, TypeAlias

from factorgraphs.arrays import Flags, Floats, Ints
from factorgraphs.engines.discrete.execution import Resources
from factorgraphs.model.assignments import Assigned
from factorgraphs.model.evidence import Evidence
from factorgraphs.model.posterior import Deferred

Found: TypeAlias = tuple[Floats, Floats | Deferred]
"""log Z, and the numbers of the targets."""


class Chain(Protocol):
    """A graph recognised as chains. It answers as the general engine does, or leaves it to that with None."""

    def marginals(self, targets: Ints, evidence: Evidence, resources: Resources) -> Found | None: ...

    def mode(
        self, maximised: Flags, evidence: Evidence, resources: Resources
    ) -> tuple[Floats, Assigned] | None: ...
