"""Follow a target that cruises and manoeuvres, and say when it did which."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from factorgraphs.apps import kalman, switching

BLUE, ORANGE = "#3b75af", "#d1603d"


def main(picture: Path) -> None:
    def mode(push: float) -> kalman.StateSpace:
        return kalman.StateSpace(
            transition=np.kron([[1, 1], [0, 0.98]], np.eye(2)),  # x, y and their speeds
            process_cov=[0, 0, push**2, push**2],
            observation=np.eye(2, 4),
            observation_cov=1,
            initial_mean=[0, 0, 1, 0],
            initial_cov=[1, 1, 0.1, 0.1],
        )

    model = switching.SwitchingModel([1, 0], [[0.97, 0.03], [0.1, 0.9]], [mode(0.05), mode(0.6)])
    modes, states, readings = model.sample(150, rng=3)
    readings[60:68] = np.nan
    filtered, smoothed = model.filter(readings), model.smooth(readings)

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplot_mosaic([["map", "modes"], ["map", "errors"]], width_ratios=[1, 1.4])
    axes["map"].plot(*readings.T, ".", color="0.6", markersize=3, label="readings")
    axes["map"].plot(*states[:, :2].T, color="black", linewidth=0.8, label="truth")
    for name, found, colour in (("IMM filter", filtered, ORANGE), ("EP smoother", smoothed, BLUE)):
        errors = np.hypot(*(found.mean - states)[:, :2].T)
        axes["map"].plot(*found.mean[:, :2].T, color=colour, linewidth=1)
        axes["modes"].plot(found.probs[:, 1], color=colour)
        axes["errors"].plot(errors, color=colour, label=f"{name}, mean {errors.mean():.2f}")
    axes["map"].set_aspect("equal", "datalim")
    axes["modes"].fill_between(range(len(modes)), modes, color="0.88", step="mid")
    axes["modes"].set(ylabel="P(manoeuvre)", title="Shaded where the target did manoeuvre")
    axes["errors"].set(xlabel="step", ylabel="position error")
    for name in ("map", "errors"):
        axes[name].legend(frameon=False)
    figure.savefig(picture, dpi=80)


if __name__ == "__main__":
    main(Path("switching.png"))
