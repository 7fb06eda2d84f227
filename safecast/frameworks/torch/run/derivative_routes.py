"""Other ways to the derivatives of one op, which do without its own formula.

A function here takes the differentiated operands, and gives the differentiable results. No route
branches on a value, so each works under `torch.func` too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from safecast.frameworks.torch import private_autograd
from safecast.judge.tolerance import TOLERANCES

Tensors = Sequence[Any]
Function = Callable[..., Tensors]

PARTS, FORWARD_MODE, DIFFERENCES = "its parts", "forward mode", "finite differences"
STEP = 1e-6
NOISE = 1e-13
"""Of a result, relative to its largest element."""
TOLERANCE = TOLERANCES["cpu"]["float64 kernel"]
_BEND = 1e-4


class Change(NamedTuple):
    """Of one result, as its operands move."""

    size: Any
    """NaN where it is not smooth, since a derivative at a kink is a convention."""
    doubt: Any


def largest(x: Any) -> Any:
    return x.detach().abs().nan_to_num(0, 0, 0).max() if x.numel() else 0


def changes(function: Function, operands: Tensors, moves: Tensors) -> list[Change]:
    """From one move back, and from two ahead. The two differ at a kink, and at a jump."""
    pairs, found = list(zip(operands, moves, strict=True)), []
    runs = (function(*(x + steps * move for x, move in pairs)) for steps in (-1, 0, 2))
    for behind, here, ahead in zip(*runs, strict=True):
        left, right, noise = here - behind, (ahead - here) / 2, NOISE * largest(here)
        size, bend = (2 * left + right) / 3, (right - left).abs()
        is_smooth = (bend <= _BEND * size.abs() + noise) & size.isfinite()
        found.append(Change(torch.where(is_smooth, size, torch.nan), bend + noise))
    return found


def scale_of(x: Any) -> Any:
    """For each element, a size that is small beside both its own and that of a curve's bends."""
    size = x.detach().abs().nan_to_num(0, 0, 0)
    size = torch.minimum(size, size.sqrt())
    typical = size.mean()
    return torch.where(size > 0, size, torch.where(typical > 0, typical, 1))


def normal(like: Any, generator: Any) -> Any:
    return torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu").double()


def direction(x: Any, generator: Any) -> Any:
    """A random one, such that a step along it does not round."""
    return ((x + STEP * normal(x, generator) * scale_of(x)) - x).nan_to_num(0) / STEP


def tangents_by_duals(function: Function, operands: Tensors, directions: Tensors) -> Tensors:
    results = function(*map(forward_ad.make_dual, operands, directions))
    pairs = map(forward_ad.unpack_dual, results)
    return [torch.zeros_like(y) if tangent is None else tangent for y, tangent in pairs]


def tangents_by_differences(
    function: Function, operands: Tensors, directions: Tensors, own: Tensors
) -> Tensors:
    pairs = list(zip(operands, directions, strict=True))
    rates = (v.detach().abs().amax() / scale_of(x).mean() for x, v in pairs)
    step = STEP / functools.reduce(torch.maximum, rates).clamp(min=1e-300)
    found = changes(function, operands, [step * v for v in directions])
    return [_slope(change, step, x) for change, x in itertools.zip_longest(found, own)]


def _slope(change: Change, step: Any, own: Any) -> Any:
    """NaN where it cannot tell `own` from right, which then has more digits."""
    if own is None:
        return change.size / step
    is_near = (own.detach() * step - change.size).abs() <= TOLERANCE.margin * change.doubt
    return torch.where(is_near, torch.nan, change.size / step)


def gradients_by_autograd(function: Function, operands: Tensors, cotangents: Tensors) -> Tensors:
    found: Tensors = torch.func.vjp(function, *operands)[1](list(cotangents))
    return found


def gradient_of(function: Function, count: int) -> Function:
    """It takes `count` operands and then a cotangent for each result, and can be differentiated."""

    def gradients(*tensors: Any) -> Tensors:
        # Copies, as one operand may have been computed from another.
        free = [x.clone().requires_grad_() for x in tensors[:count]]
        pairs = zip(function(*free), tensors[count:], strict=True)
        if not (moving := [(y, u) for y, u in pairs if y.requires_grad and u is not None]):
            return [torch.zeros_like(x) for x in free]
        results, cotangents = zip(*moving, strict=True)
        found = zip(free, private_autograd.gradients(results, free, cotangents), strict=True)
        return [torch.zeros_like(x) if y is None else y for x, y in found]

    return gradients


def gradients_by_tangents(function: Function, operands: Tensors, cotangents: Tensors) -> Tensors:
    """Tangents are linear in their directions, and the transpose of that map is the gradient."""

    def tangents(*directions: Any) -> Any:
        return torch.func.jvp(function, tuple(operands), directions)[1]

    return gradients_by_autograd(tangents, list(map(torch.zeros_like, operands)), cotangents)


def gradients_by_differences(
    function: Function, operands: Tensors, cotangents: Tensors, is_pointwise: bool, own: Tensors
) -> Tensors:
    def of_loss(position: int, move: Any, shape: Sequence[int]) -> Change:
        moves = [move if n == position else 0 for n in range(len(operands))]
        sizes, doubts = [], []
        for change, u in zip(changes(function, operands, moves), cotangents, strict=True):
            sizes.append(torch.where(u == 0, 0, change.size * u).sum_to_size(shape))
            doubts.append(torch.where(u == 0, 0, change.doubt * u.abs()).sum_to_size(shape))
        return Change(sum(sizes), sum(doubts))

    def gradient(position: int, x: Any) -> Any:
        steps = STEP * scale_of(x)
        if is_pointwise:
            change = of_loss(position, steps, x.shape)
        else:
            places = torch.arange(x.numel(), device=x.device).view(x.shape)
            each = [of_loss(position, (places == n) * steps, ()) for n in range(x.numel())]
            change = Change(*(torch.stack(part).view(x.shape) for part in zip(*each, strict=True)))
        return _slope(change, steps, own[position] if own else None)

    return [gradient(position, x) for position, x in enumerate(operands)]
