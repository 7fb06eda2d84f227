"""One call of an op, and the attributes that it has wherever it is seen."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from safecast.frameworks.torch import private
from safecast.frameworks.torch.ir.optimizer_steps import has_alike_layouts
from safecast.frameworks.torch.vocabulary import ARGUMENTS, KEY_TILE
from safecast.table.graph import UNKNOWN, Attribute
from safecast.table.model import DYNAMIC, TensorType

NO_TENSOR = TensorType("", ())
FROM_DATA = ("biased_mask", "finite", "magnitude", "quotient", "threads")
"""The attributes that turn on the elements of a tensor, or on the moment."""
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


@functools.cache
def op_name(op: Any) -> str:
    """Without namespace and overload. `view.dtype` has nothing in common with other views."""
    return "bitcast" if op is torch.ops.aten.view.dtype else str(op.overloadpacket.__name__)


@functools.cache
def _parameters(op: Any) -> tuple[list[str], dict[str, Any]]:
    parameters = private.schema(op).arguments
    defaults = {p.name: p.default_value for p in parameters if p.has_default_value()}
    return [p.name for p in parameters], defaults


def named_arguments(
    op: Any, arguments: Sequence[Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    names, defaults = _parameters(op)
    return {**defaults, **dict(zip(names, arguments, strict=False)), **options}


def may_draw(op: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """The fused kernels of attention and of RNNs have the tag even without dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    if "attention" not in op_name(op) and "rnn" not in op_name(op):
        return True
    given = named_arguments(op, arguments, options)
    return bool(given.get("dropout_p") or given.get("dropout"))


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def type_of(value: Any) -> TensorType:
    """Of several results, the first stands for all."""
    if isinstance(value, (tuple, list)):
        value = next((item for item in value if item is not None), None)
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return NO_TENSOR
    shape = tuple([size if type(size) is int else DYNAMIC for size in value.shape])
    return TensorType(dtype_name(value.dtype), shape)


def flattened(values: Iterable[Any]) -> list[Any]:
    return [x for value in values for x in (value if isinstance(value, (list, tuple)) else [value])]


def truth(holds: object) -> Attribute:
    return ("true",) if holds else ("false",)


def as_attribute(value: Any) -> Attribute:
    return [_as_item(item) for item in flattened([value])]


def _as_item(value: Any) -> float | str:
    if isinstance(value, torch.Tensor):
        return "tensor"
    if isinstance(value, SYMBOLS):
        return UNKNOWN
    if type(value) in (int, float):
        return float(value)
    return str(value).lower().removeprefix("torch.")


class Call:
    """A call that has not run, as a `GraphView`. Its values are the result, 0, and the tensor
    operands from 1. The result is taken to have the shape of the first operand, and its dtype
    too, unless that is no float and another operand is."""

    def __init__(self, op: str, arguments: Mapping[str, Any]) -> None:
        self.op, self.arguments, self.ops = op, arguments, (op,)
        self.values = flattened(arguments.values())
        self.tensors = [value for value in self.values if isinstance(value, torch.Tensor)]

    def name(self, op: Any) -> str:
        return self.op

    def operands(self, op: Any) -> Sequence[Any]:
        return range(1, len(self.tensors) + 1)

    def results(self, op: Any) -> Sequence[Any]:
        return (0,)

    def producer(self, value: Any) -> Any:
        return None if value else self.op

    def aliases(self, value: Any) -> Sequence[Any] | None:
        return None

    def type_of(self, value: Any) -> TensorType:
        if value or not self.tensors:
            return type_of(self.tensors[value - 1]) if value else NO_TENSOR
        first, other = self.tensors[0], self.arguments.get("other")
        if not first.is_floating_point() and isinstance(other, (float, torch.Tensor)):
            return type_of(first)._replace(dtype=dtype_name(torch.result_type(first, other)))
        return type_of(first)

    def attribute(self, op: Any, name: str) -> Attribute:
        if name in ARGUMENTS:
            return as_attribute(self.arguments[name]) if name in self.arguments else ()
        return _ATTRIBUTES[name](self) if name in _ATTRIBUTES else ()

    def line(self, op: Any) -> str | None:
        return None


