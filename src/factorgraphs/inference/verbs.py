"""The verbs. Each is a plan and one query; a graph keeps its analysis until it is edited."""

from typing import Any

from factorgraphs.inference.plan import OnImpossible, Plan
from factorgraphs.model.assignments import Samples, Solution
from factorgraphs.model.graph import FactorGraph
from factorgraphs.model.methods import Method
from factorgraphs.model.numeric import Seed
from factorgraphs.model.posterior import Posterior
from factorgraphs.model.variables import Keys
from factorgraphs.runtime import kernels
from factorgraphs.runtime.threads import Progress


def plan(
    graph: FactorGraph,
    observed: Keys | None = None,
    *,
    targets: Keys | None = None,
    method: Method | str | None = None,
    max_memory: float | str | None = None,
) -> Plan:
    """Analyse a graph for many queries. Print the plan to see its width and memory.

    `observed` names the variables that you expect evidence on; queries may still bring any.
    """
    kernels.expect_more_work()
    return Plan(graph, observed, targets, method, max_memory)


def infer(
    graph: FactorGraph,
    evidence: Any = None,
    *,
    targets: Keys | None = None,
    method: Method | str | None = None,
    max_memory: float | str | None = None,
    start: Posterior | None = None,
    on_impossible: OnImpossible = "raise",
    threads: int | None = None,
    progress: Progress = None,
) -> Posterior:
    """The marginals of `targets` (default: every variable), and the log of the evidence's weight.

    `evidence` is a dict from variables or names to states or `Likelihood`s, or a pandas or polars frame with
    a case in each row and nulls for what is unobserved. With `on_impossible="flag"`, a frame's impossible
    rows give NaN instead of `ImpossibleEvidence`. `TooLarge` is raised before `max_memory` would be passed;
    by default that is half of what the process may use.

    The answer is exact unless `method` says otherwise. Belief propagation can `start` from a posterior.
    """
    return Plan(graph, None, targets, method, max_memory).infer(
        evidence, start=start, on_impossible=on_impossible, threads=threads, progress=progress
    )


def most_probable(
    graph: FactorGraph,
    evidence: Any = None,
    *,
    over: Keys | None = None,
    method: Method | str | None = None,
    max_memory: float | str | None = None,
    on_impossible: OnImpossible = "raise",
    threads: int | None = None,
    progress: Progress = None,
) -> Solution:
    """The most probable joint assignment; with `over`, that of those variables, the rest summed out.

    Among ties, one whole optimum is returned. The other options are those of `infer`.
    """
    return Plan(graph, None, None, method, max_memory).most_probable(
        evidence, over=over, on_impossible=on_impossible, threads=threads, progress=progress
    )


def k_best(
    graph: FactorGraph,
    k: int,
    evidence: Any = None,
    *,
    over: Keys | None = None,
    method: Method | str | None = None,
    max_memory: float | str | None = None,
    progress: Progress = None,
) -> list[Solution]:
    """The `k` most probable assignments, best first; fewer if fewer are possible."""
    return Plan(graph, None, None, method, max_memory).k_best(k, evidence, over=over, progress=progress)


def sample(
    graph: FactorGraph,
    n: int,
    evidence: Any = None,
    *,
    method: Method | str | None = None,
    rng: Seed = None,
    max_memory: float | str | None = None,
    on_impossible: OnImpossible = "raise",
    threads: int | None = None,
    progress: Progress = None,
) -> Samples:
    """`n` draws from the posterior, by default independent and exact. `rng` is a seed or a generator."""
    return Plan(graph, None, None, method, max_memory).sample(
        n, evidence, rng=rng, on_impossible=on_impossible, threads=threads, progress=progress
    )
