"""Decides whether a compiled run is right.

The same graph run op by op is the witness. Where the two differ, further runs with jittered
roundings show how much of that rounding can explain, and a run in float64 shows who is right.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from safecast._errors import SafecastError, SafecastWarning
from safecast.frameworks.torch.calls import dtype_name
from safecast.frameworks.torch.self_check.arithmetic import Jitter, in_float64, is_inexact
from safecast.frameworks.torch.self_check.doubts import Doubt
from safecast.frameworks.torch.self_check.moment import Moment, same_bits
from safecast.frameworks.torch.self_check.observing import Cotangents, Seen, Spot, observe
from safecast.frameworks.torch.self_check.reference import Arithmetic, UncompiledRun

_STRENGTHS = (1, 1, 8, 8, 8)
"""Of each pair of jittered runs. A healthy result seldom needs more than the first."""
_TOO_FAR = 0.25
"""If rounding explains a difference of this share of a result, a fault could hide in it."""
_HALF_ROUNDING = 2**-7
"""Inductor skips roundings to half types, which jitter alone does not always explain."""


@dataclass(frozen=True)
class Appraisal:
    verdict: str
    """"right", "undecided" or "wrong"."""
    detail: str = ""
    spot: Spot | None = None
    rests_on_draws: bool = False
    """It holds only if both runs drew the same random numbers."""
    error: Exception | None = None


class Arbiter:
    """Of one call. Raises what the uncompiled graph raises."""

    def __init__(
        self,
        module: Any,
        moment: Moment,
        cotangents: Cotangents = None,
        *,
        draws_as_inductor: bool = True,
    ) -> None:
        self.module, self.moment, self.cotangents = module, moment, cotangents
        self._draws_as_inductor = draws_as_inductor
        run = UncompiledRun(module, moment, draws_as_inductor)
        self.plain = run.observe(cotangents)
        self.is_random, self._may_be_copied = run.has_drawn, run.may_be_copied

    def try_out(self, function: Callable[..., Any]) -> Appraisal:
        """Runs it on copies of the arguments, and leaves no trace."""
        try:
            with self.moment.same_draws() if self.is_random else contextlib.nullcontext():
                seen = observe(function, self.moment, self.cotangents)
        except Exception as error:
            if not is_compilers(error):
                raise
            return Appraisal("wrong", f"it raises {summary(error)}", error=error)
        if self.is_random and not torch.equal(seen.random_state, self.plain.random_state):
            return Appraisal(
                "undecided", "its random draws cannot be repeated without the compiler"
            )
        return self._compare_structure(seen) or self.compare(seen.values)

    def _compare_structure(self, seen: Seen) -> Appraisal | None:
        plain = self.plain
        for spot in sorted(plain.values.keys() ^ seen.values.keys()):
            return Appraisal("wrong", f"{spot} is None in only one of the two", spot)
        for one, other in sorted(seen.overlaps - plain.overlaps):
            return Appraisal("wrong", f"{other} shares memory with {one}, and should not", other)
        for one, other in sorted(plain.overlaps - seen.overlaps):
            # Whether a reshape copies an intermediate value turns on its layout, which is free.
            if one.kind == "input" and one not in self._may_be_copied:
                return Appraisal("wrong", f"{other} should share memory with {one}", other)
        for spot in sorted(plain.differentiable - seen.differentiable):
            return Appraisal("wrong", f"{spot} has lost its gradient", spot)
        return None

    def compare(self, values: Mapping[Spot, Any]) -> Appraisal:
        doubts, misfit = {}, None
        for spot, got in values.items():
            plain = self.plain.values[spot]
            if got.is_set_to(plain) or same_bits(got, plain):
                continue
            if _type(got) != _type(plain):
                detail = f"{spot} is {_type(got)} where {_type(plain)} is right"
                misfit = misfit or Appraisal("wrong", detail, spot, self.is_random)
            elif doubt := Doubt(got, plain):
                doubts[spot] = doubt
        if misfit:
            return misfit if self._keeps_its_type(misfit.spot) else _UNSTABLE
        return self._settle(doubts) if doubts else Appraisal("right")

    def _settle(self, doubts: Mapping[Spot, Doubt]) -> Appraisal:
        left, is_stable = dict(doubts), True
        for jitter in _jitters():
            if not left:
                break
            if (jittered := self._rerun(jitter, left)) is None:
                is_stable = False
                continue
            for spot in left:
                left[spot].allow_for(jittered.pop(spot))
            left = {spot: doubt for spot, doubt in left.items() if doubt}
        if left and not is_stable:
            return _UNSTABLE
        exact = (self._rerun(in_float64, left) if left else None) or {}
        for spot, doubt in left.items():
            if spot in exact:
                doubt.allow_for_exact(exact[spot])
            elif doubt.is_within(_HALF_ROUNDING):
                return Appraisal("undecided", f"{spot} differs a little, and has no float64 form")
            if example := doubt.example(exact.get(spot)):
                return Appraisal("wrong", f"{spot} has {example}", spot, self.is_random)
        if any(left.values()):
            return Appraisal("undecided", "compiled, uncompiled and float64 results all differ")
        if blurred := [s for s in doubts if s not in exact and self._is_blurred(s, doubts[s])]:
            return Appraisal("undecided", f"rounding alone changes {blurred[0]} beyond recognition")
        return Appraisal("right")

    def _is_blurred(self, spot: Spot, doubt: Doubt) -> bool:
        error, size = doubt.sizes()
        if error > _TOO_FAR * size and spot.kind != "result":
            # A gradient or statistic that is zero but for rounding is small beside the others.
            others = (x for s, x in self.plain.values.items() if s.kind == spot.kind)
            norms = (float(torch.linalg.vector_norm(x)) for x in others if is_inexact(x))
            size = max(size, max(norms, default=0) / 10)
        return doubt.is_partial or error > _TOO_FAR * size

    def _keeps_its_type(self, spot: Spot | None) -> bool:
        """The length of a selection may turn on a rounding."""
        return all(self._rerun(jitter, [spot] if spot else []) for jitter in _jitters())

    def _rerun(self, compute: Arithmetic, only: Collection[Spot]) -> dict[Spot, Any] | None:
        run = UncompiledRun(self.module, self.moment, self._draws_as_inductor, compute)
        try:
            values = run.observe(self.cotangents, only).values
        except Exception as error:
            if not is_compilers(error):
                raise
            return None
        fits = all(s in values and values[s].shape == self.plain.values[s].shape for s in only)
        return values if fits else None


_UNSTABLE = Appraisal("undecided", "other roundings give it other shapes, or make it raise")


def _jitters() -> list[Jitter]:
    return [Jitter(n, sign * size) for n, size in enumerate(_STRENGTHS) for sign in (1, -1)]


def _type(tensor: Any) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def is_compilers(error: BaseException) -> bool:
    """False for an error that says nothing of the program, such as the guard's or the host's."""
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, (SafecastError, SafecastWarning, Warning, MemoryError, OSError)):
        return False
    return type(cause).__name__ != "InvalidCxxCompiler" and "allocate memory" not in str(cause)


def summary(error: BaseException) -> str:
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:200]}"
