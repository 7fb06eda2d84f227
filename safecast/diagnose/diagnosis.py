"""Diagnoses a whole script: runs it, cures its first fault, and goes on under that rule."""

from __future__ import annotations

from dataclasses import replace

from safecast.diagnose import investigate
from safecast.diagnose.finding import Finding
from safecast.diagnose.launch import Launch
from safecast.diagnose.root_cause import explain
from safecast.diagnose.verify import Verification
from safecast.sandbox.session import Session

_MOST_FAULTS, _GRACE_SECONDS = 8, 15.0


class Diagnosis:
    def __init__(self, session: Session, launch: Launch, min_coverage: float) -> None:
        self._session, self._launch, self._min_coverage = session, launch, min_coverage
        self.verdict = "unfinished"
        """Or "healthy", "own bug", "known", "cured" or "no remedy"."""
        self.findings: list[Finding] = []
        self.last_run = Verification(session, launch)

    @property
    def has_rules(self) -> bool:
        return any(finding.draft for finding in self.findings)

    def run(self, with_releases: bool = False) -> None:
        with self._session.until_stopped():
            self.verdict = self._verdict()
            for finding in self.findings:
                explain(finding, with_releases)
        if self._session.stopped_by:
            with self._session.until_stopped():
                self._wrap_up()

    def _verdict(self) -> str:
        run = self._verify(self._launch)
        if not (run.findings or run.refusals or run.returncode != 0):
            if self._table_is_needed():
                return "known"
            return "unfinished" if run.coverage.share < self._min_coverage else "healthy"
        while run.findings:
            self.findings.append(finding := run.findings[0])
            if not finding.replays or len(self.findings) > _MOST_FAULTS:
                return "no remedy"
            investigate.cure(finding, self._prove)
            if not finding.draft:
                return "known" if finding.known_as else "no remedy"
            run = self.last_run
        if run.refusals:
            return "known"
        if run.returncode is None or run.is_failure_unexplained:
            return "unfinished"
        return "own bug" if run.returncode else "cured"

    def _verify(self, launch: Launch) -> Verification:
        self._session.progress("running the program")
        run = self.last_run = Verification(self._session, launch)
        run.run(share=1 / 3, first_only=True)
        if not run.findings and (calls := set(run.calls_to_record) - set(self._launch.calls)):
            self._launch = replace(self._launch, calls=[*self._launch.calls, *calls])
            return self._verify(replace(launch, calls=self._launch.calls))
        return run

    def _prove(self, finding: Finding) -> bool | None:
        settings = investigate.with_rules(self._launch.settings, self.findings)
        rerun = self._verify(replace(self._launch, settings=settings))
        if any(_is_same(new, finding) for new in rerun.findings):
            return False
        return True if rerun.findings or rerun.returncode is not None else None

    def _table_is_needed(self) -> bool:
        """For a program that is right under the guard: is it wrong without the shipped rules?"""
        settings, healthy = self._launch.settings, self.last_run
        if settings.ignore_table or settings.disable_all:
            return False
        self._session.progress("no fault under the guard; once more without the shipped rules")
        run = self._verify(replace(self._launch, settings=replace(settings, ignore_table=True)))
        self.last_run, self.findings = healthy, run.findings
        for finding in self.findings:
            if finding.replays:  # else it would pass under any rule
                investigate.look_up(finding, settings)
        return bool(self.findings)

    def _wrap_up(self) -> None:
        """Takes a few seconds more to turn the smallest failing program so far into documents."""
        self.findings = self.findings or self.last_run.findings[:1]
        for finding in self.findings:
            if finding.description is None and finding.replays:
                self._session.progress("stopping; saving what was found")
                self._session.allow(_GRACE_SECONDS)
                investigate.describe(finding)
                finding.shrink(finding.backend.data_passes()[:1])
                investigate.describe(finding)


def _is_same(new: Finding, old: Finding) -> bool:
    is_same_place = (new.program, new.lines[:1]) == (old.program, old.lines[:1])
    return is_same_place and new.outline == old.outline
