"""Writes down each eager op on the CPU, and each call of a compiled graph or its backward pass."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from safecast._errors import error_summary
from safecast.adapter import Adapter
from safecast.frameworks.torch import devices, private, tap
from safecast.frameworks.torch.facts import VARIABLES
from safecast.frameworks.torch.ir.calls import flattened, may_draw, op_name
from safecast.frameworks.torch.private import Function, Operator
from safecast.frameworks.torch.recording import forms, values
from safecast.frameworks.torch.run import graph, reader
from safecast.frameworks.torch.run.backward import BackwardPass, Gradients
from safecast.frameworks.torch.run.observing import outputs_of
from safecast.frameworks.torch.run.snapshot import can_copy, written_by
from safecast.judge import OutputKey
from safecast.record.format import GENERATOR, NUMBER, OUTSIDE, Program
from safecast.record.writer import Stream, Writer, plain, short_place

_EXPLAINS = {
    "default dtype": "anything",
    "flush denormal": "anything",
    "float32 products": "precision",
    "float32 convolutions": "precision",
    "fast math": "precision",
}
_UNRECORDED = re.compile(r"empty|^(resize|set|resize_as)_$")
"""They leave memory that may hold anything."""
_OVERWRITING = re.compile(r"^(copy|fill|zero|normal|uniform|bernoulli|random|exponential)_$")
_WITH_WORKSPACE = re.compile(
    r"embedding_bag|rnn|attention|norm(?!_backward)|ctc_loss$|nll_loss.*forward"
)
"""Only their first result counts."""
_thread = threading.local()


def attach(adapter: Adapter, writer: Writer) -> None:
    recorder = Recorder(adapter, writer)
    tap.attach(recorder.compile, writer.skip)
    _EagerOps(recorder).__enter__()
    start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def start_with_mode(thread: threading.Thread) -> None:
        private.push_mode(_EagerOps(recorder))
        try:
            start(thread)
        finally:
            private.pop_mode()

    threading.Thread._bootstrap_inner = start_with_mode  # type: ignore[attr-defined]
    if not hasattr(private.DispatchMode, "ignore_compile_internals"):
        reason = "this torch compiles nothing while it is recorded"
        private.after_import("torch._dynamo.output_graph:", lambda: _note_compiles(writer, reason))


def _note_compiles(writer: Writer, reason: str) -> None:
    def skipping(original: Function, *arguments: Any, **options: Any) -> Any:
        writer.skip("torch.compile", reason)
        return original(*arguments, **options)

    private.wrap("torch._dynamo:optimize", skipping)


@contextlib.contextmanager
def _hidden() -> Iterator[None]:
    earlier, _thread.is_hidden = getattr(_thread, "is_hidden", False), True
    try:
        yield
    finally:
        _thread.is_hidden = earlier


class _EagerOps(private.DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Else torch imports Dynamo for the first op."""
        return False

    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(_thread, "is_hidden", False) or (traits := _traits(op)) is None:
            return op(*args, **kwargs or {})
        return self._recorder.op(op, traits, args, kwargs or {})


private.never_compile(_EagerOps.__torch_dispatch__)


@dataclass(frozen=True)
class _Traits:
    name: str
    is_recorded: bool
    overwrites: bool
    is_copy: bool
    draws: bool


@functools.cache
def _traits(op: Operator) -> _Traits | None:
    """None for one that changes no memory."""
    if not private.is_operator(op):
        return _Traits(op.__name__, True, False, False, False)
    name = op_name(op)
    is_unrecorded = bool(_UNRECORDED.search(name)) or "c10d" in op.namespace
    is_idle = (
        op.is_view
        or torch.Tag.inplace_view in op.tags
        or name in ("_unsafe_view", "_local_scalar_dense")
    )
    if (is_idle and not is_unrecorded) or op.namespace in ("profiler", "prim"):
        return None
    is_copy = name in ("copy_", "clone", "_to_copy")
    draws = may_draw(op, (), {})
    return _Traits(name, not is_unrecorded, bool(_OVERWRITING.search(name)), is_copy, draws)


