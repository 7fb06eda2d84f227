"""One fault, and all that is learnt of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from safecast.diagnose.backend import Backend, Cause, Description, Draft, OpSummary
from safecast.diagnose.shrink import Pass, Shrinker
from safecast.judge import Assessment, Case, Opinion, Verdict

_OPINIONS = {
    "right": "gives the right result",
    "same": "gives the same wrong result",
    "other": "gives yet another result",
    "none": "cannot run it",
}


@dataclass(frozen=True)
class ReleaseHistory:
    """What the reproducer does on other releases."""

    distribution: str
    first_bad: str
    last_good: str | None
    """The release before that. None if there is none that can run the reproducer here."""
    newest: str | None
    newest_is_wrong: bool | None
    """None if it could not be tried."""


@dataclass(eq=False)
class Finding:
    """One fault. Filled in as the work goes on, so that it holds good whenever that stops."""

    backend: Backend[Any]
    case: Case[Any]
    """The smallest that fails so far."""
    failure: Verdict
    seen_in: str = "replay"
    """As in `Assessment`, or the part that the user's process has judged, such as "tracing"."""
    program: str = "a program"
    call: int = 1
    line: str | None = None
    opinions: dict[str, Opinion] = field(default_factory=dict)
    """What each further judge says of the smallest case."""
    description: Description | None = None
    known_as: str | None = None
    advice: str = ""
    draft: Draft | None = None
    is_proven: bool = False
    corpus: dict[str, bool] = field(default_factory=dict)
    """For each healthy program that was tried, whether the draft fires on it."""
    cost: float | None = None
    """The time of the `whole` call under the draft, over its time without."""
    reproduces: bool | None = None
    """Whether the reproducer shows the fault in a process of its own. None until it is run."""
    cause: Cause | None = None
    workaround: Cause | None = None
    """It was seen to cure the reproducer."""
    releases: ReleaseHistory | None = None
    original: Case[Any] = field(init=False)
    """The case before any shrinking."""
    whole: Case[Any] = field(init=False)
    """The call as it was recorded, of which `original` may be a piece."""

    def __post_init__(self) -> None:
        self.original = self.whole = self.case

    @classmethod
    def of(cls, backend: Backend[Any], assessment: Assessment) -> Finding | None:
        verdict = assessment.verdict
        return (
            cls(backend, assessment.case, verdict, assessment.seen_in) if verdict.is_wrong else None
        )

    def shrink(
        self, passes: Iterable[Pass], only_if: Callable[[Case[Any]], bool] = lambda _: True
    ) -> None:
        """Makes its case smaller for as long as that fails in the same way."""
        backend, test = self.backend, self.backend.test_of_edits(self.case, self.failure)

        def size(case: Case[Any]) -> int:
            return len(backend.outline(case.program))

        def fails_alike(case: Case[Any]) -> Verdict | None:
            if not (only_if(case) and (verdict := test(case)).resembles(self.failure)):
                return None
            if size(case) < size(self.case):
                backend.session.progress(f"  shrunk to {size(case)} ops")
            self.case, self.failure = case, verdict
            return verdict

        Shrinker(self.case, self.failure, fails_alike, size, backend.fingerprint).run(passes)

    @property
    def opinions_in_words(self) -> dict[str, str]:
        return {judge: _OPINIONS[opinion] for judge, opinion in self.opinions.items()}

    @property
    def replays(self) -> bool:
        return self.seen_in in ("replay", "piece")

    @property
    def outline(self) -> list[OpSummary]:
        return list(self.backend.outline(self.case.program))

    @property
    def ops(self) -> list[str]:
        return [op.name for op in self.outline]

    @property
    def lines(self) -> list[str]:
        """The user's lines behind the ops, last op first."""
        lines = [op.line for op in reversed(self.outline) if op.line]
        return list(dict.fromkeys(lines or filter(None, [self.line])))
