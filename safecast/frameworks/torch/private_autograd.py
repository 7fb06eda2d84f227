"""All contact with autograd's kernels, and with the wrappers of `torch.func`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

KEY = "AutogradCPU"
CAN_READ_SAVED = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
"""Before 2.10, a saved tensor does not tell whether reading it would run a hook."""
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


def before_graph_of_gradients(
    look: Callable[[Sequence[Any]], None], never_compile: Callable[[Any], None]
) -> Callable[[], None]:
    """`look` gets the outputs of each backward pass with `create_graph=True`, but for those of
    `torch.func`. Gives what undoes that.

    It stands in a helper that returns before the pass, so that no traceback shows it.
    """
    original, is_on = torch.autograd._make_grads, True

    def make_grads(outputs: Any, *arguments: Any, **options: Any) -> Any:
        if is_on and sys._getframe(1).f_locals.get("create_graph") and is_plain(outputs):
            look(outputs)
        return original(outputs, *arguments, **options)

    def undo() -> None:
        nonlocal is_on
        is_on = False
        if torch.autograd._make_grads is make_grads:
            torch.autograd._make_grads = original

    never_compile(make_grads)
    torch.autograd._make_grads = make_grads
    return undo


def is_plain(tensors: Sequence[Any]) -> bool:
    """No transform batches or traces them, and no tangent is being carried."""
    is_batched = any(torch.is_tensor(x) and _functorch.is_legacy_batchedtensor(x) for x in tensors)
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return not (is_batched or is_dual or _functorch.get_interpreter_stack())


def gradients(results: Sequence[Any], operands: Sequence[Any], cotangents: Sequence[Any]) -> Any:
    """With their graph. `autograd.grad` would import SymPy, which uses up a young budget."""
    return torch.autograd.graph._engine_run_backward(
        tuple(results), tuple(cotangents), True, True, tuple(operands), True, accumulate_grad=False
    )


def running_node() -> Any:
    return torch._C._current_autograd_node()


def will_run(node: Any) -> bool:
    """In the backward pass that is under way."""
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # for a leaf whose gradient `autograd.grad` returns
        return True


def op_letters(node_type: type) -> str:
    """The name of a built-in node's op, without underscores."""
    is_built_in = getattr(torch._C._functions, node_type.__name__, None) is node_type
    return node_type.__name__.rpartition("Backward")[0].lower() if is_built_in else ""


def saves(node_type: type, argument: str, as_tensor: bool = False) -> bool:
    return hasattr(node_type, f"{'_raw' * as_tensor}_saved_{argument}")


def saved_arguments(node: Any, names: Sequence[str]) -> dict[str, Any]:
    """None for one that is not saved. Empty if they are freed or overwritten, or if a hook holds
    them: a checkpoint would run the user's function again."""
    raw = (getattr(node, f"_raw_saved_{name}", None) for name in names)
    try:
        if any(x is not None and getattr(x, "unpack_hook", True) for x in raw):
            return {}
        return {name: _signed(getattr(node, f"_saved_{name}", None)) for name in names}
    except RuntimeError:
        return {}


def _signed(x: Any) -> Any:
    """A node gives its integers unsigned."""
    if isinstance(x, tuple):
        return [_signed(each) for each in x]
    return x - 2**64 if type(x) is int and x >= 2**63 else x
