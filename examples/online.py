"""A robot drives twice round a block. The smoother bends the whole path when it first closes the loop."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import factorgraphs as fg
from factorgraphs.drawing.ellipses import outlines

LAP, SIGMA = 60, [0.03, 0.03, 0.02]


def draw(axes, smoother, poses, title) -> None:
    points, covariances = smoother.estimate(poses), smoother.covariance(poses)
    axes.plot(*points[:, :2].T, ".-", markersize=3, linewidth=1)
    for point, outline in zip(points[::4], outlines(covariances[::4, :2, :2], np.eye(2)), strict=True):
        axes.plot(*(fg.SE2(point) @ outline).T, color="C1", linewidth=0.8)
    axes.set(title=title, aspect="equal")


def main(picture: Path) -> None:
    rng, smoother = np.random.default_rng(4), fg.Smoother()
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = iter(figure.subplots(1, 3, sharex=True, sharey=True))
    titles = {LAP - 1: "before the loop closes", LAP: "one update later", 2 * LAP - 1: "after two laps"}

    poses = [smoother.variable("x0", fg.SE2)]
    smoother.add(fg.Prior(poses[0], [0, 0, 0], sigma=0))
    for k in range(1, 2 * LAP):
        poses.append(smoother.variable(f"x{k}", fg.SE2))
        motion = [1, 0, np.pi / 2 * (k % (LAP // 4) == 0)]
        smoother.add(fg.Between(poses[k - 1], poses[k], rng.normal(motion, SIGMA), sigma=SIGMA))
        if k >= LAP and k % 5 == 0:
            seen = rng.normal(0, SIGMA)
            smoother.add(fg.Between(poses[k - LAP], poses[k], seen, sigma=SIGMA, loss=fg.Huber(3)))
        smoother.update()
        if k in titles:
            draw(next(panels), smoother, poses, titles[k])
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(Path(__file__).parent.parent / "docs" / "pictures" / "online.png")
