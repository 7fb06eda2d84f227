"""Evaluates a program with the judge, in this process. It trusts no compile."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from safecast._errors import Inconclusive
from safecast.frameworks.jax.run import reader
from safecast.frameworks.jax.run.comparison import Arrays, agree
from safecast.frameworks.jax.run.judge import (
    Evaluator,
    PlainEvaluator,
    Rounding,
    TooSlow,
    exact_quotients,
    is_known,
    is_quick,
    rejected,
    unconfirmed_count,
    work_of,
)
from safecast.frameworks.jax.run.judge.bounded import (
    Bounded,
    is_narrow,
)
from safecast.frameworks.jax.run.lowered import Lowered
from safecast.frameworks.jax.run.worker import compare
from safecast.judge import Case, Verdict
from safecast.self_check.limits import Limits

_QUICK_SECONDS = 0.05
_SECONDS_OF_AN_OP, _SECONDS_OF_AN_ELEMENT, _SLOW_MULTIPLE = 3e-5, 4e-10, 50


class NumpyRunner:
    def __init__(self, lowered: Lowered, bytecode: bytes) -> None:
        """It leaves the module's context alone, so another thread may be compiling in that."""
        self._program = reader.read(bytecode, None, has_lines=False)
        self._lowered = lowered
        self.knows_every_op = all(map(is_known, self._program.walk(bodies=True)))

    def accepts(self, inputs: Arrays, outputs: Arrays) -> bool | None:
        """None if a short look does not tell."""
        try:
            expected = self._evaluate(inputs, _QUICK_SECONDS)
        except (Inconclusive, TooSlow):
            return None
        pairs = list(zip(expected, outputs, strict=True))
        if not (wrong := [got.dtype.name for bound, got in pairs if rejected(bound, got).size]):
            return None if any(unconfirmed_count(bound, got) for bound, got in pairs) else True
        # As in the default tier, a fault of the last bits counts only in a narrow type.
        values = [bound.stored(got.dtype.name) for bound, got in pairs]
        return not any(map(is_narrow, wrong)) and agree(outputs, values, self._lowered.roundings)

    def flips(self, inputs: Arrays, outputs: Arrays) -> Verdict | None:
        """Convicts a result that is off by more than last places, though nothing before it had to
        round."""
        try:
            expected = self._evaluate(inputs, _QUICK_SECONDS, exact_quotients)
        except (Inconclusive, TooSlow):
            return None
        pairs = zip(expected, outputs, strict=True)
        values = [np.where(x.rejects(got), x.stored(got.dtype.name), got) for x, got in pairs]
        if agree(outputs, values, self._lowered.roundings):
            return None
        return compare([Bounded.exactly(x) for x in values], outputs)

    def run(self, inputs: Arrays) -> list[Any]:
        """Raises Inconclusive."""
        pairs = zip(self._evaluate(inputs, math.inf), self._program.results, strict=True)
        return [bound.stored(result.type.dtype) for bound, result in pairs]

    def run_plainly(self, inputs: Arrays, seconds: float, limits: Limits) -> list[Any]:
        """Raises Inconclusive, TooSlow or NotImplementedError."""
        evaluator = PlainEvaluator(_refuse, seconds, limits.need_bytes)
        results = evaluator.results_of(Case(self._program, tuple(inputs)))
        if evaluator.unjudged:
            raise TooSlow
        return results

    @functools.cached_property
    def plain_seconds(self) -> float:
        """An estimate, with each loop's body once, and without the time of its products."""
        ops = list(self._program.walk())
        work = sum(work_of(op) * (1 if is_quick(op) else _SLOW_MULTIPLE) for op in ops)
        return len(ops) * _SECONDS_OF_AN_OP + work * _SECONDS_OF_AN_ELEMENT

    def _evaluate(
        self, inputs: Arrays, seconds: float, rounding: Rounding | None = None
    ) -> list[Any]:
        evaluator = Evaluator(_refuse, seconds, math.inf, rounding, self._lowered.device)
        return evaluator.run(Case(self._program, tuple(inputs)))


def _refuse(op: Any, _: object) -> None:
    raise Inconclusive(f"the judge lacks {op.label}")