def hint_of(size: Any) -> int | None:
    """Strides keep their order at all sizes, so one example of a dynamic size will do."""
    return size if type(size) is int else size.node.hint


def may_overlap_itself(x: Any) -> bool:
    """False for dynamic sizes: a cotangent of such sizes is dense anyway."""
    if any(type(number) is not int for number in (*x.shape, *x.stride())):
        return False
    reach = 0
    for stride, length in sorted(zip(x.stride(), x.shape, strict=True)):
        if length > 1 and stride <= reach:
            return True
        reach += stride * (length - 1)
    return False


def _layout(tensor: Tensor) -> list[str]:
    if tensor.layout != torch.strided or tensor.is_nested:
        return []
    strides = [hint_of(stride) for stride in tensor.stride()]
    if None in strides:
        return [UNKNOWN]
    steps: list[Any] = strides
    long = [step for step, size in zip(steps, tensor.shape, strict=True) if hint_of(size) != 1]
    axes = list(zip(steps, tensor.shape, strict=True))[2 if len(steps) > 3 else 0 :]
    spatial = [step for step, size in axes if hint_of(size) != 1]
    holds = {
        "channels_last": len(steps) > 2 and steps[1] < steps[2],
        "expanded": 0 in long,
        "strided_rows": bool(steps) and steps[-1] != 1 and hint_of(tensor.shape[-1]) != 1,
        "transposed": any(0 < a < b for a, b in itertools.pairwise(spatial)),
    }
    return [word for word in holds if holds[word]] or ["plain"]


def _literals(call: Call) -> Attribute:
    operands = [call.arguments.get(name) for name in ("self", "other", "fill_value", "value")]
    words = [type(x).__name__ for x in operands if type(x) in (int, float)]
    if any(type(x) is float and x == 0 and math.copysign(1, x) < 0 for x in operands):
        words.append("negative_zero")
    if any(isinstance(x, int) and x == 0 for x in operands):
        words.append("integer_zero")
    return words + ["symbol" for x in operands if isinstance(x, SYMBOLS)]


def _sizes(call: Call, name: str) -> list[Any]:
    if name == "kernel":
        weight = call.arguments.get("weight")
        if isinstance(weight, torch.Tensor):
            return list(weight.shape[2:])
        name = "kernel_size"
    return flattened([call.arguments.get(name) or []])


def _largest(name: str) -> Callable[[Call], Attribute]:
    def largest(call: Call) -> Attribute:
        sizes = _sizes(call, name)
        return [max(sizes, default=1)] if all(type(s) is int for s in sizes) else [UNKNOWN]

    return largest


def _channels(call: Call) -> Attribute:
    """In each group, on the side of a convolution that has its strides."""
    weight = call.arguments.get("weight")
    return as_attribute(weight.shape[1]) if weight is not None and weight.dim() > 2 else ()


def _shuffles(call: Call) -> Attribute:
    groups = call.arguments.get("groups", call.arguments.get("#1"))
    return truth(groups not in (1, hint_of(call.tensors[0].shape[1])))


def _freedom(call: Call) -> Attribute:
    """The elements that go into one variance, less the correction that was given."""
    if (correction := call.arguments.get("correction")) is None:
        return ()
    lengths = (hint_of(length) or math.inf for length in reduced_lengths(call))
    return as_attribute(math.prod(lengths) - correction)


def reduced_lengths(call: Call) -> list[Any]:
    shape, dim = call.tensors[0].shape or [1], call.arguments.get("dim", call.arguments.get("#1"))
    return [shape[axis] for axis in (range(len(shape)) if dim in (None, []) else flattened([dim]))]


def norm_order(arguments: Mapping[str, Any]) -> Any:
    order = arguments.get("ord", arguments.get("p"))
    return 2 if order is None else order


