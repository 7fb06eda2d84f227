"""Evaluates a program op by op in NumPy, with a bound on what any legal compiler may give.

Integers and booleans must be equal. A float's worst-case bound is carried from op to op. Each
rounding adds a last place, a division two, a function such as `exp` more, and a sum what its worst
order can lose; exact operands whose result fits add nothing. A comparison, sort or cast to integer
is open wherever a bound reaches over its edge. So reordering, fused multiply-add, excess precision,
flushed subnormals and what StableHLO leaves open are no faults.

After a few layers that bound passes anything. The spread of several evaluations, with their
roundings falling other ways, then gives a narrower one.
"""

from safecast.frameworks.jax.run.judge.bounded import Bounded, is_inexact
from safecast.frameworks.jax.run.judge.closeness import rejected, unconfirmed_count
from safecast.frameworks.jax.run.judge.ensemble import exact_quotients, narrowed, without_flips
from safecast.frameworks.jax.run.judge.evaluator import (
    LONG_LOOP,
    Evaluator,
    Rounding,
    TooSlow,
    is_known,
    taken_branch,
    work_of,
)
from safecast.frameworks.jax.run.judge.plain import PlainEvaluator, is_quick

__all__ = [
    "LONG_LOOP",
    "Bounded",
    "Evaluator",
    "PlainEvaluator",
    "Rounding",
    "TooSlow",
    "exact_quotients",
    "is_inexact",
    "is_known",
    "is_quick",
    "narrowed",
    "rejected",
    "taken_branch",
    "unconfirmed_count",
    "without_flips",
    "work_of",
]
