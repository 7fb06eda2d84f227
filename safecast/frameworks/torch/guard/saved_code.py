"""The calls stage, for code that `aot_compile` saved. Its other cures were saved with it."""

from __future__ import annotations

from typing import Any

import torch

from safecast.adapter import Guard
from safecast.frameworks.torch import private
from safecast.frameworks.torch.devices import device_of
from safecast.frameworks.torch.guard.compilation import Compilation
from safecast.frameworks.torch.guard.compiled_calls import watch_calls
from safecast.frameworks.torch.guard.stages import Stages
from safecast.frameworks.torch.private import Function
from safecast.table import Rule

_ADVICE = "Saved code has no graph to run op by op. Call the function that it was made from."


class _WithoutGraph(Compilation):
    def cure(self, rule: Rule, *subject: Any) -> Any:
        if rule.remedy.name != "reject-backward":
            self.guard.refuse(rule, _ADVICE, None)
        return super().cure(rule, *subject)


def watch_saved(guard: Guard, stages: Stages, loaded: Function) -> Function:
    empty = torch.fx.GraphModule({}, torch.fx.Graph())
    watched: Function | None = None

    def call(*inputs: Any) -> Any:
        nonlocal watched
        if watched is None:
            devices = [device_of(inputs).type]
            compilation = _WithoutGraph(guard, stages, empty, guard.cures, {}, devices)
            watched = watch_calls(compilation, loaded, inputs)
        return watched(*inputs)

    return private.in_place_of(loaded, call)
