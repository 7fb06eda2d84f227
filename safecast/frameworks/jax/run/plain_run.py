"""Holds a call's results to a plain run of it, and to what nudged inputs do to that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from safecast.frameworks.jax.run import comparison
from safecast.frameworks.jax.run.comparison import Arrays
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.roundings import Rounding
from safecast.judge import RIGHT, OutputKey, Verdict, undecided_in
from safecast.self_check.limits import Limits


class PlainRun:
    def __init__(
        self,
        run: Callable[[Arrays], list[Array]],
        inputs: Arrays,
        roundings: Callable[[], Sequence[Rounding]],
        is_thorough: bool,
    ) -> None:
        self._run, self._inputs, self._roundings = run, inputs, roundings
        self._is_thorough = is_thorough
        self._nudged: dict[float, list[Array]] = {}
        self.open: list[int] = []
        """The results that it did not bear out, when it last judged."""

    @functools.cached_property
    def outputs(self) -> list[Array]:
        return self._run(self._inputs)

    def judge(self, outputs: Arrays) -> Verdict | None:
        """None if rounding does not explain some result."""
        differing = comparison.differing(outputs, self.outputs, self._roundings())
        outcomes = {n: self._outcome(n, outputs[n]) for n in differing}
        self.open = [n for n in differing if outcomes[n] != "right"]
        if None in outcomes.values():
            return None
        return self.undecided("rounding moves {} too far", len(outputs)) if self.open else RIGHT

    def is_chaotic(self, outputs: Arrays) -> bool:
        """True if a last place of each input, round numbers too, moves each open result grossly.
        NaN and inf that only `outputs` have are never put down to that."""
        moved = self._run([comparison.stepped(x) for x in self._inputs])
        return all(
            comparison.is_gross(moved[n], self.outputs[n])
            and not comparison.loses_numbers([self.outputs[n]], [outputs[n]])
            for n in self.open
        )

    def undecided(self, reason: str, total: int) -> Verdict:
        return undecided_in(
            [OutputKey("result", n) for n in self.open or range(total)], total, reason
        )

    def lost_number(self, outputs: Arrays) -> Verdict | None:
        """Convicts NaN or inf where this run has a number, however its inputs are nudged.

        Not in a result in which it overflows too: where that happens turns on the order of ops."""
        came_in = comparison.has_nan(self._inputs)
        for n in self.open:
            others = [self.outputs[n], *(run[n] for run in self._nudged.values())]
            if not (came_in or np.isfinite(others[0]).all()):
                continue
            if mismatch := comparison.lost_number(OutputKey("result", n), outputs[n], others):
                got, want = (x if x.imag else x.real for x in (mismatch.got, mismatch.want))
                detail = f"result {n} has {got} where {want:.7g} is right"
                return Verdict("wrong result", detail, (mismatch,))
        return None

    def _outcome(self, position: int, got: Array) -> str | None:
        """With no more runs than it takes, and none if nothing before it has rounded."""
        rounding, want, runs = (
            self._roundings()[position],
            self.outputs[position],
            list[Array](),
        )
        for size in comparison.nudges(rounding.dtype) if rounding.dtype else ():
            if size not in self._nudged:
                is_whole = bool(runs) and (self._has_room() or comparison.is_gross(got, want))
                self._nudged[size] = self._run(comparison.all_nudged(self._inputs, size, is_whole))
            runs.append(self._nudged[size][position])
            if outcome := comparison.noise_outcome(got, want, runs, rounding):
                return outcome
        return None

    def _has_room(self) -> bool:
        inputs, results = (sum(x.nbytes for x in each) for each in (self._inputs, self.outputs))
        return Limits(self._is_thorough).spare_bytes > 2 * inputs + results
