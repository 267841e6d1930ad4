"""A boat is located by ranges to three buoys, in a window of ten steps. One range in twenty is an echo."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import factorgraphs as fg

STEPS, BUOYS = 200, np.array([[0.0, 0.0], [100.0, 0.0], [50.0, 80.0]])


@fg.residual
def buoy_range(place, buoy, measured):
    return np.hypot(place[0] - buoy[..., 0], place[1] - buoy[..., 1]) - measured


def main(picture: Path) -> None:
    rng, angles = np.random.default_rng(0), np.linspace(0, 6, STEPS)
    truth = np.stack([50 + 35 * np.sin(angles), 30 + 18 * np.sin(2 * angles)], axis=1)
    ranges = np.linalg.norm(truth[:, None] - BUOYS, axis=2) + rng.normal(0, 2, (STEPS, 3))
    ranges += 30 * (rng.random((STEPS, 3)) < 0.05)

    smoother, newest, settled = fg.Smoother(lag=10), [], {}
    x = smoother.real("x", 2, shape=STEPS)
    smoother.add(fg.Prior(x[0], truth[0], sigma=5))
    for k in range(STEPS):
        if k:
            smoother.add(fg.Between(x[k - 1], x[k], rng.normal(truth[k] - truth[k - 1], 0.7), sigma=0.7))
        smoother.add(buoy_range(x[k], BUOYS, ranges[k], sigma=2, loss=fg.Cauchy(2)))
        settled |= smoother.update().departed
        newest.append(smoother.estimate(x[k]))

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(*truth.T, color="0.8", linewidth=5, label="truth")
    for label, points in (("newest", np.array(newest)), ("on leaving", np.array(list(settled.values())))):
        error = np.linalg.norm(points - truth[: len(points)], axis=1).mean()
        axes.plot(*points.T, linewidth=1, label=f"{label}: mean error {error:.2f} m")
    axes.set(aspect="equal")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(Path(__file__).parent.parent / "docs" / "pictures" / "window.png")
