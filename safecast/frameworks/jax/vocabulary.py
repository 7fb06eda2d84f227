"""The one table of JAX's ops, attributes and remedies.

Ops carry their StableHLO, CHLO or Shardy names, without the dialect.
"""

from __future__ import annotations

from typing import Any

from safecast.table import AttributeSpec, OpSpec, RemedySpec, Vocabulary
from safecast.table.vocabulary import NUMBERS, TRUTH

# Each row: the most operands, the tags, and the ops. The first tag is the class:
#   elementwise, reshaping, movement, accumulating   the groups of rule files
#   other        rules name it by itself
#   structure    holds a program together, and computes nothing
#   annotation   gives its operand back
#   opaque       JAX takes it apart first; should one reach us, it counts as any op at all
# Further tags:
#   exact        never rounds                 steps     a last bit may change its result by far
#   predicate    gives booleans               control   runs its regions on whole tensors
#   unfused      never in one loop with another op      effects   may act on the world
#   alone        can be replayed without the user's process, though the judge lacks it
_ROWS: tuple[tuple[int | None, str, str], ...] = (
    (1, "elementwise", """
        _asin_acos_kernel acos acosh asin asinh atan atanh bessel_i1e cbrt conj convert cosh cosine
        count_leading_zeros digamma erf erf_inv erfc exp2 exponential exponential_minus_one imag
        lgamma log log2 log_plus_one logistic not popcnt real reduce_precision rsqrt sine sinh sqrt
        square tan tanh"""),
    (1, "elementwise exact", "abs negate"),
    (1, "elementwise steps", "ceil floor round_nearest_afz round_nearest_even sign"),
    (1, "elementwise predicate", "is_finite is_inf is_neg_inf is_pos_inf"),
    (2, "elementwise", """
        add and atan2 complex divide mulhi multiply or polygamma power shift_left
        shift_right_arithmetic shift_right_logical subtract xor zeta"""),
    (2, "elementwise exact", "maximum minimum"),
    (2, "elementwise steps", "next_after remainder"),
    (2, "elementwise steps predicate", "compare"),
    (3, "elementwise", "fma"),
    (3, "elementwise exact", "clamp select"),
    (1, "reshaping movement exact", "broadcast_in_dim reshape transpose"),
    (1, "movement exact", "reverse slice"),
    (2, "movement exact", "gather pad"),
    (None, "movement exact", "concatenate dynamic_slice dynamic_update_slice"),
    (None, "accumulating", "reduce reduce_window scatter"),
    (None, "accumulating unfused", "all_reduce reduce_scatter"),
    (2, "accumulating unfused", "dot"),
    (2, "accumulating steps unfused", "convolution dot_general"),
    (3, "accumulating steps unfused", "select_and_scatter"),
    (0, "other exact", "constant iota"),
    (0, "other", "partition_id replica_id"),
    (1, "other steps", "bitcast_convert"),
    (1, "other steps unfused", "fft"),
    (None, "other exact steps unfused", "sort top_k"),
    (None, "other steps control unfused", "case if while"),
    (None, "other", "optimization_barrier rng"),
    (None, "other alone", "map"),
    (None, "other alone unfused", "cholesky ragged_dot rng_bit_generator triangular_solve"),
    (None, "other unfused", """
        all_gather all_to_all collective_broadcast collective_permute collective_reduce"""),
    (None, "other effects unfused", "custom_call"),
    (None, "structure effects unfused", "infeed outfeed recv send"),
    (None, "structure", """
        after_all call composite create_token func manual_computation mesh module
        named_computation sharding_group"""),
    (None, "other structure", "return"),
    (None, "annotation", """
        all_slice data_flow_edge func_data_flow_edge propagation_barrier replicated_to_unreduced
        reshard sharded_to_unreduced sharding_constraint"""),
    (None, "opaque", """
        async_done async_start batch_norm_grad batch_norm_inference batch_norm_training broadcast
        broadcast_add broadcast_and broadcast_atan2 broadcast_compare broadcast_complex
        broadcast_divide broadcast_maximum broadcast_minimum broadcast_multiply
        broadcast_next_after broadcast_or broadcast_polygamma broadcast_power broadcast_remainder
        broadcast_select broadcast_shift_left broadcast_shift_right_arithmetic
        broadcast_shift_right_logical broadcast_subtract broadcast_xor broadcast_zeta constant_like
        cross-replica-sum dynamic_broadcast_in_dim dynamic_conv dynamic_gather dynamic_iota
        dynamic_pad dynamic_reshape einsum get_dimension_size get_tuple_element real_dynamic_slice
        scan set_dimension_size torch_index_select tuple unary_einsum uniform_dequantize
        uniform_quantize"""),
)  # fmt: skip


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def tagged(*tags: str) -> tuple[str, ...]:
    """The ops that have any of the tags."""
    rows = (ops for _, own, ops in _ROWS if not set(tags).isdisjoint(own.split()))
    return tuple(op for ops in rows for op in ops.split())


