"""A state-space model whose transition and observation are plain functions, and its verbs."""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from factorgraphs.apps.kalman.approximations import Approximate, Method
from factorgraphs.apps.kalman.parameters import Frozen, read_parameter
from factorgraphs.apps.kalman.queries import Parts, Query, flag_angles
from factorgraphs.apps.kalman.results import Forecast, Moments
from factorgraphs.arrays import Floats
from factorgraphs.engines.chains.gaussian.passes import root_of
from factorgraphs.engines.chains.nonlinear.functions import Function
from factorgraphs.errors import ImpossibleEvidence, ModelError
from factorgraphs.model.formulas import Formula, apply
from factorgraphs.model.graph import FactorGraph
from factorgraphs.model.motions import wrap
from factorgraphs.model.normal import Normal
from factorgraphs.model.numeric import Seed, as_count, as_generator, numbers
from factorgraphs.model.residuals import Datum, Form, Residual, trace
from factorgraphs.model.variables import Variable
from factorgraphs.runtime import limits
from factorgraphs.runtime.threads import Progress


class Nonlinear(Frozen):
    """A model of one series. It needs no derivatives.

        x[0]     ~ N(initial_mean, initial_cov)
        x[t + 1] = transition(x[t], u[t]) + N(0, process_cov)
        y[t]     = observation(x[t], u[t]) + N(0, observation_cov)

    A function is given the control u[t] only if it requires that argument. `log_likelihood(y, x, u)` may
    stand in for the last line, for particles. `state_angles` and `observation_angles` list the components
    that wrap.
    """

    def __init__(
        self,
        *,
        transition: Callable[..., Any],
        observation: Callable[..., Any] | None = None,
        process_cov: ArrayLike,
        observation_cov: ArrayLike | None = None,
        initial_mean: ArrayLike,
        initial_cov: ArrayLike,
        log_likelihood: Callable[..., Any] | None = None,
        state_angles: int | Iterable[int] = (),
        observation_angles: int | Iterable[int] = (),
    ) -> None:
        if (observation is None) != (observation_cov is None) or (observation or log_likelihood) is None:
            raise ModelError(
                "Nonlinear takes observation= with observation_cov=, or log_likelihood=, or both."
            )
        given = {"transition": transition, "observation": observation, "log_likelihood": log_likelihood}
        functions: dict[str, Any] = {
            name: f for name, f in given.items() if f is not None or name == "transition"
        }
        shape = numbers(initial_mean, "initial_mean").shape
        if len(shape) > 1 or shape == (0,):
            raise ModelError(f"initial_mean must be a number or a vector, not of shape {shape}.")
        n = (1, *shape)[-1]
        self.initial_mean = read_parameter(initial_mean, "initial_mean", (n,), 0)
        self.initial_cov = read_parameter(initial_cov, "initial_cov", (n, n), 0)
        if np.isinf(self.initial_cov).any():
            raise ModelError("A nonlinear filter must know where to start, so initial_cov must be finite.")
        self.process_cov = read_parameter(process_cov, "process_cov", (n, n), 1)
        self._parts = Parts(
            functions,
            steered=[name for name, function in functions.items() if _takes_control(name, function)],
            is_scalar=not shape,
            mean=self.initial_mean,
            root=root_of(self.initial_cov, "initial_cov"),
            process_roots=root_of(self.process_cov, "process_cov").reshape(-1, n, n),
            observation_cov=numbers(1 if observation_cov is None else observation_cov, "observation_cov"),
            state_angles=flag_angles(_listed(state_angles), n, "state_angles"),
            observation_angles=_listed(observation_angles),
        )
        self._is_built = True

    def replace(self, **changes: Any) -> "Nonlinear":
        """A new model, with these arguments in place of its own."""
        parts = self._parts
        given: dict[str, Any] = parts.functions | {
            "process_cov": self.process_cov,
            "observation_cov": parts.observation_cov if "observation" in parts.functions else None,
            "initial_mean": parts.mean[0] if parts.is_scalar else parts.mean,
            "initial_cov": self.initial_cov,
            "state_angles": np.flatnonzero(parts.state_angles).tolist(),
            "observation_angles": parts.observation_angles,
        }
        return Nonlinear(**given | changes)

    def filter(
        self,
        observations: Any,
        *,
        controls: ArrayLike | None = None,
        method: Method | str | None = None,
        after: Approximate | None = None,
        rng: Seed = None,
        progress: Progress = None,
    ) -> Approximate:
        """Each step's state given the observations up to it. `after` is the result for the earlier ones."""
        return Query(self._parts, observations, controls, method, after).run("filtered", rng, progress)[0]

    def smooth(
        self,
        observations: Any,
        *,
        controls: ArrayLike | None = None,
        method: Method | str | None = None,
        after: Approximate | None = None,
        progress: Progress = None,
    ) -> Approximate:
        """Each step's state given the whole series, by the extended or the unscented smoother."""
        return Query(self._parts, observations, controls, method, after).run("smoothed", None, progress)[0]

    def log_likelihood(self, observations: Any, **options: Any) -> float:
        """It takes the options of `filter`, and is -inf for an impossible series."""
        try:
            return float(self.filter(observations, **options).log_likelihood)
        except ImpossibleEvidence:
            return -np.inf

    def forecast(
        self,
        observations: Any,
        steps: int = 1,
        *,
        controls: ArrayLike | None = None,
        method: Method | str | None = None,
        rng: Seed = None,
        progress: Progress = None,
    ) -> Forecast:
        """The next `steps` states and observations. It also takes the result of `filter` or `smooth`.

        A model with controls needs that result, and `controls` has a row for each of the coming steps.
        """
        past, steps, generator = observations, as_count(steps, "steps", 0), as_generator(rng)
        if not isinstance(past, Approximate):
            if self._parts.steered:
                raise ModelError("With controls, forecast takes the result of filter or smooth.")
            past = self.filter(observations, method=method, rng=generator, progress=progress)
        if not past.reached.steps[0]:
            raise ModelError("forecast needs an earlier step, even if its observation is missing.")
        limits.require(8.0 * steps * past.sensors, f"A forecast of {steps:,} steps")
        query = Query(self._parts, np.full((steps, past.sensors), np.nan), controls, method, past)
        states, readings = query.run("forecast", generator, progress)
        return Forecast(states.mean, states.cov, cast(Moments, readings))

    def to_graph(
        self, observations: Any, *, controls: ArrayLike | None = None
    ) -> tuple[FactorGraph, dict[str, Any]]:
        """The unrolled graph, with the arrays "state" and "observation", and the evidence on it.

        Its initial values are the extended smoother's.
        """
        query, graph = Query(self._parts, observations, controls, "extended", None), FactorGraph()
        series, guess = query.series, query.run("smoothed", None, None)[0].mean
        (steps, m), n = series.observed.shape, len(self.initial_mean)
        moves, reads = series.transition, series.observation
        if not steps:
            raise ModelError("A graph needs at least one step.")
        if not (moves.formula and reads.formula):
            raise ModelError(
                f"A graph needs functions that can be traced, and {(reads if moves.formula else moves).name} "
                "cannot. Write it with NumPy's functions, and np.where in place of if."
            )
        turns = guess[0] - self.initial_mean  # The prior does not wrap, so start the angles beside its mean.
        guess -= np.where(moves.angles, turns - wrap(turns), 0)
        expected = np.stack(
            np.broadcast_arrays(*reads.formula([*guess.T, *reads.data.T]), guess[:, 0])[:-1], 1
        )
        x, y = (
            graph.real("state", n, steps, initial=guess),
            graph.real("observation", m, steps, initial=expected),
        )
        graph.add(Normal(x[0], self.initial_mean, cov=self.initial_cov))
        if steps > 1:
            cov = self.process_cov if self.process_cov.ndim == 2 else self.process_cov[: steps - 1]
            graph.add(_misfits(moves, [x[:-1], x[1:]], moves.data[1:], cov))
        cov = query.observation_cov if query.observation_cov.ndim == 2 else query.observation_cov[:steps]
        graph.add(_misfits(reads, [x, y], reads.data, cov))
        return graph, {"observation": series.observed}

    def __repr__(self) -> str:
        return f"<Nonlinear model with {len(self.initial_mean):,} states>"


