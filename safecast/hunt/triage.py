"""Says what the first program of a group is, and leaves its folder."""

from __future__ import annotations

import contextlib
import copy
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safecast._errors import Inconclusive
from safecast.diagnose import investigate, report
from safecast.diagnose.backend import Backend
from safecast.diagnose.finding import Finding
from safecast.guard.activation import (
    APPLIED,
    Decision,
    current_evidence,
    decide,
    load_table,
    state_by_evidence,
)
from safecast.hunt.model import DISPUTED, HARM, MISS, NEW, OFF, CaseResult, FailureGroup
from safecast.sandbox import CallFailed
from safecast.sandbox.session import OutOfTime

FINDINGS_FOLDER = "findings"
_UNFINISHED = (OutOfTime, Inconclusive)
_SECONDS_TO_DESCRIBE = 60


@dataclass(frozen=True)
class PendingFailure:
    finding: Finding
    """Under the guard."""
    bare: Backend[Any]
    rules: Sequence[str] = ()
    is_harm: bool = False
    """It is right unguarded, and `rules` are to blame."""


def settle(pending: PendingFailure, found: CaseResult, home: Path) -> FailureGroup:
    finding = pending.finding
    verdict, rules = (HARM, list(pending.rules)) if pending.is_harm else (NEW, [])
    try:
        if pending.is_harm and finding.failure.kind == "wrong result":
            verdict, rules = _revealed_by_the_cure(finding) or (verdict, rules)
        if not pending.is_harm:
            investigate.locate(finding)
            verdict, rules = _classify(finding, pending.bare)
            if verdict == NEW and finding.backend.settings.ignore_table:
                rules = _in_the_table(finding)
    except (OutOfTime, CallFailed):
        pass
    except Inconclusive as doubt:
        return FailureGroup(found.key, DISPUTED, found.number, report.symptom(finding), str(doubt))
    with contextlib.suppress(*_UNFINISHED):
        if verdict == HARM and finding.failure.kind != "memory":
            # Else it might end at a program that is wrong unguarded too.
            passes = (*finding.backend.op_passes(), *finding.backend.data_passes())
            finding.shrink(passes, only_if=pending.bare.passes)
        elif verdict in (NEW, MISS):
            investigate.cure(finding, investigate.cures_the_original, is_new=verdict == NEW)
    folder = "" if verdict == OFF else f"{FINDINGS_FOLDER}/{verdict}-{found.key}"
    symptom = report.symptom(finding)
    if verdict == HARM:
        symptom = (
            f"Under {', '.join(rules)}, a healthy program {report.VERBS[finding.failure.kind]}."
        )
    if folder:
        _write(finding, symptom if verdict == HARM else None, home / folder)
    return FailureGroup(
        found.key,
        verdict,
        found.number,
        symptom,
        finding.failure.detail,
        finding.failure.kind,
        finding.ops,
        rules,
        str(finding.draft or ""),
        report.rule_id(finding) if finding.draft else "",
        folder,
    )


def _classify(finding: Finding, bare: Backend[Any]) -> tuple[str, list[str]]:
    """For a shrunken case that fails under the guard, and the rules that have to do with it."""
    backend, settings = finding.backend, finding.backend.settings
    table = load_table(settings)
    if not (rules := table.of(backend.framework)):
        return NEW, []
    evidence = current_evidence(table)[backend.framework]
    decisions: dict[str, Decision] = {rule.id: decide(rule, evidence, settings) for rule in rules}
    active = [rule for rule in rules if decisions[rule.id].state in APPLIED]
    fired = backend.matching(finding.case, active)
    if fired and bare.passes(finding.case):
        return _revealed_by_the_cure(finding) or (HARM, fired)
    # Without the guard it shrinks further, past whatever hid it from a rule.
    unguarded = bare.test(finding.case)
    core = Finding(bare, finding.case, unguarded if unguarded.is_wrong else finding.failure)
    core.shrink(bare.op_passes())
    for candidate in (copy.copy(finding), Finding(backend, core.case, core.failure)):
        if investigate.look_up(candidate, settings) and (name := candidate.known_as):
            due = state_by_evidence(table.rules[name], evidence)
            if due.state in APPLIED:
                return MISS if decisions[name].state in APPLIED else OFF, [name]
            if due.basis == "bounds":  # else its probes are right here, and it cures by chance
                return MISS, [name]
    return (MISS, fired) if fired else (NEW, [])


def _revealed_by_the_cure(finding: Finding) -> tuple[str, list[str]] | None:
    """Unguarded, two faults may undo each other. Gives the other's rule, if that is off."""
    backend, settings = finding.backend, finding.backend.settings
    exact = [rule for rule in load_table(settings).of(backend.framework) if rule.tier == "exact"]
    for name in backend.matching(finding.case, exact) if exact else ():
        if backend.under(settings.with_arguments(force=name)).passes(finding.case):
            return OFF, [name]
    return None


def _in_the_table(finding: Finding) -> list[str]:
    """The rule that was ignored, if there is one. It has no part in the search or the diagnosis."""
    looked_up = copy.copy(finding)
    investigate.look_up(looked_up, replace(finding.backend.settings, ignore_table=False))
    return [looked_up.known_as] if looked_up.known_as else []


def _write(finding: Finding, harm: str | None, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # half of one, from a run that was killed
    folder.mkdir(parents=True)
    backend = finding.backend
    backend.session.allow(_SECONDS_TO_DESCRIBE)
    with contextlib.suppress(*_UNFINISHED):
        if harm:  # no fault of the compiler, so neither a rule nor a report for its makers
            script = backend.describe(finding.case, finding.failure, harm).reproducer
            advice = "To see it, run reproducer.py with `safecast run`."
            (folder / "reproducer.py").write_text(script, encoding="utf-8")
            text = f"# {harm}\n\n    {finding.failure.detail}\n\n{advice}\n"
            (folder / "report.md").write_text(text, encoding="utf-8")
            return
        if not finding.description:
            investigate.describe(finding)
    # The numbers are the generator's, and nobody's secret.
    report.write_folder([finding], folder, keep_data=True)
