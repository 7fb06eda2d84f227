"""Linear algebra is judged by what its results must multiply to, since they are not unique.

Each function gets the arguments by name and the results, in float64. It gives the factors of a
product, and what that product must be.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from safecast.frameworks.torch.guard.remedies.kernels import Arguments

Equation = tuple[Sequence[Any], Any]
_LAST_PLACES, _LEAST_SHARE = 1000, 1e-3


def _identity(like: Any) -> Any:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _from_triangle(matrix: Any, is_upper: bool) -> Any:
    strict = matrix.triu(1) if is_upper else matrix.tril(-1)
    return strict + strict.mH + matrix.diagonal(0, -2, -1).real.diag_embed()


def _solved(matrix: Any, solution: Any, target: Any, is_left: bool) -> Equation:
    if solution.dim() < matrix.dim():
        solution, target = solution.unsqueeze(-1), target.unsqueeze(-1)
    return (matrix, solution) if is_left else (solution, matrix), target


def _triangular(given: Arguments, solution: Any) -> Equation:
    skip = int(given["unitriangular"])
    matrix = given["self"].triu(skip) if given["upper"] else given["self"].tril(-skip)
    return _solved(matrix + skip * _identity(matrix), solution, given["B"], given["left"])


def _cholesky(given: Arguments, factor: Any, _: Any) -> Equation:
    lower = factor.mH if given["upper"] else factor
    return (lower, lower.mH), _from_triangle(given["self"], given["upper"])


def _svd(given: Arguments, left: Any, values: Any, right: Any) -> Equation:
    if not given["compute_uv"]:
        return (values[..., None, :], values[..., None]), given["A"].abs().square().sum(
            (-2, -1), True
        )
    rank = values.shape[-1]
    return (left[..., :rank] * values[..., None, :], right[..., :rank, :]), given["A"]


def _eigh(given: Arguments, values: Any, vectors: Any) -> Equation:
    matrix = _from_triangle(given["A"], given["UPLO"].upper() == "U")
    if not given["compute_v"]:
        return (values[..., None, :], values[..., None]), matrix.abs().square().sum((-2, -1), True)
    return (vectors * values[..., None, :], vectors.mH), matrix


def _qr(given: Arguments, orthogonal: Any, triangle: Any) -> Equation:
    if given["mode"] == "r":
        return (triangle.mH, triangle), given["A"].mH @ given["A"]
    return (orthogonal, triangle), given["A"]


def _lu(given: Arguments, packed: Any, pivots: Any, _: Any) -> Equation:
    return torch.lu_unpack(packed, pivots), given["A"]


def _least_squares(given: Arguments, solution: Any, *_: Any) -> Equation:
    matrix, target = given["self"], given["b"]
    if solution.dim() < matrix.dim():
        solution, target = solution.unsqueeze(-1), target.unsqueeze(-1)
    return (matrix.mH, matrix, solution), matrix.mH @ target


EQUATIONS: Mapping[str, Callable[..., Equation]] = {
    "_linalg_solve_ex": lambda given, x, *_: _solved(given["A"], x, given["B"], given["left"]),
    "linalg_solve_triangular": _triangular,
    "linalg_inv_ex": lambda given, x, _: ((given["A"], x), _identity(x)),
    "linalg_cholesky_ex": _cholesky,
    "_linalg_svd": _svd,
    "_linalg_eigh": _eigh,
    "linalg_qr": _qr,
    "linalg_lstsq": _least_squares,
    "linalg_lu_factor_ex": _lu,
}


def misses(name: str, given: Arguments, results: Sequence[Any], eps: float) -> float:
    """The worst residual over the size of its terms, or 0 if rounding explains it. A stable
    method keeps that small however ill-conditioned the matrix is."""
    factors, target = EQUATIONS[name](given, *results)
    residual = (functools.reduce(torch.matmul, factors) - target).abs().amax((-2, -1))
    terms = functools.reduce(torch.matmul, [x.abs() for x in factors]).amax((-2, -1))
    ratio = torch.where(residual == 0, 0, residual / (terms + target.abs().amax((-2, -1))))
    worst = float(ratio.nan_to_num(1).max())
    return worst if worst > max(_LAST_PLACES * eps, _LEAST_SHARE) else 0
