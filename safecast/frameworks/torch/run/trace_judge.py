"""Judges Dynamo's tracing of a frame against the function that the user wrote.

Dynamo's code is rehearsed with its graph run op by op, and so is the user's. Both then use the same
kernels, and mostly give the same bits. Only a frame without a graph break can run twice: it does no
I/O, and Dynamo lists the objects that it changes, so that each rehearsal can be undone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from safecast._errors import error_summary
from safecast.frameworks.torch import private, private_frames, tap
from safecast.frameworks.torch.ir.calls import flattened, op_name
from safecast.frameworks.torch.ir.fx_view import devices_of, node_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.private_frames import GRAPH_PREFIX, Trace
from safecast.frameworks.torch.run import graph
from safecast.frameworks.torch.run.arithmetic import plainly
from safecast.frameworks.torch.run.call_judge import jitters
from safecast.frameworks.torch.run.comparison import Difference
from safecast.frameworks.torch.run.program import Statement
from safecast.frameworks.torch.run.rehearsal import Frame, Rehearsals, Stopped, names_in
from safecast.frameworks.torch.run.snapshot import is_ordinary, same_bits
from safecast.guard.user_line import calling_line
from safecast.judge import RIGHT, Mismatch, OutputKey, Verdict
from safecast.self_check.check import SPOILED, Uncheckable

_INLINED = {"autograd_function_apply", "tag_activation_checkpoint"}
_TORCHS_OWN = ("torch/_higher_order_ops/", "torch/nn/attention/", "<eval_with_key>")
_LEAST_ERROR = 1e-3
"""NumPy's and Python's functions may be less exact than torch's, or more."""


class TraceJudge:
    """Its rehearsals undo what they change, so signal handlers must wait for them."""

    def __init__(self, trace: Trace) -> None:
        self.trace, code = trace, trace.original
        self.name = code.co_name.removeprefix("torch_dynamo_resume_in_")
        self.line = graph.last_line(trace.graphs[0]) or f"{code.co_filename}:{code.co_firstlineno}"
        self._places = devices_of(trace.graphs[0])
        self.device = self._places[0]
        self.is_torchs_own = any(part in code.co_filename for part in _TORCHS_OWN)
        """Torch compiles it for its own sake."""

    def why_unchecked(self, guarded_devices: Collection[str]) -> str | None:
        trace = self.trace
        if not private_frames.can_tap_frames():
            return "that takes torch 2.8"
        if trace.obstacle:
            return trace.obstacle
        if reason := tap.why_unobserved(self._places, guarded_devices):
            return reason
        if private.is_exporting_code():
            return "its code is to be saved"
        graphs = sum(name.startswith(GRAPH_PREFIX) for name in trace.transformed.co_names)
        if len(trace.graphs) != 1 or graphs != 1:
            return "it has several graphs"
        if "is_dynamo_compiling" in names_in(trace):
            return "it asks whether it is being traced"
        for node in graph.operations(trace.graphs[0]):
            if (
                private.namespace_of(node.target) == "higher_order"
                and node_name(node) not in _INLINED
            ):
                return f"it calls {node_name(node)}, which compiles itself"
        return graph.why_unchecked(trace.graphs[0])

    def judge(self, frame: Frame, is_thorough: bool) -> Verdict:
        """Raises Uncheckable or NotImplementedError."""
        if private.is_under_mode_or_transform():
            raise NotImplementedError("it was called under a mode or a transform")
        runs = Rehearsals(frame, self.device, is_thorough)
        try:
            traced = runs.traced()
            try:
                written = runs.as_written()
            except NotImplementedError:
                raise
            except Exception as error:  # compiled, it works, and that must stay so
                raise Uncheckable(f"uncompiled, it raises {error_summary(error)}") from None
            runs.complete(traced, written)
            return _compare(runs, traced, written)
        except Stopped as reason:
            raise Uncheckable(str(reason)) from None

    def first_lost_op(self, frame: Frame) -> Statement | None:
        """Of a wrong trace: the function's first op whose result the trace never computes."""
        traced, written = _Log(), _Log()
        runs = Rehearsals(frame, self.device, is_thorough=True)
        with contextlib.suppress(Exception, Stopped):
            runs.traced(traced)
            runs.as_written(written)
            return next((op for key, op in written.items() if key not in traced), None)
        return None


