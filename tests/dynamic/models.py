"""Dynamic graphs with evidence for them, and the general engine's answer on the unrolled graph."""

import numpy as np

import factorgraphs as fg


def rows(rng, *shape):
    return rng.dirichlet(np.ones(shape[-1]), shape[:-1])


def spread(rng, size):
    root = rng.normal(size=(size, size))
    return root @ root.T + 0.1 * np.eye(size)


def gaps(rng, values, share=0.3):
    return np.where(rng.random(np.shape(values)) < share, np.nan, values)[()]


def umbrella(stay=0.7):
    model = fg.DynamicGraph()
    rain, seen = model.discrete("rain", ["no", "yes"]), model.discrete("umbrella", ["no", "yes"])
    model.add_first(fg.Categorical(rain, [0.5, 0.5]))
    model.add_step(fg.Categorical(rain, [[stay, 1 - stay], [1 - stay, stay]], given=model.previous(rain)))
    model.add(fg.Categorical(seen, [[0.8, 0.2], [0.1, 0.9]], given=rain))
    return model


def coupled(rng):
    model = fg.DynamicGraph()
    a, b, c, y = (model.discrete(name, n) for name, n in zip("abcy", (2, 3, 2, 4), strict=True))
    model.discrete("idle", 3)
    model.add_first(fg.Table([a, b], rng.random((2, 3))))
    model.add_step(fg.Categorical(a, rows(rng, 2, 3, 2), given=[model.previous(a), model.previous(b)]))
    model.add_step(fg.Categorical(b, rows(rng, 3, 2, 3), given=[model.previous(b), a]))
    model.add(fg.Categorical(c, [[1, 0], [0.5, 0.5], [0, 1]], given=b))
    model.add(fg.Categorical(y, rows(rng, 2, 2, 4), given=[a, c]))
    return model, lambda: {"y": gaps(rng, rng.integers(4)), "b": fg.Likelihood(rng.random(3))}


def wide(rng):
    """Enough states for the matrix kernel, hard zeros, and a table whose axes are the other way round."""
    model = fg.DynamicGraph()
    x, y = model.discrete("x", 7), model.discrete("y", 3)
    model.add_step(fg.Table([x, model.previous(x)], np.triu(rng.random((7, 7)), -1)))
    model.add(fg.Table([y, x], rng.random((3, 7))))
    return model, lambda: {"y": gaps(rng, rng.integers(3))}


def factorial(rng):
    """A hidden Markov model in the joint state, with every kind of leaf and of evidence."""
    model = fg.DynamicGraph()
    a, b, y = model.discrete("a", 3), model.discrete("b", 2, 2), model.discrete("y", 4, 2)
    z, w, noise = model.real("z", shape=2), model.real("w", 2), model.real("noise")
    model.add_step(fg.Table([model.previous(b[1]), a, model.previous(a)], rng.random((2, 3, 3))))
    model.add_step(fg.Categorical(b, rows(rng, 2, 2, 3, 2), given=[model.previous(b), a]))
    model.add(fg.Table([y, b, a], rng.random((2, 4, 2, 3))))
    model.add(fg.Normal(z, rng.normal(size=(2, 2)), sigma=1.5, given=b))
    model.add(fg.Normal(w, rng.normal(size=(3, 2)), cov=spread(rng, 2), given=a))
    model.add(fg.Normal(noise, 1, sigma=2))
    return model, lambda: {
        "y": gaps(rng, rng.integers(4, size=2)),
        "z": gaps(rng, rng.normal(size=2)),
        "w": gaps(rng, rng.normal(size=2)),
        "a": fg.Likelihood(rng.random(3)),
        "b[0]": gaps(rng, rng.integers(2), 0.8),
    }


def arrays(rng):
    model = fg.DynamicGraph()
    x, y, alarm = model.discrete("x", 2, 4), model.discrete("y", 3, 4), model.discrete("alarm", 2)
    model.add_step(fg.Table([model.previous(x), x], rng.random((4, 2, 2))))
    model.add(fg.Potts([x[:2], x[1:3]], [0.5, -1]))
    model.add(fg.Categorical(y, rows(rng, 2, 3), given=x))
    model.add_first(fg.Table(alarm, [1, 2]))
    model.add_step(fg.NoisyOr(alarm, [x[0], model.previous(x[1])], [0.6, 0.3], leak=0.1))
    return model, lambda: {"y": gaps(rng, rng.integers(3, size=4)), "alarm": gaps(rng, rng.integers(2))}


