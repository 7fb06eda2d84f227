"""Decides of one call whether its results are right, by ever dearer means, and finds a cure."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import time
from collections.abc import Iterator
from dataclasses import replace

import jax

from safecast._errors import Inconclusive
from safecast.frameworks.jax.run import comparison
from safecast.frameworks.jax.run.comparison import Arrays
from safecast.frameworks.jax.run.executors import Executor, Executors, Snapshot
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.sandboxed_judge import SandboxedJudge
from safecast.frameworks.jax.run.variants import BY_NAME, INTERPRETED
from safecast.guard.settings import Settings
from safecast.judge import RIGHT, Assessment, OutputKey, Verdict, undecided_in
from safecast.sandbox.session import OutOfTime
from safecast.self_check import limits
from safecast.self_check.budget import BUDGET
from safecast.self_check.check import SPOILED, ZERO_SIGN
from safecast.self_check.limits import Limits

_SANDBOX_SECONDS = 2.5
"""Once a program has spent this there without a conviction, only the budget lets it in again."""
_LEAST_DEADLINE, _SECONDS_FOR_AN_OP, _SECONDS_FOR_AN_ELEMENT = 20.0, 0.02, 2e-7


class CallJudge(contextlib.ExitStack):
    def __init__(
        self,
        settings: Settings,
        executors: Executors,
        current: Executor,
        snapshot: Snapshot,
        results: list[jax.Array],
    ) -> None:
        super().__init__()
        self._settings, self._executors = settings, executors
        self._current, self._backed = current, set[str]()
        self._snapshot, self._lowered = snapshot, executors.lowered
        self._results = results
        self._nudged_runs: dict[float, list[Array]] = {}
        self._open: list[int] = []
        """The results that the plain run has not borne out."""
        self._is_suspect = self._is_convicted_by_plain = False
        self.judges = (
            self._by_numpy, self._by_plain_run, self._by_masks, self._by_harm, self._in_sandbox,
        )  # fmt: skip
        self.results: dict[str, list[jax.Array] | None] = {}
        """Of the variant last tried, by its name. None if a callback's answer was made up."""
        self.callback(executors.callbacks.forget)

    def candidates(self) -> Iterator[str]:
        """The variants that change the results, cheapest first; but first those that the plain run
        backs, since a program may meet two faults."""
        unbacked = []
        for name in (variant.name for variant in self._executors.cures):
            with contextlib.suppress(Exception):
                if not self._agree(outputs := self._try(name), self._outputs):
                    if self._by_noise(outputs):
                        self._backed.add(name)
                        yield name
                    else:
                        unbacked.append(name)
        yield from unbacked
        if self._executors.can_interpret:
            yield INTERPRETED.name

    def is_right_as(self, name: str) -> bool:
        outputs, variant = self._try(name), BY_NAME[name]
        if self._is_spoiled_by(outputs):
            return False
        if self._is_convicted_by_plain:
            return name in self._backed
        return variant is INTERPRETED or self._sandbox.is_cured(
            self._fault, variant, self._snapshot.inputs, outputs, name in self._backed
        )

    def run_as(self, name: str) -> None:
        self._run(self._executors.get(BY_NAME[name]) if name else self._current)

    def is_fatal(self) -> bool:
        plain = self._executors.references[0]
        with contextlib.suppress(Inconclusive, OutOfTime):
            return self._sandbox.is_fatal(plain, self._snapshot.inputs)
        return False

    def _by_numpy(self) -> Verdict | None:
        if self._executors.callbacks.is_full:
            return Verdict("unchecked", "its callbacks return too much to be replayed")
        if not self._outputs:
            return Verdict("unchecked", "it has no results")
        if self._executors.is_small and self._executors.can_interpret:
            is_right = self._executors.numpy_runner.accepts(self._snapshot.inputs, self._outputs)
            self._is_suspect = is_right is False
            return RIGHT if is_right else None
        return None

    def _by_plain_run(self) -> Verdict | None:
        return None if self._is_suspect else self._by_noise(self._outputs)

    def _by_noise(self, outputs: Arrays) -> Verdict | None:
        """Against the plain run. None if rounding does not explain some result."""
        differing = comparison.differing(outputs, self._plain, self._lowered.roundings)
        outcomes = {n: self._noise_outcome(n, outputs[n]) for n in differing}
        self._open = [n for n in differing if outcomes[n] != "right"]
        if None in outcomes.values():
            return None
        return self._undecided("rounding moves {} too far") if self._open else RIGHT

    def _noise_outcome(self, position: int, got: Array) -> str | None:
        """With no more runs than it takes, and none if nothing before it has rounded."""
        rounding, runs = self._lowered.roundings[position], list[Array]()
        for size in comparison.nudges(rounding.dtype) if rounding.dtype else ():
            if size not in self._nudged_runs:
                is_whole = bool(runs) and self._has_room_for_noise(got, position)
                inputs = comparison.all_nudged(self._snapshot.inputs, size, is_whole)
                self._nudged_runs[size] = self._run(self._executors.reference, inputs)
            runs.append(self._nudged_runs[size][position])
            if outcome := comparison.noise_outcome(got, self._plain[position], runs, rounding):
                return outcome
        return None

    def _has_room_for_noise(self, got: Array, position: int) -> bool:
        """A gross difference is worth any memory."""
        inputs, _, results = self._lowered.sizes
        has_room = Limits(self._executors.is_thorough).spare_bytes > 2 * inputs + results
        return has_room or comparison.is_gross(got, self._plain[position])

    def _undecided(self, reason: str) -> Verdict:
        positions = self._open or range(len(self._outputs))
        keys = [OutputKey("result", n) for n in positions]
        return undecided_in(keys, len(self._outputs), reason)

    def repeats(self) -> bool:
        return all(self._agree(self._run(self._current), self._outputs) for _ in range(2))

    def _by_lost_numbers(self) -> Verdict | None:
        """NaN or inf where the plain run has a number, however its inputs are nudged."""
        for n in self._open:
            others = [self._plain[n], *(run[n] for run in self._nudged_runs.values())]
            if mismatch := comparison.lost_number(OutputKey("result", n), self._outputs[n], others):
                self._is_convicted_by_plain = True
                got, want = (x if x.imag else x.real for x in (mismatch.got, mismatch.want))
                detail = f"result {n} has {got} where {want:.7g} is right"
                return Verdict("wrong result", detail, (mismatch,))
        return None

    def _by_masks(self) -> Verdict | None:
        if self._lenient is self._plain or self._agree(self._lenient, self._plain):
            return None
        if self._agree(self._outputs, self._lenient):
            return Verdict("undecided", "it relies on NaN or inf times a false mask giving 0")
        return None

    def _by_harm(self) -> Verdict | None:
        """Finds the differences that a heal must leave alone."""
        if self._is_spoiled_by(right := self._witness()):
            return SPOILED
        if self._agree(self._outputs, right):
            return None
        if self._agree(*(comparison.unsigned(math.inf, each) for each in (self._outputs, right))):
            return ZERO_SIGN
        inputs = comparison.unsigned(0.0, self._snapshot.inputs)
        if all(map(operator.is_, inputs, self._snapshot.inputs)):
            return None
        is_equal = self._agree(self._run(self._current, inputs), self._witness(inputs))
        return ZERO_SIGN if is_equal else None

    def _witness(self, inputs: Arrays | None = None) -> list[Array]:
        """What disputes the results."""
        if self._is_suspect:
            return self._run(self._executors.get(INTERPRETED), inputs)
        return self._lenient if inputs is None else self._run(self._executors.lenient, inputs)

    def _is_spoiled_by(self, other: Arrays) -> bool:
        is_lost = comparison.loses_numbers(self._outputs, other)
        return is_lost and not comparison.has_nan(self._snapshot.inputs)

    @functools.cached_property
    def _lenient(self) -> list[Array]:
        return self._run(self._executors.lenient) if self._executors.has_masks else self._plain

    def _in_sandbox(self) -> Verdict:
        if self._executors.sandbox_seconds > max(_SANDBOX_SECONDS, BUDGET.credit):
            return self._undecided("a plain run keeps differing in {}")
        start, is_shared = time.monotonic(), self._agree(self._outputs, self._plain)
        try:
            verdict = self._fault.verdict
            if not verdict.is_wrong:
                return self._undecided("a plain run differs in {}, but the judge finds no fault")
            if is_shared and not self._sandbox.is_confirmed(self._current.variant, self._fault):
                return Verdict("undecided", "the judge alone disputes it")
        except (Inconclusive, OutOfTime) as doubt:
            if (lost := self._by_lost_numbers()) is not None:
                return lost
            verdict, reason = self._undecided("a plain run differs in {}"), str(doubt)
            return replace(verdict, detail=f"{verdict.detail} ({reason or 'out of time'})")
        finally:
            self._executors.sandbox_seconds += time.monotonic() - start
        self._executors.sandbox_seconds = 0
        place = "in a step of it, " if self._fault.seen_in == "piece" else ""
        return replace(verdict, detail=place + verdict.detail)

    @functools.cached_property
    def _outputs(self) -> list[Array]:
        return self._snapshot.outputs(self._results)

    @functools.cached_property
    def _plain(self) -> list[Array]:
        return self._run(self._executors.reference)

    @functools.cached_property
    def _sandbox(self) -> SandboxedJudge:
        return self.enter_context(SandboxedJudge(self._settings, self._lowered))

    @functools.cached_property
    def _fault(self) -> Assessment:
        lowered, inputs = self._lowered, self._snapshot.inputs
        seconds = _LEAST_DEADLINE + _SECONDS_FOR_AN_OP * len(lowered.ops)
        seconds += _SECONDS_FOR_AN_ELEMENT * lowered.elements
        if "while" in lowered.names and self._open and not self._executors.is_thorough:
            seconds = limits.SECONDS if all(map(self._rounds, self._open)) else seconds
        return self._sandbox.assess_within(seconds, self._current.variant, inputs, self._outputs)

    def _rounds(self, position: int) -> bool:
        """In a loop, chaos is then a likelier cause of a difference than a fault is."""
        return self._lowered.roundings[position].may_cancel

    def _agree(self, one: Arrays, other: Arrays) -> bool:
        return comparison.agree(one, other, self._lowered.roundings)

    def _run(self, executor: Executor, inputs: Arrays | None = None) -> list[Array]:
        with self._executors.callbacks.replaying():
            return self._snapshot.outputs(executor.repeat(self._snapshot, inputs))

    def _try(self, name: str) -> list[Array]:
        """The variant's outputs. Only the latest are kept, as they may be as large as a model."""
        callbacks = self._executors.callbacks
        if name not in self.results:
            with callbacks.replaying(asks_again=True):
                results = self._executors.get(BY_NAME[name]).repeat(self._snapshot)
            self._latest = self._snapshot.outputs(results)
            self.results = {name: results if callbacks.is_faithful else None}
        return self._latest
