"""Runs a frame, as traced or as written, and undoes all that it has done."""

from __future__ import annotations

import contextlib
import inspect
import os
import random
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from safecast.frameworks.torch import devices, private, private_frames
from safecast.frameworks.torch.ir.calls import flattened, may_draw, named_arguments, op_name
from safecast.frameworks.torch.ir.fx_view import node_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.private_frames import GRAPH_PREFIX, Trace
from safecast.frameworks.torch.run import graph, python_state
from safecast.frameworks.torch.run.arithmetic import is_inexact, plainly
from safecast.frameworks.torch.run.observing import made_up
from safecast.frameworks.torch.run.reference import Arithmetic, UncompiledRun
from safecast.frameworks.torch.run.snapshot import Snapshot, address, is_ordinary, memory

_MOST_WRITTEN_BYTES, _MOST_GRADIENT_BYTES = 2**25, 2**24
_DRAWING_NAMES = {"random", *random.__all__} - {"sample", "seed"}
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_NOT_ALONE = "it has effects, which cannot be undone while other threads run"
RANDOM_STATE = "the state of `random`"


class Stopped(BaseException):
    """No `except Exception` of the user's may catch it. It says why the run cannot go on."""


@dataclass(frozen=True)
class Frame:
    """One call, as it begins."""

    trace: Trace
    arguments: Mapping[str, Any]
    globals: dict[str, Any]
    cells: tuple[Any, ...]

    @classmethod
    def of(cls, trace: Trace, frame: types.FrameType, cells: tuple[Any, ...]) -> Frame:
        local, names = frame.f_locals, _parameters(trace.original)
        return cls(trace, {name: local[name] for name in names}, frame.f_globals, cells)

    def run(self, code: types.CodeType, arguments: Mapping[str, Any]) -> Any:
        """All parameters become plain ones, since the call has bound them already."""
        flat = code.replace(
            co_argcount=len(arguments),
            co_posonlyargcount=0,
            co_kwonlyargcount=0,
            co_flags=code.co_flags & ~_VARIADIC,
        )
        return types.FunctionType(flat, self.globals, None, None, self.cells)(*arguments.values())


def _parameters(code: types.CodeType) -> Sequence[str]:
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _VARIADIC).bit_count()
    return code.co_varnames[:count]


def names_in(trace: Trace) -> set[str]:
    """That the traced code mentions, but for torch's own."""
    torchs = os.path.join(torch.__path__[0], "")
    return {
        n for code in trace.codes if not code.co_filename.startswith(torchs) for n in code.co_names
    }


