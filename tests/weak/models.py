"""Switching chains, and measures of a posterior's distance from another."""

import numpy as np

import factorgraphs as fg


def random_chain(rng, steps=12, modes=2, dim=2, sensors=1):
    """The parameters of a switching chain, each with a leading axis of modes, and readings drawn from it."""

    def covs(size):
        roots = rng.normal(size=(modes, size, size + 2))
        return roots @ roots.swapaxes(1, 2) / (size + 2)

    moves = rng.normal(size=(modes, dim, dim))
    moves *= (rng.uniform(0.5, 1, modes) / abs(np.linalg.eigvals(moves)).max(axis=1))[:, None, None]
    model = {
        "initial": rng.dirichlet(np.full(modes, 3)),
        "switch": 0.5 * np.eye(modes) + 0.5 * rng.dirichlet(np.ones(modes), modes),
        "moves": moves,
        "drifts": rng.normal(size=(modes, dim)),
        "pushes": covs(dim),
        "reads": rng.normal(size=(modes, sensors, dim)),
        "blurs": covs(sensors),
    }
    return model, fg.sample(chain(model, steps), 1, rng=rng)["y"][0]


def chain(model, steps, offset=0.0):
    """`offset` moves every state and reading."""
    (modes, sensors, dim), graph = model["reads"].shape, fg.FactorGraph()
    s = graph.discrete("s", modes, shape=steps)
    x, y = graph.real("x", dim=dim, shape=steps), graph.real("y", dim=sensors, shape=steps)
    graph.add(fg.Categorical(s[0], model["initial"]))
    graph.add(fg.Categorical(s[1:], model["switch"], given=s[:-1]))
    graph.add(fg.Normal(x[0], offset, sigma=1))
    moved = lambda m: model["moves"][m] @ (x[:-1] - offset) + model["drifts"][m] + offset  # noqa: E731
    graph.add(fg.Normal(x[1:], moved, cov=model["pushes"], given=s[1:]))
    graph.add(fg.Normal(y, lambda m: model["reads"][m] @ (x - offset) + offset, cov=model["blurs"], given=s))
    return graph