def long_parity(rng):
    model = fg.DynamicGraph()
    bits, state = model.discrete("bits", 2, 10), model.discrete("state", 2)
    model.add(fg.Categorical(bits, rows(rng, 10, 2)))
    model.add_step(fg.Parity([*bits, model.previous(state), state]))
    return model, lambda: {
        "state": fg.Likelihood(rng.random(2)),
        "bits": gaps(rng, rng.integers(2, size=10), 0.1),
    }


def vectors(rng):
    model = fg.DynamicGraph()
    x, y, push = model.real("x", 3), model.real("y", 2), model.real("push")
    model.add_first(fg.Normal(x, rng.normal(size=3), cov=spread(rng, 3)))
    mean = rng.normal(size=(3, 3)) @ model.previous(x) + push * np.array([1.0, 0, 2]) + 1
    model.add_step(fg.Normal(x, mean, cov=spread(rng, 3)))
    model.add(fg.Normal(y, rng.normal(size=(2, 3)) @ x, cov=spread(rng, 2)))
    return model, lambda: {"y": gaps(rng, rng.normal(size=2)), "push": rng.normal()}


def steady(rng):
    """Several variables make up the state and the readings, and gaps are rare."""
    model = fg.DynamicGraph()
    x, y, z, w = model.real("x", shape=2), model.real("y"), model.real("z", 2), model.real("w", shape=2)
    model.add_first(fg.Normal(x, 0, sigma=1))
    model.add_first(fg.Normal(z, 0, sigma=1))
    model.add_step(fg.Normal(x, 0.8 * model.previous(x)[::-1] + 0.1 * model.previous(z)[0], sigma=[1, 2]))
    model.add_step(fg.Normal(z, 0.5 * model.previous(z) + x[1], sigma=[0, 1]))
    model.add(fg.Normal(y, x[0] - z[1], sigma=1))
    model.add(fg.Normal(w, x + 0.5 * y + 2, sigma=[0.5, 3]))
    return model, lambda: {"y": gaps(rng, rng.normal(), 0.01), "w": gaps(rng, rng.normal(size=2), 0.005)}


def exact(rng):
    """An AR(2) process with a constant offset, read without noise."""
    model = fg.DynamicGraph()
    x, lag, offset, y = map(model.real, ("x", "lag", "offset", "y"))
    for variable in (x, lag, offset):
        model.add_first(fg.Normal(variable, 0.5, variance=2))
    model.add_step(fg.Normal(x, 0.6 * model.previous(x) - 0.3 * model.previous(lag), variance=0.5))
    model.add_step(fg.Normal(lag, model.previous(x), variance=0))
    model.add_step(fg.Normal(offset, model.previous(offset), variance=0))
    model.add(fg.Normal(y, 3 * x + offset, variance=0))
    return model, lambda: {"y": gaps(rng, rng.normal())}


def field(rng):
    """Undirected, with arrays of reals and a canonical form."""
    model = fg.DynamicGraph()
    x, y, z = model.real("x", shape=3), model.real("y", shape=3), model.real("z", 2)
    model.add(fg.Normal(x[1:2] - x[:1], 0.3, sigma=2))
    model.add(fg.Canonical([x[2], z], 0.2, rng.normal(size=3), spread(rng, 3)))
    model.add_first(fg.Normal(x, 0, sigma=3))
    model.add_step(fg.Normal(x - 0.9 * model.previous(x), 0, sigma=0.5))
    model.add(fg.Normal(y, x, variance=rng.random(3)))
    return model, lambda: {"y": gaps(rng, rng.normal(size=3)), "x[0]": gaps(rng, rng.normal(), 0.7)}


def chain_of_modes(model, rng, transition=None):
    mode = model.discrete("mode", 3)
    model.add_first(fg.Categorical(mode, rows(rng, 3)))
    moves = rows(rng, 3, 3) if transition is None else transition
    model.add_step(fg.Categorical(mode, moves, given=model.previous(mode)))
    return mode