def _has_biased_mask(call: Call) -> Attribute:
    mask = call.arguments.get("mask")
    if mask is None or not mask.is_floating_point():
        return truth(False)
    if type(mask) is not torch.Tensor:
        return [UNKNOWN]
    mask = mask[tuple(slice(None if step else 1) for step in mask.stride())]
    return truth(((mask != 0) & (mask != -math.inf)).any())


def _matrices(call: Call) -> Attribute:
    return as_attribute(math.prod(call.tensors[0].shape[:-2]))


def _magnitude(value: Any, order: float = math.inf) -> float | None:
    """The greatest size of an element, or with `order` -inf the least; None if it is unknown."""
    if type(value) in (int, float, bool):
        return float(abs(value))
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None  # it is being traced
    if not value.numel():
        return 0.0 if order > 0 else math.inf
    floats = value if value.is_floating_point() or value.is_complex() else value.double()
    found = float(torch.linalg.vector_norm(floats, order))
    if found != found or (order < 0 and not found):  # NaN and zeros would hide the others
        sizes = floats.abs()
        sizes = sizes[sizes > 0]
        return _magnitude(sizes, order)
    return found


def _headroom(call: Call) -> Attribute:
    dividend = _magnitude(call.arguments.get("self"))
    divisor = _magnitude(call.arguments.get("other"), -math.inf)
    if dividend is None or divisor is None:
        return [UNKNOWN]
    return [dividend / divisor if divisor else 0.0]


def _first_magnitude(call: Call) -> Attribute:
    found = _magnitude(call.values[0])
    return [UNKNOWN if found is None else found]


def _mask_span(call: Call) -> Attribute:
    bias = call.arguments.get("attn_bias")
    return () if bias is None else as_attribute(bias.shape[-2] * bias.stride(-2))


def _right_hand_sides(call: Call) -> Attribute:
    sides = call.arguments.get("B")
    if sides is None or max(x.dim() for x in call.tensors) < 3:
        return ()
    return as_attribute(sides.shape[-1 if call.arguments.get("left", True) else -2])


def _upsampled_size(call: Call) -> Attribute:
    sides = call.arguments.get("output_size")
    return as_attribute(math.prod((*call.tensors[0].shape[:2], *sides))) if sides else ()


def _last_tile(call: Call) -> Attribute:
    key = call.arguments.get("key")
    return () if key is None else as_attribute(key.shape[-2] % KEY_TILE)


_ATTRIBUTES: Mapping[str, Callable[[Call], Attribute]] = {
    "layout": lambda call: [word for tensor in call.tensors[:1] for word in _layout(tensor)],
    "layouts": lambda call: [word for tensor in call.tensors for word in _layout(tensor)],
    "alike_layouts": lambda call: truth(has_alike_layouts(call.arguments.values())),
    "literals": _literals,
    "kernel": _largest("kernel"),
    "stride": _largest("stride"),
    "dilation": _largest("dilation"),
    "padding": _largest("padding"),
    "equal_strides": lambda call: truth(len(set(map(str, _sizes(call, "stride")))) < 2),
    "biased_mask": _has_biased_mask,
    "channels": _channels,
    "matrices": _matrices,
    "order": lambda call: as_attribute(norm_order(call.arguments)),
    "reduced_length": lambda call: as_attribute(math.prod(reduced_lengths(call))),
    "side": lambda call: as_attribute(list(call.tensors[0].shape[-2:])),
    "threads": lambda call: [torch.get_num_threads()],
    "finite": lambda call: [UNKNOWN],  # the eager stage looks before it matches
    "freedom": _freedom,
    "magnitude": _first_magnitude,
    "quotient": _headroom,
    "shuffles": _shuffles,
    "last_tile": _last_tile,
    "mask_span": _mask_span,
    "right_hand_sides": _right_hand_sides,
    "upsampled_size": _upsampled_size,
}
