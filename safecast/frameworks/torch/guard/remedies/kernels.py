"""Remedies for eager kernels. Each gets the kernel and the call's arguments by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from safecast.frameworks.torch.ir.calls import flattened, norm_order
from safecast.frameworks.torch.ir.optimizer_steps import has_alike_layouts
from safecast.frameworks.torch.vocabulary import KEY_TILE

Arguments = Mapping[str, Any]
Kernel = Callable[[Arguments], Any]

_BLOCK = 2048
_PADDING_MASK = 1


def _mapped(arguments: Arguments, change: Callable[[Any], Any]) -> Arguments:
    return {k: change(v) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}


def contiguous_rows(kernel: Kernel, arguments: Arguments) -> Any:
    """The same values, in the layout that the kernel takes for granted."""

    def packed(tensor: Tensor) -> Any:
        return tensor.contiguous() if tensor.dim() == 4 and tensor.stride(-1) != 1 else tensor

    result, *others = kernel(_mapped(arguments, packed))
    if "grad_out" not in arguments:  # compiled code asserts that it has the query's strides
        result = torch.ops.aten.copy(torch.empty_like(arguments["query"]), result)
    return result, *others


def scalar_loop(kernel: Kernel, arguments: Arguments) -> Any:
    """A kernel takes its vector code only for adjacent elements, and else the C library's."""

    def spread(tensor: Tensor) -> Any:
        return tensor.new_empty((*tensor.shape, 2))[..., 0].copy_(tensor)

    like = kernel(arguments)  # for its strides
    return like.copy_(kernel(_mapped(arguments, spread)))


def widen(kernel: Kernel, arguments: Arguments) -> Any:
    """Computes floats in float64, on operands without gaps, and rounds the result once."""

    def wide(tensor: Tensor) -> Any:
        return (tensor.double() if tensor.is_floating_point() else tensor).contiguous()

    like = kernel(arguments)  # for its dtypes and strides
    exact = kernel(_mapped(arguments, wide))
    for result, values in zip(flattened([like]), flattened([exact]), strict=True):
        if result is not None and result.shape == values.shape:  # else it is only a workspace
            result.copy_(values)
    return like


def in_float32(kernel: Kernel, arguments: Arguments) -> Any:
    """Unlike `widen`, it never runs the kernel on halves, where that may corrupt memory."""
    dtypes = {x.dtype for x in arguments.values() if isinstance(x, Tensor)}
    if len(dtypes) > 1:  # for the kernel to refuse
        return kernel(arguments)
    results, dtype = kernel(_mapped(arguments, _widened_half)), dtypes.pop()
    if isinstance(results, Tensor):
        return results.to(dtype)
    return tuple(x if x is None else x.to(dtype) for x in results)


def _is_half(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16)


def _widened_half(x: Any) -> Any:
    return x.float() if _is_half(x) else x


def step_contiguously(kernel: Kernel, arguments: Arguments) -> None:
    """The kernel walks through a parameter, its gradient and its state in the order of memory."""
    _step_on_copies(kernel, arguments, Tensor.contiguous)


def step_in_float32(kernel: Kernel, arguments: Arguments) -> None:
    """Rounds each parameter and its state once."""
    _step_on_copies(kernel, arguments, _widened_half)


def _step_on_copies(kernel: Kernel, arguments: Arguments, copy: Callable[[Any], Any]) -> None:
    lists = {name: list(map(copy, x)) for name, x in arguments.items() if type(x) is list}
    kernel({**arguments, **lists})
    if arguments["grad_scale"] is None:  # else the kernel stores them unscaled
        del lists["grads"]
    for name, stepped in lists.items():
        for own, new in zip(arguments[name], stepped, strict=True):
            if own is not new:
                own.data.copy_(new)


