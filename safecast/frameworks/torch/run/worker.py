"""Puts a case to the compiler, in a sandbox, and turns what befalls that into a verdict."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Any

from safecast._errors import Inconclusive
from safecast.frameworks.torch.run.program import TorchCase
from safecast.guard.settings import Settings
from safecast.host import TARGET_VARIABLE
from safecast.judge import Case, Verdict
from safecast.sandbox import Died, Hung
from safecast.sandbox.session import Session

_ADAPTER = __name__.rsplit(".", 2)[0]
_SECONDS_A_STEP, _SECONDS_TO_START = 1.0, 60.0


class RaisesUncompiled(Inconclusive):
    """The program raises without the compiler, which is then not to blame."""


@dataclass(frozen=True)
class Worker:
    session: Session
    settings: Settings
    device: str = "cpu"

    def call(self, function: str, *arguments: Any, guarded: bool = True) -> Any:
        """By its name in `compiler`, or as "module:name" within the adapter."""
        is_off = self.settings.disable_all or not guarded
        steps = sum(len(x.program.steps) for x in arguments if isinstance(x, Case))
        return self.session.call(
            f"{_ADAPTER}.run.compiler:under",
            replace(self.settings, mode="fix", disable_all=is_off),
            f"{_ADAPTER}.{function if ':' in function else f'run.compiler:{function}'}",
            *arguments,
            timeout=self.session.hang_after + _SECONDS_TO_START + _SECONDS_A_STEP * steps,
            env={TARGET_VARIABLE: self.device},
        )

    def test(self, case: TorchCase, backend: str = "inductor") -> Verdict:
        """Raises Inconclusive."""
        verdict: Verdict
        try:
            try:
                verdict = self.call("test", case, backend)
            except Died:  # an earlier case may have corrupted the worker's memory
                verdict = self.call("test", case, backend)
        except (Died, Hung) as end:
            if case.program.is_compiled:
                self.call("is_random", case)  # it may die uncompiled as well
            verdict = end.verdict
        return verdict

    def passes(self, case: TorchCase, backend: str = "inductor") -> bool:
        with contextlib.suppress(Inconclusive):
            return not self.test(case, backend).is_wrong
        return False