_GROUPS = {name: tagged(name) for name in ("elementwise", "reshaping", "movement", "accumulating")}
ELEMENTWISE, RESHAPING, MOVEMENT, ACCUMULATING = _GROUPS.values()
CONTROL_FLOW = tagged("control")
NAMEABLE = tagged(*_GROUPS, "other")
CLASSIFIED = frozenset(NAMEABLE + tagged("structure", "annotation", "opaque"))


def _numbers_of(ops: str, names: str) -> dict[str, AttributeSpec]:
    return dict.fromkeys(_words(names), AttributeSpec(numbers=True, ops=_words(ops)))


def _truths_of(ops: str, names: str) -> dict[str, AttributeSpec]:
    return dict.fromkeys(_words(names), AttributeSpec(words=TRUTH.words, ops=_words(ops)))


_WINDOWED = "convolution reduce_window select_and_scatter"
_WITH_BODY = "all_reduce map reduce reduce_scatter reduce_window scatter select_and_scatter sort"
_ATTRIBUTES: dict[str, AttributeSpec] = {
    # StableHLO's own.
    **_numbers_of("broadcast_in_dim", "broadcast_dimensions"),
    **_numbers_of("concatenate sort", "dimension"),
    **_numbers_of("convolution", "batch_group_count feature_group_count lhs_dilation rhs_dilation"),
    **_numbers_of("dynamic_slice gather", "slice_sizes"),
    **_numbers_of("iota", "iota_dimension"),
    **_numbers_of("map reduce reverse", "dimensions"),
    **_numbers_of("pad", "edge_padding_high edge_padding_low interior_padding"),
    **_numbers_of("reduce_precision", "exponent_bits mantissa_bits"),
    **_numbers_of("reduce_window", "base_dilations window_dilations"),
    **_numbers_of("slice", "limit_indices start_indices strides"),
    **_numbers_of("top_k", "k"),
    **_numbers_of("transpose", "permutation"),
    **_numbers_of(_WINDOWED, "padding window_dimensions window_strides"),
    **_truths_of("convolution", "window_reversal"),
    **_truths_of("gather scatter", "indices_are_sorted unique_indices"),
    **_truths_of("sort top_k", "is_stable"),
    "call_target_name": AttributeSpec(words=None, ops=["custom_call"]),
    "compare_type": AttributeSpec(
        words=_words("float notype signed totalorder unsigned"), ops=["compare"]
    ),
    "comparison_direction": AttributeSpec(words=_words("eq ge gt le lt ne"), ops=["compare"]),
    # Worked out by ir/traits.py.
    **_numbers_of("add subtract", "common_factor"),
    **_numbers_of("constant", "magnitude value"),
    **_numbers_of("reduce reduce_window", "reduced_length"),
    **_numbers_of("while", "counter_step"),
    **_truths_of("dynamic_update_slice scatter", "overwrites_its_source"),
    **_truths_of("divide multiply", "by_power_of_two scales"),
    **_truths_of("reduce_window", "padding_looks_idle"),
    **_truths_of("reduce_window select_and_scatter", "windows_overlap"),
    **_truths_of("convolution", "dilates_like_groups"),
    **_truths_of("pad", "pads_unit_axis"),
    **_truths_of("all_reduce reduce reduce_scatter scatter", "shifts_softmax"),
    **_truths_of("slice", "idle_stride"),
    **_truths_of("dynamic_slice slice", "starts_in_padding"),
    **_truths_of("constant", "counts_from_negative_zero"),
    **_truths_of("", "dead foldable holds_loop holds_open_loop may_fold partitioned"),
    **_truths_of("", "same_operands straight with_zeros"),
    "consequence": AttributeSpec(
        words=_words("cancellation decision narrow pole product_range reciprocal_range zero_sign")
    ),
    "divisor": AttributeSpec(numbers=True, words=["unknown"]),
    "inside": AttributeSpec(
        words=(*CONTROL_FLOW, *_words(_WITH_BODY), *tagged("structure")),
    ),
    **dict.fromkeys(_words("operand_count operand_least operand_magnitude with_constant"), NUMBERS),
    "reducer": AttributeSpec(
        words=("call", "none", "other", *NAMEABLE, *(f"{op}_of_one" for op in ELEMENTWISE)),
        ops=(*_words(_WITH_BODY), *CONTROL_FLOW),
    ),
    "shape": NUMBERS,
}

