"""Decides whether a compiled run is right.

The same graph run op by op is the witness. Where the two differ, further runs with jittered
roundings show how much of that rounding can explain, and a run in float64 shows who is right.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from safecast._errors import SafecastError, SafecastWarning, error_summary
from safecast.frameworks.torch import private
from safecast.frameworks.torch.ir.calls import dtype_name
from safecast.frameworks.torch.run.arithmetic import Jitter, in_float64, is_inexact
from safecast.frameworks.torch.run.comparison import Difference
from safecast.frameworks.torch.run.draws import Draws
from safecast.frameworks.torch.run.observing import Cotangents, Observation, observe
from safecast.frameworks.torch.run.own_work import own_work
from safecast.frameworks.torch.run.reference import Arithmetic, UncompiledRun, WritesToShared
from safecast.frameworks.torch.run.snapshot import Snapshot, same_bits
from safecast.judge import RIGHT, Aspect, Mismatch, OutputKey, Verdict, undecided_in
from safecast.self_check.check import SPOILED, ZERO_SIGN

_STRENGTHS = (1, 1, 8, 8, 8)
"""Of each pair of jittered runs. Any run may explain an element, so the strongest go first."""
_HALF_ROUNDING = 2**-7
"""Inductor skips roundings to half types, which jitter alone does not always explain."""


class CallJudge:
    """Of one call. Raises what the uncompiled graph raises."""

    def __init__(
        self,
        module: GraphModule,
        snapshot: Snapshot,
        cotangents: Cotangents = None,
        *,
        draws_as_inductor: bool = True,
        gradients: Mapping[OutputKey, Any] | None = None,
    ) -> None:
        """To save memory, each of the compiled `gradients` that is right stands for the plain."""
        self.module, self.snapshot, self.cotangents = module, snapshot, cotangents
        self._draws_as_inductor = draws_as_inductor
        try:
            run = self._run_plainly(gradients)
        except WritesToShared:
            self.snapshot = replace(snapshot, may_share=False)
            run = self._run_plainly(gradients)
        self._roundings = {key: run.roundings.of(x) for key, x in self.plain.values.items()}
        self.writes_to_inputs = run.writes_to_inputs
        self.is_random, self._may_be_copied = run.has_drawn, run.may_be_copied
        self._random_state = run.draws.generator.get_state()
        self._seen: Mapping[OutputKey, Any] = {}
        self.error: Exception | None = None
        """What the compiler raised, after a verdict of "error"."""

    def _run_plainly(self, gradients: Mapping[OutputKey, Any] | None) -> UncompiledRun:
        run = UncompiledRun(self.module, self.snapshot, self._draws_as_inductor)

        def thinned(key: OutputKey, plain: Any) -> Any:
            got = (gradients or {}).get(key)
            if got is None or plain is None or plain.is_sparse or _type(got) != _type(plain):
                return None
            with private.without_modes():
                return None if Difference(got, plain, run.roundings.of(plain)) else got.detach()

        self.plain: Observation = run.observe(self.cotangents, None, thinned if gradients else None)
        return run

    def repeats(self, function: Callable[..., Any], is_rehearsed: bool = True) -> bool:
        """False if further runs differ, and not for their draws. A rehearsal that was last
        compared counts as one. A real call does not, since more than its inputs may bear on it."""
        if self.is_random:
            return True
        runs = [observe(function, self.snapshot, self.cotangents).values for _ in range(2)]
        seen = self._seen if is_rehearsed else runs.pop()
        return not any(Difference(values[key], x) for values in runs for key, x in seen.items())

    def try_out(self, function: Callable[..., Any], is_built: bool = False) -> Verdict:
        """Runs it on copies of the arguments. It is built if a call compiles nothing."""
        draws = Draws(self.snapshot)
        if self.is_random:
            function = functools.partial(draws.within if is_built else draws.lent, function)
        try:
            seen = observe(function, self.snapshot, self.cotangents)
        except Exception as error:
            if not is_compilers(error):
                raise
            self.error = error
            return Verdict("error", f"it raises {error_summary(error)}")
        if self.is_random and not torch.equal(draws.generator.get_state(), self._random_state):
            return Verdict("undecided", "its random draws cannot be repeated without the compiler")
        return self._compare_structure(seen) or self.compare(seen.values)

    def unless_harmful(self, verdict: Verdict) -> Verdict:
        """Of the latest comparison: undecided, if it found what a heal must leave alone."""
        if not verdict.mismatches or any(m.aspect != "value" for m in verdict.mismatches):
            return verdict
        pairs = {
            m.output: (self._seen[m.output], self.plain.values[m.output])
            for m in verdict.mismatches
        }
        has_nan = any(torch.is_tensor(x) and x.isnan().any() for x in self.snapshot.arguments)
        if not has_nan and any((x.isfinite() & ~y.isfinite()).any() for x, y in pairs.values()):
            return SPOILED
        for got, plain in pairs.values():
            are_poles = got.isinf() & plain.isinf()
            if not (are_poles & (got != plain)).any():
                return verdict
            if Difference(torch.where(are_poles, plain, got), plain):
                return verdict
        return ZERO_SIGN

    def rests_on_draws(self, verdict: Verdict) -> bool:
        """True if the verdict holds only if both runs drew the same random numbers."""
        return self.is_random and any(m.aspect in ("value", "type") for m in verdict.mismatches)

    def _compare_structure(self, seen: Observation) -> Verdict | None:
        plain = self.plain
        for key in sorted(plain.values.keys() ^ seen.values.keys()):
            return _wrong(key, "presence", "is None in only one of the two")
        for one, other in sorted(seen.overlaps - plain.overlaps):
            return _wrong(other, "aliasing", f"shares memory with {one}, and should not")
        for one, other in sorted(plain.overlaps - seen.overlaps):
            # Whether a reshape copies an intermediate value turns on its layout, which is free.
            if one.kind == "input" and one not in self._may_be_copied:
                return _wrong(other, "aliasing", f"should share memory with {one}")
        for key in sorted(plain.differentiable - seen.differentiable):
            return _wrong(key, "differentiability", "has lost its gradient")
        return None

    @own_work()
    def is_near(self, values: Mapping[OutputKey, Any]) -> bool:
        """A first look, with no further run. It acquits nothing."""
        pairs = [(got, self.plain.values[key]) for key, got in values.items()]
        if any(_type(got) != _type(plain) for got, plain in pairs):
            return False
        sizes = (Difference(*pair).sizes() for pair in pairs)
        return all(error <= _HALF_ROUNDING * size for error, size in sizes)

    @own_work()
    def compare(self, values: Mapping[OutputKey, Any]) -> Verdict:
        differences, misfit, self._seen = {}, None, values
        for key, got in values.items():
            plain = self.plain.values[key]
            if same_bits(got, plain):
                continue
            if _type(got) != _type(plain):
                misfit = misfit or _wrong(
                    key, "type", f"is {_type(got)} where {_type(plain)} is right"
                )
            elif difference := Difference(got, plain, self._roundings[key]):
                differences[key] = difference
        if misfit:
            return misfit if self._keeps_its_type(misfit.mismatches[0].output) else _UNSTABLE
        return self._settle(differences) if differences else RIGHT

    def _settle(self, differences: Mapping[OutputKey, Difference]) -> Verdict:
        left, is_stable = dict(differences), True
        for count, jitter in enumerate(jitters()):
            if not left:
                break
            if count == 2 and is_stable:  # it may well be wrong, which is worth time and memory
                self.snapshot = replace(self.snapshot, is_thorough=True)
            if (jittered := self._rerun(jitter, left)) is None:
                is_stable = False
                continue
            for key in left:
                left[key].allow_for(jittered.pop(key))
            left = {key: difference for key, difference in left.items() if difference}
        if left and not is_stable:
            return _UNSTABLE
        exact = (self._rerun(in_float64, left) if left else None) or {}
        mismatches: list[Mismatch] = []
        for key, difference in left.items():
            if key in exact:
                difference.allow_for_exact(exact[key])
            elif difference.is_within(_HALF_ROUNDING):
                if mismatches:
                    continue
                return Verdict("undecided", f"{key} differs a little, and has no float64 form")
            mismatches += filter(None, [difference.mismatch(key, exact.get(key))])
        for key, _, _, *numbers in mismatches:
            got, want = (str(x) if isinstance(x, int) else f"{x:.7g}" for x in numbers)
            return Verdict("wrong result", f"{key} has {got} where {want} is right", (*mismatches,))
        unsettled = [key for key, difference in left.items() if difference]
        blurred = [s for s in differences if s not in exact and self._is_blurred(s, differences[s])]
        if not (unsettled or blurred):
            return RIGHT
        reason = "rounding alone changes {} beyond recognition"
        reason = "compiled, uncompiled and float64 all differ in {}" if unsettled else reason
        outputs = {*differences, *(key for key in self._seen if key.kind != "input")}
        return undecided_in(sorted({*unsettled, *blurred}), len(outputs), reason)

    def _is_blurred(self, key: OutputKey, difference: Difference) -> bool:
        (error, size), share = difference.sizes(), difference.tolerance.blurred
        if error > share * size and key.kind != "result":
            # A gradient or statistic that is zero but for rounding is small beside the others.
            others = (x for s, x in self.plain.values.items() if s.kind == key.kind)
            norms = (float(torch.linalg.vector_norm(x)) for x in others if is_inexact(x))
            size = max(size, max(norms, default=0) / 10)
        return difference.is_partial or error > share * size

    def _keeps_its_type(self, key: OutputKey) -> bool:
        """The length of a selection may turn on a rounding."""
        return all(self._rerun(jitter, [key]) for jitter in jitters())

    def _rerun(
        self, compute: Arithmetic, only: Collection[OutputKey]
    ) -> dict[OutputKey, Any] | None:
        run = UncompiledRun(self.module, self.snapshot, self._draws_as_inductor, compute)
        try:
            values = run.observe(self.cotangents, only).values
        except Exception as error:
            if not is_compilers(error):
                raise
            return None
        fits = all(s in values and values[s].shape == self.plain.values[s].shape for s in only)
        return values if fits else None


_UNSTABLE = Verdict("undecided", "other roundings give it other shapes, or cannot be tried")


def jitters() -> list[Jitter]:
    pairs = sorted(enumerate(_STRENGTHS), key=lambda pair: -pair[1])
    return [Jitter(seed, sign * size) for seed, size in pairs for sign in (1, -1)]


def _wrong(key: OutputKey, aspect: Aspect, words: str) -> Verdict:
    return Verdict("wrong result", f"{key} {words}", (Mismatch(key, aspect),))


def _type(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def is_compilers(error: BaseException) -> bool:
    """False for an error that says nothing of the program, such as the guard's or the host's."""
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, (SafecastError, SafecastWarning, Warning, MemoryError, OSError)):
        return False
    is_hosts = type(cause).__name__ in ("InvalidCxxCompiler", "OutOfMemoryError", "TritonMissing")
    return not is_hosts and "allocate memory" not in str(cause)