def subsample_input(kernel: Kernel, arguments: Arguments) -> Any:
    """A 1x1 kernel reads only every stride-th position, so the weight's gradient is that of a
    convolution over just those, at stride 1."""
    input, wanted = arguments["input"], arguments["output_mask"]
    axes = input.dim() - 2
    strides = list(arguments["stride"]) * (axes // len(arguments["stride"]))
    name = "grad_output" if arguments["transposed"] else "input"
    every = (..., *(slice(None, None, stride) for stride in strides))
    sampled = arguments[name][every]
    if arguments["transposed"]:  # output padding may have added positions that no weight reaches
        sampled = sampled[(..., *(slice(length) for length in input.shape[2:]))]
    changes = {name: sampled, "stride": [1] * axes, "output_padding": [0] * axes}
    others = kernel({**arguments, **changes, "output_mask": [False, *wanted[1:]]})
    if not wanted[0]:
        return others
    return kernel({**arguments, "output_mask": [True, False, False]})[0], *others[1:]


def count_rows(kernel: Kernel, arguments: Arguments) -> Any:
    """Sums the gradient unscaled, and then divides each row by how often it was looked up."""
    gradient = kernel({**arguments, "scale_grad_by_freq": False})
    rows = arguments["indices"].flatten()
    counts = rows.new_zeros(gradient.shape[0]).index_add(0, rows, torch.ones_like(rows))
    return gradient / counts.clamp(min=1).unsqueeze(1)


def positive_scale(kernel: Kernel, arguments: Arguments) -> Any:
    """Moves the sign of the scale, or its being zero, into the query, which is exact."""
    scale = arguments["scale"]
    sign = -1 if scale else 0
    results = kernel({**arguments, "query": arguments["query"] * sign, "scale": -scale or 1.0})
    return (results[0] * sign, *results[1:]) if "grad_out" in arguments else results


def norm_in_blocks(kernel: Kernel, arguments: Arguments) -> Any:
    """The norm of the norms of short blocks, in which little rounding builds up."""
    x, order = arguments["self"], norm_order(arguments)
    x = x.to(arguments.get("dtype") or x.dtype)
    axes = sorted({n % x.dim() for n in arguments["dim"] or range(x.dim())}, key=x.stride)[::-1]
    rows = x.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
    wide = torch.promote_types(x.dtype, torch.float32)
    whole = rows.shape[-1] // _BLOCK * _BLOCK
    blocks = rows[..., :whole].unflatten(-1, (-1, _BLOCK)), rows[..., None, whole:]
    parts = [torch.linalg.vector_norm(b, order, -1, dtype=wide) for b in blocks if b.numel()]
    total = torch.linalg.vector_norm(torch.cat(parts, -1).double(), order, -1).to(x.real.dtype)
    kept = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    return total.view(kept) if arguments["keepdim"] else total


def one_matrix_at_a_time(kernel: Kernel, arguments: Arguments) -> Any:
    """The library then starts its threads from outside torch's own."""
    batch = arguments["A"]
    each = [kernel({**arguments, "A": matrix}) for matrix in batch.flatten(0, -3)]
    factors, pivots, errors = zip(*each, strict=True)
    stacks = torch.stack([x.mT for x in factors]).mT, torch.stack(pivots), torch.stack(errors)
    return tuple(stack.unflatten(0, batch.shape[:-2]) for stack in stacks)


def add_mask(kernel: Kernel, arguments: Arguments) -> Any:
    """Attention step by step, with the mask added to the scores as it is off the fast path."""
    heads, mask = arguments["num_head"], arguments["mask"]
    weights = zip(arguments["qkv_weight"].chunk(3), arguments["qkv_bias"].chunk(3), strict=True)
    query, key, value = (
        torch.nn.functional.linear(arguments[name], *own).unflatten(-1, (heads, -1)).transpose(1, 2)
        for name, own in zip(("query", "key", "value"), weights, strict=True)
    )
    mask = mask[:, None, None] if arguments["mask_type"] == _PADDING_MASK else mask
    shares = (query * query.shape[-1] ** -0.5 @ key.mT + mask).softmax(-1).to(value.dtype)
    mixed = (shares @ value).transpose(1, 2).flatten(-2)
    result = torch.nn.functional.linear(mixed, arguments["proj_weight"], arguments["proj_bias"])
    if not arguments["need_weights"]:
        return result, None
    return result, shares.mean(1) if arguments["average_attn_weights"] else shares


def _is_strided_1x1(arguments: tuple[Any, ...], options: Arguments) -> bool:
    _, _, weight, _, stride, padding, _, _, _, _, wanted = arguments
    is_strided = stride and max(stride) > 1 and wanted[1] and not any(padding)
    return bool(is_strided and max(weight.shape[2:], default=0) == 1)


def _has_strided_rows(arguments: tuple[Any, ...], options: Arguments) -> bool:
    for operand in arguments[:5]:
        if isinstance(operand, torch.Tensor) and operand.stride()[-1:] != (1,):
            return True
    return False


def _has_floats(arguments: tuple[Any, ...], options: Arguments) -> bool:
    for operand in arguments:
        if isinstance(operand, torch.Tensor) and operand.is_floating_point():
            return True
    return False


def _has_no_positive_scale(arguments: tuple[Any, ...], options: Arguments) -> bool:
    return options.get("scale") is not None and options["scale"] <= 0


SCREENS: Mapping[str, Callable[[tuple[Any, ...], Arguments], bool]] = {
    "subsample-input": _is_strided_1x1,
    "contiguous-rows": _has_strided_rows,
    "count-rows": lambda arguments, options: bool(arguments[6]),
    "positive-scale": _has_no_positive_scale,
    "norm-in-blocks": lambda arguments, options: arguments[0].numel() > 16 * _BLOCK,
    "one-matrix-at-a-time": lambda arguments, options: arguments[0].dim() > 2,
    "add-mask": lambda arguments, options: len(arguments) > 9 and arguments[9] is not None,
    "in-float32": lambda arguments, options: _is_half(arguments[0]),
    "step-contiguously": lambda arguments, options: not has_alike_layouts(arguments),
    "step-in-float32": lambda arguments, options: any(map(_is_half, arguments[0][:1])),
    "scalar-loop": _has_floats,
    "widen": _has_floats,
    "pad-keys": lambda arguments, options: arguments[2].shape[-2] % KEY_TILE > 0,
    **dict.fromkeys(("slice-batch", "slice-columns", "slice-queries"), lambda *_: True),
}
"""For each remedy, a quick test of the raw call that fails if the remedy could change nothing.
Such a call is not matched at all."""
