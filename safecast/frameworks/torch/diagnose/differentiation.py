"""In the user's process: judges a compiled graph's tangents, and whether its gradients can be
differentiated again. A replay takes first gradients alone."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch

from safecast._errors import error_summary
from safecast.diagnose.recorder import Recorder
from safecast.diagnose.recording import RecordedProgram
from safecast.frameworks.torch import devices, private, tap
from safecast.frameworks.torch.diagnose.in_process import verdict_of
from safecast.frameworks.torch.guard.compiled_calls import compiled_ends
from safecast.frameworks.torch.ir.calls import flattened
from safecast.frameworks.torch.ir.fx_view import copy_of
from safecast.frameworks.torch.private import Function
from safecast.frameworks.torch.run import graph
from safecast.frameworks.torch.run.call_judge import CallJudge, is_compilers
from safecast.frameworks.torch.run.gradient_judge import differentiable_gradients, lost_history
from safecast.frameworks.torch.run.program import Program
from safecast.frameworks.torch.run.snapshot import Snapshot, copies, tangent_of
from safecast.judge import RIGHT, Verdict


class Differentiated:
    """It judges on copies and heals nothing, so that the program runs as it would have."""

    def __init__(self, recorder: Recorder, request: tap.CompileRequest) -> None:
        """Made before the compile, which may change the graph."""
        self._recorder, self._module = recorder, copy_of(request.module)
        self._name, self._device = private.compiled_name(), request.device
        self._draws_as_inductor = not private.inductor_option("fallback_random", request.options)
        self._has_met_tangents = self._watches_backward = False
        self._sample: Snapshot | None = None
        """Of the first call with gradients, until a backward pass asks for their graph."""

    def call(self, compiled: Function, number: int, arguments: Sequence[Any]) -> Any:
        has_tangents = any(tangent_of(x) is not None for x in arguments)
        if has_tangents and (self._recorder.is_sampled(number) or not self._has_met_tangents):
            self._has_met_tangents = True
            self._note(number, lambda: self._judge_tangents(compiled, arguments))
        if self._watches_backward or not torch.is_grad_enabled():
            return compiled(*arguments)
        first = private.next_autograd_number()
        returned = compiled(*arguments)
        if ends := compiled_ends([*flattened([returned]), *arguments], first):
            self._watch(ends[0].tensor.grad_fn, compiled, number, arguments)
        return returned

    def _judge_tangents(self, compiled: Function, arguments: Sequence[Any]) -> Verdict:
        judge = CallJudge(
            self._module, Snapshot(arguments), draws_as_inductor=self._draws_as_inductor
        )
        verdict = judge.unless_harmful(judge.try_out(compiled, is_built=True))
        if judge.rests_on_draws(verdict):
            return Verdict("undecided", "it differs, perhaps only in its random draws")
        return verdict

    def _watch(self, node: Any, compiled: Function, number: int, arguments: Sequence[Any]) -> None:
        def backward(original: Function, *given: Any) -> Any:
            if torch.is_grad_enabled() and (sample := self._sample):
                self._sample = None
                self._note(number, lambda: self._judge_history(compiled, sample))
            return original(*given)

        # No copies: whether a gradient has a history does not turn on later writes to the values.
        with private.without_modes():
            self._sample = Snapshot([_without_history(x) for x in arguments])
        self._watches_backward = True
        private.wrap_backward_class(node, backward)

    def _judge_history(self, compiled: Function, sample: Snapshot) -> Verdict:
        def gradients(function: Function) -> Any:
            with sample.modes(), devices.keeping_random_state(self._device):
                # No leaves, which the graph could not write to.
                made = copies(sample.arguments)[0]
                inputs = [x.clone() if getattr(x, "requires_grad", False) else x for x in made]
                return differentiable_gradients(function, sample, inputs, "made up")

        right = gradients(self._module)
        try:
            got = gradients(compiled)
        except Exception as error:
            if not is_compilers(error):
                raise
            return Verdict("error", f"with create_graph=True it raises {error_summary(error)}")
        unchecked = Verdict("unchecked", "the values of its second gradients are not compared")
        return lost_history(right, got) or unchecked

    def _note(self, call: int, judge: Callable[[], Verdict]) -> None:
        elsewhere = Verdict("unchecked", "that is checked on the CPU alone")
        verdict = verdict_of(judge) if self._device == devices.CPU else elsewhere
        if verdict != RIGHT:
            outline, setup = pickle.dumps(Program((), (), ())), {"device": self._device.type}
            line = graph.last_line(self._module)
            program = RecordedProgram("torch", self._name, line, outline, setup)
            self._recorder.note_verdict(program, call, "differentiation", verdict)


def _without_history(x: Any) -> Any:
    return x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
