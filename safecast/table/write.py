"""Writes rules: as plain data in the words of a rule file, and as TOML."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from safecast.table.model import Condition, Pattern, Remedy, Rule
from safecast.table.parse import FORMAT
from safecast.table.ranges import Range

_FILE_KEYS = {"ops": "op", "dtypes": "dtype", "probes": "probe"}


def as_data(rule: Rule, keys: Collection[str] | None = None) -> dict[str, Any]:
    """With groups spelled out, and fit for JSON. All keys, if none are named."""
    data: dict[str, Any] = _plain(rule)
    return {k: v for k, v in data.items() if k != "source" and (keys is None or k in keys)}


def _plain(value: Any) -> Any:
    if isinstance(value, Range):
        return value.text
    if isinstance(value, Remedy):
        return {"name": value.name, **value.arguments}
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Pattern):
            fields["attrs"] = dict(value.attrs)
        if isinstance(value, Condition):
            fields |= fields.pop("gpu")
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
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value


def as_toml(framework: str, rules: Sequence[Mapping[str, Any]]) -> str:
    """A rule file. Each rule has the keys of one, with a list of tables as its `probe`."""
    import tomlkit

    def inline(value: Any) -> Any:
        if isinstance(value, Mapping):
            table = tomlkit.inline_table()
            table.update({key: inline(item) for key, item in value.items()})
            return table
        if isinstance(value, list | tuple):
            array = tomlkit.array()
            array.extend(map(inline, value))
            return array
        if isinstance(value, str) and "\n" in value:
            return tomlkit.string(value, literal="'''" not in value, multiline=True)
        return value

    def block(keys: Mapping[str, Any]) -> dict[str, Any]:
        return {k: list(map(block, v)) if k == "probe" else inline(v) for k, v in keys.items()}

    return tomlkit.dumps({"format": FORMAT, "framework": framework, "rule": [*map(block, rules)]})