class Rehearsals:
    """Of one call. Each gives all that a caller could see, by names for people.

    The traced one comes first, and shows what the call reads and writes. They raise Stopped.
    """

    def __init__(self, frame: Frame, device: torch.device, is_thorough: bool) -> None:
        self._frame, self._snapshot = frame, Snapshot((), device=device, is_thorough=is_thorough)
        self._names = names_in(frame.trace)
        self._stand_ins: dict[int, Any] = {}
        self._inputs: Sequence[Any] = ()
        self._saved: dict[int, tuple[Any, Any]] = {}
        """By address: a tensor that a run has written to, and its memory before."""
        self._earlier: dict[str, Any] = {}
        """What each entry held before, that some run has changed."""

    def complete(self, *observations: dict[str, Any]) -> None:
        """Gives each the old values of what only other runs have changed."""
        for seen in observations:
            for place, (tensor, before) in self._saved.items():
                if any(_written_name(place) in other for other in observations):
                    seen.setdefault(_written_name(place), memory(before, tensor.dtype))
            missed = {name: x for name, x in self._earlier.items() if f"type({name})" not in seen}
            seen.update(python_state.leaves_of(missed))

    def traced(self, compute: Arithmetic = plainly) -> dict[str, Any]:
        frame, run = self._frame, _UndoneRun(self._snapshot, compute, self._saved)
        (module,), code = frame.trace.graphs, frame.trace.transformed

        def call_graph(*inputs: Any) -> Any:
            if not all(is_ordinary(x) for x in inputs if torch.is_tensor(x)):
                raise Stopped("its tensors are not all dense")
            self._inputs = inputs
            return run.interpret(module, *inputs)

        name = f"__safecast_graph_{id(run)}"
        names = tuple(name if x.startswith(GRAPH_PREFIX) else x for x in code.co_names)
        frame.globals[name] = call_graph
        try:
            return self._observe(code.replace(co_names=names), run)
        finally:
            del frame.globals[name]

    def as_written(self, compute: Arithmetic = plainly) -> dict[str, Any]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(private_frames.nothing_compiles())
            if "is_compiling" in self._names:  # it must take the branches that were traced
                if not (private_frames.is_compiling_by_thread() or python_state.is_alone()):
                    raise Stopped("it asks whether it is being compiled, while other threads run")
                stack.enter_context(private_frames.as_if_compiling())
            run = _UndoneRun(self._snapshot, compute, self._saved)
            return self._observe(self._frame.trace.original, run)

    def _observe(self, code: types.CodeType, run: _UndoneRun) -> dict[str, Any]:
        frame = self._frame
        arguments = {name: self._stand_in(x) for name, x in frame.arguments.items()}
        if frame.trace.original.co_flags & inspect.CO_VARKEYWORDS:
            last = next(reversed(arguments))
            arguments[last] = dict(arguments[last])
        with contextlib.ExitStack() as undo:
            places = undo.enter_context(self._restoring_python(arguments))
            undo.enter_context(self._snapshot.modes())
            undo.enter_context(self._snapshot.casting())
            undo.enter_context(run.undoing)
            undo.callback(run.restore_memory)
            with run:
                returned = frame.run(code, arguments)
            changed = {"its result": returned}
            for place in (x for x in places if x.is_compared):
                for key, value in place.changes().items():
                    name = f"{place.name}[{key if isinstance(key, (str, int, tuple)) else ...!r}]"
                    changed[name], self._earlier[name] = value, place.earlier(key)
            seen = python_state.leaves_of(changed)
            gradients = self._gradients(seen, run)
            for name, x in seen.items():
                if torch.is_tensor(x) and private.has_memory(x):
                    seen[name] = x.detach().clone() if address(x) in self._saved else x.detach()
            for start, (tensor, _) in self._saved.items():
                if start not in run.lifted or any(x is tensor for x in self._inputs):
                    seen[_written_name(start)] = memory(tensor, tensor.dtype).clone()
            if self._names & _DRAWING_NAMES:
                seen[RANDOM_STATE] = str(hash(random.getstate()[1]))
            return {**seen, **gradients}

    def _stand_in(self, value: Any) -> Any:
        """Without its history, which a gradient must not run through."""
        if type(value) in (tuple, dict) and any(map(_has_history, flattened([_values(value)]))):
            parts = map(self._stand_in, _values(value))
            return tuple(parts) if type(value) is tuple else dict(zip(value, parts, strict=True))
        if isinstance(value, Iterator):
            raise Stopped("it is given an iterator")
        if _has_history(value) and id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = value.detach().requires_grad_()
        return self._stand_ins.get(id(value), value)

    @contextlib.contextmanager
    def _restoring_python(self, arguments: Mapping[str, Any]) -> Iterator[list[python_state.Place]]:
        frame, may_draw = self._frame, bool(self._names & _DRAWING_NAMES)
        cells = dict(zip(frame.trace.original.co_freevars, frame.cells, strict=True))
        local = dict(arguments)
        for name, cell in cells.items():
            with contextlib.suppress(ValueError):  # it is empty
                local[name] = cell.cell_contents
        places, is_alone = python_state.Places(), python_state.is_alone()
        if (frame.trace.changed or may_draw) and not is_alone:
            raise Stopped(_NOT_ALONE)
        for source, kind in frame.trace.changed:
            places.add_listed(source, kind, local, frame.globals)
        if is_alone:
            used = {name: frame.globals.get(name) for name in frame.trace.original.co_names}
            places.add_reachable({**cells, **used, **frame.arguments}, frame.trace.codes)
        states = random.getstate(), np.random.get_state()
        try:
            yield list(places.values())
        finally:
            for place in places.values():
                if place.changes():
                    place.restore()
            has_drawn = may_draw and repr(np.random.get_state()[2:]) != repr(states[1][2:])
            if may_draw:
                random.setstate(states[0])
                np.random.set_state(states[1])
        if has_drawn:
            raise Stopped("it draws from NumPy's generator, for which Dynamo takes torch's")

    def _gradients(self, seen: Mapping[str, Any], run: _UndoneRun) -> dict[str, Any]:
        roots = [x for x in seen.values() if is_inexact(x) and x.grad_fn is not None]
        leaves = {n: x for n, x in enumerate(self._inputs) if getattr(x, "requires_grad", False)}
        ops = {node_name(node) for node in graph.operations(self._frame.trace.graphs[0])}
        is_small = sum(x.nbytes for x in leaves.values()) <= _MOST_GRADIENT_BYTES
        is_private = all(x.is_leaf and not private_frames.has_hooks(x) for x in leaves.values())
        roots = [x for x in roots if private.autograd_number(x.grad_fn) >= run.first_node]
        is_worth = is_small or "autograd_function_apply" in ops
        if not (roots and leaves and is_worth and is_private) or "tag_activation_checkpoint" in ops:
            return {}
        seeds = [made_up(x, 0).to(x.dtype) for x in roots]
        with devices.casting({}), run:
            found = torch.autograd.grad(roots, [*leaves.values()], seeds, allow_unused=True)
        return {
            f"the gradient by input {n}": torch.zeros_like(leaves[n]) if x is None else x.to_dense()
            for n, x in zip(leaves, found, strict=True)
        }


