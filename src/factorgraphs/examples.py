"""Small models to try things on. The command reads them as `example:NAME`."""

from collections.abc import Callable

from factorgraphs.model.categorical import Categorical
from factorgraphs.model.graph import FactorGraph


def asia() -> FactorGraph:
    """The chest clinic of Lauritzen and Spiegelhalter (1988), J. Royal Statistical Society B 50(2)."""
    graph = FactorGraph()
    names = ("asia", "tub", "smoke", "lung", "bronc", "either", "xray", "dysp")
    asia, tub, smoke, lung, bronc, either, xray, dysp = (
        graph.discrete(name, ["yes", "no"]) for name in names
    )
    graph.add(Categorical(asia, [0.01, 0.99]))
    graph.add(Categorical(tub, {"yes": [0.05, 0.95], "no": [0.01, 0.99]}, given=asia))
    graph.add(Categorical(smoke, [0.5, 0.5]))
    graph.add(Categorical(lung, {"yes": [0.1, 0.9], "no": [0.01, 0.99]}, given=smoke))
    graph.add(Categorical(bronc, {"yes": [0.6, 0.4], "no": [0.3, 0.7]}, given=smoke))
    graph.add(Categorical(either, lambda *causes: [1, 0] if "yes" in causes else [0, 1], given=[lung, tub]))
    graph.add(Categorical(xray, {"yes": [0.98, 0.02], "no": [0.05, 0.95]}, given=either))
    graph.add(Categorical(dysp, [[[0.9, 0.1], [0.8, 0.2]], [[0.7, 0.3], [0.1, 0.9]]], given=[bronc, either]))
    return graph


EXAMPLES: dict[str, Callable[[], FactorGraph]] = {"asia": asia}
