"""The self-check's use of the judge, which evaluates a program in NumPy and trusts no compile."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from safecast.diagnose.model import Case, Finding, Inconclusive
from safecast.frameworks.jax.diagnose import reader
from safecast.frameworks.jax.diagnose.judge import (
    Evaluator,
    TooSlow,
    is_known,
    rejected,
    unconfirmed_count,
)
from safecast.frameworks.jax.facts import xla_flags
from safecast.frameworks.jax.self_check.comparison import Arrays, agree
from safecast.frameworks.jax.self_check.source import Source, bytecode_of
from safecast.frameworks.jax.self_check.variants import INTERPRETED, Variant
from safecast.guard.settings import Settings

_GLANCE_SECONDS = 0.05
_HEARING_SECONDS, _HANG_SECONDS = 600.0, 300.0


class Interpreter:
    """In this process, for programs whose ops the judge knows."""

    def __init__(self, source: Source) -> None:
        self._program = reader.read(bytecode_of(source.module), None)
        self._rounding = source.coarsest_float
        self.knows_every_op = all(map(is_known, self._program.walk(bodies=True)))

    def glance(self, inputs: Arrays, outputs: Arrays) -> str:
        """ "right", "suspect", or "" if a short look does not tell."""
        try:
            expected = self._evaluate(inputs, _GLANCE_SECONDS)
        except (Inconclusive, TooSlow):
            return ""
        pairs = list(zip(expected, outputs, strict=True))
        if not any(rejected(bound, got).size for bound, got in pairs):
            return "" if any(unconfirmed_count(bound, got) for bound, got in pairs) else "right"
        # Faults of the last bit are not the self-check's matter.
        values = [bound.stored(got.dtype.name) for bound, got in pairs]
        return "right" if agree(outputs, values, self._rounding) else "suspect"

    def run(self, inputs: Arrays) -> list[Any]:
        """Raises Inconclusive."""
        pairs = zip(self._evaluate(inputs, math.inf), self._program.results, strict=True)
        return [bound.stored(result.type.dtype) for bound, result in pairs]

    def _evaluate(self, inputs: Arrays, seconds: float) -> list[Any]:
        def refuse(op: Any, _: object) -> None:
            raise Inconclusive(f"the judge lacks {op.label}")

        return Evaluator(refuse, seconds, math.inf).run(Case(self._program, tuple(inputs)))


class Hearing:
    """The full judge, with the compiler in a child process. Its methods raise Inconclusive."""

    def __init__(self, session: Any, settings: Settings, source: Source) -> None:
        self._session, self._source = session, source
        # There, rules are to do what they do here, and say nothing.
        is_curing = settings.mode != "warn"
        self._settings = replace(settings, mode="fix", verify=False, disable_all=not is_curing)

    @classmethod
    @contextlib.contextmanager
    def of(cls, settings: Settings, source: Source) -> Iterator[Hearing]:
        from safecast.diagnose.session import OutOfTime, Session
        from safecast.sandbox import CallFailed

        try:
            with Session(_HEARING_SECONDS, _HANG_SECONDS) as session:
                yield cls(session, settings, source)
        except OutOfTime:
            raise Inconclusive(f"not judged within {_HEARING_SECONDS:.0f} s") from None
        except CallFailed as failure:
            raise Inconclusive(str(failure)) from None

    def fault_in(self, variant: Variant, inputs: Arrays, outputs: Arrays) -> Finding | None:
        """None if it confirms the outputs, or finds each piece of the program right."""
        backend, case = self._case(variant, inputs)
        assessment = backend.assess(case, list(outputs))
        if not assessment.finding and assessment.judged < assessment.work:
            raise Inconclusive("; ".join(assessment.gaps) or "the judge has no useful bound")
        finding: Finding | None = assessment.finding
        return finding

    def is_seconded(self, finding: Finding) -> bool:
        """For a fault that every compile shares: does anything else side with the judge?"""
        from safecast.frameworks.jax.diagnose.opinions import RIGHT

        return RIGHT in finding.backend.second_opinions(finding.case).values()

    def is_cured(self, finding: Finding, variant: Variant, inputs: Arrays, outputs: Arrays) -> bool:
        """`outputs` are the variant's."""
        if variant is INTERPRETED:
            return True
        if finding.seen_in == "piece" and not variant.is_alone:
            return bool(self._backend(variant).passes(finding.case))
        try:
            return self.fault_in(variant, inputs, outputs) is None
        except Inconclusive:
            return True  # the judge had enough to convict the other outputs, and not these

    def is_fatal(self, variant: Variant, inputs: Arrays | None) -> bool:
        """True if the child dies of it. Without inputs, it makes some up."""
        backend, case = self._case(variant, inputs)
        finding = backend.replay(case)
        return finding is not None and finding.failure.kind != "wrong result"

    def _backend(self, variant: Variant) -> Any:
        from safecast.frameworks.jax.diagnose.backend import JaxBackend

        options = dict(variant.options(self._source.options).merged().env_option_overrides)
        setup = {"options": options, "flags": " ".join(xla_flags())}
        return JaxBackend(self._session, self._settings, setup)

    def _case(self, variant: Variant, inputs: Arrays | None) -> tuple[Any, Any]:
        backend = self._backend(variant)
        program = reader.read(bytecode_of(variant.module(self._source)), None)
        return backend, backend.case(program, inputs)
