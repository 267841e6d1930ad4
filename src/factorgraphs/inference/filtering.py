"""Follow a dynamic graph through a stream of evidence."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.engines.chains.slices import steps as kernel
from factorgraphs.engines.chains.slices.runner import Failure, Runner
from factorgraphs.engines.hybrid.refusals import out_of_range
from factorgraphs.errors import FactorGraphError, ImpossibleEvidence, ModelError, Underdetermined
from factorgraphs.inference.conflicts import impossible_evidence
from factorgraphs.inference.filtered_joints import FilteredJoints
from factorgraphs.model import frames
from factorgraphs.model.catalog import Catalog
from factorgraphs.model.dynamic import DynamicGraph
from factorgraphs.model.evidence import Evidence
from factorgraphs.model.numeric import as_count
from factorgraphs.model.observing import read_evidence
from factorgraphs.model.posterior import Posterior
from factorgraphs.model.selection import Selection
from factorgraphs.model.variables import Keys
from factorgraphs.runtime import kernels, limits
from factorgraphs.runtime.budget import Budget
from factorgraphs.runtime.threads import Progress


class _State(NamedTuple):
    """Never changed, and replaced in one assignment, so that no failure can leave half an update."""

    steps: int
    belief: Floats
    log_evidence: float


def _with_short_ways(catalog: Catalog) -> Catalog:
    """A record names the same elements at every step, such as `y[0]`, so they are looked up in advance."""
    twin = catalog.copy()
    for variable in catalog.variables():
        if variable.is_real:
            columns = catalog.columns(variable).ravel().tolist()
            twin.scalar_columns |= dict(zip(variable.component_names(), columns, strict=True))
        else:
            twin.declared |= {each.name: (each, catalog.first_id(each)) for each in variable.elements()}
    return twin


class Filter:
    """The exact posterior of each slice given the evidence up to it, in constant memory.

    It plans once, and later edits of the model do not reach it. `targets` limits what the results hold.
    """

    def __init__(
        self, model: DynamicGraph, *, targets: Keys | None = None, max_memory: float | str | None = None
    ) -> None:
        if not isinstance(model, DynamicGraph):
            raise ModelError(f"Filter takes a DynamicGraph, not {type(model).__name__}.")
        template = model.template()
        if template.first.is_nonlinear or template.step.is_nonlinear:
            raise ModelError(
                "This model has nonlinear factors or manifolds, so it has no exact filter. Use "
                "unroll(steps), Smoother(lag=) for a stream, or apps.kalman.Nonlinear."
            )
        self._catalog = catalog = _with_short_ways(template.catalog)
        chosen = Selection(catalog, targets).variables()
        self._targets = Selection(template.step.catalog, list(chosen), "targets, or ask for a joint")
        self._runner = Runner(template, self._targets, Budget(limits.parse_bytes(max_memory)))
        self._state = _State(0, np.zeros(self._runner.interface.size), 0.0)

    @property
    def steps(self) -> int:
        """How many slices it has taken in."""
        return self._state.steps

    @property
    def log_evidence(self) -> float:
        """That of all the evidence so far. It is infinite while some real variable is not yet determined."""
        return self._state.log_evidence

    def update(self, evidence: Any = None, *, progress: Progress = None) -> Posterior:
        """Take in the next slice, or one for each row of a frame. If any of it fails, nothing changes."""
        posterior, self._state = self._advance(read_evidence(self._catalog, evidence), progress)
        return posterior

    def stream(self, evidence: Iterable[Any]) -> Iterator[Posterior]:
        """`update` for each dict or frame, as it is asked for."""
        if hasattr(evidence, "items") or frames.layout_of(evidence):
            raise ModelError("stream takes an iterable of dicts or frames. Give a single one to update.")
        return map(self.update, evidence)

    def predict(self, steps: int = 1, *, progress: Progress = None) -> Posterior:
        """The next slices without any evidence, with a row for each. The filter stays where it is."""
        codes = np.empty((0, as_count(steps, "steps", 1)), np.int32)
        layout = frames.Layout(frames.installed_library(), None)
        return self._advance(Evidence(np.empty(0, np.int64), codes, layout=layout), progress)[0]

    def copy(self) -> "Filter":
        """An independent filter in the same state, to try out some evidence."""
        return copy.copy(self)

    def _advance(self, evidence: Evidence, progress: Progress) -> tuple[Posterior, _State]:
        kernels.count_query()
        state, runner = self._state, self._runner
        belief = state.belief.copy()
        out, failure = runner.run(state.steps == 0, belief, evidence, progress)
        if failure:
            raise self._explain(failure, belief, evidence)
        source = FilteredJoints(runner, state.steps == 0, state.belief, evidence)
        posterior = Posterior(self._targets, out.T[:-1], out[:, -1], "filter", evidence.layout, source)
        return posterior, _State(state.steps + len(out), belief, out.item(-1)) if len(out) else state

    def _explain(self, failure: Failure, belief: Floats, evidence: Evidence) -> FactorGraphError:
        status, row, column = failure
        time, catalog = self.steps + row, self._targets.catalog
        place = f"{evidence.layout.row_name(row)}, slice {time}" if evidence.layout else f"Slice {time}"
        if status == kernel.IMPOSSIBLE:

            def log_partition(case: Evidence) -> Floats:
                found = self._runner.run(time == 0, belief.copy(), case)[1]
                return np.array([-math.inf if found and found.status == kernel.IMPOSSIBLE else 0])

            error = impossible_evidence(catalog, evidence.case(row), np.array([-math.inf]), log_partition)
            message = str(error).removeprefix("Impossible evidence: ")[:-1]
            return ImpossibleEvidence(
                f"{place} is impossible: {message}{', given the slices before' * (time > 0)}.",
                error.observations,
                [row] if evidence.layout else [],
            )
        if status == kernel.OUT_OF_RANGE:
            return out_of_range()
        name = next(catalog.names(catalog.column_owners()[[column]]))
        if status == kernel.LOOSE:
            return Underdetermined(
                f"{place}: the factors and evidence do not determine {name!r}, and no later slice can. "
                "Give it a prior, or observe it.",
                [name],
            )
        return ModelError(
            f"{place}: {name!r} is a mixture over hidden discrete states that the next slice does not carry, "
            "so an exact belief would grow with every step. Observe those states or that variable, or use "
            "unroll(steps) for a short sequence."
        )

    def __repr__(self) -> str:
        return f"<Filter after {self.steps:,} slices, log evidence {self.log_evidence:.6g}>"