def _written_name(place: int) -> str:
    return f"the tensor at {place:#x} that it writes to"


def _values(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _has_history(value: Any) -> bool:
    return torch.is_tensor(value) and value.grad_fn is not None


class _UndoneRun(UncompiledRun):
    """Saves each tensor that was there before the run, before the run writes to it."""

    def __init__(
        self, snapshot: Snapshot, compute: Arithmetic, saved: dict[int, tuple[Any, Any]]
    ) -> None:
        super().__init__(None, snapshot, False, compute)
        self._saved, self._own = saved, set[int]()
        self.lifted: set[int] = set()
        """Storages that came from Python's numbers, or from arrays that may be older."""
        self.undoing, self.first_node = contextlib.ExitStack(), private.next_autograd_number()

    def restore_memory(self) -> None:
        for tensor, before in self._saved.values():
            memory(tensor).copy_(before)

    def _before_writing(self, op: Operator, written: list[Any], arguments: Sequence[Any]) -> None:
        for tensor in written:
            if not private.has_memory(tensor):
                raise Stopped("it writes to a tensor that is not dense")
            if address(tensor) in self._own or not tensor.numel():
                continue
            needs_gradient = (getattr(x, "requires_grad", False) for x in flattened(arguments))
            is_recorded = (
                torch.is_grad_enabled() and private.schema(op).is_mutable and any(needs_gradient)
            )
            if is_recorded or torch.Tag.inplace_view in op.tags:
                raise Stopped("it changes the shape or the history of a tensor")
            if not python_state.is_alone():
                raise Stopped(_NOT_ALONE)
            if address(tensor) not in self._saved:
                sizes = (x.nbytes for _, x in self._saved.values())
                if sum(sizes, tensor.untyped_storage().nbytes()) > _MOST_WRITTEN_BYTES:
                    raise Stopped("it writes to too much memory")
                self._saved[address(tensor)] = tensor, memory(tensor).clone()
            if not tensor.is_inference():
                self.undoing.enter_context(private_frames.keeping_version(tensor))

    def _dispatch(self, op: Operator, args: Any, options: Any) -> Any:
        if not private.is_operator(op) or op.namespace not in graph.PURE_NAMESPACES | {"profiler"}:
            raise Stopped(f"it calls {op}, which may have effects")
        if (
            may_draw(op, args, options)
            and named_arguments(op, args, options).get("generator") is not None
        ):
            raise Stopped("it draws from a generator of its own")
        result = super()._dispatch(op, args, options)
        made, given = (
            _addresses(flattened(each)) for each in ([result], [*args, *options.values()])
        )
        self._own |= made - given
        if op_name(op) == "lift_fresh":
            self.lifted |= made
        return result


def _addresses(values: Sequence[Any]) -> set[int]:
    return {address(x) for x in values if torch.is_tensor(x) and private.has_memory(x)}
