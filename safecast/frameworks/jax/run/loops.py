"""A loop's turns, each as a program of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from safecast import _clock
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.program import Block, BlockCase, Op, Value, case_of, constant
from safecast.frameworks.jax.run.worker import Worker, can_replay
from safecast.judge import Case
from safecast.sandbox import CallFailed
from safecast.table import TensorType

_COUNT, _TRUTH = TensorType("int64", ()), TensorType("bool", ())


class Turns:
    """Iterates over every turn while there is time, and then over turns spread up to the last.

    The caller passes each turn's results to `advance`.
    """

    def __init__(
        self, worker: Worker, loop: Op, values: Mapping[Value, Array], seconds: float
    ) -> None:
        self._worker, self._seconds = worker, seconds
        # Loops often start with one value in several places, which a later turn tells apart.
        self._state = tuple(map(replace, loop.operands))
        self._loop = replace(loop, operands=self._state)
        self._values = {value: values[value] for value in loop.inputs()}
        self._values.update(zip(self._state, map(values.__getitem__, loop.operands), strict=True))
        self._condition, self._body = (r.called_with(self._state) for r in loop.regions)
        self._decision, self._turn = map(self._program, (self._condition, self._body))
        self.skipped: int | None = 0
        """How many turns were left out. None if the loop's end was not reached."""

    def __iter__(self) -> Iterator[BlockCase]:
        started, seen = _clock.now(), 0
        while self._goes_on():
            if seen and _clock.now() > started + self._seconds / 2:
                yield from self._spread(seen, started + 2 * self._seconds)
                return
            seen += 1
            yield self._case(self._turn)

    def advance(self, results: Sequence[Array]) -> None:
        known = {**self._values, **dict(zip(self._turn.results, results, strict=True))}
        self._values.update(
            zip(self._state, map(known.__getitem__, self._body.results), strict=True)
        )

    def _program(self, block: Block) -> Block:
        made = {result for op in block.ops for result in op.results}
        return case_of(block.ops, filter(made.__contains__, block.results), self._values).program

    def _case(self, program: Block) -> BlockCase:
        return Case(program, tuple(map(self._values.__getitem__, program.params)))

    def _goes_on(self) -> bool:
        if not self._decision.results:
            return bool(self._values[self._condition.results[0]])
        return bool(self._worker.judge(self._case(self._decision)).expected[0].value)

    def _spread(self, most: int, deadline: float) -> Iterator[BlockCase]:
        """The compiled loop counts the turns that are left, and runs those between the samples."""
        self.skipped = None
        if not can_replay(self._loop):
            return
        limit = Value(_COUNT)
        self._values[limit] = np.array(np.iinfo(np.int64).max)
        counted = _counted(self._loop, limit)
        patience = max(self._seconds, self._worker.session.hang_after)
        with contextlib.suppress(CallFailed):
            left = self.skipped = int(self._worker.run(self._case(counted), patience)[0])
            samples = min(most, left)
            while samples:
                samples = samples if _clock.now() < deadline else 1
                self._values[limit] = np.array(left // samples - 1, np.int64)
                state = self._worker.run(self._case(counted), patience)[1:]
                self._values.update(zip(self._state, state, strict=True))
                if not self._goes_on():
                    return
                left, samples, self.skipped = left - left // samples, samples - 1, self.skipped - 1
                yield self._case(self._turn)


def _counted(loop: Op, limit: Value) -> Block:
    """The loop for `limit` turns at most. Its first result is how many it took."""
    condition, body = loop.regions
    zero, one, so_far, before, after, total = (Value(_COUNT) for _ in range(6))
    is_early, goes_on = Value(_TRUTH), Value(_TRUTH)
    less = {"comparison_direction": "#stablehlo<comparison_direction LT>"}
    check = (
        Op("compare", (so_far, limit), (is_early,), less),
        Op("and", (is_early, *condition.results), (goes_on,)),
    )
    regions = (
        Block((so_far, *condition.params), (*condition.ops, *check), (goes_on,)),
        Block(
            (before, *body.params),
            (*body.ops, Op("add", (before, one), (after,))),
            (after, *body.results),
        ),
    )
    results = (total, *loop.results)
    numbers = (constant(value, np.array(n, np.int64)) for n, value in enumerate((zero, one)))
    ops = (*numbers, Op("while", (zero, *loop.operands), results, regions=regions))
    return Block(tuple(Block((), ops, results).captured()), ops, results)
