"""Runs a program's ops in order, loops and branches included."""

from __future__ import annotations

import functools
import time
from collections import ChainMap
from collections.abc import Callable, Collection, MutableMapping, Sequence

import numpy as np

from safecast.frameworks.jax.diagnose.judge import elementwise, folding, linear, movement
from safecast.frameworks.jax.diagnose.judge.bounded import (
    Bounded,
    doubtful,
    is_inexact,
    moved_together,
)
from safecast.frameworks.jax.diagnose.literals import Array, type_of_array
from safecast.frameworks.jax.diagnose.program import (
    Block,
    BlockCase,
    Op,
    Value,
)
from safecast.frameworks.jax.vocabulary import CONTROL_FLOW

Scope = MutableMapping[Value, Bounded]
RunAlone = Callable[[Op, Sequence[Array]], Sequence[Array] | None]
"""Has XLA run one op on its distinct inputs, with optimisation off. None if it cannot."""

_ONE_RESULT = {**movement.RULES, **linear.RULES}
_KNOWN = {*_ONE_RESULT, *elementwise.NAMES, *folding.RULES, *CONTROL_FLOW, "optimization_barrier"}
_ON_ARRAYS = {*elementwise.NAMES, "constant", "case", "optimization_barrier"}
LONG_LOOP = "a loop too long to follow"


class TooSlow(Exception):
    """The evaluation outlasted its time."""


def is_known(op: Op) -> bool:
    return op.name in _KNOWN


class Evaluator:
    """For one case. A loop that outlasts `loop_seconds` of CPU time has unknown results."""

    def __init__(self, run_alone: RunAlone, seconds: float, loop_seconds: float) -> None:
        self._run_alone = run_alone
        self._deadline = time.monotonic() + seconds
        self._loop_seconds = loop_seconds
        self._last_uses: dict[Block, dict[Op, list[Value]]] = {}
        self.kept: dict[Value, Array] = {}
        """The values asked for, rounded to their dtypes."""
        self.unjudged: dict[Op, str] = {}
        """The ops whose results had to be left open, and what to call them."""

    def run(self, case: BlockCase, keep: Collection[Value] = ()) -> list[Bounded]:
        with np.errstate(all="ignore"):
            return self._block(case.program, list(map(Bounded.exactly, case.inputs)), {}, keep)

    def _block(
        self, block: Block, args: Sequence[Bounded], outer: Scope, keep: Collection[Value] = ()
    ) -> list[Bounded]:
        own = dict(zip(block.params, args, strict=True))
        scope: Scope = ChainMap(own, outer) if outer else own
        if block not in self._last_uses:
            self._last_uses[block] = _last_uses(block)
        for op, finished in self._last_uses[block].items():
            if time.monotonic() > self._deadline:
                raise TooSlow
            results = self._op(op, [scope[operand] for operand in op.operands], scope)
            for value, result in zip(op.results, results, strict=True):
                own[value] = result
                if value in keep:
                    self.kept[value] = result.stored(value.type.dtype)
            for value in finished:
                own.pop(value, None)
        return [scope[result] for result in block.results]

    def _op(self, op: Op, args: list[Bounded], scope: Scope) -> list[Bounded]:
        try:
            if op.name in _ONE_RESULT:
                return [_ONE_RESULT[op.name](op, *args)]
            if op.name in elementwise.NAMES:
                return [elementwise.evaluate(op, args)]
            if op.name in folding.RULES:
                return folding.RULES[op.name](op, functools.partial(self._scalar_body, scope), args)
        except (NotImplementedError, LookupError, TypeError, ValueError):  # a form not foreseen
            return self._foreign(op, scope)
        if op.name == "while":
            return self._loop(op, args, scope)
        if op.name == "case" and args[0].value.ndim:
            return self._every_branch(op, args[0], scope)
        if op.name in CONTROL_FLOW:
            results = self._block(taken_branch(op, args[0].value), [], scope)
            return [result.unknown_where(doubtful(args[0])) for result in results]
        return args if op.name == "optimization_barrier" else self._foreign(op, scope)

    def _scalar_body(self, scope: Scope, body: Block, args: Sequence[Bounded]) -> list[Bounded]:
        if any(op.name not in _ON_ARRAYS for op in body.walk()):
            raise NotImplementedError
        shape = np.broadcast_shapes(*(arg.value.shape for arg in args))
        results = self._block(body, args, scope)
        return [result.moved(lambda a: np.broadcast_to(a, shape)) for result in results]

    def _every_branch(self, op: Op, selector: Bounded, scope: Scope) -> list[Bounded]:
        """In a scalar body that runs on arrays, each element takes its own branch."""
        last = len(op.regions) - 1
        taken = np.where((selector.value < 0) | (selector.value > last), last, selector.value)
        branches = zip(*(self._block(region, [], scope) for region in op.regions), strict=True)
        chosen = (moved_together(lambda *xs: np.choose(taken, xs), parts) for parts in branches)
        return [result.unknown_where(doubtful(selector)) for result in chosen]

    def _loop(self, op: Op, state: list[Bounded], scope: Scope) -> list[Bounded]:
        condition, body = op.regions
        started = time.thread_time()
        while True:
            (goes_on,) = self._block(condition, state, scope)
            if doubtful(goes_on):
                self.unjudged[op] = "a loop whose length depends on rounding"
            elif not goes_on.value:
                return state
            elif time.thread_time() - started > self._loop_seconds:
                self.unjudged[op] = LONG_LOOP
            else:
                state = self._block(body, state, scope)
                continue
            return [part.unknown_where(True) for part in state]

    def _foreign(self, op: Op, scope: Scope) -> list[Bounded]:
        """XLA's own answer for the op alone. It is binding only where nothing can round."""
        inputs = {value: scope[value] for value in op.inputs()}
        arrays = [part.stored(value.type.dtype) for value, part in inputs.items()]
        fits = all(type_of_array(a) == v.type for a, v in zip(arrays, inputs, strict=True))
        if not fits:  # in a scalar body that runs on arrays
            raise NotImplementedError
        guesses = self._run_alone(op, arrays)
        is_sure = all(part.radius is None for part in inputs.values())
        if (
            guesses
            and is_sure
            and not any(is_inexact(v.type.dtype) for v in (*inputs, *op.results))
        ):
            return list(map(Bounded.exactly, guesses))
        self.unjudged[op] = op.label
        if guesses is None:
            return [Bounded.unknown(result.type) for result in op.results]
        return [Bounded.unknown(type_of_array(guess), guess) for guess in guesses]


def taken_branch(op: Op, selector: Array) -> Block:
    if op.name == "if":
        return op.regions[0 if selector else 1]
    return op.regions[int(selector) if 0 <= int(selector) < len(op.regions) else -1]


def _last_uses(block: Block) -> dict[Op, list[Value]]:
    """For each op, the values that nothing needs after it."""
    last = {value: op for op in block.ops for value in (*op.inputs(), *op.results)}
    finished: dict[Op, list[Value]] = {op: [] for op in block.ops}
    for value in last.keys() - set(block.results):
        finished[last[value]].append(value)
    return finished
