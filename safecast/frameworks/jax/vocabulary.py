"""The words of JAX rules. Ops carry their StableHLO or CHLO names, without the dialect."""

from safecast.table import RemedySpec, Vocabulary


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


ELEMENTWISE = _words("""
    abs add and atan2 cbrt ceil clamp compare complex convert cosine count_leading_zeros divide
    exponential exponential_minus_one floor imag is_finite log log_plus_one logistic maximum
    minimum multiply negate not or popcnt power real reduce_precision remainder round_nearest_afz
    round_nearest_even rsqrt select shift_left shift_right_arithmetic shift_right_logical sign
    sine sqrt subtract tan tanh xor
    acos acosh asin asinh atan atanh bessel_i1e cosh digamma erf erf_inv erfc lgamma mulhi
    next_after polygamma sinh square zeta
""")
RESHAPING = _words("broadcast_in_dim reshape transpose")
MOVEMENT = RESHAPING + _words(
    "concatenate dynamic_slice dynamic_update_slice gather pad reverse slice"
)
ACCUMULATING = _words("""
    all_reduce convolution dot dot_general reduce reduce_scatter reduce_window scatter
    select_and_scatter
""")
_OTHER = _words("""
    all_gather all_to_all bitcast_convert case cholesky collective_broadcast collective_permute
    constant custom_call fft if iota map optimization_barrier partition_id ragged_dot replica_id
    rng rng_bit_generator sort top_k triangular_solve while
""")

_STABLEHLO_ATTRS = _words("""
    base_dilations batch_group_count broadcast_dimensions call_target_name compare_type
    comparison_direction dimension dimensions edge_padding_high edge_padding_low exponent_bits
    feature_group_count indices_are_sorted interior_padding iota_dimension is_stable k
    lhs_dilation limit_indices mantissa_bits padding permutation rhs_dilation slice_sizes
    start_indices strides unique_indices value window_dilations window_dimensions window_reversal
    window_strides
""")
# Worked out by traits.py.
_DERIVED_ATTRS = _words("""
    counter_step dead divisor foldable holds_open_loop inside magnitude operand_count
    overwrites_its_source pads_unit_axis reducer same_operands shape straight
""")

_RETYPABLE = frozenset((*ELEMENTWISE, *MOVEMENT, *ACCUMULATING, "iota", "sort", "top_k"))
_ON_OPERANDS = RemedySpec(optional={"operands": list[int]})


def _for(ops: str) -> RemedySpec:
    return RemedySpec(ops=frozenset(_words(ops)))


VOCABULARY = Vocabulary(
    ops=frozenset(ELEMENTWISE + MOVEMENT + ACCUMULATING + _OTHER),
    op_groups={
        "elementwise": ELEMENTWISE,
        "reshaping": RESHAPING,
        "movement": MOVEMENT,
        "accumulating": ACCUMULATING,
    },
    attrs=frozenset(_STABLEHLO_ATTRS + _DERIVED_ATTRS),
    pattern_keys=frozenset(_words("op dtype size rank attrs operands any_operand feeds through")),
    remedies={
        # For the whole program; see hook.py.
        "refuse": RemedySpec(required={"advice": str}),
        "compile-options": RemedySpec(required={"options": dict}),
        "disable-passes": RemedySpec(required={"passes": list[str]}),
        # For the matched op; see remedies/.
        "bfloat16-by-bits": RemedySpec(ops=_RETYPABLE),
        "branches-to-select": _for("case"),
        "clamp-starts": _for("dynamic_slice dynamic_update_slice gather"),
        "convert-through-float32": _for("convert convolution dot_general"),
        "crop-before-convolving": _for("convolution"),
        "disguise-operands": _ON_OPERANDS,
        "disguise-reducer": _for("reduce reduce_window"),
        "isolate": RemedySpec(),
        "keep-nan": _for("clamp maximum minimum reduce reduce_window"),
        "next-after-by-bits": _for("next_after"),
        "operand-barrier": _ON_OPERANDS,
        "operand-fence": _ON_OPERANDS,
        "pad-before-window": _for("reduce_window"),
        "remove-dead-loop": _for("while"),
        "result-barrier": RemedySpec(),
        "update-from-memory": _for("dynamic_update_slice scatter"),
        "unsigned-underflow": RemedySpec(ops=_RETYPABLE),
        "widen": RemedySpec(ops=_RETYPABLE),
        "widen-indices": _for("scatter"),
        "widen-to-bytes": RemedySpec(ops=frozenset((*MOVEMENT, *ACCUMULATING, "sort", "top_k"))),
    },
    probe_required={"program": str, "expect": list[list]},  # type: ignore[type-arg]
    probe_optional={"inputs": list[list], "since": str},  # type: ignore[type-arg]
)
