"""One call's arguments and modes, from which it can be run again without a trace."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from safecast.frameworks.torch import private

_SMALL_BYTES = 2**20
_LINE_BYTES = 64


def _autocast_dtype() -> Any:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


@dataclass(frozen=True, eq=False)
class Snapshot:
    arguments: Sequence[Any]
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    is_inference: bool = field(default_factory=torch.is_inference_mode_enabled)
    autocast: Any = field(default_factory=_autocast_dtype)
    random_state: Any = field(default_factory=torch.get_rng_state)

    @property
    def needs_gradients(self) -> bool:
        return self.has_grad and any(torch.is_tensor(x) and x.requires_grad for x in self.arguments)

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.is_inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            if private.has_saved_tensor_hooks():  # those of a checkpoint count what is saved
                hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x)
                stack.enter_context(hooks)
            yield

    def casting(self) -> Any:
        """For the forward pass only."""
        return torch.autocast("cpu", self.autocast, enabled=self.autocast is not None)

    def kept(self) -> Snapshot:
        """For later, when the arguments may have changed. Large parameters are not copied."""
        small = [None if is_large_parameter(x) else x for x in self.arguments]
        pairs = zip(self.arguments, copies(small)[0], strict=True)
        return replace(self, arguments=[x if copy is None else copy for x, copy in pairs])

    def without_negative_zeros(self) -> Snapshot | None:
        """None if it has none."""
        arguments, has_any = copies(self.arguments)[0], False
        floats = (x for x in arguments if torch.is_tensor(x) and x.is_floating_point())
        for x in (x.data for x in floats if x.itemsize > 1):
            if (is_negative := (x == 0) & x.signbit()).any():
                x[is_negative], has_any = 0, True
        return replace(self, arguments=arguments) if has_any else None


def is_large_parameter(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) and value.nbytes > _SMALL_BYTES


def is_ordinary(value: Any) -> bool:
    """True of what `copies` can copy."""
    if not torch.is_tensor(value):
        return value is None or isinstance(value, (int, float, str))
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
    )


def is_constant(value: Any) -> bool:
    if not (torch.is_tensor(value) and is_ordinary(value) and value.numel()):
        return False
    first, last = (value.detach()[(end,) * value.dim()] for end in (0, -1))
    if value.numel() == 1:
        return bool(first == 0)
    return bool(first == last and (value == first).all())


def span(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage that it reaches."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * tensor.itemsize
    return start, start + (last + 1) * tensor.itemsize * bool(tensor.numel())


def memory(tensor: Tensor, dtype: Any = torch.uint8) -> Any:
    """All of its storage."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(tensor.untyped_storage())


def address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def wide(dtype: torch.dtype) -> Any:
    return (
        torch.complex128
        if dtype.is_complex
        else torch.float64
        if dtype.is_floating_point
        else dtype
    )


def copies(arguments: Sequence[Any], *, widen: bool = False) -> tuple[list[Any], dict[int, Any]]:
    """With their strides, overlaps and need of gradients; and the leaves, by position."""
    groups = defaultdict(list)
    for n, x in enumerate(arguments):
        if torch.is_tensor(x):
            groups[address(x) if x.numel() else -n - 1].append(n)
    made, leaves = list(arguments), {}
    for group in groups.values():
        storage = _copy_storage([arguments[n] for n in group], widen)
        for n in group:
            x = arguments[n]
            made[n] = torch.empty(0, dtype=wide(x.dtype) if widen else x.dtype, device="cpu")
            made[n].set_(storage, x.storage_offset(), x.shape, x.stride())
            if x.requires_grad:
                leaves[n] = made[n].requires_grad_()
                if not x.is_leaf:
                    with torch.enable_grad():
                        made[n] = _Derived.apply(made[n])
    return made, leaves


def _copy_storage(tensors: Sequence[Any], widen: bool) -> Any:
    dtype = tensors[0].dtype if widen else torch.uint8
    if widen and any(x.dtype != dtype for x in tensors):
        raise NotImplementedError("one storage holds two dtypes")
    source = memory(tensors[0], dtype)
    target = torch.empty_like(source, dtype=wide(dtype))
    # Of a batch that is a slice of a data set, the pages around it are never touched.
    starts, ends = zip(*map(span, tensors), strict=True)
    start = max(min(starts) - _SMALL_BYTES, 0) // _LINE_BYTES * _LINE_BYTES
    part = slice(start // dtype.itemsize, (max(ends) + _SMALL_BYTES) // dtype.itemsize)
    target[part] = source[part]
    return target.untyped_storage()


def same_bits(one: Any, other: Any) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if one.is_floating_point():
        bits = getattr(torch, f"int{8 * one.itemsize}")
        one, other = one.detach().view(bits), other.detach().view(bits)
    return bool(torch.equal(one, other))


class _Derived(torch.autograd.Function):  # type: ignore[misc]
    """The same memory as a tensor that is no leaf, and so may be written in place."""

    @staticmethod
    def forward(context: Any, leaf: Any) -> Any:
        return leaf.data

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient
