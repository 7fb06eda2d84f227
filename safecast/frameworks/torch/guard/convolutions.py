"""The kernels that stand in front of oneDNN's forward convolution, for `pad-channels`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from safecast.frameworks.torch.guard.remedies.convolution import CHANNEL_BLOCK, pad_channels
from safecast.frameworks.torch.ir.calls import type_of
from safecast.frameworks.torch.private import CPU_KEY, Function, Operator
from safecast.table.graph import SingleOp

# Each forward op, and where its input and weight are. Bias, padding, stride, dilation and groups
# follow the weight. The "mkldnn" ones are those of a graph that Inductor has frozen.
_FORWARD_OPS = (
    ("aten", "mkldnn_convolution", "default", 0, 1),
    ("mkldnn", "_convolution_pointwise", "default", 0, 1),
    ("mkldnn", "_convolution_pointwise", "binary", 0, 2),
    ("mkldnn", "_convolution_pointwise_", "binary", 1, 2),
)


def convolution_graph(
    op: str, weight: Any, stride: Sequence[int], dilation: Sequence[int]
) -> SingleOp:
    """Its type is the weight's, and an attribute is its largest value over the spatial axes."""
    sizes = {"kernel": weight.shape[2:], "stride": stride, "dilation": dilation}
    largest = {name: [max(size, default=1)] for name, size in sizes.items()}
    return SingleOp(op, type_of(weight), (), largest)


class Padding:
    def __init__(self, is_due: Callable[[SingleOp], bool]) -> None:
        """`is_due` reports what matches a convolution, and says whether to cure it."""
        self._is_due = is_due

    def layers(self) -> Iterator[tuple[Any, str, Callable[[Function], Function]]]:
        """(op, dispatch key, what makes our kernel from the one behind it)."""
        if not torch.backends.mkldnn.is_available():
            return
        for namespace, name, overload, input_at, weight_at in _FORWARD_OPS:
            op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
            # This key comes just before the op's own kernels, and replaces none of them.
            yield op, "BackendSelect", functools.partial(self._forward, input_at, weight_at)
        yield torch.ops.aten.convolution_backward.default, CPU_KEY, self._backward

    def _forward(self, input_at: int, weight_at: int, behind: Function) -> Function:
        def kernel(keys: Any, *arguments: Any) -> Any:
            weight = arguments[weight_at]
            stride, dilation, groups = arguments[weight_at + 3 : weight_at + 6]
            if not self._is_to_cure("convolution", weight, stride, dilation, groups):
                return behind(keys, *arguments)
            padded = list(arguments)
            padded[input_at] = pad_channels(arguments[input_at])
            padded[weight_at] = pad_channels(weight)
            return behind(keys, *padded)

        return kernel

    def _backward(self, behind: Function) -> Function:
        """A transposed convolution's input gradient is a forward convolution to oneDNN."""

        def kernel(keys: Any, gradient: Any, input: Any, weight: Any, *rest: Any) -> Any:
            _, stride, _, dilation, transposed, _, groups, wanted = rest
            if not (
                transposed
                and wanted[0]
                and torch.backends.mkldnn.enabled
                and self._is_to_cure(
                    "transposed_convolution_backward", weight, stride, dilation, groups
                )
            ):
                return behind(keys, gradient, input, weight, *rest)
            # Two calls, so that the other gradients need no slicing and keep their strides.
            padded = pad_channels(gradient), input, pad_channels(weight)
            by_input = behind(keys, *padded, *rest[:-1], [True, False, False])[0]
            others = behind(keys, gradient, input, weight, *rest[:-1], [False, *wanted[1:]])
            return by_input, *others[1:]

        return kernel

    def around(self, op: Operator, *arguments: Any) -> Function | None:
        """What stands in a graph for `convolution` or its backward op, if the call is at risk."""
        if op is torch.ops.aten.convolution.default:
            _, weight, _, stride, _, dilation, transposed, _, groups = arguments
            if not transposed and self._is_to_cure("convolution", weight, stride, dilation, groups):
                return lambda x, y, *rest: op(pad_channels(x), pad_channels(y), *rest)
        elif op is torch.ops.aten.convolution_backward.default and arguments[7]:
            return functools.partial(self._backward(lambda _, *given: op(*given)), None)
        return None

    def _is_to_cure(
        self, op: str, weight: Any, stride: Sequence[int], dilation: Sequence[int], groups: int
    ) -> bool:
        shape = weight.shape
        # Padding would move the borders between groups, and grouped ones take other kernels.
        if groups != 1 or len(shape) < 3 or not weight.is_cpu or not shape[1] % CHANNEL_BLOCK:
            return False
        return self._is_due(convolution_graph(op, weight, stride, dilation))
