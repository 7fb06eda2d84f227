"""All contact with autograd's kernels, and with the wrappers of `torch.func`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

KEY = "AutogradCPU"
_functorch = torch._C._functorch


@functools.cache
def _entries(op: Any) -> tuple[str, ...]:
    """What `torch.library` would note of a kernel of the program's own."""
    return tuple(f"{op.name().replace('::', '/')}/{key}" for key in ("Autograd", KEY, "CPU"))


def is_overridden(op: Any) -> bool:
    """Its derivative is then the program's own affair."""
    return not torch.library._impls.isdisjoint(_entries(op))


def hidden_kernel(op: Any) -> Callable[..., Any] | None:
    """The program's own for all devices, which a kernel for `KEY` would hide."""
    for_all, for_cpu, _ = (entry in torch.library._impls for entry in _entries(op))
    return (
        torch.library.get_kernel(op, "AutogradOther").call_boxed
        if for_all and not for_cpu
        else None
    )


def innermost(tensor: Any) -> Any:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def plain_values(tensor: Any) -> Any:
    """Under `vmap`, those of the first example. To be called outside of every transform."""
    if not _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor.detach()
    inner, axis = plain_values(_functorch.get_unwrapped(tensor)), _functorch.maybe_get_bdim(tensor)
    return inner if axis < 0 else inner.select(axis, 0)


def has_tangent(tensor: Any) -> bool:
    has_modes = torch._C._len_torch_dispatch_stack()  # which would see a view being made
    with _disable_current_modes() if has_modes else contextlib.nullcontext():
        return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def forward_depth() -> int:
    """How many calls of `torch.func.jvp` this thread is within."""
    stack = _functorch.get_interpreter_stack() or ()
    return sum(layer.key() == _functorch.TransformType.Jvp for layer in stack)
