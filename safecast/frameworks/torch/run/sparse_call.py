"""One live call of a kernel on sparse tensors, held to the same call in float64."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from safecast.frameworks.torch.guard.eager import call_by_name
from safecast.frameworks.torch.guard.remedies.kernels import Arguments
from safecast.frameworks.torch.ir.calls import flattened
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run import kernels
from safecast.frameworks.torch.run.arithmetic import is_inexact
from safecast.frameworks.torch.run.comparison import Difference
from safecast.frameworks.torch.run.kernel_call import EXACT, KernelCall
from safecast.frameworks.torch.run.memory import limits_on
from safecast.frameworks.torch.run.snapshot import wide
from safecast.judge import Verdict

_COPIES = 4
"""Of each value in float64, which a comparison holds at once."""


def is_sparse(x: Any) -> bool:
    return bool(torch.is_tensor(x) and x.layout != torch.strided)


def stored(x: Any) -> Any:
    """The values of a sparse tensor, in its own memory; anything else as it is."""
    if not is_sparse(x):
        return x
    return x._values() if x.is_sparse else x.detach().values()


def _indices(x: Any) -> list[Any]:
    if not is_sparse(x):
        return []
    if x.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [x.ccol_indices(), x.row_indices()]
    return [x._indices()] if x.is_sparse else [x.crow_indices(), x.col_indices()]


def bytes_for(values: Sequence[Any]) -> int:
    return 8 * sum(stored(x).numel() for x in values if torch.is_tensor(x))


def has_route(given: Arguments) -> bool:
    tensors = [stored(x) for x in given.values() if torch.is_tensor(x)]
    is_narrow = any(is_inexact(x) and x.dtype != wide(x.dtype) and x.itemsize > 1 for x in tensors)
    return is_narrow and not given.get("dtype") and all(x.is_cpu and x.numel() for x in tensors)


def _widened(x: Any, generator: Any, name: str) -> Any:
    values = kernels.widened(stored(x), generator, [name])
    if not is_sparse(x):
        return values
    stored(exact := x.detach().to(values.dtype, copy=True)).copy_(values)
    return exact


def _values_like(got: Sequence[Any], other: Sequence[Any]) -> list[Any]:
    for ours, theirs in zip(got, other, strict=True):
        if not all(map(torch.equal, _indices(ours), _indices(theirs))):
            raise NotImplementedError("its result has other indices when it is run again")
    return list(map(stored, other))


class SparseCall(KernelCall):
    def judge(self, results: Sequence[Any], is_thorough: bool) -> Verdict:
        given = list(self._given.values())
        size = bytes_for([*given, *results])
        limits_on(self.device, is_thorough).need_bytes(_COPIES * size)
        run = functools.cache(lambda seed: _values_like(results, self._exact(self._given, seed)))
        operands = [stored(x) for x in given if torch.is_tensor(x)]
        return kernels.compare(list(map(stored, results)), run, operands, [self._name])

    def results_by(self, route: str) -> Sequence[Any]:
        if route:
            return self._exact(self._given)
        return flattened([call_by_name(self._op, self._op, self._given)])

    def repeats(self, results: Sequence[Any]) -> bool:
        again = _values_like(results, self.results_by(""))
        return not any(map(Difference, map(stored, results), again))

    def heal(self, result: Any, route: str) -> None:
        got = flattened([result])
        kernels.overwrite(list(map(stored, got)), _values_like(got, self.results_by(route)))

    @property
    def routes(self) -> list[str]:
        return [EXACT]

    def _exact(self, given: Arguments, seed: int = 0) -> Sequence[Any]:
        generator = torch.Generator().manual_seed(seed) if seed else None
        exact = {name: _widened(x, generator, self._name) for name, x in given.items()}
        return flattened([call_by_name(self._op, self._op, exact)])


def is_row_update(name: str, given: Arguments) -> bool:
    if name != "add" or not (other := given["other"]).is_sparse:
        return False
    return bool(other.sparse_dim() and other.shape == given["self"].shape)


class RowUpdate(SparseCall):
    """Of the rows alone that a sparse tensor adds to, since an embedding's table may be huge."""

    def __init__(self, op: Operator, given: Arguments) -> None:
        indices = (other := given["other"])._indices().clone()
        self._rows, indices[0] = indices[0].unique(return_inverse=True)
        rows = given["self"][self._rows]
        update = torch.sparse_coo_tensor(indices, stored(other), rows.shape, check_invariants=False)
        super().__init__(op, {**given, "self": rows, "other": update})

    def judge(self, results: Sequence[Any], is_thorough: bool) -> Verdict:
        return super().judge([results[0][self._rows]], is_thorough)

    def repeats(self, results: Sequence[Any]) -> bool:
        return super().repeats([results[0][self._rows]])

    def heal(self, result: Any, route: str) -> None:
        super().heal(rows := result[self._rows], route)
        result[self._rows] = rows
