"""Runs a function on copies of a call's arguments, and notes all that its caller could see."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from safecast.frameworks.torch import devices, private
from safecast.frameworks.torch.run.snapshot import (
    Snapshot,
    address,
    copies,
    same_bits,
    span,
    tangent_of,
)
from safecast.judge import OutputKey

Cotangents = Mapping[OutputKey, Any] | Literal["made up"] | None
Thinning = Callable[[OutputKey, Any], Any]
"""Gets each gradient as soon as it is there, and may give a tensor to be kept in its place."""


@dataclass
class Observation:
    values: dict[OutputKey, Any]
    overlaps: set[tuple[OutputKey, OutputKey]] = field(default_factory=set)
    """An input or result, and a later result in the same memory."""
    differentiable: set[OutputKey] = field(default_factory=set)


def observe(
    function: Callable[..., Any],
    snapshot: Snapshot,
    cotangents: Cotangents = None,
    only: Collection[OutputKey] | None = None,
    *,
    widen: bool = False,
    within: Any = None,
    thinned: Thinning | None = None,
) -> Observation:
    """`within` is a context for the forward pass, and again for the backward pass."""
    within = within or contextlib.nullcontext()
    with snapshot.modes():
        inputs, leaves = copies(snapshot.arguments, widen=widen, shared=snapshot.shared)
        if thinned:
            for n, leaf in leaves.items():
                leaf.register_hook(functools.partial(thinned, OutputKey("gradient", n)))
        with snapshot.casting(), within:
            returned = function(*inputs)
        live = outputs_of(inputs, returned)
        results = {key for key in live if key.kind == "result"}
        seen = Observation({}, _overlaps(live), {s for s in results if live[s].requires_grad})
        for key in live if only is None or private.is_in_dual_level() else live.keys() & only:
            value = live[key]
            if (tangent := tangent_of(value)) is not None and key.kind == "result":
                seen.values[OutputKey("tangent", key.number)] = tangent.detach()
            if key.kind == "input" and same_bits(value, snapshot.arguments[key.number]):
                value = snapshot.arguments[key.number]  # lets the copy go
            seen.values[key] = value.detach()
        wanted = {OutputKey("gradient", n): leaf for n, leaf in leaves.items()}
        wanted = {key: leaf for key, leaf in wanted.items() if only is None or key in only}
        if cotangents and wanted and snapshot.has_grad:
            if cotangents == "made up":
                cotangents = {s: made_up(live[s], s.number) for s in sorted(seen.differentiable)}
            seen.values.update(_gradients(live, cotangents, wanted, within))
    return seen


def outputs_of(inputs: Any, returned: Any) -> dict[OutputKey, Any]:
    results = returned if isinstance(returned, (tuple, list)) else [returned]
    keys = {OutputKey("input", n): x for n, x in enumerate(inputs) if torch.is_tensor(x)}
    for n, x in enumerate(results):
        if isinstance(x, (int, float)):
            x = torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None, device="cpu")
        if x is not None:
            if not torch.is_tensor(x) or x.layout != torch.strided or x.is_quantized:
                raise NotImplementedError("it returns what is no dense tensor")
            keys[OutputKey("result", n)] = x
    return keys


def _overlaps(live: Mapping[OutputKey, Any]) -> set[tuple[OutputKey, OutputKey]]:
    groups = defaultdict(list)
    for key, tensor in live.items():
        if tensor.numel():
            groups[address(tensor)].append((key, *span(tensor)))
    return {
        (one, other)
        for group in groups.values()
        for (one, start, end), (other, other_start, other_end) in itertools.combinations(group, 2)
        if other.kind == "result" and start < other_end and other_start < end
    }


def made_up(result: Any, seed: int) -> Any:
    """Small whole numbers, which every dtype holds."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(1, 5, result.shape, generator=generator, dtype=torch.int8, device="cpu")
    return drawn.to(result.device)


def _gradients(
    live: Mapping[OutputKey, Any],
    cotangents: Mapping[OutputKey, Any],
    leaves: Mapping[OutputKey, Any],
    within: Any,
) -> dict[OutputKey, Any]:
    roots, seeds = [], []
    for key, cotangent in cotangents.items():
        is_base = key.kind == "base"
        root = private.base_of(live[OutputKey("result", key.number)]) if is_base else live[key]
        if root is None or root.shape != cotangent.shape:
            raise NotImplementedError("its results are views of another base when uncompiled")
        if root.requires_grad:
            roots.append(root)
            seeds.append(cotangent.to(root.dtype))
    found = [None] * len(leaves)
    if roots:
        with devices.casting({}), within:
            found = torch.autograd.grad(roots, list(leaves.values()), seeds, allow_unused=True)
    return {
        key: zeros_for(leaf) if gradient is None else gradient.to_dense()
        for (key, leaf), gradient in zip(leaves.items(), found, strict=True)
    }


def zeros_for(tensor: Tensor) -> Any:
    return tensor.new_zeros(()).expand(tensor.shape)
