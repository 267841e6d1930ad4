"""Rotations and rigid motions, in the plane and in space. A step is a translation and then a rotation."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, Self

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.errors import ModelError
from factorgraphs.model.manifolds import LieGroup, Manifold, join, split
from factorgraphs.model.numeric import numbers

_SMALL = 1e-4
"""Below this squared angle, series replace the quotients that would lose digits or their derivative."""
_NEARLY = 1e-3


def wrap(angle: Any) -> Any:
    """To the range from -pi to pi."""
    return angle - 2 * math.pi * np.floor(angle * (0.5 / math.pi) + 0.5)


def _sinc(x: Any) -> Any:
    square = x * x
    series = 1 - square * (1 / 6 - square * (1 / 120 - square / 5040))
    return np.where(square < _SMALL, series, np.sin(x) / np.where(square < _SMALL, 1.0, x))


def _turn(angle: Any, x: Any, y: Any) -> tuple[Any, Any]:
    cos, sin = np.cos(angle), np.sin(angle)
    return cos * x - sin * y, sin * x + cos * y


def _turn_back(angle: Any, x: Any, y: Any) -> tuple[Any, Any]:
    return _turn(angle, y, x)[::-1]


def _cross(a: Any, b: Any) -> tuple[Any, ...]:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


def _swirl(axis: Any, vector: Any, once: Any, twice: Any) -> tuple[Any, ...]:
    """v + once (a x v) + twice (a x (a x v))"""
    first = _cross(axis, vector)
    return tuple(v + once * f + twice * s for v, f, s in zip(vector, first, _cross(axis, first), strict=True))


class Motion(LieGroup):
    """A rotation or a rigid motion of points with `space` coordinates."""

    space: ClassVar[int]

    @abstractmethod
    def _moved(self, *point: Any) -> tuple[Any, ...]: ...

    def apply(self, point: Any) -> Any:
        if len(parts := split(point)) != self.space:
            raise ModelError(f"{type(self).__name__} moves points of {self.space} numbers, not {len(parts)}.")
        return join(*self._moved(*parts))


class Rotation(Motion):
    @classmethod
    def read(cls, given: Any) -> Self:
        """A SciPy rotation serves too."""
        return cls.from_scipy(given) if hasattr(given, "as_quat") else super().read(given)

    def matrix(self) -> Any:
        return np.stack([join(*self._moved(*axis)) for axis in np.eye(self.space).tolist()], axis=-1)

    @classmethod
    def from_matrix(cls, matrix: Any) -> Self:
        from scipy.spatial import transform

        matrix = _square(matrix, cls.space, cls.__name__)
        error = matrix @ matrix.swapaxes(-1, -2) - np.eye(cls.space)
        if not (abs(error).max(initial=0) < _NEARLY and (np.linalg.det(matrix) > 0).all()):
            raise ModelError("A rotation matrix must be orthogonal, with a determinant of 1.")
        padded = np.broadcast_to(np.eye(3), (*matrix.shape[:-2], 3, 3)).copy()
        padded[..., : cls.space, : cls.space] = matrix
        quaternions = transform.Rotation.from_matrix(padded.reshape(-1, 3, 3)).as_quat()
        return cls._from_quaternion(quaternions.reshape(*matrix.shape[:-2], 4))

    @classmethod
    def from_scipy(cls, rotation: Any) -> Self:
        return cls._from_quaternion(rotation.as_quat())

    def to_scipy(self) -> Any:
        """A rotation of the plane is one about the z axis."""
        from scipy.spatial import transform

        return transform.Rotation.from_rotvec(self.log() * ([0, 0, 1] if self.space == 2 else 1))

    @classmethod
    @abstractmethod
    def _from_quaternion(cls, quaternion: Floats) -> Self: ...


class SO2(Rotation):
    """A rotation of the plane, stored as its angle."""

    size, dim, space = 1, 1, 2

    @property
    def theta(self) -> Any:
        return self.parts[0]

    @classmethod
    def exp(cls, step: Any) -> Self:
        return cls.of(*split(step))

    def log(self) -> Any:
        return join(wrap(self.theta))

    def inverse(self) -> Self:
        return self.of(-self.theta)

    def compose(self, other: Self) -> Self:
        return self.of(self.theta + other.theta)

    def normalised(self) -> Self:
        if isinstance(self.theta, float) and abs(self.theta) <= math.pi:
            return self
        return self.of(np.where(abs(self.theta) <= math.pi, self.theta, wrap(self.theta)))

    def _moved(self, *point: Any) -> tuple[Any, ...]:
        return _turn(self.theta, *point)

    @classmethod
    def _from_quaternion(cls, quaternion: Floats) -> Self:
        if abs(quaternion[..., :2]).max(initial=0) > _NEARLY:
            raise ModelError("A rotation of the plane must be about the z axis.")
        return cls.of(wrap(2 * np.arctan2(quaternion[..., 2], quaternion[..., 3])))


class SO3(Rotation):
    """A rotation of space, stored as a unit quaternion x, y, z, w. A step is a rotation vector."""

    size, dim, space = 4, 3, 3

    @classmethod
    def exp(cls, step: Any) -> Self:
        vector = split(step)
        square = sum(part * part for part in vector)
        angle = np.sqrt(np.where(square < _SMALL, 1.0, square))
        scale = np.where(square < _SMALL, 0.5 - square * (1 / 48 - square / 3840), np.sin(angle / 2) / angle)
        real = np.where(square < _SMALL, 1 - square * (1 / 8 - square / 384), np.cos(angle / 2))
        return cls.of(*(scale * part for part in vector), real)

    def _log_scale(self) -> Any:
        """The rotation vector, of at most half a turn, over the quaternion's first three numbers."""
        *vector, real = self.parts
        square = sum(part * part for part in vector)
        sine, sign = np.sqrt(np.where(square < _SMALL, 1.0, square)), np.where(real < 0, -2.0, 2.0)
        series = 1 + square * (1 / 6 + square * (3 / 40 + square * (5 / 112)))
        return sign * np.where(square < _SMALL, series, np.arctan2(sine, abs(real)) / sine)

    def log(self) -> Any:
        scale = self._log_scale()
        return join(*(scale * part for part in self.parts[:3]))

    def inverse(self) -> Self:
        x, y, z, w = self.parts
        return self.of(-x, -y, -z, w)

    def compose(self, other: Self) -> Self:
        (*a, v), (*b, w) = self.parts, other.parts
        vector = (v * q + w * p + c for p, q, c in zip(a, b, _cross(a, b), strict=True))
        return self.of(*vector, v * w - a[0] * b[0] - a[1] * b[1] - a[2] * b[2])

    def normalised(self) -> Self:
        length = np.sqrt(sum(part * part for part in self.parts))
        if length == 0 if isinstance(length, float) else np.any(length == 0):
            raise ModelError("A quaternion of zeros is no rotation. The identity is 0, 0, 0, 1.")
        return self.of(*(part / length for part in self.parts))

    def _moved(self, *point: Any) -> tuple[Any, ...]:
        return _swirl(self.parts[:3], point, 2 * self.parts[3], 2.0)

    @classmethod
    def _from_quaternion(cls, quaternion: Floats) -> Self:
        return cls(quaternion)


