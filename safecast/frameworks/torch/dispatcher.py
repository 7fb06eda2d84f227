"""All contact with torch's dispatcher: the kernels that stand in front of oneDNN.

Wrapping `torch.conv2d` would be cheaper, but it would miss names bound earlier, TorchScript,
compiled graphs, and the convolutions that autograd issues itself.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from safecast._errors import SafecastError
from safecast.frameworks.torch.matcher import convolution_graph
from safecast.frameworks.torch.remedies import CHANNEL_BLOCK, pad_channels
from safecast.table import Rule
from safecast.table.match import Matcher

# Each forward op, and where its input and weight are. Bias, padding, stride, dilation and groups
# follow the weight. The "mkldnn" ones are those of a graph that Inductor has frozen.
_FORWARD_OPS = (
    ("aten", "mkldnn_convolution", "default", 0, 1),
    ("mkldnn", "_convolution_pointwise", "default", 0, 1),
    ("mkldnn", "_convolution_pointwise", "binary", 0, 2),
    ("mkldnn", "_convolution_pointwise_", "binary", 1, 2),
)
_KEY = torch._C.DispatchKey


class Kernels:
    """There is one dispatcher in a process, so there is one of these."""

    def __init__(self) -> None:
        self._matcher = Matcher(())
        self._fire: Callable[[Rule], bool] = lambda rule: False
        self._libraries: list[Any] = []
        self._lock = threading.Lock()

    def apply(self, matcher: Matcher, fire: Callable[[Rule], bool]) -> None:
        with self._lock:
            self._fire, self._matcher = fire, matcher
            if matcher.rules and not self._libraries and torch.backends.mkldnn.is_available():
                self._register()

    def remove(self) -> None:
        with self._lock:
            self._matcher = Matcher(())
            # The dispatcher would free a kernel that another thread is entering. With no rules,
            # ours only pass calls on.
            if threading.active_count() == 1:
                self._unregister()

    def _unregister(self) -> None:
        while self._libraries:
            self._libraries.pop()._destroy()

    def _register(self) -> None:
        library = {name: torch.library.Library(name, "IMPL") for name in ("aten", "mkldnn")}
        self._libraries = list(library.values())
        try:
            for namespace, name, overload, input_at, weight_at in _FORWARD_OPS:
                op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
                kernel = _hidden_from_dynamo(self._forward(op, input_at, weight_at))
                # This key comes just before the op's own kernels, and replaces none of them.
                library[namespace].impl(op, kernel, "BackendSelect", with_keyset=True)
            library["aten"].impl(
                "convolution_backward", _hidden_from_dynamo(self._backward()), "CPU"
            )
        except (RuntimeError, AttributeError, TypeError) as error:
            self._unregister()
            raise SafecastError(f"torch's dispatcher refuses a kernel: {error}") from error

    def _forward(self, op: Any, input_at: int, weight_at: int) -> Callable[..., Any]:
        redispatch = op._handle.redispatch_boxed
        below = torch._C._dispatch_keyset_full_after(_KEY.BackendSelect)

        def kernel(keys: Any, *arguments: Any) -> Any:
            weight = arguments[weight_at]
            stride, dilation, groups = arguments[weight_at + 3 : weight_at + 6]
            if self._is_to_cure("convolution", weight, stride, dilation, groups):
                padded = list(arguments)
                padded[input_at] = pad_channels(arguments[input_at])
                padded[weight_at] = pad_channels(weight)
                return redispatch(keys & below, *padded)
            return redispatch(keys & below, *arguments)

        return kernel

    def _backward(self) -> Callable[..., Any]:
        """A transposed convolution's input gradient is a forward convolution to oneDNN."""
        call_kernel = torch.ops.aten.convolution_backward.default._op_dk
        original = _KEY.CompositeExplicitAutograd

        def kernel(gradient: Any, input: Any, weight: Any, *rest: Any) -> Any:
            _, stride, _, dilation, transposed, _, groups, wanted = rest
            if not (
                transposed
                and wanted[0]
                and torch.backends.mkldnn.enabled
                and self._is_to_cure(
                    "transposed_convolution_backward", weight, stride, dilation, groups
                )
            ):
                return call_kernel(original, gradient, input, weight, *rest)
            # Two calls, so that the other gradients need no slicing and keep their strides.
            padded = pad_channels(gradient), input, pad_channels(weight)
            by_input = call_kernel(original, *padded, *rest[:-1], [True, False, False])[0]
            others = call_kernel(
                original, gradient, input, weight, *rest[:-1], [False, *wanted[1:]]
            )
            return by_input, *others[1:]

        return kernel

    def _is_to_cure(
        self, op: str, weight: Any, stride: Sequence[int], dilation: Sequence[int], groups: int
    ) -> bool:
        shape = weight.shape
        # Padding would move the borders between groups, and grouped ones take other kernels.
        if groups != 1 or len(shape) < 3 or not weight.is_cpu or not shape[1] % CHANNEL_BLOCK:
            return False
        matches = self._matcher.find(convolution_graph(op, weight, stride, dilation))
        return bool(matches) and self._fire(matches[0][1])


def _hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Else torch.compile would compile the kernel, when code that it skips calls a convolution."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # since 2.7
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


KERNELS = Kernels()
