"""A cell's program as a TVM tensor expression, compiled for the plain "llvm" target."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, te, tirx

from safecast.conformance.reference.elementwise import ATOL, RTOL
from safecast.conformance.reference.formats import FORMATS, Array
from safecast.conformance.sweep.cells import SweepCase
from safecast.conformance.sweep.trials import SweepInputs, trial_for

_LANES = 16


def version() -> str:
    return f"tvm {tvm.__version__} (LLVM {tvm.target.codegen.llvm_version_major()})"


def build(cell: SweepCase) -> tuple[Callable[..., Array], SweepInputs]:
    trial = trial_for(cell)
    a, b = (te.placeholder(x.shape, x.dtype.name) for x in trial.calls[0])
    op: Callable[[Any, Any], Any] = operator.lshift if cell.op == "shift_left" else operator.rshift
    if cell.op == "isclose":
        op = _is_close(cell.dtype if FORMATS[cell.dtype].is_float else "float64")

    def with_constants(i: Any) -> Any:
        picked = None
        for which, (right, stored) in enumerate(trial.constants):
            value = tirx.const(FORMATS[cell.dtype].widen(stored).item(), cell.dtype)
            if right and cell.op != "isclose" and _is_rejected_amount(cell.dtype, int(stored)):
                value += (b[i] - which).astype(cell.dtype)  # zero where it is picked
            result = op(a[i], value) if right else op(value, a[i])
            picked = result if picked is None else tirx.Select(b[i] == which, result, picked)
        return picked

    contexts: dict[str, Callable[..., Any]] = {
        "constant": with_constants,
        "broadcast": lambda i, j: op(a[i, j], b[i, 0]),
    }
    output = te.compute(cell.shape, contexts.get(cell.context, lambda i: op(a[i], b[i])), "output")
    schedule = s_tir.Schedule(te.create_prim_func([a, b, output]))
    if cell.context == "vectorized":
        (loop,) = schedule.get_loops("output")
        schedule.vectorize(schedule.split(loop, [None, _LANES])[1])
    kernel = tvm.compile(schedule.mod, "llvm")

    def program(*operands: Array) -> Array:
        result = np.zeros(cell.shape, trial.expected.format.dtype)
        tensors = [tvm.runtime.tensor(np.ascontiguousarray(x)) for x in (*operands, result)]
        kernel(*tensors)
        values: Array = tensors[-1].numpy()
        return values

    return program, trial


def _is_rejected_amount(dtype: str, amount: int) -> bool:
    """TVM raises a clear error for these as constants, so they are computed at run time."""
    return dtype in ("int32", "int64") and not 0 <= amount < FORMATS[dtype].bits


def _is_close(dtype: str) -> Callable[[Any, Any], Any]:
    """TVM has no isclose, so this is NumPy's formula in TVM's arithmetic."""

    def is_close(a: Any, b: Any) -> Any:
        a, b = a.astype(dtype), b.astype(dtype)
        bound = tirx.const(ATOL, dtype) + tirx.const(RTOL, dtype) * tirx.abs(b)
        finite = tirx.abs(b) <= tirx.const(FORMATS[dtype].max, dtype)
        return tirx.any(a == b, tirx.all(finite, tirx.abs(a - b) <= bound))

    return is_close
