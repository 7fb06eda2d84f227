"""One live call of an op that autograd differentiates: whether its formula is right there.

A wrong formula is as wrong in float64, and compiled code shares it. So the op's derivative in a
random direction is held to finite differences of its own values, all in float64. Only the results
count that are smooth at these operands.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from safecast.frameworks.torch import private, private_autograd
from safecast.frameworks.torch.devices import CPU
from safecast.frameworks.torch.ir.calls import flattened, named_arguments, op_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run import derivative_routes as routes
from safecast.frameworks.torch.run.derivative_ops import Mode, bytes_for
from safecast.frameworks.torch.run.derivative_routes import (
    DIFFERENCES,
    FORWARD_MODE,
    PARTS,
    Tensors,
)
from safecast.frameworks.torch.run.memory import limits_on
from safecast.frameworks.torch.run.own_work import THREAD
from safecast.frameworks.torch.run.slopes import NOT_SMOOTH, Slopes
from safecast.frameworks.torch.run.snapshot import wide
from safecast.judge import RIGHT, Verdict

T = TypeVar("T")
_TRIANGLES = {"cholesky_inverse": 0, "cholesky_solve": 1}
"""The argument of which the op reads one triangle, though its formula reads both."""
TRIALS = 3
_MOST_ELEMENTS = 1024
"""For a gradient by finite differences, in which each takes three calls of the op."""


def apart(work: Callable[[], T]) -> T:
    """In a thread of its own, which no transform, mode, profiler or hook of the program reaches."""
    future: Future[T] = Future()

    def run() -> None:
        THREAD.is_checking_kernel = True
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    (thread := threading.Thread(target=run, name="safecast")).start()
    thread.join()
    return future.result()


class DerivativeCall:
    def __init__(
        self,
        op: Operator,
        arguments: Sequence[Any],
        options: Any,
        mode: Mode,
        places: Sequence[int],
    ) -> None:
        self._op, self._arguments, self._options = op, arguments, options
        self.mode, self._places = mode, places
        self.outputs: Sequence[int] = ()
        """The positions of its differentiable results, once it has been judged."""
        self._judged: DerivativeCall

    def judge(self, result: Any, is_thorough: bool) -> tuple[Verdict, str]:
        """If it is wrong, with a route that is right. Raises NotImplementedError."""
        tensors = [x for x in (*self._arguments, *flattened([result])) if torch.is_tensor(x)]
        if any(x.is_complex() or (x.is_floating_point() and x.itemsize < 2) for x in tensors):
            raise NotImplementedError("it has no route by real numbers")
        limits_on(CPU, is_thorough).need_bytes(bytes_for(tensors))
        return apart(self._judge_plain_copy)

    def repeat(self, route: str) -> None:
        """Takes a derivative of the call that was judged, to time it. "" is autograd's own way."""

        def run() -> None:
            copy, operands = self._judged, self._judged._operands()
            if self.mode == "gradient":
                copy.gradients(route, copy._call(*operands))
            else:
                copy._tangents(route, operands, [x.clone() for x in operands])

        apart(run)

    def gradients(self, route: str, cotangents: Tensors, own: Tensors = ()) -> Tensors:
        """By its differentiated arguments, in float64. NaN where `own` had better stay."""
        operands = [x.detach() for x in self._operands()]
        cotangents = [x.detach().double() for x in cotangents]
        if not route:
            return self._own_gradients(cotangents)
        if route == DIFFERENCES:
            return routes.gradients_by_differences(
                self._call, operands, cotangents, self._is_pointwise, own
            )
        if route == FORWARD_MODE:
            return routes.gradients_by_tangents(self._call, operands, cotangents)
        return routes.gradients_by_autograd(self._in_parts, operands, cotangents)

    def with_tangents(self, route: str, result: Any) -> Any:
        """The op's own result, with the route's tangents wherever they are finite."""
        operands, directions = zip(*map(forward_ad.unpack_dual, self._operands()), strict=True)
        results = flattened([result])
        duals = [forward_ad.unpack_dual(results[n]) for n in self.outputs]
        # A first tangent that is right may still have a wrong one of its own.
        kept = [own for _, own in duals] if self.mode == "tangent" else []
        tangents = self._tangents(route, operands, directions, kept)
        for n, (value, own), right in zip(self.outputs, duals, tangents, strict=True):
            right = right.to(value.dtype)
            results[n] = forward_ad.make_dual(
                value, right if own is None else torch.where(right.isfinite(), right, own)
            )
        return tuple(results) if isinstance(result, tuple) else results[0]

    def _operands(self) -> list[Any]:
        return [self._arguments[n].double() for n in self._places]

    def _call(self, *operands: Any, function: Any = None) -> list[Any]:
        given = {
            **dict(enumerate(self._arguments)),
            **dict(zip(self._places, operands, strict=True)),
        }
        arguments = [x if n in self._places else _constant(x) for n, x in given.items()]
        options = {name: _constant(x) for name, x in self._options.items()}
        results = flattened([(function or self._op)(*arguments, **options)])
        return [results[n] for n in self.outputs] or results

    def _in_parts(self, *operands: Any) -> list[Any]:
        if not (decomposition := private.reference_decomposition(self._op)):
            raise NotImplementedError("it has no parts")
        return self._call(*operands, function=decomposition)

    def _tangents(
        self, route: str, operands: Tensors, directions: Tensors, own: Tensors = ()
    ) -> Tensors:
        if route == DIFFERENCES:
            return routes.tangents_by_differences(self._call, operands, directions, own)
        return routes.tangents_by_duals(
            self._in_parts if route else self._call, operands, directions
        )

    def _judge_plain_copy(self) -> tuple[Verdict, str]:
        plain = [
            _constant(private_autograd.plain_values(x)) if torch.is_tensor(x) else x
            for x in self._arguments
        ]
        copy = self._judged = DerivativeCall(
            self._op, plain, self._options, self.mode, self._places
        )
        results = copy._call(*(x.detach().requires_grad_() for x in copy._operands()))
        self.outputs = copy.outputs = [n for n, y in enumerate(results) if y.requires_grad]
        if not (self.outputs and all(x.numel() for x in (*copy._operands(), *results[:1]))):
            return Verdict("undecided", "it has no elements to differentiate"), ""
        if not all(x.isfinite().all() for x in copy._operands()):
            return NOT_SMOOTH, ""
        if not (verdict := copy._verdict("")).is_wrong:
            return verdict, ""
        for route in copy._routes():
            with contextlib.suppress(Exception):
                if copy._verdict(route) == RIGHT:
                    return verdict, route
        return Verdict("undecided", f"{verdict.detail}, but no other route bears that out"), ""

    def _routes(self) -> list[str]:
        if self.mode != "gradient":
            return [PARTS, DIFFERENCES]
        is_small = sum(x.numel() for x in self._operands()) <= _MOST_ELEMENTS
        return [PARTS, FORWARD_MODE, *[DIFFERENCES] * (is_small or self._is_pointwise)]

    @property
    def _is_pointwise(self) -> bool:
        return torch.Tag.pointwise in self._op.tags

    def _verdict(self, route: str) -> Verdict:
        """Wrong only if it is so in each of several directions."""
        for seed in range(TRIALS):
            generator = torch.Generator().manual_seed(seed)
            if not (verdict := self._trial(route, generator)).is_wrong:
                break
        return verdict

    def _trial(self, route: str, generator: Any) -> Verdict:
        operands = self._operands()
        directions = self._directions(generator)
        slopes = Slopes(self._call, operands, directions)
        if self.mode == "gradient":
            cotangents = slopes.cotangents(generator)
            return slopes.judge_gradients(self.gradients(route, cotangents), cotangents, self.mode)
        verdict = slopes.judge_tangents(self._tangents(route, operands, directions), "tangent")
        if verdict != RIGHT or self.mode == "tangent":
            return verdict
        first, own = (functools.partial(self._nested_tangents, x, directions) for x in (route, ""))
        outer = self._directions(generator)
        second = torch.func.jvp(first, tuple(operands), tuple(outer))[1]
        return Slopes(own, operands, outer).judge_tangents(second, self.mode)

    def _nested_tangents(self, route: str, directions: Tensors, *operands: Any) -> Tensors:
        if route == DIFFERENCES:
            return self._tangents(route, operands, directions)
        function = self._in_parts if route else self._call
        found: Tensors = torch.func.jvp(function, operands, tuple(directions))[1]
        return found

    def _directions(self, generator: Any) -> list[Any]:
        found = []
        for place, x in zip(self._places, self._operands(), strict=True):
            move = routes.direction(x, generator)
            if _TRIANGLES.get(op_name(self._op)) == place:
                is_upper = named_arguments(self._op, self._arguments, self._options)["upper"]
                move = move.triu() if is_upper else move.tril()
            found.append(move)
        return found

    def _own_gradients(self, cotangents: Tensors) -> Tensors:
        """Past autograd's engine, whose threads a process that forks must not have started."""
        operands = [x.detach().requires_grad_() for x in self._operands()]
        results = self._call(*operands)
        node, given = results[0].grad_fn, dict(zip(results, cotangents, strict=True))
        with torch.no_grad():
            found = flattened(
                [node(*(given[y] for y in sorted(results, key=lambda y: y.output_nr)))]
            )
        edges = [(edge, x) for (edge, _), x in zip(node.next_functions, found, strict=True) if edge]
        if [id(getattr(edge, "variable", None)) for edge, _ in edges] != list(map(id, operands)):
            raise NotImplementedError("autograd does not take it in one step")
        pairs = zip(edges, operands, strict=True)
        return [x * 0 if got is None else got.sum_to_size(x.shape) for (_, got), x in pairs]


def _constant(x: Any) -> Any:
    if torch.is_tensor(x):
        return x.detach().to(wide(x.dtype))
    return wide(x) if isinstance(x, torch.dtype) else x
