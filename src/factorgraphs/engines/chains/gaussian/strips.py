"""Arithmetic on short rows of flat arrays, written as vector instructions.

LLVM's own vector loops begin to pay at some thirty numbers, and a state has about four. Each function here
has a NumPy body that says what it does, and instructions that kernels get in its place.

A result that is under `tolerance` times the size of its terms is only their rounding, and becomes zero.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.runtime.kernels import inline, intrinsic, reassociating

_NEGLIGIBLE = 1e-150
"""So does anything smaller than this, since processors are slow near underflow."""
_SHORT, _LONG = (4, 1), (16, 8, 4, 2, 1)


class _Strip:
    """Builds the instructions for `length` neighbouring columns, from `column` on."""

    def __init__(self, builder: Any, column: Any, length: int) -> None:
        from llvmlite import ir

        self.builder, self.column, self.length = builder, column, length
        self.type = ir.VectorType(ir.DoubleType(), length)
        self.zero = self.type([0.0] * length)

    def _address(self, row: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(row, [self.column]), self.type.as_pointer())

    def load(self, row: Any) -> Any:
        return self.builder.load(self._address(row), align=8)

    def store(self, value: Any, row: Any) -> None:
        self.builder.store(value, self._address(row), align=8)

    def spread(self, number: Any) -> Any:
        from llvmlite import ir

        first = self.builder.insert_element(self.zero, number, ir.IntType(32)(0))
        everywhere = ir.VectorType(ir.IntType(32), self.length)([0] * self.length)
        return self.builder.shuffle_vector(first, self.zero, everywhere)

    def call(self, name: str, *values: Any) -> Any:
        from llvmlite import ir
        from numba.core.cgutils import get_or_insert_function

        kind = ir.FunctionType(self.type, [self.type] * len(values))
        function = get_or_insert_function(self.builder.module, kind, f"llvm.{name}.v{self.length}f64")
        return self.builder.call(function, values)

    def cleaned(self, value: Any, size: Any, tolerance: Any) -> Any:
        if tolerance is None:
            return value
        bound = self.call("fmuladd", size, self.spread(tolerance), self.type([_NEGLIGIBLE] * self.length))
        is_rounding = self.builder.fcmp_ordered("<", self.call("fabs", value), bound)
        return self.builder.select(is_rounding, self.zero, value)

    def terms(self, weights: Any, step: Any, rows: Any, pitch: Any, count: Any) -> Iterator[tuple[Any, Any]]:
        """Yields once, inside a loop: each weight, and the address of its row."""
        builder = self.builder
        with _loop(builder, count.type(0), count, 1) as i:
            weight = builder.load(builder.gep(weights, [builder.mul(i, step)]))
            yield self.spread(weight), builder.gep(rows, [builder.mul(i, pitch)])

    def total(
        self, first: Any, terms: Iterator[tuple[Any, Any]], tolerance: Any = None, scale: Any = None
    ) -> Any:
        from numba.core.cgutils import alloca_once_value

        builder = self.builder
        total, size = alloca_once_value(builder, first), alloca_once_value(builder, self.call("fabs", first))
        for weight, row in terms:
            cells = self.load(row)
            builder.store(self.call("fmuladd", weight, cells, builder.load(total)), total)
            sizes = self.call("fabs", weight), self.call("fabs", cells)
            builder.store(self.call("fmuladd", *sizes, builder.load(size)), size)
        total, size = builder.load(total), builder.load(size)
        if scale is not None:  # Before cleaning, to which a sum of small squares would look negligible.
            total, size = builder.fmul(total, scale), builder.fmul(size, scale)
        return self.cleaned(total, size, tolerance)


@contextmanager
def _loop(builder: Any, first: Any, stop: Any, step: int) -> Iterator[Any]:
    """A loop that LLVM leaves as it is."""
    from llvmlite import ir

    module, before = builder.module, builder.block
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", first, stop), body, after)
    builder.position_at_end(body)
    index = builder.phi(first.type)
    index.add_incoming(first, before)
    yield index
    following = builder.add(index, index.type(step))
    index.add_incoming(following, builder.block)
    hint = ir.MDValue(module, [], name=str(len(module.metadata)))
    hint.operands = (hint, module.add_metadata(["llvm.loop.disable_nonforced"]))
    builder.cbranch(builder.icmp_signed("<", following, stop), body, after).set_metadata("llvm.loop", hint)
    builder.position_at_end(after)


def _cover(
    builder: Any, lengths: tuple[int, ...], build: Callable[..., None], width: Any, *values: Any
) -> None:
    done = width.type(0)
    for length in lengths:
        stop = builder.and_(width, width.type(-length))
        with _loop(builder, done, stop, length) as column:
            build(_Strip(builder, column, length), *values)
        done = stop


def _shared(module: Any, letters: str, build: Callable[..., None], values: list[Any]) -> Any:
    """Long rows pay for a call, and one copy of their instructions is much quicker to compile."""
    from llvmlite import ir
    from numba.core.cgutils import get_or_insert_function

    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    function = get_or_insert_function(module, kind, f"factorgraphs_strips_{letters}")
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        builder = ir.IRBuilder(function.append_basic_block())
        _cover(builder, _LONG, build, *function.args)
        builder.ret_void()
    return function


def _by_strips(letters: str, build: Callable[..., None]) -> Callable[[Any], Any]:
    """The first argument is the width. A letter R stands for two: an array, and where a row starts in it."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        width, rest, values = given[0], zip(signature.args[1:], given[1:], strict=True), []
        for kind, value in rest:
            if hasattr(kind, "ndim"):
                value = builder.gep(context.make_array(kind)(context, builder, value).data, [next(rest)[1]])
            values.append(value)
        with builder.if_else(builder.icmp_signed("<", width, width.type(_LONG[0]))) as (short, long):
            with short:
                _cover(builder, _SHORT, build, width, *values)
            with long:
                builder.call(_shared(builder.module, letters, build, [width, *values]), [width, *values])
        return context.get_dummy_value()

    names = {"R": "float64[::1], int64", "i": "int64", "d": "float64"}
    return intrinsic(f"void(int64, {', '.join(names[letter] for letter in letters)})", generate)


