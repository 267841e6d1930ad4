import numpy as np

import factorgraphs as fg
from tests import shared


def doubtful_closures(name, false, spread, seed=1):
    """A public pose graph with some false closures added, and a switch on every closure."""
    graph, rng = fg.read(shared.find(f"slam/{name}.g2o"), loop_loss=fg.Huber()), np.random.default_rng(seed)
    (closures,) = (factor for factor in graph.factors if getattr(factor, "loss", None))
    graph.remove(closures)
    x, count = graph["poses"], closures.shape[0]
    made_up = rng.permutation(len(x))[: 2 * false].reshape(2, -1)
    ends = [x[np.append(end.positions, more)] for end, more in zip(closures.scope, made_up, strict=True)]
    measured = np.r_[
        closures.data[0].values, np.c_[rng.normal(0, spread, (false, 2)), rng.uniform(-3, 3, false)]
    ]
    variances = np.broadcast_to(closures.noise.variances, (count, 3))
    variances = np.r_[variances, variances[:false]]
    valid = graph.discrete("valid", ["no", "yes"], shape=count + false)
    graph.add(fg.Categorical(valid, [0.1, 0.9]))
    graph.add(fg.Choice(valid, {"yes": fg.Between(*ends, measured, variance=variances), "no": None}))
    return graph, np.arange(count + false) >= count


def switching_chain(steps, rng, stay=0.85, blur=0.5):
    """A level that drifts in two modes, with its readings."""
    graph = fg.FactorGraph()
    mode = graph.discrete("mode", 2, shape=steps)
    x, y = graph.real("x", shape=steps + 1), graph.real("y", shape=steps + 1)
    slopes, drifts, pushes = np.array([[1, 0.5], [0, 1], [0.3, 1]])
    graph.add(fg.Categorical(mode[0], [0.5, 0.5]))
    graph.add(fg.Categorical(mode[1:], [[stay, 1 - stay], [1 - stay, stay]], given=mode[:-1]))
    graph.add(fg.Normal(x[0], sigma=1))
    graph.add(fg.Normal(x[1:], lambda m: slopes[m] * x[:-1] + drifts[m], sigma=pushes, given=mode))
    graph.add(fg.Normal(y, x, sigma=blur))
    levels = [rng.normal()]
    for m in (rng.random(steps) > stay).cumsum() % 2:
        levels.append(rng.normal(slopes[m] * levels[-1] + drifts[m], pushes[m]))
    return graph, {"y": rng.normal(levels, blur)}


def deviations(found, exact, name):
    """Errors, in standard errors."""
    ours, theirs = (
        getattr(each[name], "mean" if each[name].variable.is_real else "probs") for each in (found, exact)
    )
    return np.ravel((ours - theirs) / (found[name].standard_error + 1e-9))