class _Log(dict[int, Statement]):
    """An arithmetic that notes, by a hash of each op and its result, where that first ran."""

    def __call__(self, op: Operator, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        result = plainly(op, args, options)
        if not (op.is_view or "empty" in op_name(op)):
            for x in filter(torch.is_tensor, flattened([result])):
                data = x.detach().resolve_conj().resolve_neg().cpu().flatten().contiguous()
                key = hash((op_name(op), data.clone().view(torch.uint8).numpy().tobytes()))
                self.setdefault(key, Statement(op_name(op), "", line=calling_line()))
        return result


def _compare(runs: Rehearsals, traced: Mapping[str, Any], written: Mapping[str, Any]) -> Verdict:
    names = [name for name in written if name in traced and _differs(traced[name], written[name])]
    numbers = {n: Difference(*pair) for n in names if (pair := _as_tensors(written[n], traced[n]))}
    for jitter in jitters() if names else ():
        if not (names := [name for name in names if numbers.get(name, True)]):
            return RIGHT
        runs.complete(moved := runs.traced(jitter), dict(written))
        for name in list(names):
            if name in numbers and (pair := _as_tensors(moved.get(name), traced[name])):
                numbers[name].allow_for(pair[0])
            elif _differs(moved.get(name), traced[name]) and not _as_tensors(
                moved.get(name), traced[name]
            ):
                return Verdict("undecided", f"rounding alone changes {name}")
    names = [n for n in names if n not in numbers or not numbers[n].is_within(_LEAST_ERROR)]
    if not (names := [name for name in names if numbers.get(name, True)]):
        return RIGHT
    name, again = names[0], runs.as_written()
    runs.complete(again, dict(traced))
    if _differs(again.get(name), written[name]):
        return Verdict("undecided", f"uncompiled, {name} differs from call to call")
    key, pair = OutputKey("result", 0), _as_tensors(traced[name], written[name])
    if pair and (mismatch := numbers[name].mismatch(key, None)):
        if (pair[0].isfinite() & ~pair[1].isfinite()).any():
            return SPOILED
        mismatch = mismatch._replace(got=mismatch.want, want=mismatch.got)
        detail = f"{name} has {mismatch.got:.7g} where {mismatch.want:.7g} is right"
        return Verdict("wrong result", detail, (mismatch,))
    return Verdict(
        "wrong result", f"{name} differs from the function's own", (Mismatch(key, "type"),)
    )


def _as_tensors(one: Any, other: Any) -> tuple[Any, Any] | None:
    """If they can be compared element by element. Only a tensor's dtype must be the same."""
    if torch.is_tensor(one) and torch.is_tensor(other):
        if one.dim() == other.dim() == 0 and {one.dtype, other.dtype} == {
            torch.float32,
            torch.float64,
        }:
            return one.float(), other.float()  # Dynamo holds a Python float as such a tensor
        return (one, other) if (one.dtype, one.shape) == (other.dtype, other.shape) else None
    arrays = [np.asarray(x) for x in (one, other) if isinstance(x, np.ndarray)]
    if (
        len(arrays) < 2
        or one.shape != other.shape
        or any(x.dtype.kind not in "biufc" for x in arrays)
    ):
        return None
    floats = [x.dtype for x in arrays if x.dtype.kind in "fc"]
    dtype = (
        np.result_type(*arrays)
        if len(floats) < 2 or any(x.kind == "c" for x in floats)
        else min(floats)
    )
    first, second = (torch.from_numpy(x.astype(dtype)) for x in arrays)
    return first, second


def _differs(one: Any, other: Any) -> bool:
    tensors = [x for x in (one, other) if torch.is_tensor(x)]
    if not all(map(is_ordinary, tensors)):
        return False
    if pair := _as_tensors(one, other):
        return not same_bits(*pair)
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return not np.array_equal(one, other)
    return bool(tensors) or type(one) is not type(other) or bool(one != other)
