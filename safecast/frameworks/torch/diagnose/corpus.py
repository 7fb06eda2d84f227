"""Runs in a sandbox: everyday programs, to see what else a drafted rule fires on."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from safecast.frameworks.torch import private
from safecast.frameworks.torch.diagnose import patterns
from safecast.frameworks.torch.guard.graph_capture import graphs_seen
from safecast.frameworks.torch.guard.stages import stage_of
from safecast.frameworks.torch.run import compiler
from safecast.frameworks.torch.run.program import Program
from safecast.table import Rule
from safecast.table.graph import GraphView


def _convolutions() -> Any:
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Conv2d(16, 16, 1), nn.AdaptiveAvgPool2d(1))


def _language_model() -> Any:
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(50, 32), layer, nn.Linear(32, 50), nn.LogSoftmax(-1))


_MODELS: Mapping[str, Callable[[], tuple[Any, Any]]] = {
    "a perceptron": lambda: (nn.Sequential(nn.Linear(8, 32), nn.Tanh()), torch.rand(4, 8)),
    "a convolutional net": lambda: (_convolutions(), torch.rand(2, 3, 16, 16)),
    "a transformer": lambda: (_language_model(), torch.randint(50, (2, 12))),
}


class _SeenEnough(Exception):
    """The C++ compiler would take far longer than all before it."""


def _stop(original: private.Function, *arguments: Any, **options: Any) -> None:
    raise _SeenEnough


@functools.cache
def _graphs(name: str, is_eager: bool) -> list[GraphView]:
    model, batch = _MODELS[name]()
    if is_eager:
        with patterns.KernelCalls() as eager:
            model(batch).sum().backward()
        return list(eager.calls)

    def train() -> None:
        with contextlib.suppress(Exception):
            torch.compile(model)(batch)

    with compiler.surroundings(Program((), (), ())):
        importlib.import_module(private.WRITE_CODE.partition(":")[0])
        undo = private.wrap(private.WRITE_CODE, _stop)
        try:
            return graphs_seen(train)
        finally:
            undo()


def fires_on_healthy(rule: Rule) -> dict[str, bool]:
    is_eager = stage_of(rule) == "kernels"
    return {
        f"training {name}": bool(patterns.matched(_graphs(name, is_eager), [rule]))
        for name in _MODELS
    }
