"""From one failing case, wherever it came from, to a proven rule."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from safecast.diagnose import report
from safecast.diagnose.backend import Backend
from safecast.diagnose.explain import appraise, explain
from safecast.diagnose.model import Case, Draft, Finding, Inconclusive
from safecast.diagnose.shrink import FEW_OPS, shrink
from safecast.guard.decide import current_evidence, decide, load_table, weigh
from safecast.guard.settings import Settings
from safecast.table import Rule

_MOST_PROOFS = 3

Proof = Callable[[Finding], "bool | None"]
"""Tries a finding's draft: True if it cures, False if not, and None if that stayed open."""


def investigate(backend: Backend[Any], case: Case[Any]) -> Finding | None:
    """For a case without a script. None if the compiler is right. Raises Inconclusive."""
    if finding := backend.replay(case):
        locate(finding)
        cure(finding, lambda own: _under(own, own.draft).passes(own.original))
        explain(finding)
    return finding


def locate(finding: Finding) -> None:
    """Shrinks it to the ops at fault. Raises Inconclusive if it then is no sure fault."""
    backend, kind = finding.backend, finding.failure.kind
    backend.session.progress(f"{finding.program}: {kind}; looking for the ops at fault")
    shrink(finding, backend.shrink_passes)
    if kind == "wrong result":
        finding.opinions = backend.second_opinions(finding.case)
        if backend.is_disputed(finding.opinions):
            raise Inconclusive(f"the judges disagree on {', '.join(finding.ops)}")
    elif kind == "hang" and len(finding.ops) > FEW_OPS:
        raise Inconclusive(
            "slow rather than stuck, as no small part of it hangs; raise --hang-after"
        )


def cure(finding: Finding, prove: Proof, *, is_new: bool = False) -> None:
    """Leaves it with `known_as`, with a `draft`, or with neither if no remedy works."""
    backend = finding.backend
    backend.session.progress("shrinking shapes and values")
    located = finding.case, finding.failure
    shrink(finding, backend.data_passes)
    if finding.opinions and backend.is_disputed(backend.second_opinions(finding.case)):
        finding.case, finding.failure = located  # made-up numbers have led to something else
    if not (is_new or backend.settings.ignore_table) and look_up(finding, backend.settings):
        return
    describe(finding)
    for finding.draft in itertools.islice(_working_drafts(finding), _MOST_PROOFS):  # noqa: B020
        backend.session.progress(f"proving {finding.draft}")
        if (verdict := prove(finding)) is not False:
            finding.is_proven = bool(verdict)
            guarded = _under(finding, finding.draft)
            appraise(finding, guarded, _drafted_rule(finding, guarded))
            return
        finding.draft = None


def describe(finding: Finding) -> None:
    backend, case = finding.backend, finding.case
    finding.description = backend.describe(case, finding.failure, report.symptom(finding))
    if finding.failure.kind == "wrong result":
        finding.opinions = backend.second_opinions(case)


def look_up(finding: Finding, settings: Settings) -> bool:
    """Finds the rule of the table that cures the fault. It may be off, or out of its bounds."""
    backend, table = finding.backend, load_table(settings)
    evidence = current_evidence(table).get(backend.framework)
    for case in (finding.case, finding.original):
        matched = backend.matching(case, table.of(backend.framework))
        decisions = {name: decide(table.rules[name], evidence, settings) for name in matched}
        # A rule for other releases may cure it by chance, so it comes last.
        due = {name: weigh(table.rules[name], evidence).state for name in matched if evidence}
        for name in sorted(matched, key=lambda name: (decisions[name].state, due.get(name, ""))):
            if backend.under(settings.for_rule_alone(name, table.rules)).passes(case):
                state, reason, _ = decisions[name]
                finding.known_as = name
                finding.advice = {
                    "active": "safecast.install() or safecast run cures it.",
                    "disabled": f"That rule is {reason}.",
                }.get(state, f"It is off ({reason}); SAFECAST_FORCE={name} turns it on.")
                return True
    return False


def with_rules(settings: Settings, findings: Sequence[Finding]) -> Settings:
    """With the findings' drafts added."""
    folder = findings[0].backend.session.new_path()
    folder.mkdir()
    for name, text in report.rule_files(findings).items():
        (folder / name).write_text(text, encoding="utf-8")
    drafted = [report.rule_id(finding) for finding in findings if finding.draft]
    # Forced, so that no warning of an unmeasured release is due to them.
    return settings.with_arguments(rules=folder, force=drafted)


def _under(finding: Finding, draft: Draft | None) -> Backend[Any]:
    trial = copy.copy(finding)
    trial.draft = draft
    return finding.backend.under(with_rules(finding.backend.settings, [trial]))


def _drafted_rule(finding: Finding, guarded: Backend[Any]) -> Rule:
    return load_table(guarded.settings).rules[report.rule_id(finding)]


def _matches(finding: Finding, draft: Draft, case: Case[Any]) -> bool:
    trial = _under(finding, draft)
    return bool(trial.matching(case, [_drafted_rule(finding, trial)]))


def _working_drafts(finding: Finding) -> Iterator[Draft]:
    """Rules that cure the shrunken case, and this fault in the one that it came from."""
    small = finding.case
    for ladder in finding.backend.drafts(small):
        finding.backend.session.progress(f"trying {ladder[0]}")
        ladder = list(itertools.dropwhile(lambda own: not _matches(finding, own, small), ladder))
        if not ladder or not (narrowest := _under(finding, ladder[0])).passes(small):
            continue
        probe, partial = narrowest.finished_probe(ladder[0], small), []
        for draft in (replace(draft, probe=probe) for draft in ladder):
            if (trial := _under(finding, draft)).passes(small):
                if trial.passes(finding.original):
                    yield draft
                else:
                    partial.append(draft)
        if len(partial) == len(ladder):
            yield from (draft for draft in partial if _bares_another_fault(finding, draft))


def _bares_another_fault(finding: Finding, draft: Draft) -> bool:
    """One program may hold several faults, so that no single rule makes it right."""
    trial, case = _under(finding, draft), finding.original
    if not _matches(finding, draft, case):
        return False
    with contextlib.suppress(Inconclusive):
        if failure := trial.test(case):
            trial.session.progress("the program still fails; looking for a second fault")
            second = Finding(trial, case, failure)
            shrink(second, trial.shrink_passes)
            return second.outline != finding.outline
    return False
