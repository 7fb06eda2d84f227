"""Puts back the NaN that a maximum or minimum dropped."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any

from jaxlib.mlir import ir

from safecast.frameworks.jax.guard.remedies.reductions import (
    FEW_ELEMENTS,
    disguise_reducer,
    keep_fused,
    runs_across_rows,
)
from safecast.frameworks.jax.guard.remedies.suspicion import only_if, suspect
from safecast.frameworks.jax.guard.remedies.widening import retype, widen
from safecast.frameworks.jax.ir.builder import Site, Tensor
from safecast.frameworks.jax.ir.dtypes import bits, integer_range, is_float
from safecast.frameworks.jax.ir.ops import attributes_of, body_ops, integers, name_of, producer
from safecast.table import TensorType
from safecast.table.match import reaches

_CHOOSING = ("clamp", "maximum", "minimum")


def keep_nan(site: Site) -> None:
    """Exact: the result is NaN just where an element that went into it is."""
    ops = body_ops(site.op.regions[0])[:-1] if site.op.regions else [site.op]
    if not is_float(site.result_type.dtype) or len(ops) != 1 or name_of(ops[0]) not in _CHOOSING:
        return
    if not site.op.regions:
        shape = site.result_type.shape  # a clamp's limits may be scalars
        nans = (operand.is_nan().broadcast(shape, ()) for operand in site.operands)
        _put_nan(site, functools.reduce(operator.or_, nans))
    elif site.name not in ("reduce", "reduce_window"):
        choose_as_integers(site, name_of(ops[0]))
    elif _look_only_if_suspect(site) or keep_fused(site):
        return
    elif _is_fast_in_a_plain_loop(site):
        widen(site)  # else the loop would round to a narrow dtype at each step
        disguise_reducer(site)
    else:
        _put_nan(site, _sum_of_magnitudes(site, site.operands[0]).is_nan())


def choose_as_integers(site: Site, chooser: str) -> None:
    """No library and no collective drops a NaN or the sign of a zero that it does not see."""
    retype(site, _integer_for, functools.partial(_in_order, chooser))


def _look_only_if_suspect(site: Site) -> bool:
    result = site.op.results[0]
    uses = [(use.owner.operation, use.operand_number) for use in result.uses]
    if not (suspicion := suspect(site)):
        return False
    is_suspect, operand = suspicion
    nans = only_if(site, is_suspect, lambda: _sum_of_magnitudes(site, operand()).is_nan())
    mended = Tensor(site, result).unless(nans, math.nan)
    for user, position in uses:
        user.operands[position] = mended.value
    return True


def keep_nan_by_order(site: Site) -> None:
    """For x86, whose maximum and minimum give their second operand if either is NaN.

    So a constant goes first, behind a barrier that keeps it there, and the op stays in its fusion.
    """
    for number, variable in itertools.permutations(site.operands):
        value = site.graph.constant(number.value)
        if value is not None and not math.isnan(value) and not _ends_a_clamp(site, variable):
            hidden = site.full(TensorType(number.dtype, ()), value).barrier()
            site.set_operand(0, hidden.broadcast(number.shape, ()))
            site.set_operand(1, variable)
            return
    keep_nan(site)


def _ends_a_clamp(site: Site, variable: Tensor) -> bool:
    """YNNPACK makes one kernel of a minimum of a maximum, with an order of operands of its own."""

    def step(value: ir.Value) -> list[Any] | None:
        op = producer(value)
        if op is not None and name_of(op) == "maximum":
            return None
        return site.graph.aliases(value) or []

    return site.name == "minimum" and reaches(variable.value, step, {})


def _integer_for(dtype: str) -> str:
    return f"int{max(bits(dtype), 32)}" if is_float(dtype) else dtype


def _in_order(chooser: str, x: Tensor, dtype: str) -> Tensor:
    """Floats as integers of the same order, of which NaN is the one to be chosen; and back."""
    integer = dtype if is_float(x.dtype) else x.dtype
    floating, (least, most) = integer.replace("int", "float"), integer_range(integer)

    def mirrored(y: Tensor) -> Tensor:
        return y ^ (y.apply("shift_right_arithmetic", bits(integer) - 1) & most)

    if not is_float(x.dtype):
        return mirrored(x).bitcast(floating).convert(dtype)
    ordered = mirrored(x.convert(floating).bitcast(integer))
    return ordered.unless(x.is_nan(), most if chooser == "maximum" else least)


def _put_nan(site: Site, where: Tensor) -> None:
    site.map_results(lambda _, result: result.unless(where, float("nan")))


def _is_fast_in_a_plain_loop(site: Site) -> bool:
    """XLA's own loop beats a second reduction if it is short, or vectorised across the results."""
    if site.name == "reduce_window":
        return math.prod(integers(site.op, "window_dimensions")) <= FEW_ELEMENTS
    shape, axes = site.operands[0].shape, integers(site.op, "dimensions")
    if site.graph.is_partitioned:
        return False
    return math.prod(shape[axis] for axis in axes) <= FEW_ELEMENTS or runs_across_rows(
        site.op, shape
    )


def _sum_of_magnitudes(site: Site, x: Tensor) -> Tensor:
    """NaN only if an element is: no two infinities cancel. It stays on the fast kernels."""
    dtype = "float64" if site.result_type.dtype == "float64" else "float32"
    magnitudes = [operand.convert(dtype).apply("abs") for operand in (x, site.operands[1])]
    result = TensorType(dtype, site.result_type.shape)
    total = site.create(site.name, result, *magnitudes, regions=1, **attributes_of(site.op))
    site.fill_reducer(total, "add")
    return total
