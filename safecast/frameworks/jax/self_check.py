"""The self-check for JAX: how a program is compiled under it, and which way each call goes.

The judges are imported when they are first needed, or meanwhile by `Executors`.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jaxlib.mlir import ir

from safecast import _clock
from safecast._errors import Inconclusive, KnownFaultError, SafecastError, first_line
from safecast._signals import handlers_errors_pass
from safecast.adapter import Detach
from safecast.frameworks.jax import private, tap
from safecast.frameworks.jax.private import CompileOptions, Executable
from safecast.frameworks.jax.run import module_edits
from safecast.frameworks.jax.run.callbacks import is_in_callback
from safecast.frameworks.jax.run.executors import Executor, Executors, Snapshot, on_host
from safecast.frameworks.jax.run.fast_path import FAST_PATH, seconds_in_python
from safecast.frameworks.jax.run.literals import Array, is_constant
from safecast.frameworks.jax.run.lowered import Lowered
from safecast.frameworks.jax.run.non_finite import Lookout
from safecast.frameworks.jax.run.variants import BY_NAME, INTERPRETED, USUAL
from safecast.judge import Verdict
from safecast.sandbox.session import OutOfTime
from safecast.self_check import limits
from safecast.self_check.budget import BUDGET
from safecast.self_check.check import Judge, SelfCheck, Uncheckable, Variants

_PLAIN_MULTIPLE = 2
"""What a plain run takes, in calls."""
_SPINNING_SECONDS = 0.05
"""At most, the program loses so much after a check, while the threads of NumPy's BLAS spin."""
_LONG_SECONDS, _COLD_SECONDS = 1e-3, 200e-6
"""So long a call empties the CPU's caches, and the next one's way through Python costs more."""
_SLOW_CALLS, _MOST_RENEWALS = 8, 3
"""So many calls through Python in one even epoch show that C++ is not going to ask again."""


def check_programs(self_check: SelfCheck) -> Detach:
    compile = functools.partial(CheckedExecutable, self_check)
    untap = tap.attach(compile, self_check.count_unchecked, self_check.guard.devices)

    def detach() -> None:
        FAST_PATH.stop()
        untap()

    return detach