def _misfits(function: Function, scope: list[Variable], data: Floats, cov: Floats) -> Residual:
    """The second variable less the function of the first."""

    def misfit(state: Any, value: Any, row: Any) -> list[Any]:
        gaps = value - np.array(cast(Formula, function.formula).run([*state, *row], apply, float), object)
        return [wrap(gap) if is_angle else gap for gap, is_angle in zip(gaps, function.angles, strict=True)]

    form = Form(data.shape[1:])
    traced = trace(misfit, (*(Form.of(variable.declaration.reals) for variable in scope), form))
    return Residual(function.name, scope, [Datum(data, form)], traced, cov=cov)


def _takes_control(name: str, function: Any) -> bool:
    """A parameter with a default, as in `h(x, beacon=b)`, is not for the control."""
    if not callable(function):
        raise ModelError(f"{name} must be a function, not {function!r}. StateSpace takes matrices.")
    own = ["y", "x"] if name == "log_likelihood" else ["x"]
    try:
        signature = inspect.signature(function)
    except ValueError:  # A built-in, such as np.sin.
        return False
    for arguments in (own, [*own, "u"]):
        with contextlib.suppress(TypeError):
            signature.bind(*arguments)
            return len(arguments) > len(own)
    raise ModelError(f"{name} must take ({', '.join(own)}) or ({', '.join(own)}, u), not {signature}.")


def _listed(angles: int | Iterable[int]) -> list[int]:
    return list(angles) if isinstance(angles, Iterable) else [angles]
