"""What a posterior by Gaussian propagation can say later: messages, factors' beliefs, and joints."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Floats, Ints, spans, starts
from factorgraphs.engines.continuous.case import Case
from factorgraphs.engines.continuous.passes import Passes, inverse
from factorgraphs.errors import ModelError, listing
from factorgraphs.model.evidence import Measured
from factorgraphs.model.factors import Factor
from factorgraphs.model.snapshot import Snapshot
from factorgraphs.runtime import limits
from factorgraphs.runtime.budget import Budget


class Kept(NamedTuple):
    """Messages about a state, to the variables that were free."""

    state: Floats
    messages: Floats
    is_free: Flags

    def restore(self, passes: Passes) -> None:
        case = passes.case
        items, sizes = case.snapshot.wiring.scopes.items, case.model.freedoms
        was, now = (
            is_free[items].repeat((sizes * (sizes + 1))[items]) for is_free in (self.is_free, case.is_free)
        )
        passes.net.messages[was[now]] = self.messages[now[was]]


@dataclass
class Beliefs:
    """Forms are [K | h], for exp(h'x - x'Kx/2). On a manifold, x is the step from the mean."""

    snapshot: Snapshot
    observed: Measured
    kept: Kept

    def _passes(self) -> Passes:
        passes = Passes(Case(self.snapshot, self.observed, Budget()))
        self.kept.restore(passes)
        passes.linearise(passes.case.at(self.kept.state)[0])
        return passes

    def _numbers_of(self, factor: Factor) -> tuple[Ints, Ints]:
        """With the variables of each."""
        first = 0
        for group in self.snapshot.groups:
            if group.factor is factor:
                return first + np.arange(len(group.ids)), group.ids
            first += len(group.ids)
        raise ModelError(f"{factor!r} was not in the graph.")

    def _forms(self, passes: Passes, factors: Ints, ids: Ints, axis: int, to_factor: bool) -> Floats:
        """[K | g] about the state, and zeros for a variable that is held."""
        net, is_free, size = passes.net, passes.case.is_free[ids], passes.case.model.freedoms[ids[0, axis]]
        edges = (net.jacobian.scopes.start[factors] + is_free[:, :axis].sum(axis=1))[
            chosen := is_free[:, axis]
        ]
        forms, cells = np.zeros((len(ids), size * (size + 1))), np.arange(size * (size + 1))
        forms[chosen] = net.messages[net.message_start[edges, None] + cells]
        if to_factor:
            forms = passes.beliefs[net.belief_start[ids[:, axis], None] + cells] - forms
        return forms.reshape(-1, size, size + 1)

    def _belief(self, passes: Passes, factors: Ints, ids: Ints) -> Floats:
        jacobian, values, sizes = passes.net.jacobian, passes.net.values, passes.case.model.freedoms[ids[0]]
        height, width = jacobian.heights[factors[0]], sizes.sum()
        limits.require(48.0 * len(ids) * (width + 1) * (width + height), "The beliefs of these factors")
        cells = jacobian.residuals[factors, None, None] + np.arange((1 + width) * height).reshape(-1, height)
        rows = np.roll(values[cells], -1, axis=1)
        rows[:, :-1][passes.case.is_held[passes.case.components(ids.ravel())].reshape(-1, width)] = 0
        forms = rows[:, :-1] @ rows.swapaxes(1, 2)
        for axis, (low, size) in enumerate(zip(starts(sizes), sizes, strict=False)):
            cavities, own = self._forms(passes, factors, ids, axis, True), slice(low, low + size)
            forms[:, own, own] += cavities[..., :-1]
            forms[:, own, -1] += cavities[..., -1]
        return forms

    def _public(self, case: Case, forms: Floats, ids: Ints, factor: Factor) -> Floats:
        centres = np.zeros(len(case.is_held))
        for reals, members in case.model.domains.items():
            if not reals.manifold:
                centres[case.components(members)] = self.kept.state[case.columns(members)]
        components = case.components(ids.ravel()).reshape(forms.shape[:2])
        forms[case.is_held[components]] = 0
        forms[..., -1] = np.matvec(forms[..., :-1], centres[components]) - forms[..., -1]
        return forms.reshape(1, *factor.shape, *forms.shape[1:])

    def message(self, factor: Factor, axis: int, to_factor: bool) -> Floats:
        passes, (factors, ids) = self._passes(), self._numbers_of(factor)
        return self._public(
            passes.case, self._forms(passes, factors, ids, axis, to_factor), ids[:, axis], factor
        )

    def belief(self, factor: Factor) -> Floats:
        passes, (factors, ids) = self._passes(), self._numbers_of(factor)
        return self._public(passes.case, self._belief(passes, factors, ids), ids, factor)

    def joints(self, scopes: Ints) -> Floats:
        """From the belief of a factor that holds the whole scope."""
        passes, count = self._passes(), len(scopes)
        case, sizes = passes.case, passes.case.model.freedoms
        if scopes.shape[1] == 1:
            ids = scopes[:, 0]
            covariances = passes.covariances()[spans(starts(sizes**2)[ids], sizes[ids] ** 2)]
        else:
            covariances = self._covariances(passes, scopes)
        means = case.model.normalised(self.kept.state)[case.columns(scopes.ravel())]
        return np.column_stack(
            [np.ones(count), means.reshape(count, -1), covariances.reshape(count, -1)]
        ).reshape(-1, 1)

    def _covariances(self, passes: Passes, scopes: Ints) -> Floats:
        wiring, case, sizes = self.snapshot.wiring, passes.case, passes.case.model.freedoms
        degrees = np.diff(wiring.touching.start)[scopes]
        near = wiring.touching.take(scopes[np.arange(len(scopes)), degrees.argmin(axis=1)])
        edges = wiring.scopes.owners() * len(sizes) + wiring.scopes.items
        holds = np.isin(near.items[:, None] * len(sizes) + scopes[near.owners()], edges).all(axis=1)
        homes = np.full(len(scopes), -1)
        homes[near.owners()[holds]] = near.items[holds]
        if (homes < 0).any():
            names = listing(map(repr, case.model.catalog.names(scopes[homes.argmin()])))
            raise ModelError(
                f"No factor holds {names}, so belief propagation has no joint. Use the default method."
            )
        out, first = np.empty((len(scopes), *[sizes[scopes[0]].sum()] * 2)), 0
        for _, members in self.snapshot.groups:
            if len(chosen := np.flatnonzero((homes >= first) & (homes < first + len(members)))):
                ids = members[homes[chosen] - first]
                is_held = case.is_held[case.components(ids.ravel())].reshape(len(ids), -1)
                whole = inverse(self._belief(passes, homes[chosen], ids)[..., :-1], is_held)
                axes = (scopes[chosen, :, None] == ids[:, None]).argmax(axis=2).ravel()
                at = spans(starts(sizes[ids[0]])[axes], sizes[ids[0]][axes]).reshape(len(ids), -1)
                out[chosen] = whole[np.arange(len(ids))[:, None, None], at[:, :, None], at[:, None]]
            first += len(members)
        return out
