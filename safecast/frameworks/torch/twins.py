"""Twins of ATen ops: the same function under a name that none of Inductor's passes knows.

A twin lives in FX graphs only. It is lowered as its op, so generated code never calls it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from safecast._errors import SafecastError
from safecast.frameworks.torch import private
from safecast.frameworks.torch.calls import SYMBOLS, named_arguments, op_name

CONCEALED: dict[Any, Any] = {}
"""Each twin that is to become its op again once the passes have run, and that op."""
KERNELS: dict[Any, Any] = {}
"""Each twin that becomes a call of ATen's kernel, and that op."""


class Twin(NamedTuple):
    """Plain data, since it is stored with compiled code."""

    op: str
    """As in `torch.ops`, such as "aten.mul.Tensor"."""
    numbers: tuple[str, ...]
    """The tensor parameters that get Python numbers, which only ATen's own ops accept."""
    to_kernel: bool
    """Whether it becomes a call of ATen's kernel, and not generated code."""

    @classmethod
    def of(
        cls, op: Any, arguments: Sequence[Any], options: Mapping[str, Any], *, to_kernel: bool
    ) -> Twin:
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


def _form_for_numbers(op: Any, twin: Any) -> Any:
    """The overload that declares the numbers, if there is one: AOTInductor can call no other."""
    forms = [op, *private.overloads(op_name(op))] if op.namespace == "aten" else [op]
    wanted = private.parameter_types(twin)
    return next((form for form in forms if private.parameter_types(form) == wanted), op)


@functools.cache
def _define(twin: Twin) -> Any:
    op: Any = functools.reduce(getattr, twin.op.split("."), torch.ops)
    kind = "kernel" if twin.to_kernel else "concealed"
    name = "_".join((kind, *twin.op.split("."), *twin.numbers))
    signature = str(private.schema(op)).partition("(")[2]
    for parameter in twin.numbers:
        signature = re.sub(rf"\bTensor {parameter}\b", f"Scalar {parameter}", signature, count=1)
    random = torch.Tag.nondeterministic_seeded
    _library().define(f"{name}({signature}", tags=[random] if random in op.tags else [])

    def call(*arguments: Any, **options: Any) -> Any:
        return op(*arguments, **options)

    _library().impl(name, call, "CompositeExplicitAutograd")
    torch.library.register_fake(f"safecast::{name}", call, lib=_library())
    defined = getattr(torch.ops.safecast, name).default
    if twin.to_kernel:
        KERNELS[defined] = op
        private.lower_to_kernel(defined, _form_for_numbers(op, defined))
    else:
        CONCEALED[defined] = op
    return defined
