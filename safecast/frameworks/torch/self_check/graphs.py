"""The self-check for torch.compile: each of Dynamo's graphs against the same graph run op by op.

A sampled call is first rehearsed on copies of its arguments. Then it is made once in earnest, by
the function that was right, so that autograd, hooks and version counters see an ordinary call.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from safecast import _clock
from safecast._errors import KnownFaultError, error_summary
from safecast._signals import handlers_errors_pass
from safecast.frameworks.torch import devices, private, tap
from safecast.frameworks.torch.ir.calls import flattened
from safecast.frameworks.torch.ir.fx_view import copy_of
from safecast.frameworks.torch.private import Function
from safecast.frameworks.torch.run import graph, variants
from safecast.frameworks.torch.run.backward import BackwardPass, Gradients
from safecast.frameworks.torch.run.call_judge import CallJudge, is_compilers
from safecast.frameworks.torch.run.draws import Draws
from safecast.frameworks.torch.run.fork_trial import crash_in_fork
from safecast.frameworks.torch.run.gradient_judge import GradientJudge
from safecast.frameworks.torch.run.non_finite import Lookout
from safecast.frameworks.torch.run.observing import Cotangents, observe
from safecast.frameworks.torch.run.snapshot import Snapshot, can_copy, is_constant, tangent_of
from safecast.frameworks.torch.run.variants import UNCOMPILED
from safecast.judge import RIGHT, Verdict
from safecast.self_check.check import ZERO_SIGN, SelfCheck, Variants

_LOOK_SECONDS = 2e-6


class CheckedGraph:
    def __init__(self, self_check: SelfCheck, request: tap.CompileRequest) -> None:
        module, options = request.module, request.options
        self._self_check, self._options = self_check, options
        self._module = copy_of(module)
        self._why_unchecked, self._device = graph.why_unchecked(self._module), request.device
        if self._device != devices.CPU and private.inductor_option("triton.cudagraphs", options):
            self._why_unchecked = "it runs as a CUDA graph, whose results a second run overwrites"
        self._draws_as_inductor = not private.inductor_option("fallback_random", options)
        identity, name = graph.fingerprint(module, request.inputs, options), private.compiled_name()
        place = graph.last_line(module), sum(1 for _ in graph.operations(module))
        program = functools.partial(self_check.program, device=self._device.type)
        self._forward = program(identity, name, *place)
        # Apart, since a process may never run the backward pass that the next does.
        self._backward = program(
            f"{identity} backward", f"the gradient of {name}", *place, is_part=True
        )
        self._can_fork = self._device == devices.CPU  # CUDA does not survive that
        self._may_kill = self._can_fork and bool(self._forward.crashes_in("call"))
        """It killed an earlier process, so whatever is compiled of it is first tried in a child."""
        self._is_first = True
        self._lock = threading.RLock()
        self._variant = functools.cache(
            functools.partial(variants.variant_of, self._module, options)
        )
        self._function = self._variant(self._forward.variant)
        self._wake, self._has_met_tangents = 0.0, False
        self._lookout, self._checks = Lookout(), 0
        self._is_repeatable = False
        """A check has seen that it neither draws random numbers nor changes an input."""
        self._failure: Verdict | None = None
        """Why there is no compiled function."""

    def compile(self, build: Callable[[], Function]) -> Function:
        if private.is_exporting_code():
            self._forward.report_unchecked("its code is to be saved, which a checked one cannot be")
            return build()
        if not self._forward.variant:
            self._build(build)
        count_call, clock, is_dual = (
            self._forward.count_call,
            _clock.now,
            private.is_in_dual_level,
        )

        def call(*arguments: Any) -> Any:
            if clock() >= self._quiet_until or is_dual():
                return self._route()(*arguments)
            count_call()
            return self._function(*arguments)

        return call

    @property
    def _wake(self) -> float:
        """Until this `_clock.now()`, no call is due."""
        return self._next_due

    @_wake.setter
    def _wake(self, moment: float) -> None:
        self._next_due, self._quiet_until = moment, 0.0

    def _build(self, build: Callable[[], Function]) -> None:
        """What fails is left to the first call: Dynamo would wrap an error, or even suppress it."""
        check, self_check = self._forward, self._self_check
        only_warns = not self_check.heals and self_check.settings.mode == "warn"
        is_suspect = self._can_fork and check.crashes_in("compile")
        if is_suspect and (crash := crash_in_fork(build, in_new_thread=False)):
            self._failure, self._may_kill = (
                Verdict("crash", f"compiling it is fatal: {crash}"),
                True,
            )
            if not only_warns:
                return
            check.heal(self._failure, self._uncompiled())
        # The backward pass that `safecast.verify` makes up must not rule out retain_graph.
        keeping = private.no_donation() if self_check.is_on_demand else contextlib.nullcontext()
        try:
            with check.crash_marker("compile"), keeping:
                self._function, self._failure = build(), None
        except Exception as error:
            if private.is_meant_for_dynamo(error) or not is_compilers(error):
                raise
            self._failure = Verdict("error", f"compiling it raises {error_summary(error)}")
            if only_warns:
                check.heal(self._failure, self._uncompiled())
                raise

    def _route(self) -> Function:
        if private.is_in_dual_level() and not self._has_met_tangents:
            return self._call
        if self._forward.is_watched:
            return self._call_and_look
        if _clock.now() >= self._wake:
            return self._call
        self._forward.count_call()
        self._quiet_until = self._wake
        return self._function

    def _call_and_look(self, *arguments: Any) -> Any:
        """A call that first gives NaN or inf is checked, and made again if it has left no trace."""
        check, checks = self._forward, self._checks
        if _clock.now() >= self._wake:
            returned = self._call(*arguments)
        else:
            check.count_call()
            returned = self._function(*arguments)
        start = _clock.now()
        is_alarming = self._lookout.sees_in(returned) and checks == self._checks
        check.pay_for_look(_clock.now() - start + _LOOK_SECONDS)
        if not is_alarming or check.is_over:
            return returned
        check.urge()
        self._backward.urge()
        self._wake = 0
        return self._call(*arguments) if self._is_repeatable else returned

    def _call(self, *arguments: Any) -> Any:
        if private.has_fake(arguments):  # DDP's optimizer learns the strides of results so
            return (self._module if self._forward.variant else self._function)(*arguments)
        if devices.is_capturing(self._device):
            self._forward.refuse_if_wrong()
            return self._function(*arguments)
        with self._lock, handlers_errors_pass(), private.as_part_of_compile():
            is_thorough = self._self_check.is_thorough
            snapshot = Snapshot(arguments, device=self._device, is_thorough=is_thorough)
            if not self._has_met_tangents and any(tangent_of(x) is not None for x in arguments):
                self._has_met_tangents = True
                self._forward.urge()
            is_due, checks_gradients = self._plan(snapshot)
            if is_due or self._failure:
                self._check(snapshot)
            function = self._function
            checks_gradients &= self._forward.variant != UNCOMPILED
            has_backward = snapshot.needs_gradients and not self._forward.is_over
            self._wake = min(self._forward.wake, self._backward.wake if has_backward else math.inf)
        if checks_gradients:
            return self._call_for_gradients(function, snapshot)
        return function(*arguments)

    def _plan(self, snapshot: Snapshot) -> tuple[bool, bool]:
        """Whether to check this call, and whether its backward pass."""
        arguments, check = snapshot.arguments, self._forward
        constant = functools.cache(lambda n: is_constant(arguments[n]))
        is_first, self._is_first = self._is_first, False
        is_due = check.is_due(len(arguments), constant) or (is_first and self._may_kill)
        if is_first and not all(map(can_copy, arguments)):
            self._why_unchecked = "its arguments are not all dense tensors and numbers"
        if self._why_unchecked or check.variant == UNCOMPILED:
            if failure := self._failure:
                check.heal(failure, self._uncompiled())
            if self._why_unchecked:
                check.report_unchecked(self._why_unchecked)
            check.stop()
            return False, False
        return is_due, snapshot.needs_gradients and self._backward.is_due(len(arguments), constant)

    def _check(self, snapshot: Snapshot) -> None:
        # Judges are kept, or a variant that leaves memory unwritten might find their results in it.
        judge = functools.cache(functools.partial(self._judge, snapshot))
        devices.wait_for(self._device)  # earlier work, which the budget need not pay for
        cotangents = "made up" if self._self_check.is_on_demand else None
        with self._forward.crash_marker("call"):
            thorough = functools.partial(
                self._judge, replace(snapshot, is_thorough=True), "made up"
            )
            cures = self._variants(snapshot, functools.cache(thorough))
            self._checks += 1
            self._forward.judge(
                [lambda: self._rehearse(judge(cotangents))],
                cures,
                is_fatal=lambda: self._is_fatal(snapshot, None),
                repeats=lambda: judge(cotangents).repeats(self._function),
                outputs=len(flattened(self._module.graph.output_node().args)),
            )

    def _is_fatal(self, snapshot: Snapshot, cotangents: Cotangents) -> str | None:
        if not self._can_fork:
            return "no child can try it"
        return crash_in_fork(lambda: self._judge(snapshot, cotangents), in_new_thread=True)

    def _rehearse(self, judge: CallJudge) -> Verdict:
        snapshot, cotangents = judge.snapshot, judge.cotangents
        function, is_built = self._function, not self._forward.variant
        self._is_repeatable = not (judge.is_random or judge.writes_to_inputs)
        verdict = self._failure or self._crash(function, snapshot)
        verdict = verdict or judge.unless_harmful(judge.try_out(function, is_built))
        unsigned = snapshot.without_negative_zeros() if verdict.mismatches else None
        if unsigned and self._judge(unsigned, cotangents).try_out(function, is_built) == RIGHT:
            return ZERO_SIGN
        if judge.rests_on_draws(verdict):
            # A second witness, since a replay of the draws in another order looks like a fault.
            options = {**self._options, "fallback_random": True}
            function = variants.compiled_later(self._module, "eager-draws", options)
            judge = CallJudge(self._module, snapshot, cotangents, draws_as_inductor=False)
            if judge.try_out(function).kind != "wrong result":
                self._why_unchecked = "its random draws cannot be repeated without the compiler"
                return Verdict("undecided", "it differs, perhaps only in its random draws")
        return verdict

    def _variants(self, snapshot: Snapshot, judge: Callable[[], CallJudge]) -> Variants:
        names = [*variants.COMPILED, UNCOMPILED]

        snapshot = replace(snapshot, is_thorough=True)

        def is_right(name: str) -> bool:
            function = self._variant(name)
            if name == UNCOMPILED or self._crash(function, snapshot):
                return name == UNCOMPILED
            return judge().try_out(function).kind == "right"

        def run(name: str) -> None:
            function = self._variant(name) if name else self._function
            observe(functools.partial(Draws(snapshot).lent, function), snapshot)
            devices.wait_for(self._device)

        if self._forward.variant in variants.COMPILED:
            del names[: names.index(self._forward.variant) + 1]
        return Variants(names if self._self_check.heals else [UNCOMPILED], is_right, self._use, run)

    def _uncompiled(self) -> Variants:
        return Variants([UNCOMPILED], lambda _: True, self._use)

    def _use(self, variant: str) -> None:
        self._function, self._failure, self._wake = self._variant(variant), None, 0

    def _call_for_gradients(self, function: Function, snapshot: Snapshot) -> Any:
        kept = None
        with self._preparing_review():
            backward, kept = BackwardPass(snapshot.arguments), snapshot.kept()
        returned = function(*snapshot.arguments)
        if kept is None:
            return returned
        with self._preparing_review():
            if private.compiles_autograd():
                raise NotImplementedError("compiled autograd runs it")
            live = snapshot.arguments if self._is_repeatable else None
            judge = GradientJudge(self._module, kept, returned, live, self._draws_as_inductor)
            review = functools.partial(self._review, function, judge)
            backward.intercept(snapshot.arguments, returned, review)
        return returned

    @contextlib.contextmanager
    def _preparing_review(self) -> Iterator[None]:
        check = self._backward
        with handlers_errors_pass(), check.or_unchecked(), check.charged(), private.unprofiled():
            yield

    def _review(
        self,
        function: Function,
        judge: GradientJudge,
        cotangents: Gradients,
        run: Callable[[], Gradients],
    ) -> Gradients | None:
        got: Gradients = {}
        error: Exception | None = None
        with handlers_errors_pass(), self._forward.crash_marker("call"):
            try:
                got = run()
            except Exception as raised:
                if not private.is_compile_error(raised) or not is_compilers(raised):
                    raise
                error = raised
            devices.wait_for(self._device)
            with self._lock, private.as_part_of_compile(), judge:
                try:
                    verdict = self._backward.judge(
                        [lambda: judge.verdict(cotangents, got, error)],
                        self._gradient_variants(function, judge, error),
                        self._forward,
                        lambda: self._is_fatal(judge.snapshot, cotangents),
                        lambda: judge.plain.repeats(function, is_rehearsed=False),
                        len(got),
                    )
                except KnownFaultError:
                    self._wake = 0  # so that each later call raises too
                    raise
                if verdict and verdict.is_wrong and self._self_check.heals:
                    return judge.right
        if error:
            raise error
        return None

    def _gradient_variants(
        self, function: Function, judge: GradientJudge, error: Exception | None
    ) -> Variants:
        if torch.is_grad_enabled():
            return self._uncompiled()
        if function is not self._function:  # an earlier backward pass has healed it
            return Variants([self._forward.variant], lambda _: True, self._use)
        cures = self._variants(judge.snapshot, lambda: judge.plain)

        def names() -> Iterator[str]:
            # A fault that needs the program around the call would pass any variant's rehearsal.
            is_seen = error or judge.plain.try_out(function, not self._forward.variant).is_wrong
            yield from cures.names if is_seen else [UNCOMPILED]

        return replace(cures, names=names())

    def _judge(self, snapshot: Snapshot, cotangents: Cotangents) -> CallJudge:
        draws = self._draws_as_inductor
        return CallJudge(self._module, snapshot, cotangents, draws_as_inductor=draws)

    def _crash(self, function: Function, snapshot: Snapshot) -> Verdict | None:
        run = functools.partial(observe, function, snapshot, "made up")
        crash = self._may_kill and crash_in_fork(run, in_new_thread=True)
        return Verdict("crash", f"running it is fatal: {crash}") if crash else None
