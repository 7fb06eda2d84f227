"""Evaluates a program op by op in NumPy, with a bound on what any legal compiler may give."""

from safecast.frameworks.jax.diagnose.judge.bounded import Bounded, is_inexact
from safecast.frameworks.jax.diagnose.judge.evaluator import (
    LONG_LOOP,
    Evaluator,
    TooSlow,
    is_known,
    taken_branch,
)

__all__ = ["LONG_LOOP", "Bounded", "Evaluator", "TooSlow", "is_inexact", "is_known", "taken_branch"]
