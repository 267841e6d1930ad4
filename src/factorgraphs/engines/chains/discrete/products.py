"""A vector times a matrix, as sums of products or maxima of sums, with the result held in registers.

LLVM vectorises only innermost loops, which would load and store the result for every row. So these spell
out their vector instructions, which it then fits to any processor.
"""

from collections.abc import Callable, Sized
from typing import Any

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.runtime.kernels import fusing, inline, intrinsic

OVERRUN = 3
"""The spare numbers that must follow the matrix and the result, since columns go in fours."""

Block = Callable[[Floats, int, Floats, int, int, Floats, int], None]


def _block(width: int, is_max: bool) -> Block:
    """Fills `width` entries of `out` from `column` on, using as many columns of the matrix."""

    def block(
        vector: Floats, count: int, matrix: Floats, at: int, size: int, out: Floats, column: int
    ) -> None:
        part = matrix[at : at + count * size].reshape(count, size)[:, column : column + width]
        found = (vector[:count, None] + part).max(axis=0) if is_max else vector[:count] @ part
        out[column : column + len(found)] = found

    def generate(context: Any, builder: Any, types: Any, arguments: Any) -> Any:
        from llvmlite import ir
        from numba.core import cgutils

        _, count, _, at, size, _, column = arguments
        vector, matrix, out = (
            context.make_array(types.args[i])(context, builder, arguments[i]).data for i in (0, 2, 5)
        )
        wide, index = ir.VectorType(ir.DoubleType(), width), ir.IntType(32)

        def columns(data: Any, offset: Any) -> Any:
            return builder.bitcast(builder.gep(data, [builder.add(offset, column)]), wide.as_pointer())

        def term(i: Any) -> Any:
            single = builder.insert_element(wide(None), builder.load(builder.gep(vector, [i])), index(0))
            spread = builder.shuffle_vector(single, single, ir.VectorType(index, width)(None))
            row = builder.load(columns(matrix, builder.add(at, builder.mul(i, size))), align=8)
            return builder.fadd(spread, row) if is_max else builder.fmul(spread, row, flags=["contract"])

        result = cgutils.alloca_once_value(builder, term(count.type(0)))
        with cgutils.for_range(builder, count, start=count.type(1)) as loop:
            old, new = builder.load(result), term(loop.index)
            if is_max:
                builder.store(builder.select(builder.fcmp_ordered(">", old, new), old, new), result)
            else:
                builder.store(builder.fadd(old, new, flags=["contract"]), result)
        builder.store(builder.load(result), columns(out, count.type(0)), align=8)
        return context.get_dummy_value()

    block.__name__ = f"_{'max' if is_max else 'sum'}_{width}"
    array = "float64[::1]"
    return intrinsic(f"void({array}, int64, {array}, int64, int64, {array}, int64)", generate)(block)


_sum_4, _sum_16, _sum_32 = (_block(width, False) for width in (4, 16, 32))
_max_4, _max_16, _max_32 = (_block(width, True) for width in (4, 16, 32))


def _allocate_four(context: Any, builder: Any, types: Any, _: Any) -> Any:
    from numba.core import cgutils

    array, count = context.make_array(types.return_type)(context, builder), cgutils.intp_t
    data = cgutils.alloca_once(builder, context.get_data_type(types.return_type.dtype), 4)
    context.populate_array(
        array, data=data, shape=[count(4)], strides=[count(8)], itemsize=count(8), meminfo=None
    )
    return array._getvalue()


@intrinsic("float64[::1]()", _allocate_four)
def registers() -> Floats:
    """Room for four numbers, until the caller returns. In unrolled loops they need no memory at all."""
    return np.empty(4)


@inline
def product(
    vector: Floats, count: int, matrix: Floats, at: int, size: int, out: Floats, is_max: bool
) -> None:
    """The matrix has `count` rows of `size` numbers, and begins at `at` in a flat array."""
    column = 0
    while column + 32 <= size + OVERRUN:
        if is_max:
            _max_32(vector, count, matrix, at, size, out, column)
        else:
            _sum_32(vector, count, matrix, at, size, out, column)
        column += 32
    if column + 16 <= size + OVERRUN:
        if is_max:
            _max_16(vector, count, matrix, at, size, out, column)
        else:
            _sum_16(vector, count, matrix, at, size, out, column)
        column += 16
    while column < size:
        if is_max:
            _max_4(vector, count, matrix, at, size, out, column)
        else:
            _sum_4(vector, count, matrix, at, size, out, column)
        column += 4


@fusing
def small_product(states: Sized, vector: Floats, matrix: Floats, at: int, out: Floats) -> None:
    """Sums for a few states, where packing them into vectors would cost more than it saves."""
    size = len(states)
    for j in range(size):
        total = vector[0] * matrix[np.uint64(at + j)]
        for i in range(1, size):
            total += vector[i] * matrix[np.uint64(at + i * size + j)]
        out[j] = total