# The passes of XLA:CPU that a rule may have reason to turn off.
_PASSES = _words("""
    algsimp batch-dot-simplification batched_gather_scatter_normalizer call-inliner
    cholesky_expander comparison-expander constant_folding copy-insertion cpu-all-reduce-combiner
    cpu-parallel-task-assigner cse cse_barrier_expander dce dot-library-rewriter dot_decomposer
    flatten-call-graph fusion fusion-wrapper gather_expander gemv-rewriter layout-assignment
    literal-canonicalizer post_scatter_expansion_simplification reduce-decomposer
    reshape-decomposer reshape-mover scatter_expander scatter_simplifier
    select_and_scatter_expander shape-canonicalizer simplification
    simplification_after_layout_assignment simplify-conditional simplify-sorts
    simplify-while-loops small-while-loop-hoisting sub-byte-size-setter transpose-folding
    tree_reduction_rewriter tuple-simplifier while-loop-constant-sinking
    while-loop-trip-count-annotator
""")
_RETYPABLE = frozenset((*ELEMENTWISE, *MOVEMENT, *ACCUMULATING, "iota", "sort", "top_k"))
_ON_OPERANDS: dict[str, Any] = {"optional": {"operands": list[int]}}


def _for(ops: str, function: str, cost: str, **preconditions: str) -> RemedySpec:
    return RemedySpec(function, cost, ops=_words(ops), preconditions=preconditions)


