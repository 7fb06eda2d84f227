"""Runs a reproducer as a maintainer would: in a Python of its own, without safecast."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from safecast.judge import Verdict
from safecast.sandbox.session import Session

_SECONDS = 600.0


@dataclass(frozen=True)
class ScriptExit:
    returncode: int | None
    """None if it was stopped."""
    output: str

    @property
    def is_right(self) -> bool:
        return self.returncode == 0

    def shows(self, failure: Verdict) -> bool:
        """A script with a mistake of its own fails too."""
        kind = self._gist()[0]
        if failure.kind == "error":
            return not self.is_right and all(word in self.output for word in failure.error_words)
        if failure.kind == "wrong result":
            return kind in ("AssertionError", "exit 1", "crash")  # an overrun gives either
        return kind == failure.kind

    def resembles(self, other: ScriptExit) -> bool:
        """A release that lacks a function fails too, but not in the same way."""
        (kind, words), (other_kind, other_words) = self._gist(), other._gist()
        if "AssertionError" in (kind, other_kind) or not (words or other_words):
            return kind == other_kind
        return words == other_words  # releases rename their exceptions

    def _gist(self) -> tuple[str, list[str]]:
        if self.returncode is None or re.search(r"^Timeout \(", self.output, re.MULTILINE):
            return "hang", []  # the words are faulthandler's
        if self.returncode < 0:
            return "crash", []
        raised = re.findall(r"^[\w.]*?(\w*(?:Error|Exception))\b:?(.*)", self.output, re.MULTILINE)
        kind, message = raised[-1] if raised else (f"exit {self.returncode}", "")
        return kind, re.findall(r"[A-Za-z_]+", message)[:3]


def run_script(
    session: Session,
    script: str,
    variables: Mapping[str, str] | None = None,
    python: str | None = None,
) -> ScriptExit:
    """`python` is that of another environment."""
    return _run_once(session, script, tuple((variables or {}).items()), python)


@functools.lru_cache(maxsize=4)  # a backend may have tried the script that it hands in
def _run_once(
    session: Session, script: str, variables: tuple[tuple[str, str], ...], python: str | None
) -> ScriptExit:
    path = session.new_path(".py")
    path.write_text(script, encoding="utf-8")
    unwanted = ("SAFECAST_", *(["PYTHONPATH"] if python else []))
    environment = {n: v for n, v in os.environ.items() if not n.startswith(unwanted)}
    # `safecast enable` would start the guard all the same.
    environment.update(variables, SAFECAST_DISABLE="1")
    return ScriptExit(*session.run([python or sys.executable, str(path)], _SECONDS, environment))