class CheckedExecutable:
    """Compiles when it is made."""

    def __init__(
        self,
        self_check: SelfCheck,
        request: private.CompileRequest,
        module: ir.Module,
        options: CompileOptions,
    ) -> None:
        lowered = Lowered(module, options, request.device)
        self._self_check, self._lock = self_check, threading.RLock()
        check = self._check = self_check.program(
            lowered.fingerprint(),
            lowered.name,
            lowered.line,
            len(lowered.ops),
            device=request.device,
        )
        self._executors = Executors(request, lowered, self_check)
        self._lookout = Lookout(is_on_host=request.device == "cpu")
        self._epoch, self._slow_calls, self._renewals, self._checks = -1, 0, 0, 0
        self._is_on_fast_path = False
        self._may_kill = bool(check.crashes_in("call"))
        if not check.variant and check.crashes_in("compile"):
            self._heal_if_fatal(None)
        with check.crash_marker("compile"):
            self._compile(module)
            self.executable = self._current.executable
            # JAX must hold something, which a program may save, or call after `uninstall`.
            self.is_hollow = not self._current.is_native and check.fault != "wrong result"
            if self.is_hollow:
                self.executable = USUAL.compile(request, lowered, module_edits.hollow_out)
            elif not self._current.is_native:
                self.executable = self._executors.usual(module).executable

    def for_fast_path(self) -> Executable | None:
        """Asked after a call, of that call's epoch."""
        check = self._check
        is_resting = check.is_over or (check.is_resting and not check.is_watched)
        if not (is_resting and self._current.is_native) or self._is_in_window:
            return None
        self._is_on_fast_path = True
        check.enter_fast_path()
        if not check.is_over:
            FAST_PATH.start()
        self._slow_calls += 1
        if self._slow_calls >= _SLOW_CALLS and self._renewals < _MOST_RENEWALS:
            self._renewals += FAST_PATH.renew(is_urgent=False)
        return self._current.executable

    def call(self, call: private.Invocation) -> list[jax.Array]:
        check = self._check
        if self._epoch != FAST_PATH.epoch:
            self._epoch, self._slow_calls = FAST_PATH.epoch, 0
        is_watched = check.is_watched and not check.is_over
        if is_brought_back := self._is_in_window and self._is_on_fast_path:
            FAST_PATH.pay_for(call)
        if (
            is_watched or is_brought_back
        ) and _LONG_SECONDS < self._lookout.call_seconds < math.inf:
            BUDGET.spend(_COLD_SECONDS)
        if not is_watched:
            return self._call(call)
        if self._lookout.sees_in_last():
            check.urge()
        checks, results = self._checks, self._call(call)
        start = _clock.now()
        is_alarming = self._lookout.sees_in(results) and checks == self._checks
        check.pay_for_look(_clock.now() - start + seconds_in_python(call))
        if is_alarming and not check.is_over:
            check.urge()
            if not (any(self._executors.lowered.donated) or self._executors.request.callbacks):
                return results if call.has_refs else self._call(call)
        return results

    def _call(self, call: private.Invocation) -> list[jax.Array]:
        check = self._check
        if _clock.now() < check.wake or self._waits_for_profiler:
            check.count_call()
            return self._current.call(call)
        if is_in_callback():
            self._self_check.count_unchecked(call.name, "it was called within a callback")
            return self._current.call(call)
        with self._lock, handlers_errors_pass():
            if check.is_over:
                return self._current.call(call)
            snapshot = self._snapshot_if_due(call)
            try:
                results = self._checked(snapshot) if snapshot else self._current.call(call)
            finally:
                if self._is_on_fast_path and not check.is_resting:  # C++ holds what was convicted
                    self._is_on_fast_path, self._renewals = False, 0
                    FAST_PATH.renew(is_urgent=True)
            # None of its callbacks may be under way when a check records them, and on the fast
            # path nothing could wait for that.
            if self._executors.request.callbacks and not self._executors.why_unchecked:
                _wait(results)
                if check.is_resting:
                    check.stop()
            if check.is_over:
                del self._executors
            return results

    @property
    def _is_in_window(self) -> bool:
        return self._epoch % 2 == 1 and not self._check.is_over

    @property
    def _waits_for_profiler(self) -> bool:
        """A sample would show in the profile, if only as a stall."""
        return bool(self._checks and self._check.can_wait and private.is_profiling())

    def _use(self, variant: str) -> None:
        self._current: Executor = self._executors.get(BY_NAME[variant])

    def _compile(self, module: ir.Module) -> None:
        def compiles(name: str) -> bool:
            with contextlib.suppress(Exception):
                return self._executors.get(BY_NAME[name]) is not None
            return False

        if self._check.variant in BY_NAME:
            self._use(self._check.variant)
            return
        try:
            self._current = self._executors.usual(module)
        except (SafecastError, Warning):
            raise
        except Exception as error:
            # If no variant compiles, the error may be the program's own.
            if name := next(filter(compiles, (v.name for v in self._executors.cures)), ""):
                verdict = Verdict("error", f"it does not compile ({first_line(error)})")
                self._check.heal(verdict, Variants([name], compiles, self._use))
            if not self._check.variant:
                raise

    def _heal_if_fatal(self, inputs: list[Array] | None) -> None:
        """For a program that an earlier process died in: turns to a way that a child survives."""
        from safecast.frameworks.jax.run.sandboxed_judge import SandboxedJudge

        executors = self._executors

        def names() -> Iterator[str]:
            yield from (variant.name for variant in executors.cures)
            if executors.can_interpret:
                yield INTERPRETED.name

        def survives(name: str) -> bool:
            return name == INTERPRETED.name or not judge.is_fatal(BY_NAME[name], inputs)

        with (
            contextlib.suppress(Inconclusive, OutOfTime),
            SandboxedJudge(self._self_check.settings, executors.lowered) as judge,
        ):
            if judge.is_fatal(USUAL, inputs):
                verdict = Verdict("crash", "it kills the process")
                self._check.heal(verdict, Variants(names(), survives, self._use))

    def _snapshot_if_due(self, call: private.Invocation) -> Snapshot | None:
        inputs, lowered = functools.cache(call.inputs), self._executors.lowered

        def is_blank(n: int) -> bool:
            """One that is still being computed stays in doubt, since a wait would show."""
            if reason or lowered.device != "cpu":
                return False
            return not inputs()[n].is_ready() or is_constant(on_host(inputs()[n]))

        # It may fail as the call itself is about to, as of a deleted input.
        with jax.transfer_guard("allow"), self._check.or_unchecked():
            reason = "it changes mutable arrays" if call.has_refs else self._executors.why_unchecked
            if self._check.is_due(len(lowered.donated), is_blank):
                if reason:
                    raise Uncheckable(reason)
                jax.block_until_ready(inputs())  # earlier work, which the budget need not pay for
                with self._check.charged():
                    self._executors.need_room_for_check()
                    return Snapshot(call, inputs(), lowered)
        return None

    def _checked(self, snapshot: Snapshot) -> list[jax.Array]:
        from safecast.frameworks.jax.run.call_judge import CallJudge

        check, executors = self._check, self._executors
        if self._may_kill and self._current.variant is USUAL:
            self._may_kill = False
            self._heal_if_fatal(snapshot.inputs)
        self._checks, start = self._checks + 1, _clock.now()
        with check.crash_marker("call"), executors.callbacks.recording():
            results = self._current.call(snapshot.call)
            has_failed = not _wait(results)
        seconds = _clock.now() - start
        self._lookout.call_seconds = min(seconds, self._lookout.call_seconds)
        executors.note_call(seconds)
        if has_failed:  # the program meets the error when it uses a result
            check.report(Verdict("unchecked", "the call failed"))
            return results
        needed = _PLAIN_MULTIPLE * seconds
        if not executors.is_thorough and needed > max(limits.SECONDS, BUDGET.credit):
            executors.callbacks.forget()
            check.report(Verdict("unchecked", f"a check would take about {needed:.0f} s"))
            check.expect_seconds(needed)
            return results
        before, start = self._current, _clock.now()
        with (
            jax.transfer_guard("allow"),
            jax.debug_nans(False),
            jax.debug_infs(False),
            CallJudge(
                self._self_check.settings, executors, before, snapshot, results, seconds
            ) as judge,
        ):
            cures = Variants(judge.candidates(), judge.is_right_as, self._use, judge.run_as)
            judges = [functools.partial(self._counting_setup, each) for each in judge.judges]
            check.judge(
                judges, cures, is_fatal=judge.is_fatal, repeats=judge.repeats, outputs=len(results)
            )
        check.charge(min(_clock.now() - start, _SPINNING_SECONDS))
        if self._current is before:
            return results
        if (healed := judge.results[self._current.variant.name]) is None:
            raise KnownFaultError(
                f"{check.program}, from the next call on. This call cannot be repeated, as it has "
                "given wrong values to a callback with effects."
            )
        return healed

    def _counting_setup(self, judge: Judge) -> Verdict | None:
        verdict, executors = judge(), self._executors
        self._check.count_setup(executors.setup_seconds)
        executors.setup_seconds = 0
        return verdict


def _wait(results: list[Any]) -> bool:
    """False if the call has failed."""
    try:
        jax.block_until_ready(results)
        if not results:
            jax.effects_barrier()
    except Exception:
        return False
    return True
