"""Hidden Markov models beside hmmlearn, and the same chains as planned graphs."""

import itertools
import logging

import numpy as np

import factorgraphs as fg
from benchmarks.timing import alternate, duration, header, ratio_row
from factorgraphs.apps import hmm

STEPS, SYMBOLS, REPEATS = 100_000, 16, 7


def models(rng, size, kind="categorical", transition=None):
    """A random model, and a function that makes hmmlearn's twin of it."""
    from hmmlearn.hmm import CategoricalHMM, GaussianHMM

    initial = rng.dirichlet(np.ones(size))
    transition = rng.dirichlet(np.ones(size), size) if transition is None else transition
    if kind == "categorical":
        emission = rng.dirichlet(np.ones(SYMBOLS), size)
    elif kind == "scalar":
        emission = hmm.Gaussian(rng.normal(0, 3, size), sigma=rng.uniform(0.5, 2, size))
    else:
        roots = rng.normal(size=(size, 8, 16)) / 4
        emission = hmm.Gaussian(rng.normal(size=(size, 8)), cov=roots @ roots.swapaxes(1, 2))

    def peer(implementation="scaling"):
        options = {"implementation": implementation, "init_params": "", "n_iter": 10, "tol": -np.inf}
        if kind == "categorical":
            twin = CategoricalHMM(size, n_features=SYMBOLS, **options)
            twin.emissionprob_ = emission
        else:
            twin = GaussianHMM(size, "diag" if kind == "scalar" else "full", covars_prior=0, **options)
            twin.means_ = emission.mean.reshape(size, -1)
            twin.covars_ = emission.variance[:, None] if kind == "scalar" else emission.cov
        twin.startprob_, twin.transmat_ = initial, transition
        return twin

    return hmm.HMM(initial, transition, emission), peer


def agree(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        mine = np.concatenate(mine) if isinstance(mine, list) else mine
        np.testing.assert_allclose(mine, other, rtol=1e-9, atol=1e-6)


def race(verb, model, peer, lengths, rng, implementation="scaling"):
    twin = peer(implementation)

    def cases():
        for _ in range(REPEATS if sum(lengths) > 1000 else 200):
            values = model.sample(sum(lengths), rng).observations
            own = np.split(values, np.cumsum(lengths)[:-1]) if len(lengths) > 1 else values
            yield own, values.reshape(len(values), -1)

    def smooth(case):
        found = model.smooth(case[0])
        return np.sum(found.log_likelihood), found.probs

    # Paths may differ where they tie, so Viterbi's scores are compared.
    ours, theirs = {
        "smooth": (smooth, lambda case: twin.score_samples(case[1], lengths)),
        "viterbi": (
            lambda case: [np.sum(model.viterbi(case[0]).log_score)],
            lambda case: twin.decode(case[1], lengths)[:1],
        ),
        "fit": (
            lambda case: [model.fit(case[0], max_iterations=10, tolerance=0).transition],
            lambda case: [peer().fit(case[1], lengths).transmat_],
        ),
    }[verb]
    return alternate(ours, [theirs], cases(), agree, 1)


def against_hmmlearn(options):
    """Hidden Markov models against hmmlearn's scaling implementation"""
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    rng = np.random.default_rng(options.seed)
    uneven = rng.integers(5, 36, 5000).tolist()
    verbs = {"smooth": "Smoothing", "viterbi": "Viterbi", "fit": "10 Baum-Welch iterations"}
    jobs = [(verb, size, "categorical", [STEPS]) for verb in ("smooth", "viterbi") for size in (4, 16, 64)]
    jobs += [("smooth", size, "categorical", [STEPS]) for size in (2, 7)]
    jobs += [("smooth", 200, "categorical", [2000]), ("smooth", 4, "categorical", [50])]
    jobs += [("viterbi", 4, "categorical", [50])]
    jobs += [(verb, 8, "categorical", uneven) for verb in ("smooth", "viterbi")]
    jobs += [("smooth", 4, "scalar", [STEPS]), ("smooth", 16, "full", [20_000])]
    jobs += [("fit", 8, kind, [10_000]) for kind in ("categorical", "scalar", "full")]
    yield header("Work", "factorgraphs", "hmmlearn", "Ratio")
    for verb, size, kind, lengths in jobs:
        steps = (
            f"{lengths[0]:,} steps" if len(lengths) == 1 else f"{len(lengths):,} sequences of 5 to 35 steps"
        )
        emitted = {"categorical": "", "scalar": ", Gaussian scalars", "full": ", Gaussian 8-vectors"}[kind]
        times = race(verb, *models(rng, size, kind), lengths, rng)
        yield ratio_row(f"{verbs[verb]}, {size} states, {steps}{emitted}", *times)
    onward = 0.999 * np.eye(16) + 0.001 * np.eye(16, k=1)
    onward[-1, -1] = 1
    times = race("smooth", *models(rng, 16, transition=onward), [STEPS], rng, "log")
    yield ratio_row("Smoothing, 16 states left to right, 100,000 steps (against `log`)", *times)


def planned(model, shape, verb, rng):
    """The times of a plan and of the application, each from the observations to the states' array."""
    cases = [model.sample(STEPS, rng).observations.reshape(shape) for _ in range(2 * REPEATS)]
    plan = fg.plan(model.to_graph(cases[0])[0], "observation")
    sides = {
        "infer": (
            lambda y: [plan.infer({"observation": y})["state"].probs],
            lambda y: [model.smooth(y).probs],
        ),
        "most_probable": (
            lambda y: [plan.most_probable({"observation": y})["state"]],
            lambda y: [model.viterbi(y).states],
        ),
    }[verb]
    return alternate(sides[0], sides[1:], cases, agree, 1)


def as_graphs(options):
    """Chains of 100,000 steps as planned graphs, against the HMM application"""
    rng = np.random.default_rng(options.seed)
    chains = [(f"{size} states", size, "categorical", -1) for size in (4, 16, 64)]
    chains += [
        ("4 states, 1,000 chains", 4, "categorical", (1000, -1)),
        ("4 states, Gaussian", 4, "scalar", -1),
    ]
    yield header("Query", "Plan", "Application", "Plan over application")
    for (name, size, kind, shape), verb in itertools.product(chains, ("infer", "most_probable")):
        plan, app = planned(models(rng, size, kind)[0], shape, verb, rng)
        yield f"| `{verb}`, {name} | {duration(plan)} | {duration(app)} | {plan / app:.2f} |"


BENCHMARKS = {"hmm": against_hmmlearn, "hmm-graphs": as_graphs}
