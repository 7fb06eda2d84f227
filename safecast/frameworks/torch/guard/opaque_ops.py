"""Opaque ops: ATen's ops under names that none of Inductor's passes knows.

Inductor finds what to rewrite by an op's identity. So a cure replaces the op by a copy that is
registered in the namespace `safecast`, with the same schema, and the passes leave that alone. After
them, a concealed op is turned back into ATen's, and is lowered and fused as ever. The other kind is
lowered straight to a call of ATen's kernel. Either lives in FX graphs only, so generated code and
saved packages never need safecast.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from safecast._errors import SafecastError
from safecast.frameworks.torch import private
from safecast.frameworks.torch.ir.calls import SYMBOLS, named_arguments, op_name
from safecast.frameworks.torch.private import Operator

CONCEALED: dict[Any, Any] = {}
"""Each opaque op that is to become its op again once the passes have run, and that op."""
KERNELS: dict[Any, Any] = {}
"""Each opaque op that becomes a call of ATen's kernel, and that op."""


class OpaqueOp(NamedTuple):
    """Plain data, since it is stored with compiled code."""

    op: str
    """As in `torch.ops`, such as "aten.mul.Tensor"."""
    numbers: tuple[str, ...]
    """The tensor parameters that get Python numbers, which only ATen's own ops accept."""
    to_kernel: bool
    """Whether it becomes a call of ATen's kernel, and not generated code."""

    @classmethod
    def of(
        cls, op: Operator, arguments: Sequence[Any], options: Mapping[str, Any], *, to_kernel: bool
    ) -> OpaqueOp:
        if not private.is_operator(op) or any(p.alias_info for p in private.schema(op).arguments):
            raise SafecastError(f"{op} is no op, or one that views or changes its operand")
        given = named_arguments(op, arguments, options)
        tensors = [p.name for p in private.schema(op).arguments if str(p.type) == "Tensor"]
        numbers = [n for n in tensors if isinstance(given.get(n), (int, float, complex, *SYMBOLS))]
        return cls(str(op), tuple(numbers), to_kernel)

    def define(self) -> Any:
        return _define(self)


@functools.cache
def _library() -> Any:
    return torch.library.Library("safecast", "FRAGMENT")


def _form_for_numbers(op: Operator, opaque: Any) -> Any:
    """The overload that declares the numbers, if there is one: AOTInductor can call no other."""
    forms = [op, *private.overloads(op_name(op))] if op.namespace == "aten" else [op]
    wanted = private.parameter_types(opaque)
    return next((form for form in forms if private.parameter_types(form) == wanted), op)


@functools.cache
def _define(opaque: OpaqueOp) -> Any:
    op: Any = functools.reduce(getattr, opaque.op.split("."), torch.ops)
    kind = "kernel" if opaque.to_kernel else "concealed"
    name = "_".join((kind, *opaque.op.split("."), *opaque.numbers))
    signature = str(private.schema(op)).partition("(")[2]
    for parameter in opaque.numbers:
        signature = re.sub(rf"\bTensor {parameter}\b", f"Scalar {parameter}", signature, count=1)
    random = torch.Tag.nondeterministic_seeded
    _library().define(f"{name}({signature}", tags=[random] if random in op.tags else [])

    def call(*arguments: Any, **options: Any) -> Any:
        return op(*arguments, **options)

    _library().impl(name, call, "CompositeExplicitAutograd")
    torch.library.register_fake(f"safecast::{name}", call, lib=_library())
    defined = getattr(torch.ops.safecast, name).default
    if opaque.to_kernel:
        KERNELS[defined] = op
        private.lower_to_kernel(defined, _form_for_numbers(op, defined))
    else:
        CONCEALED[defined] = op
    return defined
