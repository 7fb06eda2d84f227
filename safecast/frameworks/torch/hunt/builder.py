"""A program that is being drawn, with the values that it has so far."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import torch

from safecast.frameworks.torch.guard import probe_language
from safecast.frameworks.torch.hunt import values
from safecast.frameworks.torch.hunt.undefined import RejectUndefined
from safecast.frameworks.torch.run import compiler, reader, tensors
from safecast.frameworks.torch.run.arithmetic import is_inexact
from safecast.frameworks.torch.run.observing import observe
from safecast.frameworks.torch.run.program import TorchCase, pruned
from safecast.frameworks.torch.run.snapshot import copies
from safecast.judge import Case


class ProgramBuilder:
    def __init__(self, chance: Random, *, is_wild: bool, has_gradients: bool) -> None:
        self.chance, self.is_wild, self.has_gradients = chance, is_wild, has_gradients
        self.inputs: dict[str, Any] = {}
        self.lines: list[str] = []
        self.live: dict[str, Any] = {}
        """Inputs and results by name, as the lines have left them."""

    @property
    def tensors(self) -> list[str]:
        return [name for name, value in self.live.items() if torch.is_tensor(value)]

    def take(self, value: Any, name: str = "") -> str:
        """Makes it an input."""
        name = name or f"in{len(self.inputs)}"
        if self.has_gradients and is_inexact(value):
            value.requires_grad_()
        self.inputs[name], self.live[name] = value, copies([value])[0][0]
        return name

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> str:
        is_wild = self.is_wild and self.chance.random() < 0.6
        numbers = values.numbers(self.chance, shape, dtype, is_wild)
        return self.take(values.laid_out(self.chance, numbers))

    def write(self, line: str) -> None:
        """Raises if the line is not valid. Call it within `trying`."""
        with RejectUndefined():
            probe_language.run(line, self.live)
        self.lines.append(line)

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """If the block raises, all is as it was before."""
        inputs, lines = dict(self.inputs), list(self.lines)
        try:
            yield
        except Exception:
            self.inputs, self.lines = inputs, []
            self.live = dict(zip(inputs, copies(list(inputs.values()))[0], strict=True))
            for line in lines:
                self.write(line)

    def case(self, results: Sequence[str] = (), **settings: Any) -> TorchCase:
        """It also returns all that no line uses. Raises if its gradient is not valid."""
        words = re.findall(r"\w+", " ".join(self.lines))
        unused = [n for n in self.tensors if n not in self.inputs and words.count(n) == 1]
        returned = f"[{', '.join(dict.fromkeys((*unused, *results)))}]"
        module = probe_language.trace("\n".join((*self.lines, returned)), list(self.inputs))
        written = replace(reader.program_of(module), **settings)
        case = pruned(Case(written, tuple(tensors.packed(list(self.inputs.values())))))
        if not case.program.steps:
            raise ValueError("it does nothing")
        case = Case(compiler.annotated(case), case.inputs)
        observe(compiler.function_of(case.program), compiler.snapshot_of(case), "made up")
        return case
