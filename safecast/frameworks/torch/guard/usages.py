"""What a probe may do with its program besides calling it. Each gives the result to compare."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from safecast.frameworks.torch.private import Function


def _tangent(function: Function, x: Any, *others: Any) -> Any:
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        return forward_ad.unpack_dual(function(dual, *others) + dual).tangent


def _late_tangent(function: Function, *inputs: Any) -> Any:
    """Of a function that was first called without one."""
    function(*inputs)
    return _tangent(function, *inputs)


def _second_gradient(function: Function, *inputs: Any) -> Any:
    """The gradients, by all inputs, of the result plus the square of its gradient by the first."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    total = function(*leaves).sum()
    (slope,) = torch.autograd.grad(total, leaves[0], create_graph=True)
    return torch.autograd.grad(total + slope.square().sum(), leaves)


def _refill(function: Function, batch: Any, *others: Any) -> Any:
    """Whether the backward pass is refused, once the first input has been overwritten."""
    leaves = [x.detach().requires_grad_() for x in others]
    total = function(batch, *leaves).sum()
    batch.fill_(9)
    try:
        total.backward()
    except RuntimeError as error:
        return torch.tensor("inplace operation" in str(error))
    return torch.tensor(False)


USAGES = {
    "late-tangent": _late_tangent,
    "refill": _refill,
    "second-gradient": _second_gradient,
    "tangent": _tangent,
}