_REMEDIES = {
    "bfloat16-by-bits": RemedySpec(
        "bfloat16.bfloat16_by_bits", "a few instructions", ops=_RETYPABLE
    ),
    "branches-to-select": _for(
        "case", "control_flow.branches_to_select", "all branches run", straight="true"
    ),
    "carry-in-bytes": RemedySpec("unpacking.carry_in_bytes", "unpacked values"),
    "clamp-starts": _for(
        "dynamic_slice dynamic_update_slice gather", "indexing.clamp_starts", "a few instructions"
    ),
    "compile-options": RemedySpec(
        "program.compile_options", "what the options cost", "program", required={"options": dict}
    ),
    "convert-through-float32": _for(
        "convert convolution dot_general", "converts.convert_through_float32", "a few instructions"
    ),
    "crop-before-convolving": _for(
        "convolution", "indexing.crop_before_convolving", "a copy of the input"
    ),
    "crop-by-slice": _for("pad", "indexing.crop_by_slice", "nothing"),
    "dilate-before-convolving": _for(
        "convolution", "indexing.dilate_before_convolving", "a dilated copy of the input"
    ),
    "dilate-by-reshape": _for("pad", "indexing.dilate_by_reshape", "nothing"),
    "disable-passes": RemedySpec(
        "program.disable_passes",
        "what the passes would save",
        "program",
        required={"passes": list[str]},
        known={"passes": _PASSES},
    ),
    "disguise-operands": RemedySpec(
        "barriers.disguise_operands", "a select, and the simplification", **_ON_OPERANDS
    ),
    "disguise-reducer": _for(
        "reduce reduce_window", "reductions.disguise_reducer", "the library's kernel"
    ),
    "drop-idle-strides": _for("slice", "indexing.drop_idle_strides", "nothing"),
    "fold-by-loop": _for("reduce reduce_window scatter", "loops.fold_by_loop", "a turn an element"),
    "isolate": RemedySpec("barriers.isolate", "the library's fusion"),
    "keep-infinity": RemedySpec(
        "functions.keep_infinity", "a few instructions", ops=("abs",), optional={"barrier": bool}
    ),
    "keep-nan": _for(
        "all_reduce clamp maximum minimum reduce reduce_scatter reduce_window scatter",
        "nans.keep_nan",
        "a select or a second pass",
    ),
    "gather-window-axes": _for(
        "select_and_scatter", "sharding.gather_window_axes", "a gather, if such an axis is split"
    ),
    "keep-nan-by-order": _for(
        "maximum minimum", "nans.keep_nan_by_order", "nothing beside a constant, else a select"
    ),
    "keep-zero-sign": _for(
        "add clamp constant maximum minimum reduce reduce_window subtract",
        "zeros.keep_zero_sign",
        "a few instructions",
    ),
    "log1p-by-log": _for("log_plus_one", "functions.log1p_by_log", "a second logarithm"),
    "next-after-by-bits": _for(
        "next_after", "small_floats.next_after_by_bits", "a few instructions"
    ),
    "operand-barrier": RemedySpec("barriers.operand_barrier", "the simplification", **_ON_OPERANDS),
    "operand-fence": RemedySpec("barriers.operand_fence", "operands in memory", **_ON_OPERANDS),
    "pad-before-window": _for("reduce_window", "indexing.pad_before_window", "a padded copy"),
    "pair-reduction": _for("reduce", "reductions.pair_reduction", "a gather of the parts"),
    "refuse": RemedySpec(
        "program.refuse", "the program does not run", "program", required={"advice": str}
    ),
    "remove-dead-loop": _for("while", "control_flow.remove_dead_loop", "nothing", dead="true"),
    "result-barrier": RemedySpec("barriers.result_barrier", "the simplification"),
    "round-result": RemedySpec("barriers.round_result", "a select"),
    "scatter-at-once": _for("select_and_scatter", "indexing.scatter_at_once", "nothing"),
    "unsigned-underflow": RemedySpec(
        "small_floats.unsigned_underflow", "a few instructions", ops=_RETYPABLE
    ),
    "update-from-memory": _for(
        "dynamic_update_slice scatter", "barriers.update_from_memory", "the update in memory"
    ),
    "widen": RemedySpec("widening.widen", "wider arithmetic", ops=_RETYPABLE),
    "int32-indices": _for("scatter", "indexing.int32_indices", "a cast of the indices"),
    "widen-indices": _for("scatter", "indexing.widen_indices", "wider indices"),
    "widen-to-bytes": RemedySpec(
        "widening.widen_to_bytes",
        "unpacked operands",
        ops=(*MOVEMENT, *ACCUMULATING, "sort", "top_k"),
    ),
}

VOCABULARY = Vocabulary(
    ops={
        op: OpSpec(most, ("bool",) if "predicate" in tags else ())
        for most, tags, ops in _ROWS
        if tags.split()[0] in (*_GROUPS, "other")
        for op in ops.split()
    },
    op_groups=_GROUPS,
    attrs=_ATTRIBUTES,
    remedies=_REMEDIES,
    probe_required={"program": str, "expect": list[list]},  # type: ignore[type-arg]
    probe_optional={
        "inputs": list[list],  # type: ignore[type-arg]
        "since": str,
        "devices": int,
        "split": list[int],
    },
)
