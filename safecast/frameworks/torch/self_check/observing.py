"""Runs a function on copies of a call's arguments, and notes all that its caller could see."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from safecast.frameworks.torch import private
from safecast.frameworks.torch.self_check.moment import Moment, address, copies, same_bits, span


class Spot(NamedTuple):
    kind: str
    """"result", "input" (afterwards), "gradient" (by an input), or "base" (of a result)."""
    number: int

    def __str__(self) -> str:
        return f"{'the gradient by input' if self.kind == 'gradient' else self.kind} {self.number}"


Cotangents = Mapping[Spot, Any] | Literal["made up"] | None


@dataclass
class Seen:
    values: dict[Spot, Any]
    overlaps: set[tuple[Spot, Spot]] = field(default_factory=set)
    """An input or result, and a later result in the same memory."""
    differentiable: set[Spot] = field(default_factory=set)
    random_state: Any = None
    """After the forward pass."""


def observe(
    function: Callable[..., Any],
    moment: Moment,
    cotangents: Cotangents = None,
    only: Collection[Spot] | None = None,
    *,
    widen: bool = False,
    within: Any = None,
) -> Seen:
    """`within` is a context for the forward pass, and again for the backward pass."""
    within = within or contextlib.nullcontext()
    with moment.modes():
        inputs, leaves = copies(moment.arguments, widen=widen)
        with moment.casting(), within:
            returned = function(*inputs)
        random_state = torch.get_rng_state()
        live = spots_of(inputs, returned)
        results = {spot for spot in live if spot.kind == "result"}
        seen = Seen(
            {}, _overlaps(live), {s for s in results if live[s].requires_grad}, random_state
        )
        for spot in live if only is None else live.keys() & only:
            value = live[spot]
            if spot.kind == "input" and same_bits(value, moment.arguments[spot.number]):
                value = moment.arguments[spot.number]  # lets the copy go
            seen.values[spot] = value.detach()
        wanted = {Spot("gradient", n): leaf for n, leaf in leaves.items()}
        wanted = {spot: leaf for spot, leaf in wanted.items() if only is None or spot in only}
        if cotangents and wanted and moment.has_grad:
            if cotangents == "made up":
                cotangents = {s: _made_up(live[s], s.number) for s in sorted(seen.differentiable)}
            seen.values.update(_gradients(live, cotangents, wanted, within))
    return seen


def spots_of(inputs: Any, returned: Any) -> dict[Spot, Any]:
    results = returned if isinstance(returned, (tuple, list)) else [returned]
    spots = {Spot("input", n): x for n, x in enumerate(inputs) if torch.is_tensor(x)}
    for n, x in enumerate(results):
        if isinstance(x, (int, float)):
            x = torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None, device="cpu")
        if x is not None:
            if (
                not torch.is_tensor(x)
                or x.layout != torch.strided
                or x.is_quantized
                or not x.is_cpu
            ):
                raise NotImplementedError("it returns what is no dense tensor on the CPU")
            spots[Spot("result", n)] = x
    return spots


def _overlaps(live: Mapping[Spot, Any]) -> set[tuple[Spot, Spot]]:
    groups = defaultdict(list)
    for spot, tensor in live.items():
        if tensor.numel():
            groups[address(tensor)].append((spot, *span(tensor)))
    return {
        (one, other)
        for group in groups.values()
        for (one, start, end), (other, other_start, other_end) in itertools.combinations(group, 2)
        if other.kind == "result" and start < other_end and other_start < end
    }


def _made_up(result: Any, seed: int) -> Any:
    """Small whole numbers, which every dtype holds."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 5, result.shape, generator=generator, dtype=torch.int8, device="cpu")


def _gradients(
    live: Mapping[Spot, Any],
    cotangents: Mapping[Spot, Any],
    leaves: Mapping[Spot, Any],
    within: Any,
) -> dict[Spot, Any]:
    roots, seeds = [], []
    for spot, cotangent in cotangents.items():
        is_base = spot.kind == "base"
        root = private.base_of(live[Spot("result", spot.number)]) if is_base else live[spot]
        if root is None or root.shape != cotangent.shape:
            raise NotImplementedError("its results are views of another base when uncompiled")
        if root.requires_grad:
            roots.append(root)
            seeds.append(cotangent.to(root.dtype))
    found = [None] * len(leaves)
    if roots:
        with torch.autocast("cpu", enabled=False), within:
            found = torch.autograd.grad(roots, list(leaves.values()), seeds, allow_unused=True)
    return {
        spot: zeros_for(leaf) if gradient is None else gradient.to_dense()
        for (spot, leaf), gradient in zip(leaves.items(), found, strict=True)
    }


def zeros_for(tensor: Any) -> Any:
    return tensor.new_zeros(()).expand(tensor.shape)
