"""Stands around each call of a compiled graph and its backward pass, for the faults that turn on
what the program does with them: neither shows in the graph."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import Node

from safecast.frameworks.torch import devices, private
from safecast.frameworks.torch.guard.compilation import Compilation
from safecast.frameworks.torch.ir.calls import NO_TENSOR, flattened, truth
from safecast.frameworks.torch.private import Function
from safecast.table import Rule
from safecast.table.graph import SingleOp

_CALL = "safecast_call"


@dataclass(slots=True)
class ForwardCall:
    """What a backward pass knows of its forward pass. It keeps no tensor alive but parameters."""

    watcher: _Watcher
    held: list[Any]
    """The inputs, with weak references in place of other tensors."""
    bases: list[Any]
    """For each tensor input: weakly, the tensor whose version it shares."""
    versions: list[int]
    has_hooks: bool

    def inputs(self) -> list[Any]:
        """None stands for a tensor that is gone."""
        return [x() if type(x) is weakref.ref else x for x in self.held]

    def changed(self) -> list[Any]:
        bases = (x() if type(x) is weakref.ref else x for x in self.bases)
        pairs = zip(bases, self.versions, strict=True)
        return [x for x, version in pairs if x is not None and private.version_of(x) != version]


def watch_calls(compilation: Compilation, compiled: Function, examples: Sequence[Any]) -> Function:
    # Compiled autograd hands over a list, whose tensors the code frees as it goes.
    has_list = any(isinstance(x, list) for x in examples)
    if has_list or not compilation.stages.of("calls", compilation.devices[0]):
        return compiled
    watcher = _Watcher(compilation)
    run = compiled
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples):
        run = functools.partial(watcher.train, compiled)

    def call(*inputs: Any) -> Any:
        if private.is_in_dual_level() and any(map(_has_tangent, inputs)):
            for rule in watcher.due("compiled_forward", tangents=True):
                return compilation.cure(rule, inputs)
        return run(*inputs)

    return private.in_place_of(compiled, call)


class End(NamedTuple):
    position: int
    is_base: bool
    tensor: Any


def compiled_ends(values: Sequence[Any], first: int) -> list[End]:
    """The values, or else their bases, that left a compiled node of number `first` or later."""
    ends = []
    for position, value in enumerate(values):
        forms = (value, private.base_of(value)) if torch.is_tensor(value) else ()
        for is_base, x in enumerate(forms):
            node = getattr(x, "grad_fn", None)
            if private.is_compiled_backward(node) and private.autograd_number(node) >= first:
                ends.append(End(position, bool(is_base), x))
                break
    return ends


def _has_tangent(x: Any) -> bool:
    return torch.is_tensor(x) and forward_ad.unpack_dual(x).tangent is not None


class _Watcher:
    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self.autocasts = devices.autocasts()
        self.outputs: dict[int, tuple[int, bool]] = {}
        """For each result of the autograd node: the graph's output, and if it is its base."""
        self._tensors: list[int] | None = None
        self._transient: list[int] = []

    def due(self, op: str, **attributes: bool) -> list[Rule]:
        """Fires the rules that match, and gives those to apply."""
        view = SingleOp(op, NO_TENSOR, (), {name: truth(x) for name, x in attributes.items()})
        compilation, device = self.compilation, self.compilation.devices[0]
        rules = [rule for _, rule in compilation.stages.find("calls", view, device)]
        return [r for r in rules if compilation.guard.fire(r, compilation.last_line, device=device)]

    def train(self, compiled: Function, *inputs: Any) -> Any:
        first = private.next_autograd_number()
        outputs = compiled(*inputs)
        if self._tensors is None:
            self._learn(inputs, outputs, first)
        for position, is_base in self.outputs.values():
            node = (private.base_of(outputs[position]) if is_base else outputs[position]).grad_fn
            setattr(node, _CALL, self._note(inputs))
            break
        return outputs

    def _learn(self, inputs: Sequence[Any], outputs: Sequence[Any], first: int) -> None:
        """Dynamo's guards keep all of this the same from call to call."""
        tensors = [n for n, x in enumerate(inputs) if torch.is_tensor(x) and not x.is_inference()]
        self._transient = [n for n in tensors if not isinstance(inputs[n], torch.nn.Parameter)]
        found: dict[int, tuple[int, bool]] = {}
        for position, is_base, x in compiled_ends(outputs, first):
            if not found:
                private.wrap_backward_class(x.grad_fn, _backward)
            found.setdefault(x.output_nr, (position, is_base))
        self.outputs, self._tensors = found, tensors

    def _note(self, inputs: Sequence[Any]) -> ForwardCall:
        held, bases, tensors = list(inputs), list(inputs), self._tensors or ()
        for n in self._transient:
            held[n], base = weakref.ref(inputs[n]), private.base_of(inputs[n])
            bases[n] = held[n] if base is None else weakref.ref(base)
        versions = [private.version_of(inputs[n]) for n in tensors]
        has_hooks = private.has_saved_tensor_hooks()
        return ForwardCall(self, held, [bases[n] for n in tensors], versions, has_hooks)


def _backward(original: Function, node: Node, *cotangents: Any) -> Any:
    if (call := getattr(node, _CALL, None)) is None:
        return original(node, *cotangents)
    # Under hooks, as of a checkpoint, eager autograd checks no version either.
    is_stale = not call.has_hooks and _holds_any(node, call.changed())
    if is_stale or torch.is_grad_enabled():
        attributes = {"stale_input": is_stale, "create_graph": torch.is_grad_enabled()}
        for rule in call.watcher.due("compiled_backward", **attributes):
            found = call.watcher.compilation.cure(rule, rule, call, node, flattened(cotangents))
            if found is not None:
                return found
    return original(node, *cotangents)


def _holds_any(node: Node, tensors: list[Any]) -> bool:
    def addresses(values: Sequence[Any]) -> set[int]:
        plain = (x for x in values if type(x) in (torch.Tensor, torch.nn.Parameter))
        return {x.untyped_storage().data_ptr() for x in plain if x.layout == torch.strided} - {0}

    return bool(tensors and addresses(tensors) & addresses(node.saved_tensors))
