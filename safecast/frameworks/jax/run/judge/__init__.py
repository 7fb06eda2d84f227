"""Evaluates a program op by op in NumPy, with a bound on what any legal compiler may give."""

from safecast.frameworks.jax.run.judge.bounded import Bounded, is_inexact
from safecast.frameworks.jax.run.judge.closeness import rejected, unconfirmed_count
from safecast.frameworks.jax.run.judge.ensemble import narrowed
from safecast.frameworks.jax.run.judge.evaluator import (
    LONG_LOOP,
    Evaluator,
    Rounding,
    TooSlow,
    is_known,
    taken_branch,
    work_of,
)

__all__ = [
    "LONG_LOOP",
    "Bounded",
    "Evaluator",
    "Rounding",
    "TooSlow",
    "is_inexact",
    "is_known",
    "narrowed",
    "rejected",
    "taken_branch",
    "unconfirmed_count",
    "work_of",
]
