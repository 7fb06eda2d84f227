"""One call's arguments and modes, from which it can be run again without a trace."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from safecast.frameworks.torch import devices, private
from safecast.frameworks.torch.ir.calls import flattened, named_arguments
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run.memory import limits_on
from safecast.self_check.limits import Limits

_SMALL_BYTES, _MOST_COPIED_BYTES = 2**20, 2**25
_LINE_BYTES = 64


@dataclass(frozen=True, eq=False)
class Snapshot:
    arguments: Sequence[Any]
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    is_inference: bool = field(default_factory=torch.is_inference_mode_enabled)
    autocasts: Mapping[str, torch.dtype] = field(default_factory=devices.autocasts)
    device: torch.device = devices.CPU
    random_state: Any = None
    """Of that device's generator; by default, as it is now."""
    is_thorough: bool = True
    """Else runs have tight limits, and share the large arguments that nothing writes to."""
    may_share: bool = True

    def __post_init__(self) -> None:
        if self.random_state is None:
            object.__setattr__(self, "random_state", devices.generator_of(self.device).get_state())

    def limits(self) -> Limits:
        return limits_on(self.device, self.is_thorough)

    @functools.cached_property
    def shared(self) -> set[int]:
        """The addresses of the storages that are not copied."""
        if self.is_thorough or not self.may_share:
            return set()
        tensors = (x for x in self.arguments if torch.is_tensor(x) and x.nbytes > _SMALL_BYTES)
        sizes = {address(x): x.nbytes for x in tensors}
        return set(sizes) if sum(sizes.values()) > _MOST_COPIED_BYTES else set()

    @property
    def copied_bytes(self) -> int:
        tensors = filter(torch.is_tensor, self.arguments)
        return sum(_bytes_of_copy(x) for x in tensors if address(x) not in self.shared)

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
        return devices.casting(self.autocasts)

    def kept(self) -> Snapshot:
        """For later, when the arguments may have changed. Large parameters are not copied."""
        small = [None if is_large_parameter(x) else x for x in self.arguments]
        self.limits().need_bytes(sum(map(_bytes_of_copy, filter(torch.is_tensor, small))))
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
    """True of numbers, and of tensors that are no more than their memory."""
    return can_copy(value) and not (torch.is_tensor(value) and (value.is_conj() or value.is_neg()))


def can_copy(value: Any) -> bool:
    if not torch.is_tensor(value):
        return value is None or isinstance(value, (int, float, str))
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and (value.is_cpu or value.is_cuda)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def is_constant(value: Any) -> bool:
    """False on a GPU, where to look would wait for it."""
    if not (torch.is_tensor(value) and value.is_cpu and is_ordinary(value) and value.numel()):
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
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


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


def copies(
    arguments: Sequence[Any], *, widen: bool = False, shared: Collection[int] = ()
) -> tuple[list[Any], dict[int, Any]]:
    """With their strides, overlaps and need of gradients; and the leaves, by position."""
    groups = defaultdict(list)
    for n, x in enumerate(arguments):
        if torch.is_tensor(x):
            groups[address(x) if x.numel() else -n - 1].append(n)
    made, leaves = list(arguments), {}
    for place, group in groups.items():
        storage = arguments[group[0]].untyped_storage()
        if widen or place not in shared:
            storage = _copy_storage([arguments[n] for n in group], widen)
        for n in group:
            x = arguments[n]
            made[n] = torch.empty(0, dtype=wide(x.dtype) if widen else x.dtype, device=x.device)
            made[n].set_(storage, x.storage_offset(), x.shape, x.stride())
            private.copy_lazy_signs(made[n], x)
            if x.requires_grad:
                leaves[n] = made[n].requires_grad_()
                if not x.is_leaf:
                    with torch.enable_grad():
                        made[n] = _Derived.apply(made[n])
            if (tangent := tangent_of(x)) is not None:
                made[n] = forward_ad.make_dual(made[n], tangent.to(made[n].dtype, copy=True))
    return made, leaves


def tangent_of(value: Any) -> Any:
    is_possible = private.is_in_dual_level() and torch.is_tensor(value)
    return forward_ad.unpack_dual(value).tangent if is_possible else None


def written_by(op: Operator, arguments: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    if not (names := _written_names(op)):
        return []
    given = named_arguments(op, arguments, options)
    if "running_mean" in names and given.get("training") is False:
        return []
    return [x for x in flattened(map(given.get, names)) if torch.is_tensor(x)]


@functools.cache
def _written_names(op: Operator) -> list[str]:
    """The schema of a batch norm does not tell that it updates its statistics."""
    is_forward = not any(word in op.name() for word in ("backward", "no_training", "no_update"))
    return [
        p.name
        for p in private.schema(op).arguments
        if (p.alias_info and p.alias_info.is_write)
        or (p.name.startswith("running_") and is_forward)
    ]


def _bytes_of_copy(tensor: Tensor) -> int:
    """On the host, the pages of a storage that are never touched cost nothing."""
    return int(tensor.nbytes if tensor.is_cpu else tensor.untyped_storage().nbytes())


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
    one, other = (x.resolve_conj().resolve_neg() for x in (one, other))
    if one.is_set_to(other):
        return True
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
