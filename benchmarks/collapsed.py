"""Rao-Blackwellised samplers, and choices among nonlinear factors."""

import numpy as np

import factorgraphs as fg
from benchmarks.timing import duration, header, timed
from tests import shared
from tests.collapsed.worlds import deviations, doubtful_closures, switching_chain

SAMPLERS = (fg.Gibbs, fg.ImportanceSampling)


def _root_mean_square(errors):
    return f"{np.sqrt(np.mean(np.square(errors))):.2f}" if errors else ""


def hybrid_errors(options):
    """Actual errors over stated standard errors, as root mean squares on 30 switching chains of 12 steps"""
    yield header("Method", "Converged", "Modes", "Means", "Log evidence", "Mean error of a mode")
    for method in SAMPLERS:
        converged, modes, means, logs, errors = 0, [], [], [], []
        for seed in range(30):
            graph, evidence = switching_chain(12, np.random.default_rng(seed))
            found, exact = fg.infer(graph, evidence, method=method(seed=seed)), fg.infer(graph, evidence)
            converged += found.converged
            modes.append(deviations(found, exact, "mode"))
            means.append(deviations(found, exact, "x"))
            errors.append(abs(found["mode"].probs - exact["mode"].probs))
            if found.log_evidence is not None:
                logs.append((found.log_evidence - exact.log_evidence) / found.log_evidence_error)
        ratios = " | ".join(map(_root_mean_square, (modes, means, logs)))
        yield f"| `{method.__name__}()` | {converged} | {ratios} | {np.mean(errors):.2g} |"


def hybrid_sampling(options):
    """Switching chains, with 10,000 samples"""
    yield header("Steps", "Method", "Time", "Effective samples", "Converged")
    for steps in (6, 60, 240):
        graph, evidence = switching_chain(steps, np.random.default_rng(0))
        runs = [timed(fg.plan(graph, method=method(seed=0)).infer, evidence) for method in SAMPLERS]
        first, second = (found["x"] for _, found in runs)
        assert (
            abs(first.mean - second.mean) < 6 * np.hypot(first.standard_error, second.standard_error)
        ).all()
        for seconds, found in runs if steps > 6 else ():  # The first only warms up.
            cells = (
                steps,
                found.method,
                duration(seconds),
                f"{found.effective_sample_size:,.0f}",
                found.converged,
            )
            yield f"| {' | '.join(map(str, cells))} |"


def false_closures(options):
    """M3500 with a switch on each of its 1,954 loop closures, and on some false ones"""
    clean = fg.most_probable(fg.read(shared.find("slam/M3500.g2o")))["poses"]
    fg.most_probable(doubtful_closures("M3500", 1, 1)[0])
    yield header(
        "False",
        "Their spread",
        "Time",
        "False kept",
        "True dropped",
        "Log score over the truth's",
        "Worst pose",
    )
    for false, spread in ((20, 10), (195, 1), (195, 10), (1000, 10)):
        graph, is_false = doubtful_closures("M3500", false, spread)
        seconds, best = timed(fg.most_probable, graph)
        truth = fg.most_probable(graph, {"valid": np.where(is_false, "no", "yes")})
        is_kept, worst = best["valid"] == "yes", np.hypot(*(best["poses"] - clean)[:, :2].T).max()
        cells = (
            f"{false:,}",
            f"{spread} m",
            duration(seconds),
            (is_kept & is_false).sum(),
            (~is_kept & ~is_false).sum(),
        )
        yield f"| {' | '.join(map(str, cells))} | {best.log_score - truth.log_score:z.1f} | {worst:.2f} m |"


BENCHMARKS = {function.__name__: function for function in (hybrid_errors, hybrid_sampling, false_closures)}
