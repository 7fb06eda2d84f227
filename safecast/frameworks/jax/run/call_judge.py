"""Decides of one call whether its results are right, by ever dearer means, and finds a cure."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import replace

import jax

from safecast import _clock
from safecast._errors import Inconclusive
from safecast.frameworks.jax import private
from safecast.frameworks.jax.run import comparison
from safecast.frameworks.jax.run.comparison import Arrays
from safecast.frameworks.jax.run.executors import Executor, Executors, Snapshot
from safecast.frameworks.jax.run.judge import TooSlow
from safecast.frameworks.jax.run.lapack_check import LapackRun
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.plain_run import PlainRun
from safecast.frameworks.jax.run.sandboxed_judge import SandboxedJudge
from safecast.frameworks.jax.run.variants import BY_NAME, INTERPRETED, WIDE_LAPACK, Variant
from safecast.guard.settings import Settings
from safecast.judge import RIGHT, Assessment, Verdict
from safecast.sandbox.session import OutOfTime
from safecast.self_check import limits
from safecast.self_check.budget import BUDGET
from safecast.self_check.check import SPOILED, ZERO_SIGN, Uncheckable
from safecast.self_check.limits import Limits

_LEAST_NUMPY_SECONDS, _LOOP_SECONDS = 0.1, 0.25
_LAPACK_MULTIPLE = 10
"""What the check of its residuals may take, in calls."""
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
        seconds: float,
    ) -> None:
        """`seconds` are those of the call."""
        super().__init__()
        self._settings, self._executors = settings, executors
        self._current, self._backed = current, set[str]()
        self._snapshot, self._lowered = snapshot, executors.lowered
        self._results = results
        self._seconds, setting = (
            seconds,
            (snapshot.inputs, lambda: executors.lowered.roundings, executors.is_thorough),
        )
        self._in_numpy = PlainRun(self._run_in_numpy, *setting)
        self._compiled = PlainRun(self._run_plainly, *setting)
        self._is_suspect = self._is_doubted = self._is_convicted_by_plain = False
        """The judge's bounds reject it; NumPy differs grossly; it has lost a number."""
        self._is_odd = self._is_lapack_wrong = False
        """NumPy differs, or meets a form that it does not foresee; a residual is large."""
        self._acquittal: Verdict | None = None
        """By the compiled plain run, which stands unless the judge convicts."""
        self.judges = (
            self._by_bounds, self._by_residuals, self._by_numpy, self._by_plain_run,
            self._by_masks, self._by_harm, self._in_sandbox,
        )  # fmt: skip
        self.results: dict[str, list[jax.Array] | None] = {}
        """Of the variant last tried, by its name. None if a callback's answer was made up."""
        self.callback(executors.callbacks.forget)
        self.callback(self._let_go)

    def _let_go(self) -> None:
        """Of all but `results`, and not by way of the cycle collector: XLA does not take over a
        donated buffer while NumPy has a view of it."""
        for run in (self._in_numpy, self._compiled):
            vars(run).clear()
        for name in [name for name in vars(self) if name not in ("results", "_exit_callbacks")]:
            delattr(self, name)

    def candidates(self) -> Iterator[str]:
        """The variants that change the results, cheapest first; but first those that the plain run
        backs, since a program may meet two faults."""
        if self._is_lapack_wrong:
            yield WIDE_LAPACK.name
            return
        unbacked = []
        for name in (variant.name for variant in self._executors.cures):
            with contextlib.suppress(Exception):
                if not self._agree(outputs := self._try(name), self._outputs):
                    if self._compiled.judge(outputs) is not None:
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
        if self._executors.calls_lapack and self._run_lapack(variant).fault:
            return False
        if self._is_lapack_wrong:
            return True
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
        return self._lowered.device != "cpu"  # where no plain variant has ever been tried

    def _by_bounds(self) -> Verdict | None:
        if self._executors.callbacks.is_full:
            return Verdict("unchecked", "its callbacks return too much to be replayed")
        if not self._outputs:
            return Verdict("unchecked", "it has no results")
        if self._executors.is_small and self._executors.can_interpret:
            is_right = self._executors.numpy_runner.accepts(self._snapshot.inputs, self._outputs)
            self._is_suspect = is_right is False
            return RIGHT if is_right else None
        return None

    def _by_residuals(self) -> Verdict | None:
        if not self._executors.calls_lapack:
            return None
        run = self._run_lapack(self._current.variant)
        if not run.fault:
            return RIGHT if run.outputs and self._agree(self._outputs, run.outputs) else None
        if not self._run_lapack(WIDE_LAPACK).fault:
            if self._agree(right := self._try(WIDE_LAPACK.name), self._outputs):
                return None  # the results do not depend on what is wrong
            if self._is_spoiled_by(right):
                return SPOILED
        self._is_lapack_wrong = True
        return run.fault

    def _run_lapack(self, variant: Variant) -> LapackRun:
        executors, seconds = self._executors, _LOOP_SECONDS + _LAPACK_MULTIPLE * self._seconds
        seconds += 0 if "while" in self._lowered.names else executors.compile_seconds
        seconds = (
            seconds + limits.SECONDS if executors.is_thorough else min(seconds, limits.SECONDS)
        )
        return executors.run_lapack(variant, self._snapshot.inputs, seconds)

    def _by_numpy(self) -> Verdict | None:
        """It may acquit, but NumPy and XLA differ on too much that StableHLO leaves open."""
        executors = self._executors
        if self._is_suspect or executors.is_numpy_slow or not executors.can_interpret:
            return None
        try:
            verdict = self._in_numpy.judge(self._outputs)
            # The compiled plain run may leave fewer outputs open, but takes longer than they merit.
            is_enough = verdict is not None and verdict.decided > 0.5 and not executors.is_thorough
            if verdict == RIGHT or is_enough:
                return verdict
        except (Inconclusive, TooSlow, NotImplementedError) as reason:
            executors.is_numpy_slow = True
            self._is_odd = isinstance(reason, Inconclusive)
            return None
        self._is_odd = verdict is None
        pairs = ((self._outputs[n], self._in_numpy.outputs[n]) for n in self._in_numpy.open)
        self._is_doubted = verdict is None and any(itertools.starmap(comparison.is_gross, pairs))
        return None

    def _run_in_numpy(self, inputs: Arrays) -> list[Array]:
        """If that is likely to be quicker than to compile and run the plain variant."""
        executors, runner = self._executors, self._executors.numpy_runner
        seconds = _LEAST_NUMPY_SECONDS + executors.compile_seconds + 3 * self._seconds
        if runner.plain_seconds > seconds:
            raise TooSlow
        if "while" in self._lowered.names:  # one that is not soon done may take hours
            seconds = min(seconds, _LOOP_SECONDS + runner.plain_seconds + 3 * self._seconds)
        return runner.run_plainly(inputs, seconds, Limits(executors.is_thorough))

    def _run_plainly(self, inputs: Arrays) -> list[Array]:
        """XLA may abort on a form that its simplifier would have removed. So a child goes first,
        unless the program is a usual one for the CPU that nothing speaks against."""
        executors = self._executors
        if "reference" not in vars(executors):
            is_risky = self._is_odd or self._is_suspect or self._lowered.is_degenerate
            is_risky |= self._lowered.device != "cpu"
            start, is_fatal = _clock.now(), is_risky and self.is_fatal()
            executors.setup_seconds += _clock.now() - start
            if is_fatal:
                raise Uncheckable("its plain variant kills a process")
        reference = executors.reference
        if private.is_profiling() and not executors.request.callbacks:
            return self._run_unprofiled(reference, inputs)
        return self._run(reference, inputs)

    def _run_unprofiled(self, reference: Executor, inputs: Arrays) -> list[Array]:
        """JAX's profiler counts the ops of the whole process."""
        room = Limits(self._executors.is_thorough)
        room.need_bytes(2 * sum(x.nbytes for x in inputs))
        try:
            return self._sandbox.outputs(reference.variant, inputs, room.seconds_left)
        except (Inconclusive, OutOfTime):
            raise NotImplementedError("a profiler runs, and no child can run it plainly") from None

    def _by_plain_run(self) -> Verdict | None:
        if self._is_suspect:
            return None
        self._acquittal = self._compiled.judge(self._outputs)
        return None if self._is_doubted else self._acquittal

    def _undecided(self, reason: str) -> Verdict:
        return self._compiled.undecided(reason, len(self._outputs))

    def repeats(self) -> bool:
        return all(self._agree(self._run(self._current), self._outputs) for _ in range(2))

    def _by_masks(self) -> Verdict | None:
        if self._plain is self._lenient or self._agree(self._lenient, self._plain):
            return None
        if self._agree(self._outputs, self._lenient):
            return Verdict("undecided", "it relies on NaN or inf times a false mask giving 0")
        return None

    def _by_harm(self) -> Verdict | None:
        """Finds the differences that a heal must leave alone."""
        if self._is_spoiled_by(right := self._witness()):
            return self._acquittal or SPOILED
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
        if self._acquittal is not None:
            return self._in_numpy.outputs if inputs is None else self._run_in_numpy(inputs)
        return self._lenient if inputs is None else self._run(self._executors.lenient, inputs)

    def _is_spoiled_by(self, other: Arrays) -> bool:
        is_lost = comparison.loses_numbers(self._outputs, other)
        return is_lost and not comparison.has_nan(self._snapshot.inputs)

    @functools.cached_property
    def _lenient(self) -> list[Array]:
        return self._run(self._executors.lenient) if self._executors.has_masks else self._plain

    def _in_sandbox(self) -> Verdict:
        executors = self._executors
        if self._compiled.open and executors.is_small and executors.can_interpret:
            flip = executors.numpy_runner.flips(self._snapshot.inputs, self._outputs)
            self._is_convicted_by_plain = flip is not None
            if flip is not None:
                return flip
        verdict = self._ask_sandbox()
        return verdict if verdict.is_wrong else self._acquittal or verdict

    def _ask_sandbox(self) -> Verdict:
        if self._executors.sandbox_seconds > max(_SANDBOX_SECONDS, BUDGET.credit):
            return self._undecided("a plain run keeps differing in {}")
        if self._may_be_chaotic and self._compiled.is_chaotic(self._outputs):
            return self._undecided("rounding moves {} too far")
        start, is_shared = _clock.now(), self._agree(self._outputs, self._plain)
        try:
            verdict = self._fault.verdict
            if not verdict.is_wrong:
                return self._undecided("a plain run differs in {}, but the judge finds no fault")
            variant, can_heal = self._current.variant, self._executors.can_interpret
            if is_shared and not self._sandbox.is_confirmed(variant, self._fault, can_heal):
                return Verdict("undecided", "the judge alone disputes it")
        except (Inconclusive, OutOfTime) as doubt:
            if (lost := self._compiled.lost_number(self._outputs)) is not None:
                self._is_convicted_by_plain = True
                return lost
            verdict, reason = self._undecided("a plain run differs in {}"), str(doubt)
            return replace(verdict, detail=f"{verdict.detail} ({reason or 'out of time'})")
        finally:
            self._executors.sandbox_seconds += _clock.now() - start
        self._executors.sandbox_seconds = 0
        place = "in a step of it, " if self._fault.seen_in == "piece" else ""
        return replace(verdict, detail=place + verdict.detail)

    @functools.cached_property
    def _outputs(self) -> list[Array]:
        return self._snapshot.outputs(self._results)

    @property
    def _plain(self) -> list[Array]:
        return self._compiled.outputs

    @functools.cached_property
    def _sandbox(self) -> SandboxedJudge:
        return self.enter_context(SandboxedJudge(self._settings, self._lowered))

    @functools.cached_property
    def _fault(self) -> Assessment:
        lowered, inputs = self._lowered, self._snapshot.inputs
        seconds = _LEAST_DEADLINE + _SECONDS_FOR_AN_OP * len(lowered.ops)
        seconds += _SECONDS_FOR_AN_ELEMENT * lowered.elements
        seconds = limits.SECONDS if self._may_be_chaotic else seconds
        return self._sandbox.assess_within(seconds, self._current.variant, inputs, self._outputs)

    @property
    def _may_be_chaotic(self) -> bool:
        """In a loop that rounds, chaos is a likelier cause of a difference than a fault is. A
        thorough check looks into it all the same."""
        lowered, disputed = self._lowered, self._compiled.open
        if self._executors.is_thorough or "while" not in lowered.names or not disputed:
            return False
        return all(lowered.roundings[n].may_cancel for n in disputed)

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
