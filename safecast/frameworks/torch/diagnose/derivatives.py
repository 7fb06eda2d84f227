"""In the user's process: judges autograd's formulas, which lie above the kernels it records."""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
from collections.abc import Callable
from typing import Any

from safecast.diagnose.recorder import Recorder
from safecast.diagnose.recording import RecordedProgram
from safecast.frameworks.torch import private, private_autograd
from safecast.frameworks.torch.guard.dispatcher import DISPATCHER
from safecast.frameworks.torch.ir.calls import op_name
from safecast.frameworks.torch.private import Function, Operator
from safecast.frameworks.torch.run import derivative_ops, higher_gradients
from safecast.frameworks.torch.run.derivative_call import DerivativeCall
from safecast.frameworks.torch.run.own_work import THREAD
from safecast.frameworks.torch.run.program import Program, Statement
from safecast.frameworks.torch.run.saved_call import saved_calls
from safecast.guard.user_line import calling_line
from safecast.judge import RIGHT, Verdict


def attach(recorder: Recorder) -> None:
    for op in derivative_ops.watched_ops():
        watcher = functools.partial(_look, recorder, op, collections.Counter())
        DISPATCHER.watch((op, private_autograd.KEY), watcher)
    look = functools.partial(_look_at_graph, recorder, collections.Counter())
    private_autograd.before_graph_of_gradients(look, private.never_compile)


def _look(
    recorder: Recorder,
    op: Operator,
    calls: collections.Counter[Any],
    kernel: Function,
    keys: Any,
    arguments: Any,
    options: Any,
) -> Any:
    if private_autograd.is_overridden(op):
        return (private_autograd.hidden_kernel(op) or kernel)(keys, *arguments, **options)
    found = None if THREAD.is_checking_kernel else derivative_ops.mode_of(arguments)
    result = kernel(keys, *arguments, **options)
    if not found:
        return result
    calls[key := derivative_ops.kind_of_call(arguments, options, *found)] += 1
    call, name = DerivativeCall(op, arguments, options, *found), f"the {found[0]} of {op_name(op)}"
    _note(recorder, op, name, calls[key], lambda: call.judge(result, True)[0])
    return result


def _look_at_graph(recorder: Recorder, calls: collections.Counter[Any], outputs: Any) -> None:
    if THREAD.is_checking_kernel:
        return
    found = []
    with private.unobserved(), contextlib.suppress(Exception):
        found = [call for _, call in saved_calls(outputs)]
    for call in found:
        calls[call.kind] += 1
        judge = functools.partial(higher_gradients.judge, call, True)
        _note(recorder, call.op, call.name, calls[call.kind], judge)


def _note(
    recorder: Recorder, op: Operator, name: str, call: int, judge: Callable[[], Verdict]
) -> None:
    if not recorder.is_sampled(call):
        return
    verdict = Verdict("unchecked", "it cannot be taken by finite differences")
    with contextlib.suppress(Exception):  # the user's program must go on as it would have
        verdict = judge()
    if verdict != RIGHT:
        outline = pickle.dumps(Program((), (Statement(op_name(op), ""),), ()))
        program = RecordedProgram("torch", name, calling_line(), outline, {"device": "cpu"})
        recorder.note_verdict(program, call, "derivative", verdict)
