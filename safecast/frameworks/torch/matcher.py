"""Finds the rule that a convolution meets."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from safecast.table import Pattern, Range, Rule


def first_match(
    rules: Iterable[Rule], op: str, weight: Any, stride: Sequence[int], dilation: Sequence[int]
) -> Rule | None:
    """An attribute is tested by its largest value over the spatial axes."""
    dtype = str(weight.dtype).removeprefix("torch.")
    sizes = {"kernel": weight.shape[2:], "stride": stride, "dilation": dilation}

    def matches(pattern: Pattern) -> bool:
        return (
            op in pattern.ops
            and (not pattern.dtypes or dtype in pattern.dtypes)
            and (pattern.rank is None or weight.dim() in pattern.rank)
            and all(
                isinstance(test, Range) and max(sizes[name], default=1) in test
                for name, test in pattern.attrs
            )
        )

    return next((rule for rule in rules if any(map(matches, rule.match))), None)