class Recorder:
    def __init__(self, adapter: Adapter, writer: Writer) -> None:
        self._adapter, self._writer = adapter, writer

    def op(self, op: Operator, traits: _Traits, arguments: Any, options: Any) -> Any:
        stream, tensors, inputs = self._writer.stream, list[Any](), None
        written = written_by(op, arguments, options) if private.is_operator(op) else []
        try:
            # A destination is no input: it may hold anything.
            given = {name: x for name, x in options.items() if not any(x is y for y in written)}
            first = (
                [torch.zeros_like(arguments[0], device="meta")]
                if traits.overwrites
                else arguments[:1]
            )
            form = (
                forms.written([*first, *arguments[1:]], tensors),
                *((k, forms.written(x, tensors)) for k, x in given.items()),
            )
            is_seen = self._can_see(traits.name, tensors[traits.overwrites :] + written)
            is_replacing = is_seen and traits.overwrites and values.is_whole(arguments[0])
            if is_replacing and (origin := values.origin_of(stream, arguments[0])) != OUTSIDE:
                stream.replaced(origin)
            if (
                is_seen
                and traits.is_recorded
                and not self._moves_data(stream, traits, tensors, written, options)
            ):
                inputs = [values.as_input(stream, x) for x in tensors[traits.overwrites :]]
                if traits.draws:
                    inputs.append(_state_of(options.get("generator") or torch.default_generator))
        except Exception as error:
            self._writer.skip(traits.name, error_summary(error))
        result = op(*arguments, **options)
        results = [x for x in flattened([result]) if isinstance(x, torch.Tensor)]
        results += [x for x in written if not any(x is y for y in results)]
        try:
            if inputs is None or not self._can_see(traits.name, results):
                is_collective = private.is_operator(op) and "c10d" in op.namespace
                for x in filter(private.has_memory, results + tensors * is_collective):
                    values.forget(x)
            elif results:
                make = functools.partial(self._op_program, op, traits, form, len(results))
                program = stream.program((op, form), make)
                stream.call(program, inputs, [values.as_output(stream, x) for x in results])
        except Exception as error:
            self._writer.skip(traits.name, error_summary(error))
        return result

    def _op_program(self, op: Operator, traits: _Traits, form: Any, count: int) -> Program:
        self._writer.stream.note_settings(self._adapter, _settings(), _EXPLAINS)
        name = op.name() if private.is_operator(op) else traits.name
        whole = {
            "op": name,
            "arguments": form[0],
            "options": dict(form[1:]),
            "overwrites": traits.overwrites,
        }
        is_forward = "backward" not in traits.name and _WITH_WORKSPACE.search(traits.name)
        workspaces = list(range(1, count)) if is_forward and "foreach" not in traits.name else []
        return Program("torch", traits.name, whole, False, traits.draws, (), workspaces)

    def _moves_data(
        self, stream: Stream, traits: _Traits, tensors: list[Any], written: list[Any], options: Any
    ) -> bool:
        """A mere copy of data from outside is such data too, until an op computes with it."""
        if not traits.is_copy or not all(map(values.is_whole, written)):
            return False
        source, dtype = tensors[-1], written[0].dtype if written else options.get("dtype")
        is_exact = dtype in (None, source.dtype) or not source.is_floating_point()
        return is_exact and values.origin_of(stream, source) == OUTSIDE

    def _can_see(self, name: str, tensors: Sequence[Any]) -> bool:
        if all(x.is_cpu and can_copy(x) and private.has_memory(x) for x in tensors):
            return True
        if not (private.has_fake(tensors) or any(x.is_meta for x in tensors)):
            self._writer.skip(name, "its tensors are not all dense and on the CPU")
        return False

    def compile(self, request: tap.CompileRequest) -> Function:
        name, stream = private.compiled_name(), self._writer.stream
        stream.note_settings(self._adapter, _settings(), _EXPLAINS)
        recorded = _RecordedGraph(self._writer, name, request)
        with stream.within("torch", f"the compile of {name}"), _hidden():
            return functools.partial(recorded.call, request.build())


