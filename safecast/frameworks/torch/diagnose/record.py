"""In the user's process: notes what torch.compile compiles, and the eager kernels that run."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from safecast.diagnose.recorder import ProgramHandle, Recorder
from safecast.diagnose.recording import COMPILING
from safecast.frameworks.torch import devices, private, tap
from safecast.frameworks.torch.diagnose import derivatives
from safecast.frameworks.torch.diagnose.differentiation import Differentiated
from safecast.frameworks.torch.ir.calls import flattened, op_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.private_frames import Trace
from safecast.frameworks.torch.run import graph, kernels, reader
from safecast.frameworks.torch.run.program import Program, Statement
from safecast.frameworks.torch.run.snapshot import is_ordinary
from safecast.frameworks.torch.run.tensors import packed
from safecast.guard.settings import why_unguarded
from safecast.guard.user_line import calling_line


@dataclass(frozen=True)
class _Parcel:
    """All the inputs or outputs of a call, which must be packed together to keep their overlaps."""

    nbytes: int
    pack: Callable[[], Any]


def _save(
    recorder: Recorder,
    handle: ProgramHandle,
    call: int,
    kind: str,
    values: Any,
    pack: Callable[[], Any],
) -> None:
    size = sum(x.nbytes for x in values if torch.is_tensor(x))
    with private.without_modes():
        recorder.save(handle, call, kind, [_Parcel(size, pack)], lambda parcel: parcel.pack())


@contextlib.contextmanager
def _busy(
    recorder: Recorder, handle: ProgramHandle, call: int, is_harmless: Callable[[Exception], bool]
) -> Iterator[None]:
    """A harmless error passes without a note."""
    passing = None
    with recorder.busy(handle, call):
        try:
            yield
        except Exception as error:
            if not is_harmless(error):
                raise
            passing = error
    if passing:
        raise passing


def attach(recorder: Recorder) -> None:
    tap.attach(functools.partial(_compile, recorder), recorder.skip_program, recorder.devices)
    tap.attach_to_frames(functools.partial(_record_frame, recorder))
    if private.CPU_KEY == "CPU":
        derivatives.attach(recorder)
    if hasattr(private.DispatchMode, "ignore_compile_internals"):
        KernelTap(recorder).__enter__()
    else:  # Dynamo would compile nothing under it
        recorder.skip_program("", "eager kernels, which this torch cannot record")


def _record_frame(recorder: Recorder, trace: Trace) -> CodeType | None:
    from safecast.frameworks.torch.diagnose.traces import RecordedFrame

    return RecordedFrame(recorder, trace).code()


def _compile(recorder: Recorder, request: tap.CompileRequest) -> private.Function:
    module, inputs = request.module, request.inputs
    try:
        if why := graph.why_unchecked(module):
            raise NotImplementedError(why)
        if not all(is_ordinary(x) for x in inputs if torch.is_tensor(x)):
            raise NotImplementedError("its arguments are not all dense tensors and numbers")
        text = reader.GraphReader(module, request.options)
    except Exception as reason:  # the user's program must go on as it would have
        handle = recorder.program(private.compiled_name(), b"", {})
        recorder.skip(handle, COMPILING, str(reason))
        return request.build()
    handle = recorder.program(
        private.compiled_name(), pickle.dumps(text.program), {"device": request.device.type}
    )
    _save(recorder, handle, 1, "inputs", inputs, lambda: text.case(inputs))
    differentiated = Differentiated(recorder, request)
    with _busy(recorder, handle, COMPILING, private.is_meant_for_dynamo):
        compiled = request.build()

    def call(*arguments: Any) -> Any:
        if private.has_fake(arguments) or devices.is_capturing(request.device):
            return compiled(*arguments)
        number = next(handle.calls)
        if number > 1 and recorder.is_sampled(number):
            _save(recorder, handle, number, "inputs", arguments, lambda: text.case(arguments))
        with recorder.busy(handle, number):
            returned = differentiated.call(compiled, number, arguments)
        results = flattened([returned])
        if recorder.is_sampled(number) and all(map(is_ordinary, results)):
            _save(recorder, handle, number, "outputs", results, lambda: _each_packed(results))
        return returned

    return call


def _each_packed(results: Sequence[Any]) -> list[Any]:
    return [packed([x.detach()])[0] if torch.is_tensor(x) else None for x in results]


class KernelTap(private.DispatchMode):  # type: ignore[misc]
    """Calls of an op that are alike in types, layouts and rough sizes count as one program's."""

    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._handles: dict[Any, ProgramHandle] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options, recorder = kwargs or {}, self._recorder
        values = flattened([*args, *options.values()])
        tensors = [x for x in values if torch.is_tensor(x)]
        if not (tensors and kernels.computes(op) and all(map(is_ordinary, tensors))):
            return op(*args, **options)
        device = devices.device_of(tensors)
        if reason := why_unguarded(device.type, recorder.devices):
            recorder.skip_program("", f"each eager kernel, as {reason}")
        if reason or devices.is_capturing(device):
            return op(*args, **options)
        key = (os.getpid(), op, device.type, *map(kernels.kind_of, values))
        if key not in self._handles:
            size = max(tensors, key=torch.numel).shape
            outline = Program((), (Statement(op_name(op), "", shape=tuple(size)),), ())
            self._handles[key] = recorder.program(
                op_name(op), pickle.dumps(outline), {"device": device.type}
            )
        handle = self._handles[key]
        number = next(handle.calls)
        if recorder.is_sampled(number):
            call = op, args, options, calling_line()
            _save(recorder, handle, number, "inputs", tensors, lambda: reader.call_of_kernel(*call))
        with _busy(recorder, handle, number, lambda _: True):  # a kernel that refuses is no fault
            return op(*args, **options)
