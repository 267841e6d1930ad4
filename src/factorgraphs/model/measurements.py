"""The built-in nonlinear factors. Each is an ordinary residual: the prediction less the measurement."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from factorgraphs.errors import ModelError, listing
from factorgraphs.model.manifolds import LieGroup, Manifold, join, split
from factorgraphs.model.motions import SE2, SE3, Camera, Pose, wrap
from factorgraphs.model.numeric import numbers
from factorgraphs.model.residuals import Datum, Form, Residual, trace
from factorgraphs.model.tracing import root
from factorgraphs.model.variables import Variable, as_variables

_trace_once = lru_cache(256)(trace)


class Measurement(Residual):
    """All take one of `sigma`, `variance`, `cov` and `information`, and may take a `loss`."""

    def _make(
        self,
        function: Callable[..., Any],
        scope: list[Any],
        data: list[tuple[Any, Form]],
        options: dict[str, Any],
    ) -> None:
        name = type(self).__name__
        read = [Datum(_values(name, given, form), form) for given, form in data]
        traced = _trace_once(function, (*map(_form, scope), *(form for _, form in data)))
        super().__init__(name, scope, read, traced, **options)

    @property
    def measured(self) -> Any:
        """The first argument after the variables, with the shape of the group leading."""
        return np.broadcast_to(self.data[0].values, self.shape + self.data[0].form.axes)

    def _space(self, variable: Variable, *kinds: type | None) -> int:
        """The coordinates of its position. None among the kinds stands for a vector."""
        axes, manifold = _form(variable)
        if manifold and issubclass(manifold, tuple(kind for kind in kinds if kind)):
            return int(getattr(manifold, "space", 3))
        if not manifold and axes and None in kinds:
            return axes[0]
        names = listing(
            "SE2, SE3" if kind is Pose else kind.__name__ if kind else "a vector" for kind in kinds
        )
        raise ModelError(f"{type(self).__name__} needs {variable.name!r} to be one of: {names}.")

    def _common_space(self, first: int, target: Variable) -> int:
        if self._space(target, Pose, None) != first:
            raise ModelError(f"{type(self).__name__} needs {target.name!r} to have {first} coordinates.")
        return first


def _form(variable: Variable) -> Form:
    return Form.of(
        (variable if isinstance(variable, Variable) else as_variables([variable])[0]).declaration.reals
    )


def _values(name: str, given: Any, form: Form) -> Any:
    if isinstance(given, Variable):
        raise ModelError(
            f"{name} takes numbers as its measurement. For the variable {given.name!r}, use @residual."
        )
    values = numbers(form.manifold.read(given).values if form.manifold else given, name)
    if values.shape[values.ndim - len(form.axes) :] != form.axes:
        raise ModelError(
            f"{name} needs a measurement with a last axis of {form.axes[0]}, not shape {values.shape}."
        )
    return values


def _position(value: Any) -> Any:
    return value.translation if isinstance(value, Pose) else value


def _prior(value: Any, mean: Any) -> Any:
    step = mean.local(value) if isinstance(mean, Manifold) else value - mean
    return step[0] if isinstance(mean, Manifold) and mean.dim == 1 else step


def _between(first: Any, second: Any, measured: Any) -> Any:
    return _prior(first.between(second) if isinstance(first, LieGroup) else second - first, measured)


def _between_as_g2o(first: Any, second: Any, measured: Any) -> Any:
    return g2o_error(first.between(second), measured)


def g2o_error(pose: Any, measured: Any) -> Any:
    error = measured.between(pose)
    if isinstance(error, SE2):
        return join(error.x, error.y, wrap(error.theta))
    return join(*error.parts[:3], *(np.where(error.parts[6] < 0, -part, part) for part in error.parts[3:6]))


def _fix(pose: Any, measured: Any) -> Any:
    return pose.translation - measured


def _range(first: Any, second: Any, measured: Any) -> Any:
    return np.linalg.norm(_position(second) - _position(first)) - measured


def _bearing(pose: Any, target: Any, measured: Any) -> Any:
    seen = pose.to_local(_position(target))
    if len(seen) == 2:
        return wrap(np.arctan2(seen[1], seen[0]) - measured)
    # The two components of the arc from the measured direction, in a frame that is built around it.
    x, y, z = split(measured / np.linalg.norm(measured))
    sign = np.where(z < 0, -1.0, 1.0)
    k = -1 / (sign + z)
    u, v = (
        seen @ join(1 + sign * x * x * k, sign * x * y * k, -sign * x),
        seen @ join(x * y * k, sign + y * y * k, -y),
    )
    ahead, aside = seen @ join(x, y, z), root(u * u + v * v)
    is_near = aside < 1e-6 * ahead
    scale = np.where(is_near, 1 / ahead, np.arctan2(aside, ahead) / aside)
    return join(scale * u, scale * v)


def _bearing_range(pose: Any, target: Any, bearing: Any, distance: Any) -> Any:
    return [_bearing(pose, target, bearing), _range(pose, target, distance)]


def _offset(pose: Any, landmark: Any, measured: Any) -> Any:
    return pose.to_local(landmark) - measured


def _project(pose: Any, point: Any, intrinsics: Any, pixel: Any) -> Any:
    x, y, z = split(pose.to_local(point))
    u, v = x / z, y / z
    square = u * u + v * v
    if len(intrinsics) == 3:
        focal, k1, k2 = intrinsics
        return focal * (1 + square * (k1 + k2 * square)) * join(u, v) - pixel
    fx, fy, cx, cy, k1, k2, p1, p2, k3 = list(intrinsics) + [0.0] * (9 - len(intrinsics))
    radial = 1 + square * (k1 + square * (k2 + square * k3))
    across = u * radial + 2 * p1 * u * v + p2 * (square + 2 * u * u)
    down = v * radial + 2 * p2 * u * v + p1 * (square + 2 * v * v)
    return join(fx * across + cx, fy * down + cy) - pixel


def _project_known(pose: Any, point: Any, pixel: Any, intrinsics: Any) -> Any:
    return _project(pose, point, intrinsics, pixel)


def _project_camera(camera: Any, point: Any, pixel: Any) -> Any:
    return _project(camera.pose, point, camera.intrinsics, pixel)


class Prior(Measurement):
    """The step from `mean` to the variable. With zero noise, the variable is held there."""

    def __init__(self, variable: Variable, mean: Any, **options: Any) -> None:
        self._make(_prior, [variable], [(mean, _form(variable))], options)


class Between(Measurement):
    """log(inverse(measured) inverse(first) second); for real variables, second - first - measured.

    With `convention="g2o"`, the translation and the angle, or the quaternion's vector, stand in for the log.
    """

    def __init__(
        self,
        first: Variable,
        second: Variable,
        measured: Any,
        *,
        convention: Literal["log", "g2o"] = "log",
        **options: Any,
    ) -> None:
        form, self.convention = _form(first), convention
        if form != _form(second) or (form.manifold and not issubclass(form.manifold, LieGroup)):
            raise ModelError(
                f"Between needs {first.name!r} and {second.name!r} to lie in one group or vector space."
            )
        if convention != "log" and (convention != "g2o" or form.manifold not in (SE2, SE3)):
            raise ModelError(f"The convention of Between is 'log', or for poses 'g2o', not {convention!r}.")
        self._make(
            _between if convention == "log" else _between_as_g2o, [first, second], [(measured, form)], options
        )


class PositionFix(Measurement):
    """A pose's position in the world, as from GPS."""

    def __init__(self, pose: Variable, position: Any, **options: Any) -> None:
        self._make(_fix, [pose], [(position, Form((self._space(pose, Pose),)))], options)


