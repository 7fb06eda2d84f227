"""One job's work: puts a program to the compiler, bare and guarded, and follows up a failure."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from safecast.diagnose.backend import Backend
from safecast.diagnose.model import Case, Failure, Finding, Inconclusive
from safecast.diagnose.session import OutOfTime, Session
from safecast.diagnose.shrink import shrink
from safecast.frameworks import all_frameworks
from safecast.guard.decide import APPLIED, current_evidence, decide, load_table
from safecast.guard.settings import Settings
from safecast.hunt import kinship
from safecast.hunt.generator import Generator, Specimen
from safecast.hunt.model import CAUGHT, CURED, RIGHT, UNJUDGED, Catch, Encounter, HuntPlan
from safecast.hunt.verdicts import MEMORY, Quarry, settle
from safecast.sandbox import CallFailed
from safecast.table import Rule

PATIENCE = 6
"""A program, and then its diagnosis, may each take this many times the generator's `hang_after`."""
_FAR_MORE, _NEGLIGIBLE_BYTES = 8, 2**18


def generator_type(framework: str) -> type[Generator[Any]]:
    found: type[Generator[Any]] = all_frameworks()[framework].part("hunt").GENERATOR
    return found


class Hunter(contextlib.ExitStack):
    def __init__(self, plan: HuntPlan, folder: Path) -> None:
        super().__init__()
        self._plan, self._folder, self._table = plan, folder, load_table(plan.settings)
        framework, kind = plan.framework, generator_type(plan.framework)
        self._backend_type = all_frameworks()[framework].part("diagnose").BACKEND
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
        self._generator = kind(self._sessions["bare"], probed)
        self.quarry: Quarry | None = None
        """Of the last program, if that was caught and is not a known duplicate."""

    def examine(self, number: int, catches: Sequence[Catch]) -> Encounter:
        """`catches` are the groups so far."""
        self._renew_time()
        self.quarry, found = None, Encounter(number, RIGHT)
        try:
            plan = self._plan
            specimen = self._generator.draw(plan.source_of(number), plan.seed_of(number))
            found = replace(found, origin=specimen.origin)
            return self._examine(found, specimen, catches)
        except (Inconclusive, CallFailed) as reason:
            return replace(found, verdict=UNJUDGED, detail=str(reason).partition("\n")[0][:200])
        except OutOfTime:
            return replace(found, verdict=UNJUDGED, detail="it took too long")

    def diagnose(self, found: Encounter) -> Catch:
        """For the last program."""
        assert self.quarry
        self._renew_time()
        return settle(self.quarry, found, self._folder)

    def _renew_time(self) -> None:
        for session in self._sessions.values():
            session.allow(PATIENCE * session.hang_after)

    def _examine(
        self, found: Encounter, specimen: Specimen[Any], catches: Sequence[Catch]
    ) -> Encounter:
        def backend(session: str, settings: Settings) -> Backend[Any]:
            made: Backend[Any] = self._backend_type(
                self._sessions[session], settings, specimen.setup
            )
            return made

        case, settings = specimen.case, self._plan.settings
        bare = backend("bare", replace(settings, disable_all=True))
        guarded, lab = backend("guarded", settings), backend("lab", settings)
        without = failure = self._generator.test(bare, case)
        matched = bare.matching(case, self._active) if self._active else []
        if matched:
            found = replace(found, is_guarded=True)
            failure = self._generator.test(guarded, case)
        if without and not failure:
            curing = next(self._alone(lab, case, matched, passing=True), None)
            rules = [curing] if curing else matched
            return replace(found, verdict=CURED, detail=without.detail, rules=rules)
        if matched and not failure and (failure := self._waste(bare, guarded, case)):
            rules = [n for n in matched if self._waste(bare, self._only(lab, n), case)] or matched
            self.quarry = Quarry(Finding(lab, case, failure), bare, rules, is_harm=True)
            return replace(found, verdict=CAUGHT, key=kinship.key_of_harm(MEMORY, rules))
        if not failure:
            return found
        found = replace(found, verdict=CAUGHT, detail=failure.detail)
        if without and (key := self._duplicate(lab, case, failure, catches)):
            return replace(found, key=key)
        if not (again := lab.test(case)):
            raise Inconclusive("it failed once, and not again in another process")
        finding = Finding(lab, case, again)
        if not without:
            rules = list(self._alone(lab, case, matched, passing=False)) or matched
            self.quarry = Quarry(finding, bare, rules, is_harm=True)
            return replace(found, key=kinship.key_of_harm(again.kind, rules))
        self.quarry = Quarry(finding, bare)
        if key := kinship.key_of_message(again):
            return replace(found, key=key)
        with contextlib.suppress(OutOfTime):
            shrink(finding, lab.shrink_passes)
        incidental = self._generator.incidental_ops
        return replace(found, key=kinship.key_of_ops(again, finding.outline, incidental))

    def _only(self, lab: Backend[Any], rule: str) -> Backend[Any]:
        return lab.under(lab.settings.for_rule_alone(rule, self._table.rules))

    def _alone(
        self, lab: Backend[Any], case: Case[Any], rules: list[str], passing: bool
    ) -> Iterator[str]:
        """The rules under which alone the case passes, or else fails, as it does under all."""
        for rule in rules:
            if len(rules) == 1 or self._only(lab, rule).passes(case) == passing:
                yield rule

    def _waste(self, bare: Backend[Any], guarded: Backend[Any], case: Case[Any]) -> Failure | None:
        before, after = (self._generator.memory(side, case) for side in (bare, guarded))
        if before is None or after is None or after <= _FAR_MORE * before + _NEGLIGIBLE_BYTES:
            return None
        return Failure(MEMORY, f"it needs {after:,} bytes guarded, and {before:,} unguarded")

    def _duplicate(
        self, lab: Backend[Any], case: Case[Any], failure: Failure, catches: Sequence[Catch]
    ) -> str | None:
        """The group that has its message, or whose drafted rule cures it. That saves shrinking."""
        key = kinship.key_of_message(failure)
        if any(catch.key == key for catch in catches):
            return key
        drafted = {c.draft_id: c for c in catches if c.draft_id and c.kind == failure.kind}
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
