"""Follow a wheeled robot by the range and bearing of one beacon, which is hidden for part of the way."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from factorgraphs.apps import kalman

BEACON, STEPS = np.array([0.0, 6.0]), 110
MOTION_SIGMA, SENSOR_SIGMA = np.array([0.03, 0.03, 0.03]), np.array([0.15, 0.03])


def drive(pose, control):
    (x, y, heading), (speed, turn) = pose, control
    return x + speed * np.cos(heading), y + speed * np.sin(heading), heading + turn


def sight(pose):
    east, north = BEACON - pose[:2]
    return np.hypot(east, north), np.arctan2(north, east) - pose[2]


def main(picture: Path) -> None:
    rng = np.random.default_rng(4)
    controls = np.c_[np.full(STEPS, 0.3), 0.055 + 0.08 * np.sin(np.arange(STEPS) / 6)]
    truth = np.zeros((STEPS, 3))
    for t in range(1, STEPS):
        truth[t] = drive(truth[t - 1], controls[t - 1]) + rng.normal(0, MOTION_SIGMA)
    readings = rng.normal([sight(pose) for pose in truth], SENSOR_SIGMA)
    readings[45:75] = np.nan

    model = kalman.Nonlinear(
        transition=drive,
        observation=sight,
        process_cov=MOTION_SIGMA**2,
        observation_cov=SENSOR_SIGMA**2,
        initial_mean=[0, 0, 0],
        initial_cov=1e-3,
        state_angles=[2],
        observation_angles=[1],
    )
    paths = {
        "controls alone": model.filter(readings * np.nan, controls=controls, method="extended"),
        "particle filter": model.filter(readings, controls=controls, method=kalman.Particles(5000), rng=0),
        "unscented smoother": model.smooth(readings, controls=controls),
    }

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*truth[:, :2].T, color="0.8", linewidth=5, label="truth")
    axes.plot(*truth[45:75, :2].T, color="0.55", linewidth=5, label="beacon hidden")
    for (label, path), style in zip(paths.items(), (":", "-", "-"), strict=True):
        axes.plot(*path.mean[:, :2].T, style, label=label)
    axes.plot(*BEACON, "k*", markersize=12, label="beacon")
    axes.set(aspect="equal", xlabel="metres east", ylabel="metres north")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(Path(__file__).parent.parent / "docs" / "pictures" / "nonlinear-filters.png")
