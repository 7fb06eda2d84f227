"""Follows, op by op, which roundings lead to each tensor."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from safecast.frameworks.torch import private
from safecast.frameworks.torch.ir.calls import flattened, op_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run.arithmetic import CASTS, COMPOUND, is_exact, is_inexact
from safecast.frameworks.torch.run.snapshot import address


class Rounding(enum.IntEnum):
    NONE = 0
    ELEMENTWISE = 1
    """No element's error depends on the size of others."""
    SUMS = 2


class Roundings:
    def __init__(self) -> None:
        self._by_storage: dict[int, Rounding] = {}
        self._least = Rounding.NONE
        """Rises when a rounded number leaves its tensor, and cannot be followed."""

    def of(self, tensor: Any) -> Rounding:
        known = self._by_storage.get(address(tensor), Rounding.NONE) if _is_dense(tensor) else 0
        return Rounding(max(known, self._least))

    def note(
        self, op: Operator, arguments: Sequence[Any], options: Mapping[str, Any], result: Any
    ) -> None:
        operands = list(filter(_is_dense, flattened([*arguments, *options.values()])))
        results = list(filter(_is_dense, flattened([result])))
        rounding = max(map(self.of, operands), default=self._least)
        if isinstance(result, (int, float, complex)):
            self._least = rounding
        if not private.is_operator(op):
            rounding = Rounding.SUMS
        elif any(map(is_inexact, results or operands)):
            is_widening = op_name(op).rstrip("_") in CASTS and _holds(operands[-1], results[0])
            rounding = max(rounding, Rounding.NONE if is_widening else _own(op))
        # A batch norm writes to its running statistics, and a foreach op returns nothing.
        written = operands if result is None else []
        if private.is_operator(op) and "batch_norm" in op_name(op):
            written = [x for x in operands if x.dim() == 1]
        for tensor in (*results, *written):
            self._by_storage[address(tensor)] = rounding


def _is_dense(value: Any) -> bool:
    return torch.is_tensor(value) and private.has_memory(value)


def _holds(source: Any, target: Any) -> bool:
    return bool(source.dtype in (target.dtype, torch.bool) or source.itemsize < target.itemsize)


@functools.cache
def _own(op: Operator) -> Rounding:
    name = op_name(op).removesuffix("_")
    if is_exact(op):
        return Rounding.NONE
    is_elementwise = name in CASTS or (torch.Tag.pointwise in op.tags and not COMPOUND.search(name))
    return Rounding.ELEMENTWISE if is_elementwise else Rounding.SUMS
