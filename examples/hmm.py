"""Learn three regimes of a noisy signal from the signal alone, and say when each was in force."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from factorgraphs.apps import hmm

COLOURS = np.array(["#3b75af", "#9a9a9a", "#d1603d"])


def main(picture: Path) -> None:
    transition = [[0.97, 0.03, 0], [0.015, 0.97, 0.015], [0, 0.04, 0.96]]
    truth = hmm.HMM([0, 1, 0], transition, hmm.Gaussian([-1.2, 0, 1.5], sigma=[0.6, 0.5, 1.1]))
    states, signal = truth.sample(3000, rng=4)
    signal[250:280] = np.nan

    model = hmm.HMM.from_data(signal, 3, "gaussian").fit(signal)
    order = np.argsort(model.emission.mean)  # A fit may number the states in any way.
    path = np.argsort(order)[model.viterbi(signal).states]

    shown = np.arange(600)
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    top, *rest = figure.subplots(4, sharex=True, height_ratios=[4, 1.3, 1.3, 0.5])
    top.scatter(shown, signal[shown], s=6, c=COLOURS[states[shown]])
    top.set(ylabel="signal", xlim=(0, len(shown) - 1))
    top.set_title(
        f"Coloured by the true regime. Viterbi is right at {np.mean(path == states):.0%} of the steps"
    )
    beliefs = model.filter(signal).probs[:, order], model.smooth(signal).probs[:, order], np.eye(3)[path]
    for axes, name, probs in zip(rest, ("filter", "smooth", "viterbi"), beliefs, strict=True):
        axes.stackplot(shown, probs[shown].T, colors=COLOURS, step="mid", linewidth=0)
        axes.set(ylim=(0, 1), yticks=[])
        axes.set_ylabel(name, rotation=0, ha="right", va="center")
    rest[-1].set_xlabel("step")
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(Path("hmm.png"))
