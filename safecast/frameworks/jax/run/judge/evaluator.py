"""Runs a program's ops in order, loops and branches included."""

from __future__ import annotations

import functools
import time
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, MutableMapping, Sequence

import numpy as np

from safecast import _clock
from safecast.frameworks.jax.run.judge import (
    conversions,
    elementwise,
    folding,
    lapack,
    linear,
    movement,
    slabs,
)
from safecast.frameworks.jax.run.judge.bounded import Bounded, doubtful, is_inexact, moved_together
from safecast.frameworks.jax.run.judge.lapack import RunAlone
from safecast.frameworks.jax.run.literals import Array, type_of_array
from safecast.frameworks.jax.run.program import Block, BlockCase, Op, Value
from safecast.frameworks.jax.vocabulary import CONTROL_FLOW, MOVEMENT, RESHAPING
from safecast.judge import RIGHT, Verdict

Scope = MutableMapping[Value, Bounded]
Rounding = Callable[[Op, Bounded, str], Bounded]
"""Takes each result of an op, with its dtype, and gives what is to stand for it."""

_ONE_RESULT = {**movement.RULES, **linear.RULES}
_KNOWN = {*_ONE_RESULT, *elementwise.NAMES, *folding.RULES, *CONTROL_FLOW, "optimization_barrier"}
_ON_ARRAYS = {*elementwise.NAMES, "constant", "case", "optimization_barrier"}
_TAKE_ANY_DTYPE = {
    *RESHAPING, *CONTROL_FLOW, *elementwise.NAMES, "dot_general", "dynamic_slice", "gather",
    "reverse", "sharding_constraint", "slice",
}  # fmt: skip
_FREE = {*RESHAPING, *CONTROL_FLOW, "constant", "optimization_barrier", "sharding_constraint"}
LONG_LOOP = "a loop too long to follow"


class TooSlow(Exception):
    """The evaluation outlasted its time."""


def is_known(op: Op) -> bool:
    return op.name in _KNOWN


def work_of(op: Op) -> int:
    """The elements that it reads and writes, without those of the ops in its regions."""
    if op.name in _FREE:
        return 1
    if op.name == "dynamic_update_slice":
        return op.operands[1].type.size
    return sum(v.type.size for v in (*op.results, *(() if op.name in MOVEMENT else op.operands)))


class Evaluator:
    """For one case. A loop that outlasts `loop_seconds` of CPU time has unknown results."""

    def __init__(
        self,
        run_alone: RunAlone,
        seconds: float,
        loop_seconds: float,
        rounding: Rounding | None = None,
        device: str = "cpu",
    ) -> None:
        self._run_alone, self._rounding, self._device = run_alone, rounding, device
        self._deadline = _clock.now() + seconds
        self._loop_seconds = loop_seconds
        self._program: Block | None = None
        self.kept: dict[Value, Array] = {}
        """The values asked for, rounded to their dtypes."""
        self.unjudged: dict[Op, str] = {}
        """The ops whose results had to be left open, and what to call them."""
        self.routines: dict[Op, Verdict] = {}
        """On each call of LAPACK: the first that is wrong, or else the best."""
        self.work: Counter[Op] = Counter()
        """For each op of the top level, with all that ran inside it."""
        self.foreign_work: Counter[Op] = Counter()
        """The part of that which the evaluator could not do itself."""

    def run(self, case: BlockCase, keep: Collection[Value] = ()) -> list[Bounded]:
        self._program = case.program
        with np.errstate(all="ignore"):
            results = self._block(case.program, list(map(slabs.as_given, case.inputs)), {}, keep)
            return [result.widened() for result in results]

    def _block(
        self, block: Block, args: Sequence[Bounded], outer: Scope, keep: Collection[Value] = ()
    ) -> list[Bounded]:
        own = dict(zip(block.params, args, strict=True))
        scope: Scope = ChainMap(own, outer) if outer else own
        for op, finished in block.last_uses.items():
            if _clock.now() > self._deadline:
                raise TooSlow
            if block is self._program:
                self._top = op
            self.work[self._top] += work_of(op)
            operands = [scope[operand] for operand in op.operands]
            if op in block.rounding_errors:
                operands = conversions.really_rounded(operands, *block.rounding_errors[op])
            results = self._op(op, operands, scope)
            for value, result in zip(op.results, results, strict=True):
                own[value] = (
                    self._rounding(op, result, value.type.dtype) if self._rounding else result
                )
                if value in keep:
                    self.kept[value] = result.stored(value.type.dtype)
            for value in finished:
                own.pop(value, None)
        return [scope[result] for result in block.results]

    def _op(self, op: Op, args: list[Bounded], scope: Scope) -> list[Bounded]:
        if op.name not in _TAKE_ANY_DTYPE:
            args = [arg.widened() for arg in args]
        if self._device != "cpu":
            args = linear.as_multiplied(op, args, self._device)
        try:
            if op.name in _ONE_RESULT:
                return [_ONE_RESULT[op.name](op, *args)]
            if op.name in elementwise.NAMES:
                return [_elementwise(op, args)]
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
        started, is_sure = time.thread_time(), True
        while True:
            (goes_on,) = self._block(condition, state, scope)
            if doubtful(goes_on):  # followed all the same, as the compiler may well agree
                self.unjudged.setdefault(op, "a loop whose length depends on rounding")
                is_sure = False
            if not goes_on.value:
                return [part.unknown_where(not is_sure) for part in state]
            if time.thread_time() - started > self._loop_seconds:
                self.unjudged[op] = LONG_LOOP
                return [part.unknown_where(True) for part in state]
            state = self._block(body, state, scope)

    def _foreign(self, op: Op, scope: Scope) -> list[Bounded]:
        """XLA's own answer for the op alone. It is binding only where nothing can round, but one
        of LAPACK counts as judged by its residual."""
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
        verdict: Verdict | None = None
        expected: Sequence[Bounded] = ()
        if guesses and lapack.routine_of(op):
            given = dict(zip(inputs, arrays, strict=True))
            verdict, expected = lapack.examine(op, given, guesses, self._run_alone)
            earlier = self.routines.setdefault(op, verdict)
            if not earlier.is_wrong and verdict.outcome != "unchecked":
                self.routines[op] = verdict
        if verdict != RIGHT:
            self.unjudged[op] = op.label
            self.foreign_work[self._top] += work_of(op)
        if expected:
            return list(expected)
        if guesses is None:
            return [Bounded.unknown(result.type) for result in op.results]
        return [Bounded.unknown(type_of_array(guess), guess) for guess in guesses]


def taken_branch(op: Op, selector: Array) -> Block:
    if op.name == "if":
        return op.regions[0 if selector else 1]
    return op.regions[int(selector) if 0 <= int(selector) < len(op.regions) else -1]


def _elementwise(op: Op, args: list[Bounded]) -> Bounded:
    shape = op.results[0].type.shape
    is_plain = all(arg.value.shape in (shape, ()) for arg in args)
    if op.results[0].type.size <= slabs.SLAB or not is_plain:
        return elementwise.evaluate(op, _each_once(Bounded.widened, args))

    def slab(window: slabs.Window) -> Bounded:
        return elementwise.evaluate(op, _each_once(lambda x: slabs.part(x, window), args))

    return slabs.assembled(shape, slabs.windows(shape), slab)


def _each_once(change: Callable[[Bounded], Bounded], args: list[Bounded]) -> list[Bounded]:
    """An operand that is given twice stays one object, which `compare` makes use of."""
    changed = {arg: change(arg) for arg in dict.fromkeys(args)}
    return [changed[arg] for arg in args]
