"""The words of rules for torch. docs/vocabulary.md says what each means."""

from safecast.table import OpSpec, RemedySpec, Vocabulary
from safecast.table.vocabulary import NUMBERS, TRUTH, AttributeSpec


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


ELEMENTWISE = _words("""
    abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp
    clamp_max clamp_min clone convert_element_type copy copysign cos cosh digamma div elu eq erf
    erfc erfinv exp exp2 expm1 floor floor_divide fma fmax fmin fmod frac ge gelu gt hardshrink
    hardsigmoid hardswish hardtanh heaviside hypot i0 isinf isnan ldexp le leaky_relu lerp lgamma
    log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor logit lt
    masked_fill maximum minimum mish mul nan_to_num ne neg nextafter pow reciprocal relu remainder
    round rsqrt rsub sigmoid sign signbit silu sin sinc sinh softplus softshrink special_i1 sqrt
    sub tan tanh threshold trunc where xlogy
""")
VIEWS = _words("""
    _unsafe_view alias as_strided bitcast detach diagonal expand getitem permute select slice split
    split_with_sizes squeeze t transpose unbind unfold unsqueeze view view_as_complex view_as_real
""")
MOVING = _words("_unsafe_index cat constant_pad_nd embedding flip gather index repeat rev roll")
SCATTERS = _words("""
    _unsafe_index_put as_strided_scatter diagonal_scatter index_put scatter scatter_add
    scatter_reduce select_scatter slice_scatter
""")
_RANDOM = _words("""
    bernoulli exponential multinomial native_dropout normal poisson rand rand_like randint
    randint_like randn randn_like randperm rrelu_with_noise_functional uniform
""")
_FOREACH = tuple(
    f"_foreach_{name}"
    for name in _words(
        "add addcdiv addcmul clamp_max clamp_min copy div lerp maximum minimum mul pow sub"
    )
)
_DROPOUTS = _words("""
    alpha_dropout dropout dropout1d dropout2d dropout3d feature_alpha_dropout feature_dropout
""")
_MATH = _words("""
    acos acosh asin asinh atan atan2 atanh cos cosh digamma erf erfc erfinv exp exp2 expm1 fmod
    hypot i0 lgamma log log10 log1p log2 logaddexp remainder rsqrt sigmoid sin sinc sinh special_i1
    sqrt tan tanh
""")
_FLASH = "_scaled_dot_product_flash_attention_for_cpu"
_CUDNN, _EFFICIENT = (f"_scaled_dot_product_{kind}_attention" for kind in ("cudnn", "efficient"))
KEY_TILE = 128
"""cuDNN takes so many keys at a time."""
WIDENED = (*_MATH, "histc")
"""The eager kernels that are watched when a probe's graphs are collected."""
FUSED_STEPS = _words("_fused_adagrad_ _fused_adam_ _fused_adamw_ _fused_sgd_")
_GRID_SAMPLERS = tuple(f"grid_sampler_{n}d{way}" for n in (2, 3) for way in ("", "_backward"))
_CONVOLUTIONS = ("convolution", "transposed_convolution_backward")
_CALLS = ("compiled_forward", "compiled_backward")
_LOOPS = _words("local_buffer loop_split outer_loop_fusion tile_2d")
_OTHERS = _words(f"""
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _embedding_bag_dense_backward _int_mm
    _log_softmax _native_multi_head_attention _softmax _to_copy _weight_norm_interface
    adaptive_max_pool2d adaptive_max_pool3d addbmm addmm addmv addr all amax amin aminmax any arange
    argmax argmin avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward baddbmm bmm
    bucketize col2im channel_shuffle convolution_backward copy_ cummax cummin cumprod cumsum dot
    embedding_dense_backward full fractional_max_pool2d fractional_max_pool3d histc
    im2col index_add index_copy index_fill index_select interpolate iota item linalg_lu_factor_ex
    linalg_vector_norm linspace logcumsumexp logsumexp max max_pool2d_with_indices
    max_pool2d_with_indices_backward max_pool3d_with_indices mean min mm multi_margin_loss
    multilabel_margin_loss multilabel_margin_loss_forward mv native_batch_norm native_group_norm
    native_layer_norm norm nll_loss_forward overlapping_input prod reflection_pad1d reflection_pad2d
    replication_pad1d replication_pad2d scalar_tensor searchsorted sort std std_mean sum topk tril
    triu upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d var var_mean xor_sum {_FLASH} {_FLASH}_backward
    {_CUDNN} {_CUDNN}_backward {_EFFICIENT} linalg_matrix_exp linalg_solve_triangular
""")
_GROUPS = {
    "elementwise": ELEMENTWISE,
    "viewing": VIEWS,
    "moving": MOVING,
    "scattering": SCATTERS,
    "random": _RANDOM,
    "foreach": _FOREACH,
    "dropouts": _DROPOUTS,
}
OPS = (
    *(op for group in _GROUPS.values() for op in group),
    *_OTHERS,
    *FUSED_STEPS,
    *_GRID_SAMPLERS,
    *_CONVOLUTIONS,
    *_LOOPS,
    *_CALLS,
)

