"""Typed reads of parsed TOML, forgiving of letter case and stray spaces."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Mapping
from typing import Any, get_args, get_origin

from safecast._errors import SafecastError, unknown

_KIND_NAMES = {
    str: "a quoted string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


class inside:
    """Puts `place` in front of any complaint, so that the message spells the whole path.

    A generator would slow each start-up, which enters thousands of these.
    """

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, (SafecastError, ValueError)):
            raise SafecastError(f"{self._place}: {error}") from None


def word(value: Any, kind: str = "word", valid: Collection[str] | None = None) -> str:
    cleaned = str(typed(value, str)).strip().lower()
    if valid is not None and cleaned not in valid:
        raise SafecastError(unknown(kind, cleaned, valid))
    return cleaned


def many(value: Any) -> list[Any]:
    """One item may stand for a list of one."""
    return value if isinstance(value, list) else [value]


def some(value: Any) -> list[Any]:
    """Like `many`, where an empty list could mean either all or none."""
    if value == []:
        raise SafecastError("the list is empty")
    return many(value)


def typed(value: Any, kind: Any) -> Any:
    if type(value) is kind:
        return value
    if isinstance(kind, frozenset):
        return word(value, "word", kind)
    if get_origin(kind) is list:
        return [typed(item, get_args(kind)[0]) for item in many(value)]
    if not (kind is float and type(value) is int):
        raise SafecastError(f"expected {_KIND_NAMES[kind]}, got {reprlib.repr(value)}")
    return value


def table(value: Any, valid: Collection[str], required: Collection[str] = ()) -> dict[str, Any]:
    cleaned: dict[str, Any] = {}
    for spelling, item in typed(value, dict).items():
        key = word(spelling, "key", valid)
        if key in cleaned:
            raise SafecastError(f"the key {key!r} is given twice")
        cleaned[key] = item
    for key in required:
        if key not in cleaned:
            raise SafecastError(f"the key {key!r} is missing")
    return cleaned


def typed_table(
    value: Any, required: Mapping[str, Any], optional: Mapping[str, Any]
) -> dict[str, Any]:
    kinds = {**required, **optional}
    cleaned = table(value, kinds, required)
    for key, item in cleaned.items():
        with inside(key):
            cleaned[key] = typed(item, kinds[key])
    return cleaned
