"""Runs Dynamo's graph op by op, with a chosen arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from safecast._signals import handlers_wait
from safecast.frameworks.torch import devices, private
from safecast.frameworks.torch.ir.calls import flattened, may_draw, op_name
from safecast.frameworks.torch.ir.fx_view import node_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run import inductor_random
from safecast.frameworks.torch.run.arithmetic import in_float64, plainly
from safecast.frameworks.torch.run.draws import Draws
from safecast.frameworks.torch.run.observing import Cotangents, Observation, Thinning, observe
from safecast.frameworks.torch.run.roundings import Roundings
from safecast.frameworks.torch.run.snapshot import Snapshot, address, written_by
from safecast.judge import OutputKey

_SPARE_BYTES, _LARGE = 2**27, 2**17
Arithmetic = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]


class WritesToShared(Exception):
    """The run was stopped before it changed an argument that it shares with the caller."""


class UncompiledRun(private.DispatchMode):  # type: ignore[misc]
    """For one use. It raises NotImplementedError past its limits."""

    supports_higher_order_operators = True

    def __init__(
        self,
        module: GraphModule,
        snapshot: Snapshot,
        draws_as_inductor: bool,
        compute: Arithmetic = plainly,
    ) -> None:
        super().__init__()
        self._module, self._snapshot, self._compute = module, snapshot, compute
        self._draws_as_inductor = draws_as_inductor
        self.draws = Draws(snapshot)
        self._is_dropout = False
        self._passed_on: set[int] = set()
        self.has_drawn, self.roundings = False, Roundings()
        self.writes_to_inputs, self._inputs = False, set[int]()
        self._limits = snapshot.limits()
        self.may_be_copied: set[OutputKey] = set()
        """Inputs that a dropout returned as they were, which torch does not promise."""

    def observe(
        self,
        cotangents: Cotangents,
        only: Collection[OutputKey] | None = None,
        thinned: Thinning | None = None,
    ) -> Observation:
        snapshot, widen = self._snapshot, self._compute is in_float64
        self._limits.need_bytes(snapshot.copied_bytes)
        run = self._run if cotangents or snapshot.is_thorough else self._run_saving_nothing
        with handlers_wait():
            return observe(
                run, snapshot, cotangents, only, widen=widen, within=self, thinned=thinned
            )

    def _run_saving_nothing(self, *inputs: Any) -> Any:
        if private.differentiates_within(self._module):
            return self._run(*inputs)
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda x: x):
            return self._run(*inputs)

    def _run(self, *inputs: Any) -> Any:
        tensors = {n: address(x) for n, x in enumerate(inputs) if torch.is_tensor(x)}
        self._inputs = set(tensors.values())
        returned = self.interpret(self._module, *inputs)
        self.may_be_copied = {
            OutputKey("input", n) for n in tensors if tensors[n] in self._passed_on
        }
        return returned

    def interpret(self, module: GraphModule, *inputs: Any) -> Any:
        return _NodeByNode(module, self._run_node).run(*inputs)

    def _run_node(self, node: Node, arguments: Any, options: Any) -> Any:
        name = node_name(node)
        if name == "tag_activation_checkpoint":  # only a hint for the partitioner
            return self.interpret(*arguments)
        is_in_place = options.get("inplace") or (name == "dropout" and any(arguments[3:]))
        self._is_dropout = (name == "dropout" or "attention" in name) and not is_in_place
        result = node.target(*arguments, **options)
        if "dropout" in name and torch.is_tensor(result):
            self._passed_on.add(address(result))
        return result

    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        self._limits.need_seconds()
        if private.is_operator(op) and (written := written_by(op, args, options)):
            self._before_writing(op, written, args)
        result = self._dispatch(op, args, options)
        self.roundings.note(op, args, options, result)
        made = () if private.is_operator(op) and op.is_view else flattened([result])
        if any(torch.is_tensor(x) and x.numel() > _LARGE for x in made):
            self._limits.need_bytes(0)
        return result

    def _before_writing(self, op: Operator, written: list[Any], arguments: Sequence[Any]) -> None:
        places = {address(x) for x in written if private.has_memory(x)}
        self.writes_to_inputs |= bool(places & self._inputs)
        if places & self._snapshot.shared:
            raise WritesToShared

    def _dispatch(self, op: Operator, args: Any, options: Any) -> Any:
        if not private.is_operator(op):  # a branch or a loop
            return op(*map(self._within, args), **options)
        if may_draw(op, args, options):
            self.has_drawn = True
            if self._draws_as_inductor and "attention" not in op_name(op):
                if self._snapshot.device != devices.CPU:  # it draws all its seeds in one call
                    raise NotImplementedError("Inductor's random draws on a GPU cannot be repeated")
                drawn = inductor_random.as_inductor(
                    op, args, options, self, self.draws, is_dropout=self._is_dropout
                )
                if drawn is not NotImplemented:
                    return drawn
            return self.draws.draw(op, args, options, self._compute)
        if torch.Tag.pointwise in op.tags and _is_huge_broadcast(args):
            raise NotImplementedError("a plain run would take too much memory")
        result = self._compute(op, args, options)
        if op_name(op).startswith("_foreach_") and op_name(op).endswith("_"):
            # Under a mode torch does not, and autograd would miss the write to a view.
            torch.autograd.graph.increment_version(args[0])
        return result

    def _within(self, argument: Any) -> Any:
        if not isinstance(argument, torch.fx.GraphModule):
            return argument
        return functools.partial(self._run_part, argument)

    def _run_part(self, module: GraphModule, *inputs: Any) -> Any:
        with self:
            return self.interpret(module, *inputs)


def _is_huge_broadcast(arguments: Sequence[Any]) -> bool:
    """Compiled code fuses such a result away, as it does the differences of all pairs."""
    tensors = [x for x in arguments if torch.is_tensor(x) and x.layout == torch.strided]
    if math.prod(x.numel() * x.itemsize for x in tensors) <= _SPARE_BYTES:
        return False
    size = math.prod(torch.broadcast_shapes(*(x.shape for x in tensors)))
    held = max(x.untyped_storage().nbytes() // x.itemsize for x in tensors)
    return bool(size > 4 * held and size * max(x.itemsize for x in tensors) > _SPARE_BYTES)


class _NodeByNode(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: GraphModule, call: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__(module)
        self._call, self.extra_traceback = call, False

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        return self._call(node, *self.fetch_args_kwargs_from_env(node))
