"""Decide how to answer one question for the evidence at hand.

A general program takes evidence on any variable as a likelihood, and is reused while that is cheaper than
planning anew. Otherwise the problem is reduced by the evidence and gets an order of its own. The choice
depends on the graph, the question and the evidence alone, so equal calls give equal answers.

Costs are counted in table entries.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Ints, Ragged, chain, singletons, starts, table_sizes
from factorgraphs.engines.discrete.analysis import Analysis
from factorgraphs.engines.discrete.program import Program, Terms, build_program
from factorgraphs.engines.discrete.reduction import Domains, Zeros, full_domains, prune, reduce
from factorgraphs.engines.discrete.tables import Tables
from factorgraphs.model.evidence import NO_SOFT, Evidence
from factorgraphs.runtime import limits
from factorgraphs.structure.search import Search, find_tree

NO_IDS = np.empty(0, np.int64)
NO_QUERIES = singletons(NO_IDS)
NO_EVIDENCE = Evidence(NO_IDS, np.empty((0, 1), np.int32))

_EFFORT = 0.02
"""Fruitless search steps for each entry of predicted work: about a tenth of the time."""


class Question(NamedTuple):
    queries: Ragged = NO_QUERIES
    """The scopes whose marginals are wanted."""
    maximised: Flags | None = None
    traced: bool = False
    """Whether states will be chosen bucket by bucket afterwards."""

    @property
    def key(self) -> Hashable:
        maximised = None if self.maximised is None else self.maximised.tobytes()
        return self.queries.start.tobytes(), self.queries.items.tobytes(), maximised, self.traced


@dataclass(slots=True)
class Schedule:
    analysis: Analysis
    program: Program
    _tables: Tables
    _log_scales: dict[bool, float] = field(default_factory=dict)

    def log_scale(self, logs: bool) -> float:
        """What was divided out of the tables that it uses, in their linear form or in their logs."""
        if logs not in self._log_scales:
            self._log_scales[logs] = float(self._tables.log_scales(logs)[self.analysis.reduced.active].sum())
        return self._log_scales[logs]


class Planner:
    def __init__(
        self, tables: Tables, question: Question, search: Search, merge: bool, observed: Ints, inputs: Ragged
    ) -> None:
        self.tables, self.question, self._observed = tables, question, observed
        count = len(tables.cardinalities)
        self._maximised = np.zeros(count, bool) if question.maximised is None else question.maximised
        self._search = search if question.maximised is None else search.with_last(question.maximised)
        self._merge = merge
        self._needed = self._maximised.copy()
        self._needed[question.queries.items] = True
        self._needed[inputs.items] = True
        self._inputs, queries = inputs, question.queries
        are_marginals = 0 < len(queries.items) == len(queries.start) - 1
        self._joints = inputs if are_marginals else chain(inputs, queries)
        self._may_split = are_marginals and search.is_free and bool((tables.wiring.child >= 0).any())

        sizes = table_sizes(queries, tables.cardinalities)
        limits.require(16 * sizes.sum(), "The answer")
        self.answer_start = starts(sizes.astype(np.int64))
        input_sizes = table_sizes(inputs, tables.cardinalities).astype(np.int64)
        likelihood_start = starts(np.concatenate([tables.cardinalities, input_sizes]))
        answers = likelihood_start[-1] + self.answer_start
        self._every_likelihood = np.ones(len(likelihood_start) - 1, bool)
        self._terms = Terms(
            chain(tables.wiring.scopes, singletons(np.arange(count)), inputs, queries),
            np.concatenate([tables.offset, likelihood_start[:-1], answers]),
            tables.low,
            likelihood_start,
            int(answers[-1]),
        )
        self._size = count + len(tables.wiring.scopes.items) + len(inputs.items)
        self._general_schedules: dict[int, Schedule] = {}

    @cached_property
    def planning_cost(self) -> float:
        """The time to plan for one case, in table entries."""
        return 90_000 + 100 * self._size

    @cached_property
    def _possible_states(self) -> Domains:
        everything = full_domains(self.tables.cardinalities, self.tables.state_start)
        return self._prune(everything, NO_EVIDENCE, check_all=True) or everything

    def _prune(self, domains: Domains, case: Evidence, check_all: bool = False) -> Domains | None:
        tables = self.tables
        zeros = Zeros(tables.values, tables.offset, tables.has_zero)
        return prune(tables.wiring, zeros, domains, case, check_all)

    def _analyse(
        self, domains: Domains, needed: Flags, hints: list[Ints], least_tries: int, effort: float
    ) -> Analysis:
        reduced = reduce(self.tables.wiring, domains, needed, self._joints)
        tree = find_tree(
            reduced.links, reduced.domains.sizes, self._search, hints, least_tries=least_tries, effort=effort
        )
        return Analysis(reduced, tree, self._terms.messages_from)

    def _analyse_for_reuse(self, domains: Domains, needed: Flags) -> Analysis:
        hints = self.tables.slice_orders if self._search.is_free else []
        return self._analyse(domains, needed, hints, 2, 2 * _EFFORT)

    def _needing(self, variables: Ints) -> Flags:
        needed = self._needed.copy()
        needed[variables[variables < len(needed)]] = True  # Higher numbers are inputs.
        return needed

    @cached_property
    def general(self) -> Analysis:
        """For evidence on any variables."""
        return self._analyse_for_reuse(self._possible_states, np.ones_like(self._needed))

    @cached_property
    def expected(self) -> Analysis:
        """For hard evidence on the variables that the plan was told of, whatever their values."""
        needed = self._needing(self._observed)
        if not len(self._observed) and needed.all():
            return self.general
        sizes = self._possible_states.sizes.copy()
        sizes[self._observed] = 1
        return self._analyse_for_reuse(self._possible_states._replace(sizes=sizes), needed)

    def for_columns(self, variables: Ints) -> Analysis:
        """For evidence on any of these variables."""
        needed = self._needing(variables)
        if needed.all() or self.general.work <= self.planning_cost / 20:
            return self.general
        return self._analyse(self._possible_states, needed, [self.general.tree.order], 1, _EFFORT)

    def schedule_lanes(self, analysis: Analysis, lanes: int) -> Schedule:
        if analysis is not self.general:
            return self._schedule(analysis, self._every_likelihood, None, lanes)
        if lanes not in self._general_schedules:
            self._general_schedules[lanes] = self._schedule(analysis, self._every_likelihood, None, lanes)
        return self._general_schedules[lanes]

    def schedule_case(self, case: Evidence, max_memory: float | None) -> list[Schedule]:
        """Programs that between them answer every query. None at all if the evidence is impossible."""
        general = self.general
        if general.work <= self.planning_cost and general.fits(max_memory):
            return [self.schedule_lanes(general, 1)]
        parts = self.analyse_case(case, max_memory)
        for part in parts:
            if not part.fits(max_memory):
                raise part.too_large(max_memory)
        soft = ~self._every_likelihood
        soft[(case.soft or NO_SOFT).variables] = True
        unanswered = np.ones(len(self.answer_start) - 1, bool)
        schedules = []
        for part in parts:
            asked = unanswered.copy()
            if len(parts) > 1:
                dropped = np.zeros_like(soft)
                dropped[self.tables.wiring.child[part.reduced.barren]] = True
                unanswered &= dropped[self.question.queries.items]
                asked &= ~unanswered
            schedules.append(self._schedule(part, soft, asked, 1))
        return schedules

    def analyse_case(self, case: Evidence, max_memory: float | None) -> list[Analysis]:
        domains = self._prune(self._possible_states, case)
        if domains is None:
            return []
        hints = [self.general.tree.order] + ([self.expected.tree.order] if len(self._observed) else [])
        needed = self._needing(case.touched())
        is_general = needed.all() and np.array_equal(domains.sizes, self._possible_states.sizes)
        parts = [self.general if is_general else self._analyse(domains, needed, hints, 0, 0)]
        if self._may_split and (parts[0].work > 8 * self.planning_cost or not parts[0].fits(max_memory)):
            parts = self._split_by_sinks(domains, case, parts[0], max_memory)
        return [part if part is self.general else self._improve(part, max_memory) for part in parts]

    def _improve(self, analysis: Analysis, max_memory: float | None) -> Analysis:
        least_tries = 0 if analysis.fits(max_memory) else 3
        if not least_tries and analysis.work * _EFFORT < 8 * self._size:
            return analysis
        reduced = analysis.reduced
        tree = find_tree(
            reduced.links,
            reduced.domains.sizes,
            self._search,
            [analysis.tree.order],
            least_tries=least_tries,
            effort=_EFFORT,
        )
        return Analysis(reduced, tree, analysis.fixed_entries)

    def _split_by_sinks(
        self, domains: Domains, case: Evidence, whole: Analysis, max_memory: float | None
    ) -> list[Analysis]:
        """Answer groups of targets apart, where the ancestors of each group make a much narrower graph.

        A sink is a target that no other target or observation descends from.
        """
        wiring = self.tables.wiring
        evidence = np.isin(np.arange(len(self._needed)), np.append(case.touched(), self._inputs.items))
        core = self._analyse(domains, evidence, [whole.tree.order], 0, 0)
        degree = np.bincount(wiring.scopes.items[whole.reduced.active.repeat(np.diff(wiring.scopes.start))])
        barren = wiring.child[core.reduced.barren[whole.reduced.active[core.reduced.barren]]]
        sinks = np.sort(barren[degree[barren] == 1])
        least_cost = 2 * (core.work + self.planning_cost)

        def cost(parts: list[Analysis]) -> float:
            return sum(p.work + self.planning_cost if p.fits(max_memory) else np.inf for p in parts)

        def cheapest(sinks: Ints, together: Analysis) -> list[Analysis]:
            if len(sinks) < 2 or cost([together]) < 2 * least_cost:
                return [together]
            parts: list[Analysis] = []
            for half in np.array_split(sinks, 2):
                needed = evidence.copy()
                needed[half] = True
                parts += cheapest(half, self._analyse(domains, needed, [together.tree.order], 0, _EFFORT / 3))
                if cost(parts) >= 0.8 * cost([together]):
                    return [together]
            return parts

        return cheapest(sinks, whole)

    def _schedule(self, analysis: Analysis, likelihoods: Flags, asked: Flags | None, lanes: int) -> Schedule:
        reduced = analysis.reduced
        if asked is None:
            asked = np.ones(len(self.answer_start) - 1, bool)
        active = np.concatenate([reduced.active & self.tables.has_variables, likelihoods, asked])
        program = build_program(
            self._terms,
            active,
            reduced.domains,
            analysis.tree,
            self._maximised,
            self._merge,
            self.question.traced,
            lanes,
        )
        return Schedule(analysis, program, self.tables)
