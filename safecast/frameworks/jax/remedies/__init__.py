"""The remedies that rewrite a matched op, by their names in rule files."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from safecast.frameworks.jax.remedies import barriers, converts, widening

REWRITES: Mapping[str, Callable[..., None]] = {
    "operand-barrier": barriers.operand_barrier,
    "result-barrier": barriers.result_barrier,
    "widen": widening.widen,
    "convert-through-float32": converts.convert_through_float32,
}
