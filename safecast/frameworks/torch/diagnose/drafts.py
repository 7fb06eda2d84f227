"""The remedies that are worth trying on a case, narrowest first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from safecast.diagnose.backend import Draft
from safecast.frameworks.torch.vocabulary import VIEWS, VOCABULARY

Candidates = tuple[str, str, Sequence[Mapping[str, Any]]]
"""An op's stage, its name, and its patterns."""

# Each with the stage whose ops it is tried on, and whether those are views.
_ORDER = (
    ("decline", "loops", False),
    ("remove-dropout", "source", False),
    ("restride-base", "graph", True),
    ("save-random", "graph", False),
    ("conceal", "graph", False),
    ("fallback", "whole", False),
    ("fallback", "graph", False),
    ("copy-operands", "graph", False),
    ("copy-operands", "graph", True),
    ("fallback", "graph", True),
    *((name, "kernels", False) for name, spec in VOCABULARY.remedies.items() if spec.ops
      and spec.function.startswith("kernels.")),
    ("widen", "kernels", False),
)  # fmt: skip
_MOST_OPS = 16


def drafts(
    seen: Sequence[Candidates], probe: Mapping[str, Any], is_compiled: bool
) -> Iterator[list[Draft]]:
    def drafts_of(remedy: Mapping[str, Any], patterns: Any, is_plain: bool = False) -> list[Draft]:
        return [Draft(remedy, [pattern], probe, is_plain) for pattern in patterns]

    for remedy, stage, for_views in _ORDER:
        if stage == "kernels" and is_compiled:
            continue
        handled = VOCABULARY.remedies[remedy].ops
        fitting = [
            patterns
            for own, name, patterns in seen
            if own == stage and (name in VIEWS) == for_views and (not handled or name in handled)
        ]
        yield from (drafts_of({"name": remedy}, patterns) for patterns in fitting[:_MOST_OPS])
    source = sorted((x for x in seen if x[0] == "source"), key=lambda x: x[1] in _EVERYDAY)
    whole = sorted({name for stage, name, _ in seen if stage == "eager"} - {*VIEWS})
    for _, _, patterns in source[:1]:
        if whole:
            yield drafts_of({"name": "keep-whole", "ops": whole}, patterns)
        yield drafts_of({"name": "leave-uncompiled"}, patterns, is_plain=True)


_EVERYDAY = ("add", "sub", "mul", "truediv", "iadd", "add_", "view", "reshape", "setitem", "size")
"""A remedy for the whole graph is keyed to another op, if there is one."""
