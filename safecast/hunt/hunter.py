"""One job's work: puts a program to the compiler, bare and guarded, and follows up a failure."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from safecast._errors import Inconclusive, first_line
from safecast.diagnose.backend import Backend
from safecast.diagnose.finding import Finding
from safecast.guard.activation import APPLIED, current_evidence, decide, load_table
from safecast.guard.settings import Settings
from safecast.hunt import grouping
from safecast.hunt.generator import GeneratedCase, has_portable_probes, hunting_adapters
from safecast.hunt.model import CAUGHT, CURED, RIGHT, UNJUDGED, CaseResult, FailureGroup, HuntPlan
from safecast.hunt.triage import PendingFailure, settle
from safecast.judge import Case, Verdict
from safecast.sandbox.session import OutOfTime, Session
from safecast.table import Rule

PATIENCE = 6
"""A program, and then its diagnosis, may each take this many times the generator's `hang_after`."""
_FAR_MORE, _NEGLIGIBLE_BYTES = 8, 2**18


class Hunter(contextlib.ExitStack):
    def __init__(self, plan: HuntPlan, folder: Path) -> None:
        super().__init__()
        self._plan, self._folder, self._table = plan, folder, load_table(plan.settings)
        framework, adapter = plan.framework, hunting_adapters()[plan.framework]
        self._backend_type, kind = adapter.backend_type(), adapter.generator_type()
        # Apart, since to change the guard empties the framework's caches, and since a fault may
        # have corrupted the memory of the process that met it.
        self._sessions = {
            name: self.enter_context(Session(1, kind.hang_after))
            for name in ("bare", "guarded", "lab")
        }
        if kind.cache_variable:
            os.environ.setdefault(kind.cache_variable, str(self._sessions["lab"].new_path()))
        rules, evidence = self._table.of(framework), current_evidence(self._table).get(framework)
        self._active = [r for r in rules if decide(r, evidence, plan.settings).state in APPLIED]
        probed = load_table(replace(plan.settings, ignore_table=False)).of(framework)
        probed = [rule for rule in probed if rule.id in plan.mutated or not plan.mutated]
        probed = list(filter(has_portable_probes, probed))
        self._generator = kind(self._sessions["bare"], probed)
        self.pending: PendingFailure | None = None
        """Of the last program, if that was caught and is not a known duplicate."""

    def examine(self, number: int, groups: Sequence[FailureGroup]) -> CaseResult:
        self._renew_time()
        self.pending, found = None, CaseResult(number, RIGHT)
        try:
            plan = self._plan
            generated = self._generator.draw(plan.source_of(number), plan.seed_of(number))
            found = replace(found, origin=generated.origin)
            return self._examine(found, generated, groups)
        except Inconclusive as reason:
            return replace(found, verdict=UNJUDGED, detail=first_line(reason))
        except OutOfTime:
            return replace(found, verdict=UNJUDGED, detail="it took too long")

    def diagnose(self, found: CaseResult) -> FailureGroup:
        """For the last program."""
        assert self.pending
        self._renew_time()
        return settle(self.pending, found, self._folder)

    def _renew_time(self) -> None:
        for session in self._sessions.values():
            session.allow(PATIENCE * session.hang_after)

    def _examine(
        self, found: CaseResult, generated: GeneratedCase, groups: Sequence[FailureGroup]
    ) -> CaseResult:
        def backend(session: str, settings: Settings) -> Backend[Any]:
            return self._backend_type(self._sessions[session], settings, generated.setup)

        case, settings = generated.case, self._plan.settings
        bare = backend("bare", replace(settings, disable_all=True))
        guarded, lab = backend("guarded", settings), backend("lab", settings)
        without = verdict = self._generator.test(bare, case)
        matched = bare.matching(case, self._active) if self._active else []
        if matched:
            found = replace(found, is_guarded=True)
            verdict = self._generator.test(guarded, case)
        if without.is_wrong and not verdict.is_wrong:
            curing = next(self._alone(lab, case, matched, passing=True), None)
            rules = [curing] if curing else matched
            return replace(found, verdict=CURED, detail=without.detail, rules=rules)
        if matched and not verdict.is_wrong and (waste := self._waste(bare, guarded, case)):
            rules = [n for n in matched if self._waste(bare, self._only(lab, n), case)] or matched
            self.pending = PendingFailure(Finding(lab, case, waste), bare, rules, is_harm=True)
            return replace(found, verdict=CAUGHT, key=grouping.key_of_harm(waste.kind, rules))
        if not verdict.is_wrong:
            return found
        found = replace(found, verdict=CAUGHT, detail=verdict.detail)
        if without.is_wrong and (key := self._duplicate(lab, case, verdict, groups)):
            return replace(found, key=key)
        if not (again := lab.test(case)).is_wrong:
            raise Inconclusive("it failed once, and not again in another process")
        finding = Finding(lab, case, again)
        if not without.is_wrong:
            rules = list(self._alone(lab, case, matched, passing=False)) or matched
            self.pending = PendingFailure(finding, bare, rules, is_harm=True)
            return replace(found, key=grouping.key_of_harm(again.kind, rules))
        self.pending = PendingFailure(finding, bare)
        if key := grouping.key_of_message(again):
            return replace(found, key=key)
        with contextlib.suppress(OutOfTime):
            finding.shrink(lab.op_passes())
        incidental = self._generator.incidental_ops
        return replace(found, key=grouping.key_of_ops(again, finding.outline, incidental))

    def _only(self, lab: Backend[Any], rule: str) -> Backend[Any]:
        return lab.under(lab.settings.for_rule_alone(rule, self._table.rules))

    def _alone(
        self, lab: Backend[Any], case: Case[Any], rules: list[str], passing: bool
    ) -> Iterator[str]:
        """The rules under which alone the case passes, or else fails, as it does under all."""
        for rule in rules:
            if len(rules) == 1 or self._only(lab, rule).passes(case) == passing:
                yield rule

    def _waste(self, bare: Backend[Any], guarded: Backend[Any], case: Case[Any]) -> Verdict | None:
        before, after = (self._generator.memory(side, case) for side in (bare, guarded))
        if before is None or after is None or after <= _FAR_MORE * before + _NEGLIGIBLE_BYTES:
            return None
        return Verdict("memory", f"it needs {after:,} bytes guarded, and {before:,} unguarded")

    def _duplicate(
        self, lab: Backend[Any], case: Case[Any], failure: Verdict, groups: Sequence[FailureGroup]
    ) -> str | None:
        """The group that has its message, or whose drafted rule cures it. That saves shrinking."""
        key = grouping.key_of_message(failure)
        if any(group.key == key for group in groups):
            return key
        drafted = {c.draft_id: c for c in groups if c.draft_id and c.kind == failure.kind}
        files = {name: self._folder / c.folder / "rule.toml" for name, c in drafted.items()}
        files = {name: path for name, path in files.items() if path.exists()}
        rules = [self._drafted_rule(name, path) for name, path in files.items()]
        for name in lab.matching(case, rules) if rules else ():
            if lab.under(lab.settings.with_arguments(rules=files[name], force=name)).passes(case):
                return drafted[name].key
        return None

    @staticmethod
    @functools.cache
    def _drafted_rule(name: str, path: Path) -> Rule:
        return load_table(Settings(rules=(str(path),), ignore_table=True)).rules[name]
