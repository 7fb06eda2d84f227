"""Tries draft rules on a fault, to find those that are worth a rerun of the user's program."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from safecast import table
from safecast.diagnose import cures
from safecast.diagnose.bench import Bench, Fault, Inconclusive
from safecast.diagnose.exhibit import Exhibit
from safecast.diagnose.rule_file import Draft, rule_file
from safecast.diagnose.shrink_ops import Shrinker, shrink_ops
from safecast.diagnose.verification import Finding
from safecast.frameworks import vocabularies


class Trials:
    def __init__(self, scratch: Path, progress: Callable[[str], None]) -> None:
        self._scratch, self._progress = scratch, progress
        self._numbers = itertools.count()

    def write(self, drafts: Sequence[Draft]) -> Path:
        path = self._scratch / f"trial-{next(self._numbers)}.toml"
        path.write_text(rule_file(drafts), encoding="utf-8")
        return path

    def drafts(self, finding: Finding, exhibit: Exhibit) -> Iterator[Draft]:
        """Rules that cure the shrunken program, and this fault in the one that it came from."""
        bench, small = finding.shrinker.bench, exhibit.fault.case
        for cure in cures.candidates(bench, small.program):
            self._progress(f"trying {cure}")
            ladder = [cures.patterns(small.program, cure, b) for b in cures.BREADTHS]
            narrowest = self._under(bench, Draft(exhibit, cure, ladder[0]))
            if not narrowest.passes(small):
                continue
            outputs = narrowest.run(small)
            matches = [match for n, match in enumerate(ladder) if match not in ladder[:n]]
            partial = []
            for draft in (Draft(exhibit, cure, match, outputs) for match in matches):
                if (trial := self._under(bench, draft)).passes(small):
                    if trial.passes(finding.found.case):
                        yield draft
                    else:
                        partial.append(draft)
            if len(partial) == len(matches):
                partial = [draft for draft in partial if self._matches(bench, draft, finding.found)]
                yield from (draft for draft in partial if self._bares_another_fault(draft, finding))

    def _under(self, bench: Bench, draft: Draft) -> Bench:
        return replace(bench, settings=bench.settings.with_arguments(rules=self.write([draft])))

    def _matches(self, bench: Bench, draft: Draft, fault: Fault) -> bool:
        rules = table.read_file(self.write([draft]), vocabularies())
        return bool(bench.call("matching", fault.case.program.text(), rules))

    def _bares_another_fault(self, draft: Draft, finding: Finding) -> bool:
        """One program may hold several faults, so that no single rule makes it right."""
        trial, case = self._under(finding.shrinker.bench, draft), finding.found.case
        with contextlib.suppress(Inconclusive):
            if failure := trial.test(case):
                self._progress("the program still fails; looking for a second fault")
                shrinker = Shrinker(trial, Fault(case, failure), self._progress)
                shrink_ops(shrinker)
                return shrinker.best.outline != finding.fault.outline
        return False
