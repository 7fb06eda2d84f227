"""The gradient of one call's gradient, by its operands and its cotangents.

It is held to finite differences of the first gradient. The other route is the op's decomposition,
differentiated twice.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from safecast._errors import error_summary
from safecast.frameworks.torch import private, private_autograd
from safecast.frameworks.torch.devices import CPU
from safecast.frameworks.torch.run import derivative_ops
from safecast.frameworks.torch.run import derivative_routes as routes
from safecast.frameworks.torch.run.derivative_call import TRIALS, apart
from safecast.frameworks.torch.run.derivative_routes import Function, Tensors, gradient_of
from safecast.frameworks.torch.run.memory import limits_on
from safecast.frameworks.torch.run.saved_call import SavedCall
from safecast.frameworks.torch.run.slopes import NOT_SMOOTH, Slopes
from safecast.judge import RIGHT, Verdict

Choice = Callable[[Callable[[], Tensors]], "Tensors | None"]
"""Gets what takes the gradients by parts. Gives them, or None to keep autograd's."""

_GRAPHS = 8
"""How many times as much a check goes through as that of a first gradient."""


def bytes_for(call: SavedCall) -> int:
    return _GRAPHS * derivative_ops.bytes_for(list(call.arguments.values()))


def judge(call: SavedCall, is_thorough: bool) -> Verdict:
    """Wrong only if the decomposition is right. Raises NotImplementedError."""

    def run() -> Verdict:
        try:
            verdict = _verdict(call, in_parts=False)
        except RuntimeError as error:  # autograd refuses some
            raise NotImplementedError(f"it raises {error_summary(error)}") from error
        with contextlib.suppress(Exception):
            if not verdict.is_wrong or _verdict(call, in_parts=True) == RIGHT:
                return verdict
        return Verdict("undecided", f"{verdict.detail}, but no other route bears that out")

    limits_on(CPU, is_thorough).need_bytes(bytes_for(call))
    return apart(run)


def _verdict(call: SavedCall, in_parts: bool) -> Verdict:
    """Wrong only if it is so in each of several directions."""
    if not all(x.isfinite().all() for x in call.operands):
        return NOT_SMOOTH
    for seed in range(TRIALS):
        if not (verdict := _trial(call, in_parts, torch.Generator().manual_seed(seed))).is_wrong:
            break
    return verdict


def _trial(call: SavedCall, in_parts: bool, generator: Any) -> Verdict:
    operands = [x.detach().double() for x in call.operands]
    results = call.results(*(x.detach().requires_grad_() for x in operands))
    outputs = [n for n, y in enumerate(results) if y.requires_grad]
    tensors = [*operands, *(routes.normal(results[n], generator) for n in outputs)]
    own, directions = _first(call, outputs), [routes.direction(x, generator) for x in tensors]
    slopes = Slopes(lambda *x: [y.detach() for y in own(*x)], tensors, directions)
    cotangents = slopes.cotangents(generator)
    second = gradient_of(_first(call, outputs, in_parts), len(tensors))
    found = second(*tensors, *cotangents)
    if call.operands[0].dtype == torch.float32 and not in_parts:
        # A step within the formula may overflow there, and not in float64.
        pairs = zip(second(*(x.float() for x in (*tensors, *cotangents))), found, strict=True)
        found = [torch.where(x.isnan() & y.float().isfinite(), x, y) for x, y in pairs]
    return slopes.judge_gradients([x.detach() for x in found], cotangents, call.derivative)


def _first(call: SavedCall, outputs: list[int], in_parts: bool = False) -> Function:
    def results(*operands: Any) -> Tensors:
        found = call.results(*operands, in_parts=in_parts)
        return [found[n] for n in outputs]

    return gradient_of(results, len(call.edges))


def rerouted(call: SavedCall, own: Tensors, cotangents: Tensors, choose: Choice) -> tuple[Any, ...]:
    """A node's gradients `own`, with the same values, but another way to differentiate them."""
    found, given = list(own), {n: x for n, x in enumerate(cotangents) if x is not None}
    places = [n for n in call.edges.values() if own[n] is not None]
    if places and given:
        constants = {x: None if x in call.edges else y for x, y in call.arguments.items()}
        by_parts = functools.partial(
            _by_parts, replace(call, arguments=constants), list(given), places
        )
        inputs, kept = (*call.operands, *given.values()), [own[n] for n in places]
        # `hvp` makes a third pass by the cotangents alone, which is no third gradient.
        needed = len(call.edges) if call.is_backward else len(inputs)
        results = _Rerouted.apply((by_parts, choose, len(kept), needed), *kept, *inputs)
        for n, result in zip(places, results, strict=True):
            found[n] = result
    return tuple(found)


def _by_parts(
    call: SavedCall, outputs: list[int], places: list[int], inputs: Tensors, cotangents: Tensors
) -> Tensors:
    wide = {n: x.double() for n, x in zip(places, cotangents, strict=True) if x is not None}
    with torch.enable_grad():
        second = gradient_of(_first(call, outputs, in_parts=True), len(inputs))
        found = second(*(x.double() for x in inputs), *map(wide.get, call.edges.values()))
    return [y.to(x.dtype) for x, y in zip(inputs, found, strict=True)]


class _Rerouted(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, plan: Any, *tensors: Any) -> Any:
        context.plan, count = plan, plan[2]
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors[count:])
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        by_parts, choose, count, needed = context.plan
        edges, found = context.next_functions[count:], None
        if any(private_autograd.will_run(node) for node, _ in edges[:needed]):
            found = choose(lambda: by_parts(context.saved_tensors, cotangents))
        if found is None:
            return None, *cotangents, *[None] * len(edges)
        return None, *[None] * count, *found


private.never_compile(_Rerouted.backward)