class _RecordedGraph:
    """Its inputs are listed by their names, whose order differs between releases."""

    def __init__(self, writer: Writer, name: str, request: tap.CompileRequest) -> None:
        self._writer, self._name = writer, name
        nodes = request.module.graph.find_nodes(op="placeholder")
        self._order = sorted(range(len(nodes)), key=lambda n: nodes[n].name)
        self._form: dict[str, Any] | None = None
        self._lines: list[str | None] = []
        with contextlib.suppress(Exception):  # its calls are recorded all the same
            program = reader.program_of(request.module)
            if not (program.helpers or graph.why_unchecked(request.module)):
                self._lines = [short_place(step.line) for step in program.steps]
                params = [program.params[n] for n in self._order]
                self._form = {"params": params, "steps": program.body, "returned": program.returned}
                self._form["ops"] = [step.op for step in program.steps]

    def call(self, compiled: Function, *arguments: Any) -> Any:
        if private.has_fake(arguments):
            return compiled(*arguments)
        writer, stream, inputs = self._writer, self._writer.stream, None
        with _hidden():
            with writer.or_skipped(self._name):
                if not all(map(can_copy, arguments)):
                    raise NotImplementedError("its arguments are not all dense tensors and numbers")
                state, versions = _state_of(torch.default_generator), _versions(arguments)
                backward, ordered = (
                    BackwardPass(arguments, lambda x: values.as_input(stream, x)),
                    [arguments[n] for n in self._order],
                )
                inputs = [
                    values.as_input(stream, x) if torch.is_tensor(x) else plain(NUMBER, repr(x))
                    for x in ordered
                ]
            with stream.within("torch", self._name):
                returned = compiled(*arguments)
            with writer.or_skipped(self._name):
                if inputs is not None:
                    draws = state != _state_of(torch.default_generator)
                    inputs += [state] * draws
                    changed = {
                        n
                        for n, pair in enumerate(zip(versions, _versions(arguments), strict=True))
                        if len({*pair}) > 1
                    }
                    found = outputs_of(arguments, returned).items()
                    results = {
                        key: x for key, x in found if key.kind == "result" or key.number in changed
                    }
                    dtype = (
                        str(torch.get_autocast_dtype("cpu"))
                        if torch.is_autocast_enabled("cpu")
                        else None
                    )
                    needs = [
                        torch.is_grad_enabled() and getattr(x, "requires_grad", False)
                        for x in ordered
                    ]
                    write = functools.partial(self._write, draws, dtype, tuple(needs))
                    write(self._name, inputs, {}, results)
                    if any(needs):
                        backward.intercept(
                            arguments,
                            returned,
                            functools.partial(self._backward, write, inputs, stream),
                        )
        return returned

    def _backward(
        self,
        write: Function,
        inputs: list[str],
        forward: Stream,
        cotangents: Gradients,
        run: Callable[[], Gradients],
    ) -> None:
        name, stream = f"the gradient of {self._name}", self._writer.stream
        with _hidden():
            with stream.within("torch", name):
                gradients = {key: x for key, x in run().items() if x is not None}
            with self._writer.or_skipped(name):
                if stream is not forward:
                    raise NotImplementedError("it runs in another thread than its forward pass")
                write(name, inputs, cotangents, gradients)

    def _write(
        self,
        draws: bool,
        autocast: str | None,
        needs: tuple[bool, ...],
        name: str,
        inputs: list[str],
        cotangents: Gradients,
        results: Gradients,
    ) -> None:
        stream = self._writer.stream
        seeds, outputs = (
            dict(sorted((self._placed(k), x) for k, x in each.items()))
            for each in (cotangents, results)
        )
        details = {
            "autocast": autocast,
            "needs_gradient": needs,
            "cotangents": (*seeds,),
            "outputs": (*outputs,),
        }
        form = self._form and {**self._form, **details}
        program = stream.program(
            (self, name, draws, *details.values()),
            lambda: Program("torch", name, form, True, draws, self._lines),
        )
        inputs = [*inputs, *seeds.values()]
        stream.call(program, inputs, [values.as_output(stream, x) for x in outputs.values()])

    def _placed(self, key: OutputKey) -> OutputKey:
        is_of_input = key.kind in ("input", "gradient")
        return key._replace(number=self._order.index(key.number)) if is_of_input else key


def _versions(arguments: Sequence[Any]) -> list[Any]:
    return [
        torch.is_tensor(x) and not x.is_inference() and private.version_of(x) for x in arguments
    ]


def _state_of(generator: Any) -> str:
    with private.unobserved():
        return plain(GENERATOR, xxhash.xxh3_64_hexdigest(generator.get_state().numpy()))


def _settings() -> dict[str, Any]:
    return {
        "default dtype": str(torch.get_default_dtype()),
        "flush denormal": sys.float_info.min * 0.5 == 0,
        "float32 products": devices.onednn_precision("matmul"),
        "float32 convolutions": devices.onednn_precision("conv"),
        "fast math": next(filter(None, map(os.getenv, VARIABLES)), "").lower() in ("bf16", "any"),
        "oneDNN": torch.backends.mkldnn.enabled,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "threads": torch.get_num_threads(),
        "CPU capability": torch.backends.cpu.get_cpu_capability(),
    }
