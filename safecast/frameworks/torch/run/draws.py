"""Repeats a call's random draws from a generator of its own.

Setting torch's generator back would make other threads draw their numbers twice.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from safecast.frameworks.torch import devices, private
from safecast.frameworks.torch.ir.calls import may_draw, named_arguments
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run.arithmetic import plainly
from safecast.frameworks.torch.run.snapshot import Snapshot


class Draws(private.DispatchMode):  # type: ignore[misc]
    """Within it, only code that is already compiled may run."""

    supports_higher_order_operators = True

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._device, self._usual = snapshot.device, devices.generator_of(snapshot.device)
        self.generator = self._usual.clone_state().set_state(snapshot.random_state)

    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not private.is_operator(op):  # a checkpoint's, which saves the generator's state
            return self.lent(op, *args, **kwargs or {})
        options = kwargs or {}
        return self.draw(op, args, options) if may_draw(op, args, options) else op(*args, **options)

    def draw(
        self,
        op: Operator,
        arguments: Sequence[Any],
        options: Mapping[str, Any],
        compute: Callable[..., Any] = plainly,
    ) -> Any:
        if named_arguments(op, arguments, options).get("generator") is not None:
            return compute(op, arguments, options)
        place = torch.device(options.get("device") or devices.device_of(arguments))
        if place.type != self._device.type:
            raise NotImplementedError("it draws random numbers on a second device")
        if overload := _with_generator(op):
            return compute(overload, arguments, {**options, "generator": self.generator})
        return self.lent(compute, op, arguments, options)

    def within(self, function: Callable[..., Any], /, *arguments: Any) -> Any:
        with self:
            return function(*arguments)

    def lent(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """For what can take no generator: torch's own is in our state for this one call."""
        with devices.keeping_random_state(self._device):
            self._usual.set_state(self.generator.get_state())
            result = function(*arguments, **options)
            self.generator.set_state(self._usual.get_state())
        return result


@functools.cache
def _with_generator(op: Operator) -> Operator | None:
    def others(overload: Operator) -> list[tuple[str, str]]:
        return [each for each in private.parameter_types(overload) if each[0] != "generator"]

    for overload in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        if "generator" in dict(private.parameter_types(overload)) and others(overload) == others(
            op
        ):
            return overload
    return None