class Pose(Motion):
    """A translation and a rotation: it moves points from its own frame to the world's."""

    turns: ClassVar[type[Rotation]]

    @property
    def x(self) -> Any:
        return self.parts[0]

    @property
    def y(self) -> Any:
        return self.parts[1]

    @property
    def translation(self) -> Any:
        return join(*self.parts[: self.space])

    @property
    def rotation(self) -> Any:
        return self.turns.of(*self.parts[self.space :])

    @classmethod
    def from_parts(cls, translation: Any, rotation: Any) -> Self:
        """The rotation may be ours or SciPy's."""
        turn = rotation if isinstance(rotation, cls.turns) else cls.turns.read(rotation)
        return cls(join(*split(translation), *turn.parts))

    @classmethod
    def read(cls, given: Any) -> Self:
        """A SciPy rigid transform serves too, in space."""
        return cls.from_matrix(given.as_matrix()) if hasattr(given, "as_matrix") else super().read(given)

    def matrix(self) -> Any:
        """Homogeneous."""
        top = np.concatenate([self.rotation.matrix(), self.translation[..., None]], axis=-1)
        last = np.broadcast_to(np.eye(self.space + 1)[-1:], (*top.shape[:-2], 1, self.space + 1))
        return np.concatenate([top, last], axis=-2)

    @classmethod
    def from_matrix(cls, matrix: Any) -> Self:
        matrix = _square(matrix, cls.space + 1, cls.__name__)
        if not abs(matrix[..., -1, :] - np.eye(cls.space + 1)[-1]).max(initial=0) < _NEARLY:
            raise ModelError("The last row of a homogeneous matrix must be zeros and then a one.")
        return cls.from_parts(matrix[..., :-1, -1], cls.turns.from_matrix(matrix[..., :-1, :-1]))

    def _moved(self, *point: Any) -> tuple[Any, ...]:
        return tuple(a + b for a, b in zip(self.rotation._moved(*point), self.parts, strict=False))

    def _seen(self, *point: Any) -> tuple[Any, ...]:
        """A point of the world in this frame. Subtracting first keeps digits far from the origin."""
        offset = [a - b for a, b in zip(point, self.parts, strict=False)]
        return (
            _turn_back(self.parts[2], *offset) if self.space == 2 else self.rotation.inverse()._moved(*offset)
        )

    def to_local(self, point: Any) -> Any:
        """The same as `pose.inverse() @ point`."""
        if len(parts := split(point)) != self.space:
            raise ModelError(f"{type(self).__name__} sees points of {self.space} numbers, not {len(parts)}.")
        return join(*self._seen(*parts))

    def inverse(self) -> Self:
        return self.of(*self._seen(*[0.0] * self.space), *self.rotation.inverse().parts)

    def compose(self, other: Self) -> Self:
        return self.of(*self._moved(*other.parts[: self.space]), *self.rotation.compose(other.rotation).parts)

    def between(self, other: Self) -> Self:
        return self.of(*self._seen(*other.parts[: self.space]), *self.rotation.between(other.rotation).parts)

    def normalised(self) -> Self:
        return self.of(*self.parts[: self.space], *self.rotation.normalised().parts)


