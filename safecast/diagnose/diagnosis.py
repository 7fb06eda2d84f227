"""The steps from a failing script to a proven rule."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from pathlib import Path

from safecast._errors import SafecastError
from safecast._guard import decide, load_table
from safecast.diagnose import documents
from safecast.diagnose.bench import Budget
from safecast.diagnose.exhibit import Exhibit
from safecast.diagnose.launch import Launch
from safecast.diagnose.rule_file import Draft, host_facts, rule_file
from safecast.diagnose.session import Session
from safecast.diagnose.shrink_data import make_up_values, shrink_data
from safecast.diagnose.trials import Trials
from safecast.diagnose.verification import Finding, Verification

RULE_FILE = "rule.toml"
_MOST_FAULTS, _MOST_PROOFS, _GRACE_SECONDS = 8, 3, 15.0
_PROVEN = "With it, a rerun of the program that it was written for no longer showed the fault."


@dataclass
class Investigation:
    """Of one fault, as far as it has got."""

    finding: Finding
    exhibit: Exhibit | None = None
    draft: Draft | None = None
    is_proven: bool = False
    known_as: str | None = None
    advice: str = ""


@dataclass
class Diagnosis:
    verdict: str = "unfinished"
    """Or "healthy", "own bug", "known", "cured" or "no remedy"."""
    faults: list[Investigation] = field(default_factory=list)
    last_run: Verification = field(default_factory=Verification)

    @property
    def drafts(self) -> list[Draft]:
        return [fault.draft for fault in self.faults if fault.draft]


def prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".writable").touch()
        (folder / ".writable").unlink()
    except OSError as error:
        raise SafecastError(f"{folder}: {error.strerror}") from None
    for pattern in (RULE_FILE, "report*.md", "reproducer*.py"):
        for path in folder.glob(pattern):
            raise SafecastError(f"{path} exists; name another folder with --out")


def write_folder(diagnosis: Diagnosis, folder: Path, keep_data: bool) -> list[Path]:
    files = {RULE_FILE: rule_file(diagnosis.drafts)} if diagnosis.drafts else {}
    for number, fault in enumerate(diagnosis.faults, start=1):
        if exhibit := fault.exhibit:
            suffix = f"-{number}" if number > 1 else ""
            with_values = keep_data or not exhibit.is_private
            if with_values:
                files[f"reproducer{suffix}.py"] = documents.reproducer(exhibit)
            files[f"report{suffix}.md"] = documents.report(
                exhibit, fault.draft.cure if fault.draft else None, with_values
            )
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return [folder / name for name in files]


class Doctor:
    def __init__(self, session: Session, launch: Launch) -> None:
        self._session, self._launch, self._progress = session, launch, session.progress
        self._trials = Trials(session.scratch, session.progress)
        self.diagnosis = Diagnosis()

    def diagnose(self) -> None:
        with self._session.until_stopped():
            self.diagnosis.verdict = self._verdict()
        if self._session.stopped_by:
            with self._session.until_stopped():
                self._wrap_up()

    def _verdict(self) -> str:
        run = self._run(self._launch)
        if not (run.findings or run.refusals or _returncode(run) != 0):
            if run.unjudged and not run.calls_judged:
                return "unfinished"
            return "known" if self._table_is_needed() else "healthy"
        while run.findings:
            fault = Investigation(run.findings[0])
            self.diagnosis.faults.append(fault)
            if not fault.finding.replays or len(self.diagnosis.faults) > _MOST_FAULTS:
                return "no remedy"
            self._progress("shrinking shapes and values")
            shrink_data(fault.finding.shrinker)
            if not self._launch.settings.ignore_table and self._look_up(fault):
                return "known"
            fault.exhibit = Exhibit.of(fault.finding.shrinker.bench, fault.finding.fault)
            if (rerun := self._cure(fault, fault.exhibit)) is None:
                return "no remedy"
            run = rerun
        if run.refusals:
            return "known"
        if _returncode(run) is None or run.is_failure_unexplained:
            return "unfinished"
        return "own bug" if _returncode(run) else "cured"

    def _run(self, launch: Launch) -> Verification:
        self._progress("running the program")
        run = self.diagnosis.last_run = self._session.verify(launch, share=1 / 3, first_only=True)
        if not run.findings and (calls := set(run.calls_to_record) - set(self._launch.calls)):
            self._launch = replace(self._launch, calls=[*self._launch.calls, *calls])
            return self._run(replace(launch, calls=self._launch.calls))
        return run

    def _table_is_needed(self) -> bool:
        """For a program that is right under the guard: is it wrong without the shipped rules?"""
        settings, healthy = self._launch.settings, self.diagnosis.last_run
        if settings.ignore_table or settings.disable_all:
            return False
        self._progress("no fault under the guard; once more without the shipped rules")
        run = self._run(replace(self._launch, settings=replace(settings, ignore_table=True)))
        self.diagnosis.last_run = healthy
        self.diagnosis.faults = [Investigation(finding) for finding in run.findings]
        return any(map(self._look_up, self.diagnosis.faults)) or bool(run.findings)

    def _look_up(self, fault: Investigation) -> bool:
        """Finds the rule of the table that cures the fault. It may be off, or out of its bounds."""
        finding, settings = fault.finding, self._launch.settings
        rules = {r.id: r for r in load_table(settings).rules.values() if r.framework == "jax"}
        bench = finding.shrinker.bench
        for failing in (finding.fault, finding.found):
            matched = bench.call("matching", failing.case.program.text(), list(rules.values()))
            states = {name: decide(rules[name], host_facts(), settings) for name in matched}
            for name in sorted(matched, key=lambda name: states[name][0]):
                only = replace(
                    settings,
                    disable_all=False,
                    mode="fix",
                    force=frozenset({name}),
                    disable=frozenset(rules) - {name},
                )
                if replace(bench, settings=only).passes(failing.case):
                    state, reason = states[name]
                    fault.known_as = name
                    fault.advice = {
                        "active": "safecast.install() or safecast run cures it.",
                        "inactive": f"It is off ({reason}); SAFECAST_FORCE={name} turns it on.",
                    }.get(state, f"That rule is {reason}.")
                    return True
        return False

    def _cure(self, fault: Investigation, exhibit: Exhibit) -> Verification | None:
        """The run of the user's program that proves a rule."""
        for draft in itertools.islice(self._trials.drafts(fault.finding, exhibit), _MOST_PROOFS):
            fault.draft = draft
            self._progress(f"proving {draft.cure}")
            settings = self._launch.settings.with_arguments(
                rules=self._trials.write(self.diagnosis.drafts)
            )
            rerun = self._run(replace(self._launch, settings=settings))
            if not any(_is_same(finding, fault.finding) for finding in rerun.findings):
                fault.is_proven = bool(rerun.findings) or _returncode(rerun) is not None
                fault.draft = replace(draft, note=_PROVEN) if fault.is_proven else draft
                return rerun
            fault.draft = None
        return None

    def _wrap_up(self) -> None:
        """Takes a few seconds more to turn the smallest failing program so far into documents."""
        faults = self.diagnosis.faults
        if not faults:
            self.diagnosis.last_run = self._session.latest
            faults.extend(map(Investigation, self._session.latest.findings[:1]))
        for fault in faults:
            if fault.exhibit is None and fault.finding.replays:
                self._progress("stopping; saving what was found")
                self._session.lab.budget = Budget(_GRACE_SECONDS)
                shrinker = fault.finding.shrinker
                fault.exhibit = Exhibit.of(shrinker.bench, shrinker.best)
                make_up_values(shrinker)
                fault.exhibit = Exhibit.of(shrinker.bench, shrinker.best)


def _returncode(run: Verification) -> int | None:
    return run.ending.returncode if run.ending else None


def _is_same(new: Finding, old: Finding) -> bool:
    is_same_place = (new.program, new.lines[:1]) == (old.program, old.lines[:1])
    return is_same_place and new.fault.outline == old.fault.outline
