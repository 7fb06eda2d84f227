"""An op's plain arguments as JSON, in which a tensor is its number among the call's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

_NAMED = (torch.dtype, torch.layout, torch.memory_format)


def written(value: Any, tensors: list[Any]) -> Any:
    """Hashable, with tuples for lists. Adds each tensor to `tensors`."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "tensor", len(tensors) - 1
    if kind is float or kind is bool:
        return kind.__name__, value  # else 1.0 and True would be the same key as 1
    if isinstance(value, (list, tuple)):
        return "list", *(written(x, tensors) for x in value)
    if isinstance(value, _NAMED):
        return "torch", str(value).removeprefix("torch.")
    return ("complex", value.real, value.imag) if kind is complex else ("other", kind.__name__)


def read(form: Any, tensors: Sequence[Any]) -> Any:
    match form:
        case ["tensor", int(number)]:
            return tensors[number]
        case ["float" | "bool", value]:
            return value
        case ["list", *items]:
            return [read(x, tensors) for x in items]
        case ["torch", str(name)] if isinstance(vars(torch).get(name), _NAMED):
            return getattr(torch, name)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["other", "device"]:
            return torch.device("cpu")
        case int() | str() | None:
            return form
    raise NotImplementedError("it has an argument that was not recorded")
