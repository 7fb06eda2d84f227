"""Says what the first program of a group is, and leaves its folder."""

from __future__ import annotations

import contextlib
import copy
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safecast.diagnose import investigate, report
from safecast.diagnose.backend import Backend
from safecast.diagnose.model import Case, Finding, Inconclusive
from safecast.diagnose.session import OutOfTime
from safecast.diagnose.shrink import Shrinker, shrink
from safecast.guard.decide import APPLIED, Decision, current_evidence, decide, load_table, weigh
from safecast.hunt.model import DISPUTED, HARM, MISS, NEW, OFF, Catch, Encounter
from safecast.sandbox import CallFailed

MEMORY = "memory"
FINDINGS_FOLDER = "findings"
_UNFINISHED = (OutOfTime, Inconclusive, CallFailed)
_SECONDS_TO_DESCRIBE = 60
_HARMS = {
    "wrong result": "gives a wrong result",
    "crash": "kills the process",
    "hang": "hangs",
    "error": "does not compile",
    MEMORY: "needs far more memory",
}


@dataclass(frozen=True)
class Quarry:
    finding: Finding
    """Under the guard."""
    bare: Backend[Any]
    rules: Sequence[str] = ()
    is_harm: bool = False
    """It is right unguarded, and `rules` are to blame."""


class _HarmShrinker(Shrinker):
    """Else it might end at a program that is wrong unguarded too."""

    def __init__(self, quarry: Quarry) -> None:
        super().__init__(quarry.finding)
        self._bare = quarry.bare

    def attempt(self, case: Case[Any]) -> bool:
        return self._bare.passes(case) and super().attempt(case)


def settle(quarry: Quarry, found: Encounter, home: Path) -> Catch:
    finding = quarry.finding
    verdict, rules = (HARM, list(quarry.rules)) if quarry.is_harm else (NEW, [])
    try:
        if quarry.is_harm and finding.failure.kind == "wrong result":
            verdict, rules = _bared_by_the_cure(finding) or (verdict, rules)
        if not quarry.is_harm:
            investigate.locate(finding)
            verdict, rules = _classify(finding, quarry.bare)
            if verdict == NEW and finding.backend.settings.ignore_table:
                rules = _in_the_table(finding)
    except Inconclusive as doubt:
        return Catch(found.key, DISPUTED, found.number, report.symptom(finding), str(doubt))
    except (OutOfTime, CallFailed):
        pass
    with contextlib.suppress(*_UNFINISHED):
        if verdict == HARM and finding.failure.kind != MEMORY:
            shrinker = _HarmShrinker(quarry)
            for each in (*finding.backend.shrink_passes, *finding.backend.data_passes):
                each(shrinker)
        elif verdict in (NEW, MISS):
            investigate.cure(finding, _cures_the_original, is_new=verdict == NEW)
    folder = "" if verdict == OFF else f"{FINDINGS_FOLDER}/{verdict}-{found.key}"
    symptom = report.symptom(finding) if verdict != HARM else _harm(finding, rules)
    if folder:
        _write(finding, symptom if verdict == HARM else None, home / folder)
    return Catch(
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
        return _bared_by_the_cure(finding) or (HARM, fired)
    # Without the guard it shrinks further, past whatever hid it from a rule.
    core = Finding(bare, finding.case, bare.test(finding.case) or finding.failure)
    shrink(core, bare.shrink_passes)
    for candidate in (copy.copy(finding), Finding(backend, core.case, core.failure)):
        if investigate.look_up(candidate, settings) and (name := candidate.known_as):
            due = weigh(table.rules[name], evidence)
            if due.state in APPLIED:
                return MISS if decisions[name].state in APPLIED else OFF, [name]
            if due.basis == "bounds":  # else its probes are right here, and it cures by chance
                return MISS, [name]
    return (MISS, fired) if fired else (NEW, [])


def _bared_by_the_cure(finding: Finding) -> tuple[str, list[str]] | None:
    """Unguarded, two faults may undo each other. Gives the other's rule, if that is off."""
    backend, settings = finding.backend, finding.backend.settings
    exact = [rule for rule in load_table(settings).of(backend.framework) if rule.tier == "exact"]
    for name in backend.matching(finding.case, exact) if exact else ():
        if backend.under(settings.with_arguments(force=name)).passes(finding.case):
            return OFF, [name]
    return None


def _in_the_table(finding: Finding) -> list[str]:
    """The rule that was ignored, if there is one. It has no part in the search or the diagnosis."""
    twin = copy.copy(finding)
    investigate.look_up(twin, replace(finding.backend.settings, ignore_table=False))
    return [twin.known_as] if twin.known_as else []


def _harm(finding: Finding, rules: Sequence[str]) -> str:
    return f"Under {', '.join(rules)}, a healthy program {_HARMS[finding.failure.kind]}."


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


def _cures_the_original(finding: Finding) -> bool:
    backend = finding.backend
    return backend.under(investigate.with_rules(backend.settings, [finding])).passes(
        finding.original
    )
