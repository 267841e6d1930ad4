"""Follow a machine's hidden condition from a vibration sensor that fails for a while."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import factorgraphs as fg

HOURS, AHEAD = 200, 40


def machine() -> fg.DynamicGraph:
    model = fg.DynamicGraph()
    condition = model.discrete("condition", ["sound", "worn"])
    load = model.discrete("load", ["light", "heavy"])
    vibration = model.real("vibration")

    model.add_first(fg.Categorical(condition, [1, 0]))
    model.add_first(fg.Categorical(load, [0.5, 0.5]))
    wear = {
        ("sound", "light"): [0.995, 0.005],
        ("sound", "heavy"): [0.96, 0.04],
        ("worn", "light"): [0.02, 0.98],
        ("worn", "heavy"): [0.02, 0.98],
    }
    model.add_step(fg.Categorical(condition, wear, given=[model.previous(condition), load]))
    model.add_step(fg.Categorical(load, [[0.9, 0.1], [0.1, 0.9]], given=model.previous(load)))
    model.add(fg.Normal(vibration, [[1, 2], [2.2, 3.5]], sigma=0.6, given=[condition, load]))
    return model


def main(picture: Path) -> None:
    model = machine()
    graph = model.unroll(HOURS)
    truth = fg.sample(graph, 1, rng=3)
    readings = truth["vibration"][0].copy()
    readings[120:140] = np.nan

    tracker = fg.Filter(model)
    filtered = tracker.update(pd.DataFrame({"vibration": readings}))["condition"]["worn"]
    predicted = tracker.predict(AHEAD)["condition"]["worn"]
    smoothed = fg.infer(graph, {"vibration": readings})["condition"]["worn"]

    figure = Figure(figsize=(8, 4), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    top.plot(readings, ".", color="0.3", markersize=4)
    top.set(ylabel="vibration")
    is_worn = truth["condition"][0] == "worn"
    bottom.fill_between(range(HOURS), is_worn, step="mid", color="0.9", label="truly worn")
    bottom.plot(filtered, label="filtered")
    bottom.plot(smoothed, label="smoothed")
    bottom.plot(range(HOURS, HOURS + AHEAD), predicted, "--", color="C0", label="predicted")
    bottom.set(xlabel="hour", ylabel="probability of wear")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(Path(__file__).parent.parent / "docs" / "pictures" / "dynamic.png")
