"""A rule as plain data, in the words of a rule file, with groups spelled out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from safecast.table.model import Pattern, Remedy, Rule
from safecast.table.ranges import Range

_FILE_KEYS = {"ops": "op", "dtypes": "dtype", "probes": "probe"}


def as_data(rule: Rule) -> dict[str, Any]:
    data: dict[str, Any] = _plain(rule)
    del data["source"]
    return data


def _plain(value: Any) -> Any:
    if isinstance(value, Range):
        return value.text
    if isinstance(value, Remedy):
        return {"name": value.name, **value.arguments}
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Pattern):
            fields["attrs"] = dict(value.attrs)
        kept = {name: item for name, item in fields.items() if item or item is False}
        return {_FILE_KEYS.get(name, name): _plain(item) for name, item in kept.items()}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, float) and value - value != 0:
        return str(value)  # JSON has no NaN or infinity
    return value
