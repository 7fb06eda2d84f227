"""Evaluates a program once in float32, without bounds: a second opinion that needs no compile."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from safecast.frameworks.jax.run.judge import (
    conversions,
    elementwise,
    error_functions,
    linear,
    movement,
)
from safecast.frameworks.jax.run.judge.bounded import Bounded
from safecast.frameworks.jax.run.judge.evaluator import Evaluator, Scope
from safecast.frameworks.jax.run.judge.folding import reducer_of, selected
from safecast.frameworks.jax.run.judge.lapack import RunAlone
from safecast.frameworks.jax.run.literals import Array, numpy_dtype
from safecast.frameworks.jax.run.program import BlockCase, Op
from safecast.frameworks.jax.vocabulary import CONTROL_FLOW

_FLOATS = ("float32", "bfloat16", "float16")
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **elementwise.SMOOTH, **elementwise.STEPS, "abs": np.abs, "add": np.add, "divide": np.divide,
    "maximum": np.maximum, "minimum": np.minimum, "multiply": np.multiply, "negate": np.negative,
    "square": np.square, "subtract": np.subtract, "erf": error_functions.erf,
    "erfc": error_functions.erfc, "erf_inv": error_functions.erf_inv,
}  # fmt: skip
_REDUCERS = ("add", "maximum", "minimum")
_JOINING = ("concatenate", "dynamic_update_slice", "pad")
_LARGE = 2**20


def is_quick(op: Op) -> bool:
    """Else the judge's own rule takes it, at many times the cost."""
    if op.name in movement.RULES or op.name in ("compare", "select", *CONTROL_FLOW):
        return True
    if not all(value.type.dtype in _FLOATS for value in (*op.operands, *op.results)):
        return op.name in elementwise.NAMES and not any(
            "float" in x.type.dtype for x in op.operands
        )
    if op.name == "reduce":
        return reducer_of(op.regions[0]) in _REDUCERS
    return op.name in _FUNCTIONS or op.name in ("convert", "dot_general", "convolution")


class PlainEvaluator(Evaluator):
    """As XLA may, it rounds to a half type only where the program converts to one."""

    def __init__(
        self, run_alone: RunAlone, seconds: float, need_bytes: Callable[[int], None]
    ) -> None:
        super().__init__(run_alone, seconds, seconds)
        self._need_bytes = need_bytes

    def results_of(self, case: BlockCase) -> list[Array]:
        self._program = program = case.program
        with np.errstate(all="ignore"):
            found = self._block(program, [Bounded(_known(x)) for x in case.inputs], {})
            pairs = zip(found, program.results, strict=True)
            return [x.value.astype(numpy_dtype(v.type.dtype), copy=False) for x, v in pairs]

    def _op(self, op: Op, args: list[Bounded], scope: Scope) -> list[Bounded]:
        is_view = op.name in ("broadcast_in_dim", "transpose", "slice", "constant", *CONTROL_FLOW)
        if (size := op.results[0].type.size) > _LARGE and not is_view:
            self._need_bytes(size * (4 if is_quick(op) else 64))
        if op.name in movement.RULES and op.name not in ("constant", "iota"):
            if op.results[0].type.dtype in _FLOATS and op.name in _JOINING:
                args = [Bounded(_single(x.value)) for x in args]
            return [Bounded(movement.RULES[op.name](op, *args).value)]
        is_plain = all(x.value.dtype.name in (*_FLOATS, "bool") for x in args)
        if is_plain and is_quick(op) and op.name not in CONTROL_FLOW and _has_floats(op):
            return [Bounded(np.asarray(_quickly(op, *(_single(x.value) for x in args))))]
        if is_plain and op.name == "select_and_scatter" and reducer_of(op.regions[1]) == "add":
            with contextlib.suppress(NotImplementedError):  # its windows are too many
                return [Bounded(self._pooling_gradient(op, args, scope))]
        pairs = zip(super()._op(op, args, scope), op.results, strict=True)
        return [Bounded(_single(x.value) if v.type.dtype in _FLOATS else x.value) for x, v in pairs]

    def _pooling_gradient(self, op: Op, args: list[Bounded], scope: Scope) -> Array:
        x, source, start = (_single(arg.value) for arg in args)
        places = selected(op, functools.partial(self._scalar_body, scope), x)
        sums = np.bincount(places + 1, source.ravel(), x.size + 1)[1:]
        return _single(sums).reshape(x.shape) + start


def _has_floats(op: Op) -> bool:
    return any(value.type.dtype in _FLOATS for value in op.operands)


def _known(array: Array) -> Array:
    return array if array.dtype.name in _FLOATS else Bounded.exactly(array).value


def _single(array: Array) -> Array:
    if array.dtype.kind in "biuc":
        return array
    if array.size > 1 and not any(array.strides):
        return np.broadcast_to(np.float32(array.flat[0]), array.shape)
    return array.astype(np.float32, copy=False)


def _quickly(op: Op, *args: Array) -> Any:
    (dtype, shape), name = op.results[0].type, op.name
    if name in ("compare", "select"):
        return conversions.RULES[name](op, *map(Bounded, args)).value
    if name == "convert":
        return _single(args[0].astype(numpy_dtype(dtype), copy=False))
    if name == "dot_general":
        left, right = linear.stacked(op, "lhs", args[0]), linear.stacked(op, "rhs", args[1])
        return (left @ right.transpose(0, 2, 1)).reshape(shape)
    if name == "convolution":
        return linear.convolver(op)(*args)
    if name == "reduce":
        function: Any = _FUNCTIONS[reducer_of(op.regions[0])]
        wide = np.float64 if function is np.add else None  # NumPy sums columns one by one
        return _single(
            np.asarray(
                function.reduce(
                    args[0], tuple(op.integers("dimensions")), wide, initial=args[1].item()
                )
            )
        )
    return _FUNCTIONS[name](*args)
