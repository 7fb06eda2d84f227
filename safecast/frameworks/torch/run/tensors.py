"""Between live tensors and the operands of a case."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from safecast.frameworks.torch import devices
from safecast.frameworks.torch.ir.calls import SYMBOLS, dtype_name, flattened, hint_of
from safecast.frameworks.torch.run.program import (
    IMPORTS,
    Operand,
    Storage,
    TorchCase,
    input_lines,
    literal,
    operands_of,
)
from safecast.frameworks.torch.run.snapshot import address, memory, span

_ALIGNMENT = 64


def namespace() -> dict[str, Any]:
    names: dict[str, Any] = {"__name__": __name__}
    exec("\n".join(IMPORTS.values()), names)
    return names


def packed(values: Sequence[Any]) -> list[Any]:
    """Raises NotImplementedError if one storage holds two dtypes."""
    groups: dict[int, list[int]] = {}
    for n, x in enumerate(values):
        if torch.is_tensor(x):
            groups.setdefault(address(x) if x.numel() else -n - 1, []).append(n)
    found = list(values)
    for group in groups.values():
        tensors = [values[n] for n in group]
        dtype, size = tensors[0].dtype, tensors[0].itemsize
        if any(x.dtype != dtype for x in tensors):
            raise NotImplementedError("one storage holds two dtypes")
        starts, ends = zip(*map(span, tensors), strict=True)
        start = min(starts) // _ALIGNMENT * _ALIGNMENT  # a batch may be a slice of a data set
        data = memory(tensors[0])[start : max(ends)].cpu().numpy().tobytes()
        shared = Storage(dtype_name(dtype), len(data) // size, data)
        for n, x in zip(group, tensors, strict=True):
            offset = x.storage_offset() - start // size if x.numel() else 0
            needs_gradient = x.requires_grad and torch.is_grad_enabled()
            layout = tuple(x.shape), x.stride(), offset
            found[n] = Operand(shared, *layout, needs_gradient, x.is_leaf or not needs_gradient)
    return found


def elements(stored: Storage) -> Any:
    dtype = getattr(torch, stored.dtype)
    if not stored.data:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(stored.data), dtype=dtype).clone()  # which aligns it


def inputs_in_words(case: TorchCase) -> list[str]:
    def spelled(stored: Storage) -> str:
        return f"torch.tensor({literal(elements(stored).tolist())}, dtype=torch.{stored.dtype})"

    return list(input_lines(case, spelled))


def unpacked(case: TorchCase) -> list[Any]:
    """Also seeds torch, so that what is made up is the same as in a probe or reproducer."""
    names = namespace()

    def stored(each: Storage) -> str:
        names[key := f"data{len(names)}"] = elements(each).to(devices.target())
        return key

    text = "\n".join(input_lines(case, stored))
    torch.manual_seed(0)
    with devices.on_target():
        exec(text, names)
    for name, operand in operands_of(case).items():
        if operand.needs_gradient:
            leaf = names[name].detach().requires_grad_()
            names[name] = leaf if operand.is_leaf else leaf.view_as(leaf)
    return [names[name] for name in case.program.params]


def annotation(result: Any, operands: Sequence[Any]) -> dict[str, Any]:
    """The fields of a `Statement` that tell of its values, which may be live or traced."""
    results = [x for x in flattened([result]) if torch.is_tensor(x)]
    tensors = [x for x in flattened(operands) if torch.is_tensor(x)] + results[:1]
    is_number = isinstance(result, (int, float, *SYMBOLS))
    return {
        "kind": "tensor" if torch.is_tensor(result) else "number" if is_number else "other",
        "dtypes": tuple(dtype_name(x.dtype) for x in tensors),
        "shape": tuple(hint_of(size) or 0 for size in results[0].shape) if results else (),
    }


def extremes(stored: Storage) -> list[float]:
    """A few of its values, from the least to the greatest."""
    ordered = elements(stored).sort().values
    return list(dict.fromkeys(ordered[torch.linspace(0, len(ordered) - 1, 5).long()].tolist()))
