"""One compiled program under the self-check: how it is compiled, and which way each call goes."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any

import jax

from safecast._errors import KnownFaultError, SafecastError
from safecast.frameworks.jax import private
from safecast.frameworks.jax.self_check import forms, variants
from safecast.frameworks.jax.self_check.callbacks import is_in_callback
from safecast.frameworks.jax.self_check.comparison import is_blank
from safecast.frameworks.jax.self_check.runs import Executor, Executors, Snapshot, on_host
from safecast.frameworks.jax.self_check.source import Source
from safecast.frameworks.jax.self_check.variants import INTERPRETED, USUAL, Variant
from safecast.guard.self_check.watch import Checker

# The steps that may kill the process.
_COMPILE, _CALL, _CHECK = "compile", "call", "check"


class Watched:
    """Compiles when it is made. `executable` is the one for JAX to hold."""

    def __init__(
        self, checker: Checker, request: private.Compile, module: Any, options: Any
    ) -> None:
        source = Source(module, options)
        self._checker, self._lock = checker, threading.RLock()
        self._watch = checker.watch(source.fingerprint(), source.name, source.line, len(source.ops))
        self._executors = Executors(request, source)
        self._is_over = False
        self._may_kill = self._watch.died_in(_CALL)
        variant = variants.BY_NAME.get(self._watch.variant, USUAL)
        if variant is USUAL and self._watch.died_in(_COMPILE):
            variant = self._survivor(None)
        with self._watch.at_risk(_COMPILE):
            self._current = self._compile(variant, module)
            self.executable = self._current.executable
            if not self._current.is_native:
                self.executable = USUAL.compile(request, source, forms.hollow_out)

    def for_fast_path(self) -> Any:
        """The executable that JAX may call without us from now on, if there is one."""
        return self._current.executable if self._is_over and self._current.is_native else None

    def call(self, call: private.Invocation) -> list[Any]:
        if self._is_over:
            return self._current.call(call)
        if is_in_callback():
            self._checker.count_unchecked(call.name, "it was called within a callback")
            return self._current.call(call)
        with self._lock:
            if self._is_over:
                return self._current.call(call)
            results = self._sampled(call)
            if self._executors.request.callbacks:  # none may be under way when a check records them
                _wait(results)
            if self._watch.is_over:
                self._is_over = True
                del self._executors
            return results

    def _compile(self, variant: Variant, module: Any) -> Executor:
        if variant is not USUAL:
            return self._executors.get(variant)
        try:
            return self._executors.usual(module)
        except (SafecastError, Warning):
            raise
        except Exception as error:
            for variant in self._executors.cures:
                with contextlib.suppress(Exception):
                    self._executors.get(variant)
                    break
            else:
                raise
            problem = str(error).strip().partition("\n")[0][:200]
            if not self._watch.convict(f"it does not compile ({problem})", variant.name):
                raise
            return self._executors.get(variant)

    def _survivor(self, inputs: list[Any] | None) -> Variant:
        """For a program that an earlier process died in: the first way that a child survives."""
        from safecast.diagnose.model import Inconclusive
        from safecast.frameworks.jax.self_check.court import Hearing

        executors = self._executors
        with (
            contextlib.suppress(Inconclusive),
            Hearing.of(self._checker.settings, executors.source) as hearing,
        ):
            if hearing.is_fatal(USUAL, inputs):
                safe = (
                    variant for variant in executors.cures if not hearing.is_fatal(variant, inputs)
                )
                variant = next(safe, INTERPRETED if executors.can_interpret else USUAL)
                return (
                    variant if self._watch.convict("it kills the process", variant.name) else USUAL
                )
        return USUAL

    def _sampled(self, call: private.Invocation) -> list[Any]:
        inputs = functools.cache(call.inputs)
        with jax.transfer_guard("allow"):
            try:
                obstacle = self._obstacle(call)
                is_due = self._watch.is_due(
                    self._executors.source.input_count,
                    lambda n: not obstacle and is_blank(on_host(inputs()[n])),
                )
                if is_due and obstacle:
                    self._watch.give_up(obstacle)
                snapshot = (
                    Snapshot(call, inputs(), self._executors.source)
                    if is_due and not obstacle
                    else None
                )
            except (KnownFaultError, Warning):
                raise
            except Exception:  # such as a deleted input, which the call itself will tell of
                snapshot = None
                self._watch.report("unchecked", "its inputs could not be read")
        return self._current.call(call) if snapshot is None else self._checked(snapshot)

    def _obstacle(self, call: private.Invocation) -> str:
        if self._watch.died_in(_CHECK):
            return "checking it has killed an earlier process"
        return "it changes mutable arrays" if call.has_refs else self._executors.obstacle

    def _checked(self, snapshot: Snapshot) -> list[Any]:
        from safecast.frameworks.jax.self_check.examination import Examination

        watch, executors = self._watch, self._executors
        if self._may_kill and self._current.variant is USUAL:
            self._may_kill = False
            self._current = executors.get(self._survivor(snapshot.inputs))
        with watch.at_risk(_CALL), executors.tape.recording():
            results = self._current.call(snapshot.call)
            has_failed = not _wait(results)
        if has_failed:  # the program meets the error when it uses a result
            watch.report("unchecked", "the call failed")
            return results
        try:
            with (
                watch.at_risk(_CHECK),
                jax.transfer_guard("allow"),
                jax.debug_nans(False),
                jax.debug_infs(False),
            ):
                examination = Examination(
                    self._checker.settings, executors, self._current, snapshot
                )
                ruling = examination.rule_on(results)
        except Exception as error:  # the program may well be healthy, so it must go on
            problem = str(error).strip().partition("\n")[0][:200]
            watch.give_up(f"the check failed ({type(error).__name__}: {problem})")
            return results
        finally:
            executors.tape.forget()
        if ruling.verdict != "wrong":
            watch.report(ruling.verdict, ruling.detail)
            return results
        if not watch.convict(ruling.detail, ruling.cure.variant.name if ruling.cure else ""):
            return results
        assert ruling.cure
        self._current = ruling.cure
        if ruling.results is None:
            raise KnownFaultError(
                f"{watch.program}, from the next call on. This call cannot be repeated, as it has "
                "given wrong values to a callback with effects."
            )
        return ruling.results


def _wait(results: list[Any]) -> bool:
    """False if the call has failed."""
    try:
        jax.block_until_ready(results)
        if not results:
            jax.effects_barrier()
    except Exception:
        return False
    return True