class Range(Measurement):
    """The distance between two poses or points."""

    def __init__(self, first: Variable, second: Variable, distance: Any, **options: Any) -> None:
        self._common_space(self._space(first, Pose, None), second)
        self._make(_range, [first, second], [(distance, Form(()))], options)


class Bearing(Measurement):
    """The direction of a point or pose in a pose's frame: an angle in the plane, and a vector in space."""

    def __init__(self, pose: Variable, target: Variable, bearing: Any, **options: Any) -> None:
        space = self._common_space(self._space(pose, Pose), target)
        self._make(_bearing, [pose, target], [(bearing, Form((3,) * (space == 3)))], options)


class BearingRange(Measurement):
    """A `Bearing` and then a `Range`."""

    def __init__(self, pose: Variable, target: Variable, bearing: Any, distance: Any, **options: Any) -> None:
        space = self._common_space(self._space(pose, Pose), target)
        data = [(bearing, Form((3,) * (space == 3))), (distance, Form(()))]
        self._make(_bearing_range, [pose, target], data, options)


class LandmarkPosition(Measurement):
    """A point's coordinates in a pose's frame."""

    def __init__(self, pose: Variable, landmark: Variable, position: Any, **options: Any) -> None:
        self._space(landmark, None)
        space = self._common_space(self._space(pose, Pose), landmark)
        self._make(_offset, [pose, landmark], [(position, Form((space,)))], options)


class Projection(Measurement):
    """A point's pixel, in a camera that looks along its z axis with x to the right and y down.

    `camera` is a `Camera`; or an `SE3` pose with `intrinsics`, as numbers or as a vector variable. Those are
    f, k1, k2; or fx, fy, cx, cy, followed by any of OpenCV's k1, k2, p1, p2, k3.
    """

    def __init__(
        self, camera: Variable, point: Variable, pixel: Any, intrinsics: Any = None, **options: Any
    ) -> None:
        self._space(point, None)
        self._common_space(self._space(camera, Camera if intrinsics is None else SE3), point)
        scope, data = [camera, point], [(pixel, Form((2,)))]
        if intrinsics is None:
            self._make(_project_camera, scope, data, options)
            return
        is_known = not isinstance(intrinsics, Variable)
        form = Form(numbers(intrinsics, "Projection").shape[-1:]) if is_known else _form(intrinsics)
        if form.manifold or not 3 <= sum(form.axes) <= 9:
            raise ModelError("The intrinsics of Projection are 3 to 9 numbers.")
        if is_known:
            self._make(_project_known, scope, [*data, (intrinsics, form)], options)
        else:
            self._make(_project, [*scope, intrinsics], data, options)
