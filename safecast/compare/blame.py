"""Says whose fault a difference is, once it is known to matter, and what to run next."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from safecast.compare.align import Block, key_of
from safecast.compare.judging import NO_VALUES, Judging
from safecast.compare.referee import Finding
from safecast.compare.result import Difference, Result
from safecast.record.format import Call
from safecast.record.reader import Journal
from safecast.sandbox import describe_exit

Pair = tuple[Call, Call]
COARSE_PRODUCTS = 0.05
"""The error that products in bfloat16 or TF32 explain."""
_MOST_UNPAIRED_JUDGED = 32


def _step_key(call: Call) -> tuple[Any, ...]:
    """With the operands' types, since the layers of one step share the user's line."""
    return key_of(call), *(x.type for x in call.inputs)


class Blame:
    def __init__(self, journals: tuple[Journal, Journal], judging: Judging) -> None:
        self._journals, self._judging = journals, judging
        self._steps = Counter[Any]()

    def count(self, call: Call) -> None:
        self._steps[_step_key(call)] += 1

    @property
    def is_same_setup(self) -> bool:
        """Then the same Python makes the same calls."""
        a, b = (
            {k: (x.release, x.facts, x.settings) for k, x in each.environments.items()}
            for each in self._journals
        )
        return a == b

    def at(self, calls: Sequence[Call | None], size: float | None) -> Difference:
        call = next(filter(None, calls))
        numbers = tuple(each and each.number for each in calls)
        name, thread = call.program.name, self._journals[0].path.parent.name
        step = max(self._steps[_step_key(call)], 1)
        return Difference((numbers[0], numbers[1]), call.line.place, name, name, step, thread, size)

    def wrong(
        self,
        calls: Sequence[Call | None],
        positions: list[int],
        where: Difference,
        found: Sequence[Finding],
    ) -> Result:
        sides = [side for side, each in enumerate(found) if each.verdict.is_wrong]
        call, finding = calls[sides[0]], found[sides[0]]
        assert call is not None
        is_coarse = all((found[side].error or 0) <= COARSE_PRODUCTS for side in sides)
        if result := self.by_setting([call, call], where, "precision" if is_coarse else "anything"):
            return result
        rule, finding = self._judging.explain(sides[0], call, positions, finding)
        where.op, where.line = finding.op or where.op, finding.line or where.line
        side = "both" if len(sides) > 1 else "ab"[sides[0]]
        reason = f"in run {'ab'[sides[0]]}, {finding.verdict.detail}"
        return Result("wrong", reason, side, where, rule, commands=[self._cure(sides[0], rule)])

    def crash(self, side: int) -> Result:
        journal = self._journals[side]
        assert journal.unfinished and journal.recording.returncode
        _, name, line = journal.unfinished
        where = Difference((None, None), line.place, name, name, 1, journal.path.parent.name)
        is_both = (
            self._journals[1 - side].unfinished == journal.unfinished
            and self._journals[1 - side].recording.returncode
        )
        reason = f"run {'ab'[side]} {describe_exit(journal.recording.returncode)} in {name}"
        return Result(
            "wrong",
            reason,
            "both" if is_both else "ab"[side],
            where,
            commands=[self._cure(side, None)],
        )

    def other_program(self, pair: Pair, where: Difference) -> Result:
        reason = f"{pair[0].program.name} computes something else in each run"
        kind = "draws" if any(call.program.draws for call in pair) else "anything"
        return self.by_setting(pair, where, kind) or Result("program", reason, first=where)

    def unpaired(self, block: Block, size: float | None) -> Result:
        """For calls without partners that lead to other results."""
        for side, calls in enumerate(block):
            for call in calls[-_MOST_UNPAIRED_JUDGED:]:
                positions = [
                    n for n in range(len(call.outputs)) if n not in call.program.workspaces
                ]
                if (finding := self._judging.judge(side, call, positions)).verdict.is_wrong:
                    only, found = (
                        [(call, None), (None, call)][side],
                        [(finding, NO_VALUES), (NO_VALUES, finding)][side],
                    )
                    where = self.at(only, size)
                    where.errors = found[0].error, found[1].error
                    return self.wrong(only, positions, where, found)
        return self.other_calls(block, size)

    def other_calls(self, block: Block, size: float | None) -> Result:
        firsts = [calls[0] if calls else None for calls in block]
        names = [call.program.name if call else "nothing more" for call in firsts]
        reason = f"run a calls {names[0]} where run b calls {names[1]}"
        if names[0] == names[1]:
            reason = f"{names[0]} gives other types, or its line was edited"
        where, calls = self.at(firsts, size), [*block[0], *block[1]]
        kind = "draws" if any(call.program.draws for call in calls) else "anything"
        return self.by_setting(calls, where, kind) or Result("program", reason, first=where)

    def by_setting(self, calls: Sequence[Call], where: Difference, kind: str) -> Result | None:
        """If a setting differs that explains such a difference."""
        framework = calls[0].program.framework
        a, b = (journal.environments.get(framework) for journal in self._journals)
        if a is None or b is None:
            return None
        explains = {**a.explains, **b.explains}
        for wanted in (kind, "anything"):
            for name in (name for name, own in explains.items() if own == wanted):
                values = a.settings.get(name), b.settings.get(name)
                if values[0] != values[1] and name in a.settings and name in b.settings:
                    reason = f"{name} is {values[0]!r} in run a and {values[1]!r} in run b"
                    return Result("setting", reason, first=where, setting=name)
        return None

    def undecided(self, pair: Pair, where: Difference, why: str) -> Result:
        result = Result("undecided", f"this call cannot be judged: {why}", first=where)
        if why in (NO_VALUES.verdict.detail, "only digests were recorded"):
            for side, call in enumerate(pair):
                size = sum(8 * x.size for x in (*call.inputs, *call.outputs))
                cap = ["--cap", f"{-(-size // 2**30)}G"] if size > 2**30 else []
                words = [
                    "record",
                    "--from-call",
                    str(call.number),
                    *cap,
                    "--out",
                    f"{'ab'[side]}-{call.number}",
                ]
                result.commands.append(self._command(side, *words))
        return result

    def _cure(self, side: int, rule: str | None) -> str:
        return (
            self._command(side, "run")
            if rule
            else self._command(side, "diagnose", "--out", "found")
        )

    def _command(self, side: int, *words: str) -> str:
        return shlex.join(["safecast", *words, *self._journals[side].recording.command])
