"""Four sensors know their ranges to two beacons and to each other, which fixes them only up to a mirror."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import factorgraphs as fg

BEACONS = np.array([[0.0, 0.0], [10.0, 0.0]])
TRUTH = np.array([[1.5, 3.0], [4.5, 2.0], [6.0, 4.5], [9.0, 2.5]])


@fg.residual
def beacon_range(place, beacon, measured):
    return np.hypot(place[0] - beacon[0], place[1] - beacon[1]) - measured


def main(picture: Path) -> None:
    rng, graph = np.random.default_rng(0), fg.FactorGraph()
    x = graph.real("x", 2, shape=len(TRUTH))
    for beacon in BEACONS:
        ranges = rng.normal(np.linalg.norm(TRUTH - beacon, axis=1), 0.15)
        graph.add(beacon_range(x, beacon[None], ranges, sigma=0.15))
    i, j = np.triu_indices(len(TRUTH), 1)
    graph.add(fg.Range(x[i], x[j], rng.normal(np.linalg.norm(TRUTH[i] - TRUTH[j], axis=1), 0.15), sigma=0.15))
    graph.add(fg.Prior(x[0], [2, 2], sigma=4))
    draws = fg.sample(graph, 1500, method=fg.ParticleBeliefPropagation())[x]
    single = fg.infer(graph, method=fg.Laplace())[x].mean

    figure = Figure(figsize=(6, 5), layout="constrained")
    axes, is_north = figure.subplots(), draws[:, 0, 1] > 0
    for name, side in (("north", is_north), ("south", ~is_north)):
        axes.plot(*draws[side].reshape(-1, 2).T, ".", markersize=2, label=f"{name}: {side.mean():.0%}")
    axes.plot(*single.T, "k+", label="Laplace")
    axes.plot(*BEACONS.T, "k^", label="beacons")
    axes.set(aspect="equal")
    figure.legend(loc="outside lower center", ncols=4, frameon=False, numpoints=1, markerscale=1.5)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(Path(__file__).parent.parent / "docs" / "pictures" / "beacons.png")
