"""A cell's program in JAX."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import lax

from safecast.conformance.reference import aggregates
from safecast.conformance.reference.elementwise import ATOL, RTOL
from safecast.conformance.reference.expected import Expected
from safecast.conformance.reference.formats import FORMATS
from safecast.conformance.sweep.cells import SweepCase
from safecast.conformance.sweep.measure import Unsupported
from safecast.conformance.sweep.trials import SweepInputs, trial_for
from safecast.frameworks.jax.guard.probe import as_function, use_target_device
from safecast.frameworks.jax.hunt import graphs
from safecast.frameworks.jax.hunt.draw import REFUSALS
from safecast.frameworks.jax.hunt.tracing import trace
from safecast.frameworks.jax.run.judge import Evaluator

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_enable_compilation_cache", False)
use_target_device()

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


def build(cell: SweepCase) -> tuple[Function, SweepInputs]:
    if next(_builds) % 200 == 0:
        jax.clear_caches()  # they keep thousands of executables alive
    for name in filter(None, (cell.dtype, cell.target)):
        if not hasattr(jnp, name):
            raise Unsupported(f"this jax has no {name}")
    if cell.op == "chain":
        function, trial = _chain(cell)
    else:
        function = _in_context(cell, trial := trial_for(cell))
    try:
        lowered = jax.jit(function, keep_unused=True).lower(*trial.calls[0])
    except (TypeError, ValueError, NotImplementedError) as error:
        raise Unsupported(error) from error
    return lowered.compile(), trial


def _chain(cell: SweepCase) -> tuple[Function, SweepInputs]:
    """One of the hunt's programs. Only the elements that nothing may round are compared."""
    for attempt in itertools.count():
        with contextlib.suppress(*REFUSALS):
            case = trace(functools.partial(graphs.chain, f"{cell.seed} {attempt}", cell.dtype))[0]
            (bound,) = Evaluator(lambda *_: None, math.inf, math.inf).run(case)
            (dtype, _), is_open = case.program.results[0].type, bound.slack.ravel() > 0
            if dtype in FORMATS and case.program.op_count() and not is_open.all():
                break
    expected = Expected.exactly(FORMATS[dtype], bound.value.ravel(), is_open).with_either_zero()
    ops = " ".join(op.name for op in case.program.walk() if op.name != "constant")
    trial = SweepInputs([case.inputs], expected, lambda n: f"element {n} of {ops}")
    return as_function(case.program.text()), trial


def _op(cell: SweepCase) -> Function:
    if cell.op == "convert":
        return lambda x: lax.convert_element_type(x, FORMATS[cell.target].dtype)
    op: Function = _OPS.get(cell.op) or getattr(lax, cell.op)
    return op


def _in_context(cell: SweepCase, trial: SweepInputs) -> Function:
    op = _op(cell)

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
