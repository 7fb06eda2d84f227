"""The remedies that rewrite a matched op, by their names in rule files."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from safecast.frameworks.jax.remedies import (
    barriers,
    bfloat16,
    control_flow,
    converts,
    indexing,
    nans,
    small_floats,
    widening,
)

REWRITES: Mapping[str, Callable[..., None]] = {
    "bfloat16-by-bits": bfloat16.bfloat16_by_bits,
    "branches-to-select": control_flow.branches_to_select,
    "clamp-starts": indexing.clamp_starts,
    "convert-through-float32": converts.convert_through_float32,
    "crop-before-convolving": indexing.crop_before_convolving,
    "disguise-operands": barriers.disguise_operands,
    "disguise-reducer": barriers.disguise_reducer,
    "isolate": barriers.isolate,
    "keep-nan": nans.keep_nan,
    "next-after-by-bits": small_floats.next_after_by_bits,
    "operand-barrier": barriers.operand_barrier,
    "operand-fence": barriers.operand_fence,
    "pad-before-window": indexing.pad_before_window,
    "remove-dead-loop": control_flow.remove_dead_loop,
    "result-barrier": barriers.result_barrier,
    "unsigned-underflow": small_floats.unsigned_underflow,
    "update-from-memory": barriers.update_from_memory,
    "widen": widening.widen,
    "widen-indices": indexing.widen_indices,
    "widen-to-bytes": widening.widen_to_bytes,
}
