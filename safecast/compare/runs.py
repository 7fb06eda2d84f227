"""Compares two recordings, thread by thread."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from safecast._errors import SafecastError
from safecast.compare.judging import Judging
from safecast.compare.result import EXIT_CODES, Result
from safecast.compare.thread import ThreadComparison
from safecast.record.reader import Recording
from safecast.sandbox import CallFailed, Raised, Sandbox

_SECONDS, _SECONDS_A_BYTE = 900.0, 1e-6


def compare(a: Path, b: Path) -> Result:
    """In a child with caps on time and memory. Raises SafecastError for a bad recording."""
    journals = [x.path for folder in (a, b) for x in Recording(folder).journals.values()]
    seconds = _SECONDS + _SECONDS_A_BYTE * sum(path.stat().st_size for path in journals)
    with Sandbox({"SAFECAST_UNGUARDED": "1"}) as sandbox:
        try:
            result: Result = sandbox.call(_compare, a, b, timeout=seconds)
        except CallFailed as failure:
            if isinstance(failure, Raised) and failure.is_refusal:
                raise SafecastError(failure.message) from None
            return Result("undecided", f"the comparison failed: {failure}")
    return result


def _compare(*folders: Path) -> Result:
    a, b = recordings = Recording(folders[0]), Recording(folders[1])
    judging, names = Judging(recordings), [name for name in a.journals if name in b.journals]
    results = [ThreadComparison((a.journals[n], b.journals[n]), judging).result() for n in names]
    results = [x for x in results if x.verdict != "same" or x.counts["compared"]]
    if strays := sorted(a.journals.keys() ^ b.journals.keys()):
        verdict = "program" if names and a.returncode == b.returncode == 0 else "undecided"
        results.append(Result(verdict, f"only one run has calls in the thread {strays[0]}"))
    if not results:
        results = [Result("undecided", "neither run has a call of JAX or PyTorch on the CPU")]
    result = min(results, key=lambda each: list(EXIT_CODES).index(each.verdict))
    notes = [
        f"not recorded in run {side}: {skipped}"
        for side, recording in zip("ab", recordings, strict=True)
        for journal in recording.journals.values()
        for skipped in journal.skipped
    ]
    if notes and not EXIT_CODES[result.verdict]:
        reason = f"some calls were not recorded; in the others, {result.reason}"
        result = replace(result, verdict="undecided", reason=reason)
    notes += [
        f"run {side} did not end well"
        for side, x in zip("ab", recordings, strict=True)
        if x.returncode != 0
    ]
    counts = {name: sum(x.counts.get(name, 0) for x in results) for name in results[0].counts}
    releases, settings = ([_flat(x, part) for x in recordings] for part in ("release", "settings"))
    differing = {k: v for k, v in _side_by_side(settings).items() if v[0] != v[1]}
    return replace(
        result, counts=counts, releases=_side_by_side(releases), settings=differing, notes=notes
    )


def _flat(recording: Recording, part: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for journal in reversed(recording.journals.values()):
        for name, each in journal.environments.items():
            found |= {name: each.release} if part == "release" else {**each.host, **each.settings}
    return found


def _side_by_side(sides: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [side.get(name) for side in sides] for name in sides[0] | sides[1]}