_NUMBER_OR_WORD = AttributeSpec(numbers=True, words=("none", "tensor"))
ARGUMENTS = {
    **dict.fromkeys(
        _words("""
            alpha beta dim divisor_override dropout_p exponent groups max min other p scale
            storage_offset weight
        """),
        _NUMBER_OR_WORD,
    ),
    **dict.fromkeys(
        _words("accumulate ceil_mode count_include_pad is_causal scale_grad_by_freq transposed"),
        TRUTH,
    ),
    **dict.fromkeys(("attn_bias", "attn_mask"), AttributeSpec(words=("none", "tensor"))),
    "dtype": AttributeSpec(words=None),
    "rounding_mode": AttributeSpec(words=("floor", "none", "trunc")),
}
"""Attributes that are an op's arguments, by their names in its schema."""

_LAYOUT = AttributeSpec(words=_words("channels_last expanded plain strided_rows transposed"))
_ATTRIBUTES = {
    **ARGUMENTS,
    **dict.fromkeys(
        _words("""
            channels constant dilation freedom kernel last_tile magnitude mask_span matrices
            memory_budget order padding quotient reduced_length right_hand_sides side stride threads
            upsampled_size
        """),
        NUMBERS,
    ),
    **dict.fromkeys(
        _words("""
            biased_mask broadcasts_dynamic by_constant covers_operand divided_size equal_strides
            escapes finite follows_permutation has_gaps last_axis leaves_autocast
            needs_gradient of_product of_temporary_view offset on_changed_input one_column
            returns_input returns_overlap rounds rounds_scale shares_writes training
            writes_tracked_view written_through
        """),
        TRUTH,
    ),
    **dict.fromkeys(
        _words("accumulates flattens_index mutates nested ragged reduces tiled"),
        AttributeSpec(words=TRUTH.words, ops=_LOOPS),
    ),
    **dict.fromkeys(
        _words("create_graph stale_input tangents"), AttributeSpec(words=TRUTH.words, ops=_CALLS)
    ),
    "alike_layouts": AttributeSpec(words=TRUTH.words, ops=FUSED_STEPS),
    "consequence": AttributeSpec(words=("cancellation", "decision", "widening")),
    "copy_of": AttributeSpec(
        words=_words("changed_input copied_twice other_output returned_input viewed_copy")
    ),
    "destination": AttributeSpec(
        words=_words("overwritten temporary unchanged_input written_back"), ops=SCATTERS
    ),
    "joins_output": AttributeSpec(words=TRUTH.words, ops=("cat",)),
    "layout": _LAYOUT,
    "layouts": _LAYOUT,
    "literals": AttributeSpec(words=_words("float int integer_zero negative_zero symbol")),
    "origin": AttributeSpec(words=None),
    "rereads": AttributeSpec(words=("copy", "moved"), ops=(*SCATTERS, *_FOREACH, "copy_")),
    "shuffles": AttributeSpec(words=TRUTH.words, ops=("channel_shuffle",)),
    "stores": AttributeSpec(words=("changed_input", "other"), ops=("copy_",)),
    "swaps": AttributeSpec(words=("last", "middle", "other"), ops=("permute",)),
}