def readings(rng):
    model = fg.DynamicGraph()
    mode, glitch = chain_of_modes(model, rng), model.discrete("glitch", 2)
    level, y = model.real("level", 2), model.real("y")
    model.add(fg.Categorical(glitch, [0.9, 0.1]))
    model.add(fg.Normal(level, rng.normal(size=(3, 2)), cov=[spread(rng, 2) for _ in range(3)], given=mode))
    model.add(fg.Normal(y, level.sum(), sigma=[0.1, 5], given=glitch))
    return model, lambda: {"y": gaps(rng, rng.normal())}


def point_masses(rng):
    """The first mode reads exactly zero, and cannot be left for the last."""
    model = fg.DynamicGraph()
    mode = chain_of_modes(model, rng, [[0.5, 0.5, 0], [0.2, 0.5, 0.3], [0.1, 0.2, 0.7]])
    model.add(fg.Normal(model.real("y"), [0, 1, 2], variance=[0, 1, 2], given=mode))
    cases = iter([{"y": 1.0}, {"y": 0.0}, {"y": 0.0}, {"mode": 2}, {"y": 0.0}, {}])
    return model, lambda: next(cases)


def regimes(rng):
    """An autoregression whose slope follows a hidden chain. One reading is missing."""
    model = fg.DynamicGraph()
    mode, y = chain_of_modes(model, rng), model.real("y")
    model.add_first(fg.Normal(y, 0, sigma=1))
    model.add_step(fg.Normal(y, lambda k: (k - 1) * model.previous(y), sigma=[1, 2, 0.5], given=mode))
    values = iter([0.3, -1.0, np.nan, 0.5, 2.0, 1.0])
    return model, lambda: {"y": next(values)}


def switching(rng, transition=None):
    model = fg.DynamicGraph()
    mode, x, y = chain_of_modes(model, rng, transition), model.real("x"), model.real("y")
    model.add_first(fg.Normal(x, 0, sigma=1))
    model.add_step(fg.Normal(x, lambda k: 0.5 * k * model.previous(x), sigma=[1, 2, 0.5], given=mode))
    model.add(fg.Normal(y, x, sigma=0.7))
    return model, lambda: {"y": gaps(rng, rng.normal()), "mode": rng.integers(3)}


def bank(rng):
    """Which dynamics hold is hidden, but never changes."""
    return switching(rng, np.eye(3))[0], lambda: {"y": gaps(rng, rng.normal())}


def random_network(rng):
    """Any parents among the previous slice and the earlier variables, with hard zeros of both kinds."""
    model = fg.DynamicGraph()
    variables = [model.discrete(f"d{i}", rng.integers(1, 4)) for i in range(rng.integers(4))]
    variables += [model.real(f"r{i}") for i in range(rng.integers(not variables, 4))]
    for add, earlier in (model.add_first, []), (model.add_step, list(map(model.previous, variables))):
        for i, child in enumerate(variables):
            parents = [parent for parent in earlier + variables[:i] if rng.random() < 0.35]
            given = [parent for parent in parents if not parent.is_real]
            shape = [parent.cardinality for parent in given]
            if child.is_real:
                mean = sum((rng.normal(size=shape) * x for x in parents if x.is_real), rng.normal(size=shape))
                add(fg.Normal(child, mean, variance=rng.choice([0, 0.01, 1, 30], shape), given=given))
            else:
                table = rows(rng, *shape, child.cardinality)
                table[table < 0.2] = 0
                add(fg.Categorical(child, table / table.sum(-1, keepdims=True), given=given))
    return model


MODELS = [
    coupled,
    factorial,
    wide,
    arrays,
    long_parity,
    vectors,
    exact,
    field,
    readings,
    point_masses,
    regimes,
    switching,
    bank,
]


def unrolled(model, cases):
    graph = model.unroll(len(cases))
    evidence = {}
    for time, case in enumerate(cases):
        for name, value in case.items():
            variable = model[name]
            evidence[graph[variable.declaration.name][time].reshape(-1)[variable.positions]] = value
    return fg.infer(graph, evidence, method=fg.BucketElimination())


def numbers(marginal):
    return [marginal.mean, marginal.cov] if marginal.variable.is_real else [marginal.probs]
