"""Calls the sandbox, and turns what befalls it into failures."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

from safecast.diagnose.backend import Backend
from safecast.diagnose.model import Failure, Inconclusive
from safecast.frameworks.torch.diagnose.program import TorchCase
from safecast.sandbox import CallFailed, Died, Hung, Raised

PACKAGE = __name__.rpartition(".")[0]
_SECONDS_A_STEP, _SECONDS_TO_START = 1.0, 60.0


class RaisesUncompiled(Inconclusive):
    """So the compiler is not to blame."""


@dataclass(frozen=True)
class Workshop:
    backend: Backend[Any]

    def run(self, function: str, *arguments: Any, guarded: bool = True, steps: int = 0) -> Any:
        """`function` is "module:name", in full or within this package. Raises CallFailed."""
        settings, session = self.backend.settings, self.backend.session
        settings = replace(settings, mode="fix", disable_all=settings.disable_all or not guarded)
        return session.call(
            f"{PACKAGE}.runner:under",
            settings,
            function if "." in function else f"{PACKAGE}.{function}",
            *arguments,
            timeout=session.hang_after + _SECONDS_TO_START + _SECONDS_A_STEP * steps,
            env={"PATH": os.environ.get("PATH", "")},  # apart from other frameworks' sandboxes
        )

    def ask(self, function: str, case: TorchCase, *more: Any, guarded: bool = True) -> Any:
        try:
            return self.run(function, case, *more, guarded=guarded, steps=len(case.program.steps))
        except CallFailed as failure:
            raise _doubt(failure) from None

    def test(self, case: TorchCase, backend: str = "inductor") -> Failure | None:
        for is_fresh in (False, True):  # an earlier case may have corrupted the worker's memory
            try:
                steps = len(case.program.steps)
                found: Failure | None = self.run("runner:test", case, backend, steps=steps)
                return found
            except Raised as error:
                raise _doubt(error) from None
            except (Died, Hung) as end:
                if is_fresh or isinstance(end, Hung):
                    if case.program.is_compiled:
                        self.ask("runner:is_random", case)  # it may die uncompiled as well
                    return Failure("crash" if isinstance(end, Died) else "hang", str(end))
        raise AssertionError


def _doubt(failure: CallFailed) -> Inconclusive:
    if isinstance(failure, Raised) and failure.type_name == "Invalid":
        return RaisesUncompiled(f"its replay raises uncompiled: {failure.message}"[:200])
    is_ours = isinstance(failure, Raised) and failure.type_name == "Inconclusive"
    text = failure.message if isinstance(failure, Raised) and is_ours else str(failure)
    return Inconclusive(text.strip().partition("\n")[0][:200])
