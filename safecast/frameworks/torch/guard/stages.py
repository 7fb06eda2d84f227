"""Sorts rules by where they are matched, which their remedies decide."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from safecast.adapter import Guard
from safecast.frameworks.torch.ir.fx_view import FxView, device_type_of
from safecast.frameworks.torch.vocabulary import VOCABULARY
from safecast.table import Rule
from safecast.table.graph import GraphView
from safecast.table.match import Matcher

COMPILE_STAGES = ("source", "graph", "loops", "calls")
EAGER_STAGES = ("kernels", "convolution")
_ADAPTER = Path(__file__).parents[1]
_DECIDING = (
    "guard/**/*.py",
    "ir/*.py",
    "devices.py",
    "private.py",
    "vocabulary.py",
    "../../table/*.py",
)
_INLINED = ("scalar-loop", "widen")
"""These cure maths that Inductor's C++ takes from the same headers as the eager kernels do."""


def stage_of(rule: Rule) -> str:
    """The module of `remedies` that holds the rule's remedy."""
    module = VOCABULARY.remedies[rule.remedy.name].function.partition(".")[0]
    return {"writes": "source", "cuda_kernels": "kernels"}.get(module, module)


def is_matched_in(rule: Rule, stage: str) -> bool:
    """The stage "whole" is the part of "graph" that can keep an op from being decomposed."""
    if stage == "whole":
        return rule.remedy.name == "fallback"
    return stage_of(rule) == stage or (stage == "graph" and rule.remedy.name in _INLINED)


def remedy_of(rule: Rule) -> Callable[..., Any]:
    return VOCABULARY.remedy(f"{__package__}.remedies", rule.remedy.name)


def active_rules(guard: Guard) -> dict[str, Sequence[Rule]]:
    return {device: guard.active_rules(guard.facts(device)) for device in guard.devices}


class Stages:
    def __init__(
        self, guard: Guard, active: Mapping[str, Sequence[Rule]], names: Sequence[str]
    ) -> None:
        """`active` has the rules of each device."""
        self.by_device = {
            device: [r for r in rules if any(is_matched_in(r, name) for name in names)]
            for device, rules in active.items()
        }
        self.rules = tuple(dict.fromkeys(r for rules in self.by_device.values() for r in rules))
        self.has_failed = False
        """True once a bug of the guard has left some code unchecked."""
        self._guard = guard
        self._matchers: dict[str, Matcher] = {}

    def __getitem__(self, stage: str) -> Matcher:
        if stage not in self._matchers:
            self._matchers[stage] = self._guard.matcher(self.of(stage))
        return self._matchers[stage]

    def of(self, stage: str, device: str | None = None) -> list[Rule]:
        rules = self.rules if device is None else self.by_device.get(device, ())
        return [rule for rule in rules if is_matched_in(rule, stage)]

    def ops(self, stage: str, device: str | None = None) -> frozenset[str]:
        return frozenset().union(*(p.ops for rule in self.of(stage, device) for p in rule.match))

    def find(self, stage: str, graph: GraphView, device: str) -> list[tuple[Any, Rule]]:
        """In a graph of FX, each op is on its own device."""
        place = device_type_of if isinstance(graph, FxView) else lambda _: device
        matches = self[stage].find(graph)
        return [(op, rule) for op, rule in matches if rule in self.by_device.get(place(op), ())]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with anything of safecast's that could change compiled code."""
        cures = {
            device: [(r.id, r.match, r.remedy) for r in rules]
            for device, rules in self.by_device.items()
        }
        digest = hashlib.sha256(_text(cures).encode())
        for path in sorted(path for place in _DECIDING for path in _ADAPTER.glob(place)):
            digest.update(path.read_bytes())
        return digest.hexdigest()[:16]


def _text(value: Any) -> str:
    """Like `repr`, but the same in every process, which the order of a set is not."""
    if dataclasses.is_dataclass(value):
        return _text([getattr(value, field.name) for field in dataclasses.fields(value)])
    if isinstance(value, Mapping):
        return _text(sorted(value.items()))
    if isinstance(value, (list, tuple)):
        return f"[{','.join(map(_text, value))}]"
    return repr(sorted(value) if isinstance(value, frozenset) else value)
