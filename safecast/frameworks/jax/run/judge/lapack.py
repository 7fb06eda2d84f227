"""Judges a call of LAPACK by what its results must multiply to, since they are not unique.

Each equation gets the call's options, and its operands and results as batches in float64.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from safecast.frameworks.jax.run.judge.bounded import Bounded, is_inexact, precision_of
from safecast.frameworks.jax.run.literals import Array, numpy_dtype
from safecast.frameworks.jax.run.program import Op, Value
from safecast.judge import RIGHT, Mismatch, OutputKey, Verdict
from safecast.judge.tolerance import TOLERANCES
from safecast.table import TensorType

RunAlone = Callable[[Op, Sequence[Array]], Sequence[Array] | None]
"""Has XLA run one op on its distinct inputs, with optimisation off. None if it cannot."""
Options = Mapping[str, str]
Equations = Iterator[tuple[Sequence[Array], Array]]
"""The factors of a product, and what that product must be."""

TWIN_DTYPES = {"float32": "float64", "complex64": "complex128"}
TWIN_DTYPES |= {wide: narrow for narrow, wide in TWIN_DTYPES.items()}
_TWIN_PREFIXES = dict(zip("sdcz", "dszc", strict=True))
_TARGET = re.compile(r"lapack_([sdcz])(\w+)")
_TOLERANCE = TOLERANCES["cpu"]["float64 kernel"]
_MOST_COLUMNS = 64


class Examination(NamedTuple):
    verdict: Verdict
    expected: Sequence[Bounded] = ()
    """If it is wrong: one right answer."""


def routine_of(op: Op) -> str:
    """Such as "sgetrf", or "" for any other op."""
    found = op.name == "custom_call" and _TARGET.fullmatch(op.word("call_target_name"))
    return (found[1] + found[2]).removesuffix("_ffi") if found else ""


def twin_target(target: str) -> str:
    """The same routine in the other precision."""
    return _TARGET.sub(lambda found: f"lapack_{_TWIN_PREFIXES[found[1]]}{found[2]}", target)


def examine(
    op: Op, given: Mapping[Value, Array], results: Sequence[Array], run_alone: RunAlone
) -> Examination:
    """A residual convicts only if the twin routine shows that the dtype holds a better answer."""
    operands, dtype = [given[x] for x in op.operands], op.operands[0].type.dtype
    if not op.word("call_target_name").endswith("_ffi") or routine_of(op)[1:] not in _EQUATIONS:
        return Examination(Verdict("unchecked", "no equation is known for it"))
    if (residual := _residual(op, operands, results)) is None:
        return Examination(Verdict("unchecked", "it has no finite case with an equation"))
    if residual <= (allowed := _TOLERANCE.share(precision_of(dtype).eps)):
        return Examination(RIGHT)
    twin = _twin(op)
    pairs = list(zip(operands, twin.operands, strict=True))
    inputs = [_flushed(x.astype(numpy_dtype(value.type.dtype))) for x, value in pairs]
    is_same_problem = all(
        map(functools.partial(np.allclose, atol=0, equal_nan=True), inputs, map(_flushed, operands))
    )
    if is_same_problem and (others := run_alone(twin, inputs)):
        better = [_flushed(x.astype(like.dtype)) for x, like in zip(others, results, strict=True)]
        rest = _residual(op, operands, better, results[-1])
        if rest is not None and rest * _TOLERANCE.margin**2 <= min(residual, allowed):
            size = f"a residual of {residual:.2g}" if residual < np.inf else "NaN or inf"
            detail = f"LAPACK's {routine_of(op)} leaves {size}, where {rest:.1g} is possible"
            mismatch = Mismatch(OutputKey("result", 0), got=1 - min(residual, 1), want=1)
            return Examination(Verdict("wrong result", detail, (mismatch,)), [*map(_near, better)])
    return Examination(Verdict("unchecked", "its dtype holds no answer with a small residual"))


def _twin(op: Op) -> Op:
    def other(values: Sequence[Value]) -> tuple[Value, ...]:
        types = (value.type for value in values)
        return tuple(Value(TensorType(TWIN_DTYPES.get(x, x), shape)) for x, shape in types)

    attrs = {**op.attrs, "call_target_name": twin_target(op.attrs["call_target_name"])}
    return replace(op, operands=other(op.operands), results=other(op.results), attrs=attrs)


def _flushed(x: Array) -> Array:
    return x * ~(np.abs(x) < precision_of(x.dtype.name).underflow) if x.dtype.kind in "fc" else x


def _near(x: Array) -> Bounded:
    if not is_inexact(x.dtype.name):
        return Bounded.exactly(x)
    radius = _TOLERANCE.least_share * np.abs(x[np.isfinite(x)]).max(initial=0)
    return Bounded(Bounded.exactly(x).value, np.full(x.shape, radius, np.float64))


def _residual(
    op: Op, operands: Sequence[Array], results: Sequence[Array], *statuses: Array
) -> float | None:
    """The worst of the batch, over the size of its terms. A stable method keeps that small however
    ill-conditioned a matrix is. Left out are matrices that are not finite, or that it refuses."""
    batch = operands[0].shape[:-2]

    def stacked(x: Array) -> Array:
        return x.reshape(int(np.prod(batch)), *x.shape[len(batch) :])

    if not all(x.size for x in (operands[0], results[0])):
        return None
    finite = (np.isfinite(x).all(tuple(range(1, x.ndim))) for x in map(stacked, operands))
    codes = (stacked(x) == 0 for x in (results[-1], *statuses) if x.shape == batch)
    if not (kept := np.all([*finite, *codes], 0)).any():
        return None
    arrays = (Bounded.exactly(stacked(x)[kept]).value for x in (*operands, *results))
    pairs = re.findall(r"(\w+) = (\w+)", op.attrs.get("mhlo.backend_config", ""))
    options = {name: chr(int(word)) if word.isdigit() else word for name, word in pairs}
    least, ratios = precision_of(operands[0].dtype.name).underflow / _TOLERANCE.least_share, []
    try:
        for factors, target in _EQUATIONS[routine_of(op)[1:]](options, *arrays):
            gap = np.abs(functools.reduce(np.matmul, factors) - target).max((1, 2))
            terms = functools.reduce(np.matmul, map(np.abs, factors)) + np.abs(target)
            ratios.append(np.where(gap <= least, 0, gap / terms.max((1, 2))).max())
    except (LookupError, TypeError, ValueError):  # a pivot out of range, or another signature
        return np.inf
    return float(np.nan_to_num(np.max(ratios), nan=np.inf, posinf=np.inf)) if ratios else None


def _some(x: Array) -> Array:
    """Columns, spread over its width."""
    return x[..., np.linspace(0, x.shape[-1] - 1, min(x.shape[-1], _MOST_COLUMNS)).astype(int)]


def _adjoint(x: Array) -> Array:
    return np.asarray(x.swapaxes(-1, -2).conj())


def _identity(rows: int, columns: int) -> Array:
    return np.asarray(np.arange(rows)[None, :, None] == _some(np.arange(columns)))


def _triangle(options: Options, x: Array, offset: int = 0) -> Array:
    return np.tril(x, -offset) if options["uplo"] == "L" else np.triu(x, offset)


def _hermitian(options: Options, x: Array) -> Array:
    strict = _triangle(options, x, 1)
    return np.asarray(strict + _adjoint(strict) + x.real * np.eye(x.shape[-1]))


def _reflected(packed: Array, scales: Array, x: Array, is_adjoint: bool = False) -> Array:
    """`x` under the product of the Householder reflections that are packed below a diagonal."""
    x = np.broadcast_to(x, (len(packed), *x.shape[1:])).astype(packed.dtype)
    for n in range(scales.shape[1])[:: 1 if is_adjoint else -1]:
        vector, scale = packed[:, n:, n : n + 1].copy(), scales[:, n, None, None]
        vector[:, 0] = 1
        x[:, n:] -= (scale.conj() if is_adjoint else scale) * vector * (_adjoint(vector) @ x[:, n:])
    return x


def _orthonormal(x: Array) -> Equations:
    yield (_adjoint(x), _some(x)), _identity(x.shape[-1], x.shape[-1])


def _cholesky(options: Options, a: Array, factor: Array, _: Array) -> Equations:
    lower = np.tril(factor) if options["uplo"] == "L" else _adjoint(np.triu(factor))
    yield (lower, _some(_adjoint(lower))), _some(_hermitian(options, a))


def _lu(_: Options, a: Array, packed: Array, pivots: Array, _status: Array) -> Equations:
    rank, each, swapped = pivots.shape[1], np.arange(len(a)), _some(a)
    for n, rows in enumerate(pivots.T - 1):
        swapped[each, n], swapped[each, rows] = swapped[each, rows], swapped[each, n]
    lower = np.tril(packed[..., :rank], -1) + np.eye(a.shape[1], rank)
    yield (lower, _some(np.triu(packed[:, :rank]))), swapped


def _triangular_solve(options: Options, a: Array, b: Array, x: Array) -> Equations:
    is_unit = options["diag"] == "U"
    a = _triangle(options, a, is_unit) + is_unit * np.eye(a.shape[-1])
    a = {"N": a, "T": a.swapaxes(1, 2), "C": _adjoint(a)}[options["trans_x"]]
    if options["side"] == "R":
        a, b, x = map(_adjoint, (a, b, x))
    yield (a, _some(x)), _some(b)


def _qr(_: Options, a: Array, packed: Array, scales: Array) -> Equations:
    yield (_reflected(packed, scales, _some(np.triu(packed))),), _some(a)


def _pivoted_qr(options: Options, a: Array, _: Array, *results: Array) -> Equations:
    packed, order, scales = results
    return _qr(options, np.take_along_axis(a, order[:, None] - 1, 2), packed, scales)


def _q(_: Options, packed: Array, scales: Array, q: Array) -> Equations:
    yield (_reflected(packed, scales, _identity(*q.shape[1:])),), _some(q)


def _times_q(options: Options, packed: Array, scales: Array, c: Array, x: Array) -> Equations:
    if is_right := options["left"] == "false":
        c, x = _adjoint(c), _adjoint(x)
    is_adjoint = (options["transpose"] == "true") != is_right
    yield (_reflected(packed, scales, _some(c), is_adjoint),), _some(x)


def _eigh(options: Options, a: Array, vectors: Array, values: Array, _: Array) -> Equations:
    a = _hermitian(options, a)
    if options["mode"] == "N":
        yield (values[:, None],), np.linalg.eigvalsh(a)[:, None]
    else:
        yield (vectors * values[:, None], _some(_adjoint(vectors))), _some(a)
        yield from _orthonormal(vectors)


def _svd(options: Options, a: Array, *results: Array) -> Equations:
    _, values, left, right, _ = results
    if options["mode"] == "N":
        yield (values[:, None],), np.linalg.svd(a, compute_uv=False)[:, None]
    else:
        rank = values.shape[1]
        yield (left[..., :rank] * values[:, None], _some(right[:, :rank])), _some(a)
        yield from _orthonormal(left)
        yield from _orthonormal(_adjoint(right))


def _eig(options: Options, a: Array, *results: Array) -> Equations:
    *parts, left, right, _ = results
    values: Any = (parts[0] + 1j * parts[1] if len(parts) == 2 else parts[0])[:, None]
    if options["compute_right"] == "V":
        yield (a, _some(right)), _some(right * values)
    if options["compute_left"] == "V":
        yield (_adjoint(a), _some(left)), _some(left * values.conj())


def _schur(options: Options, a: Array, form: Array, vectors: Array, *_: Array) -> Equations:
    if options["mode"] == "V":
        yield (vectors, form @ _some(_adjoint(vectors))), _some(a)
        yield from _orthonormal(vectors)


_EQUATIONS: Mapping[str, Callable[..., Equations]] = {
    "gees": _schur, "geev": _eig, "geqp3": _pivoted_qr, "geqrf": _qr, "gesdd": _svd, "gesvd": _svd,
    "getrf": _lu, "heevd": _eigh, "orgqr": _q, "ormqr": _times_q, "potrf": _cholesky,
    "syevd": _eigh, "trsm": _triangular_solve, "ungqr": _q, "unmqr": _times_q,
}  # fmt: skip
