"""The gradient of one op's gradient, and the gradient of that.

Each is held to finite differences of the one before it, as a function of the operands and of all
earlier cotangents. The other route is the op's decomposition, differentiated as often.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from safecast._errors import error_summary
from safecast.frameworks.torch import private
from safecast.frameworks.torch.devices import CPU
from safecast.frameworks.torch.run import derivative_ops
from safecast.frameworks.torch.run import derivative_routes as routes
from safecast.frameworks.torch.run.derivative_call import TRIALS, apart
from safecast.frameworks.torch.run.derivative_routes import Function, Tensors
from safecast.frameworks.torch.run.memory import limits_on
from safecast.frameworks.torch.run.saved_call import SavedCall
from safecast.frameworks.torch.run.slopes import NOT_SMOOTH, Slopes
from safecast.judge import RIGHT, Verdict

ByParts = Callable[[Callable[[], None]], Tensors]
"""Gives second gradients. It takes what to call if those are differentiated by an operand."""

_ORDERS = {2: "second gradient", 3: "third gradient"}
_GRAPHS = 16
"""How many times as much a check goes through as that of a first gradient."""


def bytes_for(call: SavedCall) -> int:
    return _GRAPHS * derivative_ops.bytes_for(list(call.arguments.values()))


def judge(call: SavedCall, is_thorough: bool) -> tuple[Verdict, int]:
    """With the lowest order that is not right. Raises NotImplementedError."""

    def run() -> tuple[Verdict, int]:
        for order in _ORDERS:
            try:
                verdict = _verdict(call, order, in_parts=False)
            except RuntimeError as error:  # as autograd refuses some
                raise NotImplementedError(
                    f"its {_ORDERS[order]} raises {error_summary(error)}"
                ) from error
            if verdict.is_wrong:
                with contextlib.suppress(Exception):
                    if _verdict(call, order, in_parts=True) == RIGHT:
                        break
                verdict = Verdict("undecided", f"{verdict.detail}, but no route bears that out")
            if verdict != RIGHT:
                break
        return verdict, order

    limits_on(CPU, is_thorough).need_bytes(bytes_for(call))
    return apart(run)


def _verdict(call: SavedCall, order: int, in_parts: bool) -> Verdict:
    """Wrong only if it is so in each of several directions."""
    if not all(x.numel() and x.isfinite().all() for x in call.operands):
        return NOT_SMOOTH
    for seed in range(TRIALS):
        verdict = _trial(call, order, in_parts, torch.Generator().manual_seed(seed))
        if not verdict.is_wrong:
            break
    return verdict


def _trial(call: SavedCall, order: int, in_parts: bool, generator: Any) -> Verdict:
    tensors = [x.detach().double().requires_grad_() for x in call.operands]
    own = _differentiable(call, tensors, False)
    accused = _differentiable(call, tensors, in_parts)
    for _ in range(order - 1):
        count = len(tensors)
        tensors += [routes.normal(y, generator) for y in own(*tensors)]
        own, accused = _gradient(own, count), _gradient(accused, count)
    tensors = [x.detach() for x in tensors]
    directions = [routes.direction(x, generator) for x in tensors]
    slopes = Slopes(lambda *x: [y.detach() for y in own(*x)], tensors, directions)
    cotangents = slopes.cotangents(generator)
    gradient = _gradient(accused, len(tensors))
    found = gradient(*tensors, *cotangents)
    if call.operands[0].dtype == torch.float32 and order == 2 and not in_parts:
        # A step within the formula may overflow there, and not in float64.
        narrow = gradient(*(x.float() for x in (*tensors, *cotangents)))
        pairs = zip(narrow, found, strict=True)
        found = [torch.where(x.isnan() & y.float().isfinite(), x, y) for x, y in pairs]
    return slopes.judge_gradients([x.detach() for x in found], cotangents, _ORDERS[order])


def _differentiable(call: SavedCall, operands: Tensors, in_parts: bool) -> Function:
    places = [n for n, y in enumerate(call.results(*operands)) if y.requires_grad]

    def results(*operands: Any) -> Tensors:
        found = call.results(*operands, in_parts=in_parts)
        return [found[n] for n in places]

    return results


def _gradient(function: Function, count: int) -> Function:
    """It takes `count` operands and then a cotangent for each result, and can be differentiated."""

    def gradients(*tensors: Any) -> Tensors:
        # Copies, as one operand may have been computed from another.
        free = [x.clone().requires_grad_() for x in tensors[:count]]
        pairs = zip(function(*free), tensors[count:], strict=True)
        moving = [(y, u) for y, u in pairs if y.requires_grad and u is not None]
        if not moving:
            return [torch.zeros_like(x) for x in tensors[:count]]
        results, cotangents = zip(*moving, strict=True)
        found: Tensors = torch.autograd.grad(
            results, free, cotangents, create_graph=True, materialize_grads=True
        )
        return found

    return gradients


def rerouted(
    call: SavedCall, own: Tensors, cotangents: Tensors, turn: Callable[[ByParts], Tensors | None]
) -> tuple[Any, ...]:
    """A node's gradients `own`, with the same values, but another way to differentiate them.

    When they are, `turn` gets that way. It gives its results, or None to keep autograd's.
    """
    found, given = list(own), {n: x for n, x in enumerate(cotangents) if x is not None}
    edges = {name: n for name, n in call.edges.items() if own[n] is not None}
    if edges and given:
        kept = [own[n] for n in edges.values()]
        constants = {x: None if x in call.edges else y for x, y in call.arguments.items()}
        chosen = [list(call.edges).index(name) for name in edges]
        bare = replace(call, arguments=constants)
        by_parts = functools.partial(_by_parts, bare, list(given), chosen)
        inputs = *call.operands, *given.values()
        results = _Rerouted.apply(by_parts, turn, len(kept), *kept, *inputs)
        for n, result in zip(edges.values(), results, strict=True):
            found[n] = result
    return tuple(found)


def _by_parts(
    call: SavedCall,
    outputs: list[int],
    chosen: list[int],
    inputs: Tensors,
    cotangents: Tensors,
    on_third: Callable[[], None],
) -> Tensors:
    def results(*operands: Any) -> Tensors:
        found = call.results(*operands, in_parts=True)
        return [found[n] for n in outputs]

    def first(*tensors: Any) -> Tensors:
        found = _gradient(results, len(call.edges))(*tensors)
        return [found[n] for n in chosen]

    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        wide: list[Any] = [
            x if x is None else x.to(torch.float64, copy=True) for x in (*inputs, *cotangents)
        ]
        found = _gradient(first, len(inputs))(*wide)
    for operand in wide[: len(call.edges) * keeps_graph]:
        operand.register_hook(lambda _: on_third())
    return [y.to(x.dtype) for x, y in zip(inputs, found, strict=True)]


class _Rerouted(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, by_parts: Any, turn: Any, count: int, *tensors: Any) -> Any:
        context.by_parts, context.turn = by_parts, turn
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors[count:])
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        found = context.turn(lambda x: context.by_parts(context.saved_tensors, cotangents, x))
        if found is None:
            rest = len(context.needs_input_grad) - 3 - len(cotangents)
            return None, None, None, *cotangents, *[None] * rest
        return None, None, None, *[None] * len(cotangents), *found


private.never_compile(_Rerouted.backward)