_REMEDIES = {
    "conceal": RemedySpec("graph.conceal", "the rewrites that would have matched the op"),
    "fallback": RemedySpec("graph.fallback", "the op is a call of its own, and is not fused"),
    "inline": RemedySpec("graph.inline", "a few instructions, or a call of its own"),
    "round-result": RemedySpec("graph.round_result", "a few instructions"),
    "copy-operands": RemedySpec(
        "graph.copy_operands",
        "a copy of each",
        optional={"operands": list[int], "contiguous": bool},
    ),
    "restride-base": RemedySpec(
        "graph.restride_base", "the whole base is computed", ops=("as_strided",)
    ),
    "save-random": RemedySpec("graph.save_random", "memory for seeds or draws", "program", _RANDOM),
    "keep-whole": RemedySpec(
        "source.keep_whole", "the ops are not fused", "program", required={"ops": list[str]}
    ),
    "decline": RemedySpec("loops.decline", "one loop is written the plain way", ops=_LOOPS),
    "remove-dropout": RemedySpec(
        "source.remove_dropout", "nothing", ops=_DROPOUTS, preconditions={"training": "false"}
    ),
    "copy-result": RemedySpec("source.copy_result", "a copy"),
    "fix-sizes": RemedySpec(
        "source.fix_sizes", "a compile for each size", ops=("std", "std_mean", "var", "var_mean")
    ),
    "unroll-foreach": RemedySpec("writes.unroll_foreach", "nothing"),
    "write-by-index": RemedySpec("writes.write_by_index", "a scatter"),
    "attach-after-call": RemedySpec("writes.attach_after_call", "two copies", ops=("detach",)),
    "differentiate-without-autocast": RemedySpec(
        "source.differentiate_without_autocast", "the wider arithmetic", "program"
    ),
    "dense-cotangents": RemedySpec("source.dense_cotangents", "a copy of some", "program"),
    "trace-anew": RemedySpec("source.trace_anew", "each process traces the graph", "program"),
    "check-overlap": RemedySpec(
        "source.check_overlap", "each process traces the graph", "program", ("overlapping_input",)
    ),
    "inductor-options": RemedySpec(
        "source.set_options", "what the options cost", "program", required={"options": dict}
    ),
    "leave-uncompiled": RemedySpec("source.leave_uncompiled", "the graph runs op by op", "program"),
    "call-uncompiled": RemedySpec("calls.call_uncompiled", "it runs op by op", ops=_CALLS[:1]),
    "replay-backward": RemedySpec(
        "calls.replay_backward", "both passes run op by op", ops=_CALLS[1:]
    ),
    "reject-backward": RemedySpec("calls.reject_backward", "it raises", ops=_CALLS[1:]),
    "add-mask": RemedySpec(
        "kernels.add_mask", "the ops are not fused", ops=("_native_multi_head_attention",)
    ),
    "norm-in-blocks": RemedySpec(
        "kernels.norm_in_blocks", "a few small ops", ops=("linalg_vector_norm", "norm")
    ),
    "one-matrix-at-a-time": RemedySpec(
        "kernels.one_matrix_at_a_time", "a call for each matrix", ops=("linalg_lu_factor_ex",)
    ),
    "contiguous-rows": RemedySpec(
        "kernels.contiguous_rows", "copies of operands", ops=(_FLASH, f"{_FLASH}_backward")
    ),
    "count-rows": RemedySpec(
        "kernels.count_rows", "a pass over the gradient", ops=("_embedding_bag_dense_backward",)
    ),
    "in-float32": RemedySpec(
        "kernels.in_float32", "copies of operands", ops=(*_GRID_SAMPLERS, "linalg_matrix_exp")
    ),
    "step-contiguously": RemedySpec(
        "kernels.step_contiguously", "copies of some parameters and their state", ops=FUSED_STEPS
    ),
    "step-in-float32": RemedySpec(
        "kernels.step_in_float32", "copies of the parameters and their state", ops=FUSED_STEPS
    ),
    "positive-scale": RemedySpec(
        "kernels.positive_scale", "a copy of the query", ops=(_FLASH, f"{_FLASH}_backward")
    ),
    "scalar-loop": RemedySpec("kernels.scalar_loop", "a second run, unvectorised", ops=_MATH),
    "subsample-input": RemedySpec(
        "kernels.subsample_input", "a copy of part of the input", ops=("convolution_backward",)
    ),
    "widen": RemedySpec(
        "kernels.widen",
        "a second run, in float64",
    ),
    "pad-keys": RemedySpec(
        "cuda_kernels.pad_keys",
        "copies of keys, values and mask",
        ops=(_CUDNN, f"{_CUDNN}_backward"),
        preconditions={"attn_bias": "tensor"},
    ),
    "slice-batch": RemedySpec(
        "cuda_kernels.slice_batch",
        "a copy of the result",
        ops=("cumprod", "cumsum", "upsample_nearest2d"),
        required={"most": int},
    ),
    "slice-columns": RemedySpec(
        "cuda_kernels.slice_columns",
        "a second solve",
        ops=("linalg_solve_triangular",),
        required={"most": int},
    ),
    "slice-queries": RemedySpec(
        "cuda_kernels.slice_queries",
        "a copy of the result",
        ops=(_EFFICIENT,),
        required={"most": int},
        preconditions={"is_causal": "false"},
    ),
    "pad-channels": RemedySpec(
        "convolution.pad_channels", "copies of both operands", ops=_CONVOLUTIONS
    ),
}

VOCABULARY = Vocabulary(
    ops=dict.fromkeys(OPS, OpSpec()),
    op_groups=_GROUPS,
    attrs=_ATTRIBUTES,
    features=("bf16_fast_math",),
    any_op_prefix="torch.",
    remedies=_REMEDIES,
    probe_required={},
    probe_optional={
        "inputs": list[str],
        **dict.fromkeys(("program", "expect", "holds"), str),
        **dict.fromkeys(("compiled", "gradient", "dynamic", "in_branch"), bool),
        "autocast": frozenset({"bfloat16", "float16"}),
        "options": dict,
        "usage": frozenset({"late-tangent", "refill", "second-gradient", "tangent"}),
        "tolerance": float,
        "threads": int,
        "memory_budget": float,
        "op": frozenset(_CONVOLUTIONS),
        **dict.fromkeys(("input", "weight"), list[int]),
        **dict.fromkeys(("stride", "padding", "dilation"), int),
    },
)
