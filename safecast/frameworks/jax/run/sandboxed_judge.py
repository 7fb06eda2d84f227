"""The self-check's dearest judge: that of `verify`, with the compiler in a child process."""

from __future__ import annotations

from dataclasses import replace

from safecast._errors import Inconclusive
from safecast.frameworks.jax.facts import xla_flags
from safecast.frameworks.jax.run import cross_check, piecewise, reader
from safecast.frameworks.jax.run.comparison import Arrays
from safecast.frameworks.jax.run.judge.closeness import TOLERANCE
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.lowered import Lowered, bytecode_of
from safecast.frameworks.jax.run.pieces import case_of_call
from safecast.frameworks.jax.run.program import BlockCase
from safecast.frameworks.jax.run.variants import Variant
from safecast.frameworks.jax.run.worker import Worker
from safecast.guard.settings import Settings
from safecast.judge import Assessment
from safecast.sandbox.session import Session

_SECONDS, _HANG_SECONDS = 600.0, 300.0
_SECONDS_FOR_LOOPS = 6.0
"""Of which `PiecewiseJudge` takes three eighths."""


class SandboxedJudge(Session):
    """Its methods raise Inconclusive or OutOfTime."""

    def __init__(self, settings: Settings, lowered: Lowered) -> None:
        super().__init__(_SECONDS, _HANG_SECONDS)
        self._lowered = lowered
        # There, rules are to do what they do here, and say nothing.
        is_curing = settings.mode != "warn"
        self._settings = replace(settings, mode="fix", verify=False, disable_all=not is_curing)

    def assess_within(
        self, seconds: float, variant: Variant, inputs: Arrays, outputs: Arrays
    ) -> Assessment:
        """A program that may be healthy gets a deadline. One that is wrong gets all the time."""
        self.allow(min(seconds, _SECONDS))
        try:
            return self.assess(variant, inputs, outputs)
        finally:
            self.allow(_SECONDS)

    def assess(self, variant: Variant, inputs: Arrays, outputs: Arrays) -> Assessment:
        """Right only if it confirms the outputs, or finds each piece of the program right."""
        judge = piecewise.PiecewiseJudge(self._worker(variant), _SECONDS_FOR_LOOPS)
        found = judge.assess(self._case(variant, inputs), list(outputs))
        if not found.verdict.is_wrong and found.judged < found.work:
            raise Inconclusive("; ".join(found.gaps) or "the judge has no useful bound")
        return found

    def is_confirmed(self, variant: Variant, fault: Assessment, can_heal: bool) -> bool:
        """For a fault that every compile shares: does anything else side with the judge?

        Where the interpreter lacks an op, the judge's word is enough for a gross error, but not
        to stop a program."""
        opinions = cross_check.second_opinions(self._worker(variant), fault.case)
        is_gross = any(each.error > TOLERANCE.least_share for each in fault.verdict.mismatches)
        is_unopposed = opinions[cross_check.INTERPRETER] == "none"
        return "right" in opinions.values() or (is_unopposed and is_gross and can_heal)

    def is_cured(
        self, fault: Assessment, variant: Variant, inputs: Arrays, outputs: Arrays, is_backed: bool
    ) -> bool:
        """`outputs` are the variant's. They are backed if the plain run gives them all."""
        if fault.seen_in == "piece" and not variant.is_alone:
            if not self._worker(variant).passes(fault.case):
                return False
            if is_backed:
                return True
        try:
            return not self.assess(variant, inputs, outputs).verdict.is_wrong
        except Inconclusive:
            return True  # the judge had enough to convict the other outputs, and not these

    def outputs(self, variant: Variant, inputs: Arrays, seconds: float) -> list[Array]:
        return self._worker(variant).run(self._case(variant, inputs), seconds)

    def is_fatal(self, variant: Variant, inputs: Arrays | None) -> bool:
        """True if the child dies of it. Without inputs, it makes some up."""
        verdict = piecewise.replay(self._worker(variant), self._case(variant, inputs)).verdict
        return verdict.is_wrong and verdict.kind != "wrong result"

    def _worker(self, variant: Variant) -> Worker:
        device, flags = self._lowered.device, " ".join(xla_flags())
        options = variant.options(self._lowered.options, device).merged().env_option_overrides
        return Worker(self, self._settings, flags, tuple(dict(options).items()), device=device)

    def _case(self, variant: Variant, inputs: Arrays | None) -> BlockCase:
        return case_of_call(reader.read(bytecode_of(variant.module(self._lowered)), None), inputs)
