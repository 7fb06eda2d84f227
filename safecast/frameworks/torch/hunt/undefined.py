"""Stops a program at the first op whose result PyTorch does not define."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safecast.frameworks.torch import private
from safecast.frameworks.torch.ir.calls import flattened, named_arguments, op_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run.arithmetic import is_inexact
from safecast.frameworks.torch.run.snapshot import address

MOST_ELEMENTS = 2**19
_CHOOSING = ("adaptive_max_pool2d", "cummax", "cummin", "kthvalue", "median", "topk")
_SCATTERING = ("index_copy", "index_put", "scatter")


class Undefined(Exception):
    pass


class RejectUndefined(private.DispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, given = op_name(op).removesuffix("_"), named_arguments(op, args, kwargs or {})
        if private.schema(op).is_mutable:
            _check_write(flattened(args[:1]), flattened(args[1:]))
        if name == "copy":
            _check_cast(args[1], args[0].dtype)
        elif isinstance(given.get("dtype"), torch.dtype) and args and not op.is_view:
            _check_cast(args[0], given["dtype"])
        if name in _SCATTERING and not given.get("accumulate"):
            _check_places(op, args, given)
        if name in _CHOOSING and args[0].requires_grad and _has_ties(args[0]):
            raise Undefined("any of the tied elements may get the gradient")
        if "max_pool" in name and args[0].isnan().sum() > 1:
            raise Undefined("any NaN of a window may be the one that is chosen")
        if name.startswith("upsample_bi") and not is_inexact(args[0]):
            raise Undefined("its weights may be rounded in any way")
        result = op(*args, **(kwargs or {}))
        tensors = [x for x in flattened([result]) if torch.is_tensor(x)]
        if tensors and "empty" not in name and not 0 < tensors[0].numel() <= MOST_ELEMENTS:
            raise Undefined("it is empty, or too large")
        return result


def _check_write(targets: list[Any], sources: list[Any]) -> None:
    for target in targets:
        reach = 0
        for stride, size in sorted(zip(target.stride(), target.shape, strict=True)):
            if size > 1 and stride <= reach:
                raise Undefined("it writes one element twice")
            reach += stride * (size - 1)
        for source in filter(torch.is_tensor, sources):
            if address(source) == address(target) and not source.is_set_to(target):
                raise Undefined("it reads what it writes")


def _check_cast(source: Any, dtype: torch.dtype) -> None:
    if dtype == torch.bool or dtype.is_floating_point or dtype.is_complex:
        return
    if is_inexact(source):
        limits, values = torch.iinfo(dtype), source.real.double()
        if not ((values > limits.min - 1.0) & (values < float(limits.max))).all():
            raise Undefined("no such integer")


def _check_places(op: Operator, arguments: Any, given: dict[str, Any]) -> None:
    counts = torch.zeros(arguments[0].shape)
    if op_name(op).startswith("index_put"):
        torch.ops.aten.index_put_(counts, arguments[1], torch.ones(()), True)
    elif op_name(op).startswith("scatter"):
        counts.scatter_add_(given["dim"], given["index"], torch.ones(given["index"].shape))
    else:
        counts.index_add_(given["dim"], given["index"], torch.ones(given["source"].shape))
    if counts.max() > 1:
        raise Undefined("it writes one element twice")


def _has_ties(tensor: Tensor) -> bool:
    return bool(tensor.isnan().any() or len(tensor.unique()) < tensor.numel())