class SE2(Pose):
    """A pose in the plane, stored as x, y and the angle."""

    size, dim, space, turns = 3, 3, 2, SO2

    @property
    def theta(self) -> Any:
        return self.parts[2]

    @classmethod
    def exp(cls, step: Any) -> Self:
        x, y, angle = split(step)
        scale = _sinc(angle / 2)
        return cls.of(*_turn(angle / 2, scale * x, scale * y), angle)

    def log(self) -> Any:
        angle = wrap(self.theta)
        scale = 1 / _sinc(angle / 2)
        return join(*_turn_back(angle / 2, scale * self.x, scale * self.y), angle)


class SE3(Pose):
    """A pose in space, stored as x, y, z and a unit quaternion x, y, z, w."""

    size, dim, space, turns = 7, 6, 3, SO3

    @property
    def z(self) -> Any:
        return self.parts[2]

    @classmethod
    def exp(cls, step: Any) -> Self:
        parts = split(step)
        square = sum(part * part for part in parts[3:])
        angle, is_small = np.sqrt(np.where(square < 100 * _SMALL, 1.0, square)), square < 100 * _SMALL
        once = np.where(is_small, _series(square, 2), 2 * (np.sin(angle / 2) / angle) ** 2)
        twice = np.where(is_small, _series(square, 3), (angle - np.sin(angle)) / angle**3)
        return cls.of(*_swirl(parts[3:], parts[:3], once, twice), *SO3.exp(join(*parts[3:])).parts)

    def log(self) -> Any:
        scale = self.rotation._log_scale()
        vector = [scale * part for part in self.parts[3:6]]
        square = sum(part * part for part in vector)
        is_small = square < 100 * _SMALL
        series = 1 / 12 + square * (1 / 720 + square * (1 / 30240 + square / 1209600))
        twice = np.where(is_small, series, (1 - scale * self.parts[6] / 2) / np.where(is_small, 1.0, square))
        return join(*_swirl(vector, self.parts[:3], -0.5, twice), *vector)


class Camera(Manifold):
    """An `SE3` pose, a focal length and two coefficients of radial distortion. It looks along its z axis."""

    size, dim = 10, 9

    @property
    def pose(self) -> SE3:
        return SE3.of(*self.parts[:7])

    @property
    def intrinsics(self) -> Any:
        return join(*self.parts[7:])

    def retract(self, step: Any) -> Self:
        parts = split(step)
        rest = (a + b for a, b in zip(self.parts[7:], parts[6:], strict=True))
        return self.of(*self.pose.retract(join(*parts[:6])).parts, *rest)

    def local(self, other: Self) -> Any:
        return join(*split(self.pose.local(other.pose)), *split(other.intrinsics - self.intrinsics))

    def normalised(self) -> Self:
        return self.of(*self.pose.normalised().parts, *self.parts[7:])


def _series(square: Any, first: int) -> Any:
    """The sum over k of (-square)^k / (first + 2k)!"""
    total = 0.0
    for k in range(4, -1, -1):
        total = 1 / math.factorial(first + 2 * k) - square * total
    return total


def _square(matrix: Any, size: int, owner: str) -> Floats:
    array = numbers(matrix, owner)
    if array.shape[-2:] != (size, size):
        raise ModelError(f"{owner} needs matrices of shape {(size, size)}, not {array.shape}.")
    return array
