"""Sorts rules by where they are matched, which their remedies decide."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from safecast.adapter import Guard
from safecast.frameworks.torch.vocabulary import VOCABULARY
from safecast.table import Rule
from safecast.table.match import Matcher

COMPILE_STAGES = ("source", "graph", "loops", "calls")
EAGER_STAGES = ("kernels", "convolution")
_ADAPTER = Path(__file__).parents[1]
_DECIDING = ("guard/**/*.py", "ir/*.py", "private.py", "vocabulary.py", "../../table/*.py")
_INLINED = ("scalar-loop", "widen")
"""These cure maths that Inductor's C++ takes from the same headers as the eager kernels do."""


def stage_of(rule: Rule) -> str:
    """The module of `remedies` that holds the rule's remedy."""
    module = VOCABULARY.remedies[rule.remedy.name].function.partition(".")[0]
    return "source" if module == "writes" else module


def is_matched_in(rule: Rule, stage: str) -> bool:
    """The stage "whole" is the part of "graph" that can keep an op from being decomposed."""
    if stage == "whole":
        return rule.remedy.name == "fallback"
    return stage_of(rule) == stage or (stage == "graph" and rule.remedy.name in _INLINED)


def remedy_of(rule: Rule) -> Callable[..., Any]:
    return VOCABULARY.remedy(f"{__package__}.remedies", rule.remedy.name)


class Stages:
    def __init__(self, guard: Guard, rules: Sequence[Rule], names: Sequence[str]) -> None:
        self.rules = tuple(r for r in rules if any(is_matched_in(r, name) for name in names))
        self.has_failed = False
        """True once a bug of the guard has left some code unchecked."""
        self._guard = guard
        self._matchers: dict[str, Matcher] = {}

    def __getitem__(self, stage: str) -> Matcher:
        if stage not in self._matchers:
            self._matchers[stage] = self._guard.matcher(self.of(stage))
        return self._matchers[stage]

    def of(self, stage: str) -> list[Rule]:
        return [rule for rule in self.rules if is_matched_in(rule, stage)]

    def ops(self, stage: str) -> frozenset[str]:
        return frozenset().union(*(p.ops for rule in self.of(stage) for p in rule.match))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with anything of safecast's that could change compiled code."""
        digest = hashlib.sha256(_text([(r.id, r.match, r.remedy) for r in self.rules]).encode())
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
