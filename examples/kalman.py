"""Track a vehicle through a tunnel, after learning how noisy its position sensor is."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from factorgraphs.apps import kalman

STEPS, TUNNEL = 120, slice(55, 80)
MOTION = {"transition": [[1, 1], [0, 0.95]], "observation": [1, 0]}  # Position and speed.


def main(picture: Path) -> None:
    world = kalman.StateSpace(**MOTION, process_cov=[0, 0.05], observation_cov=4, initial_cov=[1, 0.5])
    states, readings = world.sample(STEPS, rng=1)
    readings[TUNNEL] = np.nan

    guess = kalman.StateSpace(**MOTION, process_cov=[0, 1], observation_cov=1)  # No prior on the start.
    model = guess.fit(readings, fixed=MOTION)

    figure, steps = Figure(figsize=(9, 3.4), layout="constrained"), np.arange(STEPS)
    for axes, verb in zip(figure.subplots(1, 2, sharey=True), (model.filter, model.smooth), strict=True):
        found = verb(readings)
        position, margin = found.mean[:, 0], 2 * found.sigma[:, 0]
        axes.fill_between(steps, position - margin, position + margin, alpha=0.25, lw=0, label="two sigma")
        axes.plot(steps, position, label="estimate")
        axes.plot(steps, states[:, 0], "k--", lw=1, label="truth")
        axes.plot(steps, readings, ".", color="tab:orange", ms=3, label="readings")
        axes.set(title=verb.__name__, xlabel="step")
    figure.axes[0].set_ylabel("position")
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=85)


if __name__ == "__main__":
    main(Path("kalman.png"))
