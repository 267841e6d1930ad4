"""The tapes that a solver needs, made once for each kind of factor and of variable."""

from functools import lru_cache
from typing import Any, NamedTuple

from factorgraphs.engines.nonlinear.tape import COMMON, OWN, STATE, STEP, Tape, compile_tape
from factorgraphs.errors import ModelError
from factorgraphs.model.derivatives import Dual, push_forward
from factorgraphs.model.formulas import Formula, Recording, apply
from factorgraphs.model.losses import Loss
from factorgraphs.model.reals import Reals
from factorgraphs.model.residuals import Form, trace
from factorgraphs.model.tracing import Traced


class Kind(NamedTuple):
    """Factors of one kind share a tape.

    Their parameters are the data, then the entries of the matrix that whitens, then for constraints a shift
    for each row, and then the square of the scale of any loss.
    """

    formula: Formula
    domains: tuple[Reals, ...]
    data_size: int
    entries: tuple[tuple[int, int], ...]
    has_constraints: bool
    loss: type[Loss] | None


def parameter_count(kind: Kind) -> int:
    return (
        kind.data_size
        + len(kind.entries)
        + kind.has_constraints * len(kind.formula.outputs)
        + bool(kind.loss)
    )


@lru_cache(256)
def linearisation(kind: Kind, are_common: tuple[bool, ...]) -> Tape:
    """A factor's cost, its residuals, and its Jacobian column by column. A loss reweights the last two."""
    recording, inputs, duals, count = Recording(Traced), [], [], 0
    for slot, reals in enumerate(kind.domains):
        point = recording.inputs(reals.size)
        inputs += [(STATE, slot, offset) for offset in range(reals.size)]
        steps = [Dual(0.0, {count + k: 1.0}) for k in range(reals.freedom)]
        moved = push_forward(_retraction(reals), [*(Dual(part, {}) for part in point), *steps])
        duals += [Dual(part, dual.slopes) for part, dual in zip(point, moved, strict=True)]
        count += reals.freedom
    parameters = recording.inputs(len(are_common))
    inputs += [(COMMON if flag else OWN, 0, are_common[:i].count(flag)) for i, flag in enumerate(are_common)]
    raw = push_forward(kind.formula, duals + [Dual(datum, {}) for datum in parameters[: kind.data_size]])
    weights, rest = parameters[kind.data_size :], parameters[kind.data_size + len(kind.entries) :]

    def whitened(vector: list[Any], start: list[Any]) -> list[Any]:
        for (i, j), weight in zip(kind.entries, weights, strict=False):
            start[i] = start[i] + weight * vector[j]
        return start

    residuals = whitened(
        [dual.value for dual in raw], rest[: len(raw)] if kind.has_constraints else [0.0] * len(raw)
    )
    square = sum(residual * residual for residual in residuals)
    cost, gain = square / 2, 1.0
    if kind.loss:
        (robust,) = push_forward(trace(kind.loss.cost, (Form(()),))[0], [Dual(square / rest[-1], {0: 1.0})])
        cost, gain = rest[-1] * robust.value, apply("sqrt", 2 * robust.slopes.get(0, 0.0))
    outputs = [cost, *(gain * residual for residual in residuals)]
    for k in range(count):
        outputs += [
            gain * each for each in whitened([dual.slopes.get(k, 0.0) for dual in raw], [0.0] * len(raw))
        ]
    return compile_tape(recording.formula(outputs), inputs)


@lru_cache(256)
def _retraction(reals: Reals) -> Formula:
    def move(point: Any, step: Any) -> Any:
        return point.retract(step).values if reals.manifold else point + step

    formula, _ = trace(move, (Form.of(reals), Form((reals.freedom,))))
    if len(formula.outputs) != reals.size:
        raise ModelError(f"retract must give a point of {reals.size} numbers, not {len(formula.outputs)}.")
    return formula


@lru_cache(256)
def retraction(reals: Reals) -> Tape:
    """From a point at the first place and a step at the second."""
    inputs = [(STATE, 0, i) for i in range(reals.size)] + [(STEP, 1, i) for i in range(reals.freedom)]
    return compile_tape(_retraction(reals), inputs)


@lru_cache(256)
def composition(reals: Reals) -> Tape:
    """From a point, and a motion as the factor's own numbers."""
    formula, _ = trace(lambda a, b: (a @ b).values if reals.manifold else a + b, (Form.of(reals),) * 2)
    return compile_tape(formula, [(kind, 0, i) for kind in (STATE, OWN) for i in range(reals.size)])
