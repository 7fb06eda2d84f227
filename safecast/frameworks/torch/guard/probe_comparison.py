"""Runs a probe's function, notes all that its caller could see, and compares two such runs.

It shares no code with `run`, so that the probes can test the self-check's judge.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safecast.frameworks.torch import devices
from safecast.frameworks.torch.guard.probe_language import distinct
from safecast.frameworks.torch.ir.calls import flattened
from safecast.judge.tolerance import TOLERANCES


@dataclass(frozen=True)
class Observed:
    results: list[Any]
    inputs: list[Any]
    """As they are afterwards."""
    gradients: list[Any]
    """Of the first result times `cotangent`, by each float input."""

    @property
    def sharing(self) -> list[int]:
        """For each input and result, the first of them that has its storage."""
        tensors = [x for x in self.inputs + self.results if torch.is_tensor(x) and x.numel()]
        addresses = [x.untyped_storage().data_ptr() for x in tensors]
        return [addresses.index(address) for address in addresses]


def cotangent(result: Any) -> Any:
    return (distinct(*result.shape) % 4 + 1).to(result.dtype)


def observe(function: Callable[..., Any], inputs: Sequence[Any], *, gradient: bool) -> Observed:
    """The function gets copies of the inputs, with their strides and overlaps, and fixed draws."""
    storages: dict[int, Any] = {}
    copies = [_copy(x, storages) if torch.is_tensor(x) else x for x in inputs]
    floats = [x for x in copies if gradient and torch.is_tensor(x) and x.is_floating_point()]
    leaves = [x.requires_grad_() for x in floats]
    with torch.random.fork_rng(devices=[]), devices.keeping_random_state(devices.target()):
        results = flattened([function(*copies)])
        if not leaves:
            return Observed(results, copies, [])
        seed = cotangent(results[0])
        gradients = torch.autograd.grad(results[0], leaves, seed, materialize_grads=True)
    return Observed(results, copies, list(gradients))


def _copy(tensor: Tensor, storages: dict[int, Any]) -> Any:
    storage = tensor.untyped_storage()
    copy = tensor.new_empty(0, dtype=torch.uint8).set_(storage).clone()
    storage = storages.setdefault(storage.data_ptr(), copy.untyped_storage())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def first_difference(got: Observed, want: Observed, tolerance: float | None = None) -> str | None:
    for kind in ("results", "inputs", "gradients"):
        if problem := difference(getattr(got, kind), getattr(want, kind), tolerance):
            return f"in its {kind}, {problem}"
    return "a result shares memory that it should not" if got.sharing != want.sharing else None


def difference(
    got: Sequence[Any],
    want: Sequence[Any],
    tolerance: float | None = None,
    *,
    any_dtype: bool = False,
) -> str | None:
    """Floats may differ by rounding, or by the share `tolerance`. NaN equals NaN."""
    if len(got) != len(want):
        return f"got {len(got)} values where {len(want)} are right"
    for ours, right in zip(got, want, strict=True):
        if ours is None and right is None:  # a gradient that a backward kernel was not asked for
            continue
        ours, right = torch.as_tensor(ours).detach(), torch.as_tensor(right).detach()
        right = right.to(ours.dtype) if any_dtype else right
        if (ours.dtype, ours.shape) != (right.dtype, right.shape):
            return f"got {_type(ours)} where {_type(right)} is right"
        wrong = ours != right
        if ours.is_floating_point() or ours.is_complex():
            usual = TOLERANCES[ours.device.type]["probe"].share(torch.finfo(ours.dtype).eps)
            bounds = (usual, usual) if tolerance is None else (tolerance, 0)
            wrong = ~torch.isclose(ours, right, *bounds, equal_nan=True)
        if wrong.any():
            return f"got {ours[wrong][0].item()} where {right[wrong][0].item()} is right"
    return None


def _type(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"
