"""A graph at one moment: what plans are made from."""

from collections.abc import Sequence

from factorgraphs.errors import ModelError
from factorgraphs.model.automata import Automaton
from factorgraphs.model.catalog import Catalog
from factorgraphs.model.choices import Choice
from factorgraphs.model.densities import Density
from factorgraphs.model.links import Link
from factorgraphs.model.residuals import Residual
from factorgraphs.model.wiring import Group, directed_cycle, wire
from factorgraphs.runtime.recent import Recent


class DirectedCycle(ModelError):
    """Conditionals that depend on each other in a ring. `child` names a variable on it."""

    child = ""


class Snapshot:
    """Variables and factors that no later edit can reach."""

    def __init__(self, catalog: Catalog, groups: Sequence[Group]) -> None:
        self.catalog = catalog
        self.groups = groups
        self.wiring = wire(groups, catalog.count)
        kinds = {type(group.factor) for group in groups}
        self.has_automata = any(issubclass(kind, Automaton) for kind in kinds)
        self.has_links = any(issubclass(kind, Link) for kind in kinds)
        self.has_densities = Density in kinds
        self.has_choices = Choice in kinds
        self.is_nonlinear = any(issubclass(kind, Residual | Density | Choice) for kind in kinds) or (
            catalog.column_count > 0 and any(variable.manifold for variable in catalog.variables())
        )
        self.derived = Recent()
        """What higher floors have worked out from this snapshot, kept until the graph changes."""
        if cycle := directed_cycle(self.wiring):
            names = list(catalog.names(cycle if len(cycle) <= 12 else cycle[:11]))
            path = " -> ".join(names if len(cycle) <= 12 else [*names, "...", names[0]])
            error = DirectedCycle(f"The conditional of {names[0]!r} is part of a directed cycle: {path}.")
            error.child = names[0]
            raise error
