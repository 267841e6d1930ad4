"""SciPy's BLAS for kernels, called by name so that they can be cached. Matrices are flat, in C order."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.runtime.kernels import inline, intrinsic


def _external(name: str, letters: int, signature: str) -> Callable[[Any], Any]:
    """A routine that takes everything by address. Its first few arguments are the codes of letters."""

    def generate(context: Any, builder: Any, types: Any, arguments: Any) -> Any:
        from llvmlite import ir
        from numba.core import cgutils

        addresses, byte = [], ir.IntType(8)
        for i, (kind, value) in enumerate(zip(types.args, arguments, strict=True)):
            if hasattr(kind, "ndim"):
                address = context.make_array(kind)(context, builder, value).data
            else:
                is_real = isinstance(value.type, ir.DoubleType)
                narrowed = value if is_real else builder.trunc(value, byte if i < letters else ir.IntType(32))
                address = cgutils.alloca_once_value(builder, narrowed)
            addresses.append(builder.bitcast(address, byte.as_pointer()))
        function = ir.FunctionType(ir.VoidType(), [byte.as_pointer()] * len(addresses))
        builder.call(
            cgutils.get_or_insert_function(builder.module, function, f"factorgraphs_{name}"), addresses
        )
        return context.get_dummy_value()

    signature = ", ".join({"i": "int64", "d": "float64", "M": "float64[::1]"}[letter] for letter in signature)
    return intrinsic(f"void({signature})", generate, partial(_link, name))


def _link(name: str) -> None:
    from llvmlite.binding import add_symbol
    from numba.extending import get_cython_function_address

    add_symbol(f"factorgraphs_{name}", get_cython_function_address("scipy.linalg.cython_blas", name))


def _matrix(flat: Floats, rows: int, columns: int, pitch: int, letter: int = ord("N")) -> Floats:
    """In Fortran's order, as BLAS sees it, after any transposing."""
    if letter != ord("N"):
        return _matrix(flat, columns, rows, pitch).T
    return np.ndarray((rows, columns), np.float64, flat, 0, (8, 8 * pitch))


@_external("dgemm", 2, "iiiiidMiMidMi")
def _gemm(ta: int, tb: int, m: int, n: int, k: int, alpha: float, *rest: Any) -> None:
    a, lda, b, ldb, beta, c, ldc = rest
    out = _matrix(c, m, n, ldc)
    out[:] = alpha * _matrix(a, m, k, lda, ta) @ _matrix(b, k, n, ldb, tb) + (beta * out if beta else 0)


@_external("dtrsm", 4, "iiiiiidMiMi")
def _trsm(side: int, half: int, ta: int, _: int, m: int, n: int, alpha: float, *rest: Any) -> None:
    a, lda, b, ldb = rest
    size, out = m if side == _L else n, _matrix(b, m, n, ldb)
    triangle = (np.tril if half == _L else np.triu)(_matrix(a, size, size, lda))
    triangle, out = triangle if (ta == _N) == (side == _L) else triangle.T, out if side == _L else out.T
    out[:] = alpha * np.linalg.solve(triangle, out)


@_external("dsyrk", 2, "iiiidMidMi")
def _syrk(_: int, __: int, n: int, k: int, alpha: float, *rest: Any) -> None:
    a, lda, beta, c, ldc = rest
    rows, out, half = _matrix(a, n, k, lda), _matrix(c, n, n, ldc), np.tril_indices(n)
    out[half] = alpha * (rows @ rows.T)[half] + beta * out[half]


_N, _T, _L, _U, _R = map(ord, "NTLUR")


@inline
def multiply(
    shape: tuple[int, int, int],
    a: Floats,
    flip_a: bool,
    b: Floats,
    flip_b: bool,
    scale: float,
    keep: float,
    out: Floats,
) -> None:
    """out = keep out + scale A B, where A is m by k and B is k by n. A flipped one is stored transposed."""
    m, k, n = shape
    _gemm(
        _T if flip_b else _N,
        _T if flip_a else _N,
        n,
        m,
        k,
        scale,
        b,
        k if flip_b else n,
        a,
        m if flip_a else k,
        keep,
        out,
        n,
    )


@inline
def divide(rows: int, size: int, lower: Floats, flipped: bool, out: Floats) -> None:
    """Multiply rows from the right by the inverse of a lower triangle, or of its transpose."""
    _trsm(_L, _U, _T if flipped else _N, _N, size, rows, 1.0, lower, size, out, size)


@inline
def complete_square(width: int, rest: int, pitch: int, upper: Floats) -> None:
    """From [[U, B], [0, C]] to [[U, X], [0, C - X'X]], where U'X = B. C is an upper triangle too."""
    _trsm(_R, _L, _T, _N, rest, width, 1.0, upper, pitch, upper[width:], pitch)
    _syrk(_L, _N, rest, width, -1.0, upper[width:], pitch, 1.0, upper[width * (pitch + 1) :], pitch)


_users, _lock, _counts = 0, threading.Lock(), list[int]()


@cache
def _libraries() -> Any:
    import scipy.linalg  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """Its own threads would compete with ours, and make the last digits depend on their number."""
    global _users
    with _lock:
        if not _users:
            _counts[:] = [library.get_num_threads() for library in _libraries()]
            for library in _libraries():
                library.set_num_threads(1)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            for library, count in zip(_libraries(), () if _users else _counts, strict=False):
                library.set_num_threads(count)
