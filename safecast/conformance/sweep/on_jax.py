"""A cell's program in JAX."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import lax

from safecast.conformance.reference import aggregates
from safecast.conformance.reference.elementwise import ATOL, RTOL
from safecast.conformance.reference.formats import FORMATS
from safecast.conformance.sweep import jax_chains
from safecast.conformance.sweep.cells import Cell
from safecast.conformance.sweep.measure import Unsupported
from safecast.conformance.sweep.trials import Exercise

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_enable_compilation_cache", False)

Function = Callable[..., Any]
_builds = itertools.count(1)

# The ops that lax does not have under the reference's name.
_OPS: dict[str, Function] = {
    "square": lambda x: lax.mul(x, x),
    "round_half_away": lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "round_half_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "isclose": lambda a, b: jnp.isclose(a, b, RTOL, ATOL),
    "allclose": jax.vmap(lambda a, b: jnp.allclose(a, b, RTOL, ATOL)),
    "reduce_max": lambda x: jnp.max(x, axis=1),
    "reduce_min": lambda x: jnp.min(x, axis=1),
    "reduce_sum": lambda x: jnp.sum(x, axis=1, dtype=x.dtype),
    "argmax": lambda x: lax.argmax(x, 1, np.int32),
    "dot": lambda a, b: lax.dot(a, b.T, precision="highest"),
    "widening_dot": lambda a, b: lax.dot(
        a, b.T, precision="highest", preferred_element_type=_accumulator(a)
    ),
}


def version() -> str:
    return f"jaxlib {jaxlib.__version__} ({jax.default_backend()})"


def build(cell: Cell, trial: Exercise) -> Function:
    if next(_builds) % 200 == 0:
        jax.clear_caches()  # they keep thousands of executables alive
    for name in filter(None, (cell.dtype, cell.target)):
        if not hasattr(jnp, name):
            raise Unsupported(f"this jax has no {name}")
    try:
        lowered = jax.jit(_in_context(cell, trial), keep_unused=True).lower(*trial.calls[0])
    except (TypeError, ValueError, NotImplementedError) as error:
        raise Unsupported(error) from error
    compiled: Function = lowered.compile()
    return compiled


def _op(cell: Cell, trial: Exercise) -> Function:
    if cell.op == "chain":
        return functools.partial(jax_chains.run, trial.steps)
    if cell.op == "convert":
        return lambda x: lax.convert_element_type(x, FORMATS[cell.target].dtype)
    op: Function = _OPS.get(cell.op) or getattr(lax, cell.op)
    return op


def _in_context(cell: Cell, trial: Exercise) -> Function:
    op = _op(cell, trial)

    def with_constants(x: Any, which: Any) -> Any:
        results = [op(x, value) if right else op(value, x) for right, value in trial.constants]
        return lax.select_n(which, *results)

    def summed(*operands: Any) -> Any:
        r = op(*operands)
        return r.sum(1, dtype=r.dtype if FORMATS[r.dtype.name].is_float else _accumulator(r))

    def selected(*operands: Any) -> Any:
        r = op(*operands)
        if r.dtype == bool:
            return jnp.where(r, np.int32(3), np.int32(5))
        return lax.select(lax.ge(r, np.zeros((), r.dtype)), r, lax.full_like(r, 1))

    contexts: dict[str, Function] = {
        "alone": lambda *x: op(*x),
        "folded": lambda *_: op(*trial.calls[0]),
        "constant": with_constants,
        "literal": with_constants,
        "broadcast": lambda *x: op(*x[:-1], jnp.broadcast_to(x[-1], cell.shape)),
        "max": lambda *x: op(*x).max(1),
        "sum": summed,
        "dot": lambda *x: lax.dot(op(*x[:-1]), x[-1], precision="highest"),
        "select": selected,
        "scan": lambda *x: lax.scan(lambda _, row: (None, op(*row)), None, x)[1],
    }
    return contexts[cell.context]


def _accumulator(x: Any) -> np.dtype[Any]:
    return aggregates.accumulator(FORMATS[x.dtype.name]).dtype
