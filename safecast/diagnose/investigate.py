"""From one failing case, wherever it came from, to a proven rule."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from safecast._errors import Inconclusive
from safecast.diagnose import report
from safecast.diagnose.backend import Backend, Draft
from safecast.diagnose.finding import Finding
from safecast.diagnose.root_cause import appraise
from safecast.diagnose.shrink import FEW_OPS
from safecast.guard.activation import current_evidence, decide, load_table, state_by_evidence
from safecast.guard.settings import Settings
from safecast.judge import Case
from safecast.table import Rule

_MOST_PROOFS = 3

Proof = Callable[[Finding], "bool | None"]
"""Tries a finding's draft: True if it cures, False if not, and None if that stayed open."""


def locate(finding: Finding) -> None:
    """Shrinks it to the ops at fault. Raises Inconclusive if it then is no sure fault."""
    backend, kind = finding.backend, finding.failure.kind
    backend.session.progress(f"{finding.program}: {kind}; looking for the ops at fault")
    finding.shrink(backend.op_passes())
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
    finding.shrink(backend.data_passes())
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


def cures_the_original(finding: Finding) -> bool:
    """The proof for a case that has no script to run again."""
    return _under(finding, finding.draft).passes(finding.original)


def describe(finding: Finding) -> None:
    backend, case = finding.backend, finding.case
    finding.description = backend.describe(case, finding.failure, report.symptom(finding))
    if finding.failure.kind == "wrong result":
        finding.opinions = backend.second_opinions(case)


def look_up(finding: Finding, settings: Settings) -> bool:
    """Finds the rule of the table that cures the fault. It may be off, or out of its bounds."""
    backend, table = finding.backend, load_table(settings)
    evidence = current_evidence(table, backend.device).get(backend.framework)
    for case in (finding.case, finding.original):
        matched = backend.matching(case, table.of(backend.framework))
        decisions = {name: decide(table.rules[name], evidence, settings) for name in matched}
        # A rule for other releases may cure it by chance, so it comes last.
        due = {
            name: state_by_evidence(table.rules[name], evidence).state
            for name in matched
            if evidence
        }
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
    for drafts in finding.backend.drafts(small):
        finding.backend.session.progress(f"trying {drafts[0]}")
        drafts = list(itertools.dropwhile(lambda own: not _matches(finding, own, small), drafts))
        if not drafts or not (narrowest := _under(finding, drafts[0])).passes(small):
            continue
        probe, partial = narrowest.finished_probe(drafts[0], small), []
        for draft in (replace(draft, probe=probe) for draft in drafts):
            if (trial := _under(finding, draft)).passes(small):
                if trial.passes(finding.original):
                    yield draft
                else:
                    partial.append(draft)
        if len(partial) == len(drafts):
            yield from (draft for draft in partial if _reveals_another_fault(finding, draft))


def _reveals_another_fault(finding: Finding, draft: Draft) -> bool:
    """One program may hold several faults, so that no single rule makes it right."""
    trial, case = _under(finding, draft), finding.original
    if not _matches(finding, draft, case):
        return False
    with contextlib.suppress(Inconclusive):
        if (failure := trial.test(case)).is_wrong:
            trial.session.progress("the program still fails; looking for a second fault")
            second = Finding(trial, case, failure)
            second.shrink(trial.op_passes())
            return second.outline != finding.outline
    return False