def _build_combine(strip: _Strip, out: Any, base: Any, *rest: Any) -> None:
    strip.store(strip.total(strip.load(base), strip.terms(*rest[:5]), *rest[5:]), out)


def _build_turn(
    strip: _Strip, pivot: Any, weights: Any, rows: Any, pitch: Any, count: Any, *rest: Any
) -> None:
    builder, held, tolerance = strip.builder, strip.load(pivot), rest[4] if rest[4:] else None
    lead, inverse, share, signed = map(strip.spread, rest[:4])
    terms = partial(strip.terms, weights, count.type(1), rows, pitch, count)
    merged = strip.total(builder.fmul(lead, held), terms(), tolerance, inverse)
    strip.store(merged, pivot)
    own = builder.fmul(signed, held)
    shift = builder.fneg(
        strip.cleaned(strip.call("fmuladd", share, merged, own), strip.call("fabs", own), tolerance)
    )
    for weight, row in terms():
        cells = strip.load(row)
        moved = strip.call("fmuladd", weight, shift, cells)
        strip.store(strip.cleaned(moved, strip.call("fabs", cells), tolerance), row)


def _view(cells: Floats, first: int, step: int, count: int, width: int) -> Floats:
    return np.ndarray((count, width), np.float64, cells, 8 * first, (8 * step, 8))


def _cleaned(values: Floats, sizes: Floats, tolerance: float) -> Floats:
    return np.where(abs(values) < tolerance * sizes + _NEGLIGIBLE, 0.0, values)


@_by_strips("RR", lambda strip, out, source: strip.store(strip.load(source), out))
def copy(width: int, out: Floats, to: int, source: Floats, at: int) -> None:
    _view(out, to, 0, 1, width)[:] = _view(source, at, 0, 1, width)


@_by_strips("RRRiRii", _build_combine)
def combine(width: int, out: Floats, to: int, base: Floats, at: int, *rest: Any) -> None:
    """out = base + the sum of `count` rows, `pitch` apart, times weights that lie `step` apart."""
    weights, first_weight, step, rows, first_row, pitch, count = rest
    terms = _view(weights, first_weight, step, count, 1) * _view(rows, first_row, pitch, count, width)
    _view(out, to, 0, 1, width)[:] = _view(base, at, 0, 1, width) + terms.sum(axis=0)


@_by_strips("RRRiRiid", _build_combine)
def combine_cleanly(width: int, out: Floats, to: int, base: Floats, at: int, *rest: Any) -> None:
    weights, first_weight, step, rows, first_row, pitch, count, tolerance = rest
    terms = _view(weights, first_weight, step, count, 1) * _view(rows, first_row, pitch, count, width)
    terms = np.vstack([_view(base, at, 0, 1, width), terms])
    _view(out, to, 0, 1, width)[:] = _cleaned(terms.sum(axis=0), abs(terms).sum(axis=0), tolerance)


@_by_strips("RRRiiddddd", _build_turn)
def turn_cleanly(width: int, cells: Floats, pivot: int, *rest: Any) -> None:
    """Apply a reflection to a pivot row and `count` others. `sources.reflect` gives the equations."""
    weights, first_weight, rows, first_row, pitch, count, lead, inverse, share, signed, tolerance = rest
    held, others = _view(cells, pivot, 0, 1, width), _view(rows, first_row, pitch, count, width)
    column = _view(weights, first_weight, 1, count, 1)
    terms = np.vstack([lead * held, column * others])
    merged = _cleaned(terms.sum(axis=0) * inverse, abs(terms).sum(axis=0) * inverse, tolerance)
    shift = _cleaned(share * merged + signed * held, abs(signed * held), tolerance)
    held[:], others[:] = merged, _cleaned(others - column * shift, abs(others), tolerance)


@_by_strips("RRRiidddd", _build_turn)
def turn(width: int, cells: Floats, pivot: int, *rest: Any) -> None:
    turn_cleanly(width, cells, pivot, *rest, 0.0)


@inline
def get(cells: Floats, at: int) -> float:
    """An unsigned index spares the test for one that counts from the end."""
    return cells[np.uint64(at)]  # type: ignore[no-any-return]


@inline
def put(cells: Floats, at: int, value: float) -> None:
    cells[np.uint64(at)] = value


@reassociating
def dot(width: int, first: Floats, at: int, second: Floats, other: int) -> tuple[float, float]:
    """The product of two rows, and the size of its terms."""
    total = size = 0.0
    for k in range(width):
        term = first[np.uint64(at + k)] * second[np.uint64(other + k)]
        total, size = total + term, size + abs(term)
    return total, size
