"""A JSON Schema of rule files, for editors. The parser is the judge; this knows less."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, get_args, get_origin

from safecast.table.parse import COMMON_PROBE_KEYS, FORMAT, ID_SYNTAX, REQUIRED_RULE_KEYS
from safecast.table.vocabulary import (
    ARCHITECTURES,
    DEVICES,
    DTYPES,
    EVIDENCE,
    GPU_VERSIONS,
    SYSTEMS,
    TIERS,
    Vocabulary,
)

Schema = dict[str, Any]

_JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
}
_TEXT: Schema = {"type": "string"}
_RANGE: Schema = {"type": ["string", "number"]}


def json_schema(vocabularies: Mapping[str, Vocabulary]) -> Schema:
    condition = {
        "versions": _TEXT,
        "arch": _one_or_many(_enum(ARCHITECTURES)),
        "os": _one_or_many(_enum(SYSTEMS)),
        "features": _one_or_many(_TEXT),
        "lacks": _one_or_many(_TEXT),
        "virtual": _kind(bool),
        "device": _enum(DEVICES),
        **dict.fromkeys(GPU_VERSIONS, _TEXT),
    }
    definitions = {"dtype": _enum(DTYPES), "condition": _table(condition, ["versions"])}
    for name, vocabulary in vocabularies.items():
        definitions[f"{name}-op"] = _enum(vocabulary.op_words())
        if prefix := vocabulary.any_op_prefix:
            unlisted = {"type": "string", "pattern": rf"^{re.escape(prefix)}\w+$"}
            definitions[f"{name}-op"] = {"anyOf": [definitions[f"{name}-op"], unlisted]}
        definitions[f"{name}-pattern"] = _pattern(name, vocabulary)
        definitions[f"{name}-rule"] = _rule(name, vocabulary)
    top = {"format": {"const": FORMAT}, "framework": _enum(vocabularies), "rule": {}}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "safecast rules",
        **_table(top, ["format", "framework"]),
        "allOf": [
            {
                "if": {"properties": {"framework": {"const": name}}},
                "then": {"properties": {"rule": _references(f"{name}-rule")}},
            }
            for name in vocabularies
        ],
        "definitions": definitions,
    }


def _rule(framework: str, vocabulary: Vocabulary) -> Schema:
    remedies = vocabulary.remedies.items()
    with_arguments = [
        _table(
            {"name": {"const": name}, **_kinds({**spec.required, **spec.optional})},
            ["name", *spec.required],
        )
        for name, spec in remedies
    ]
    probe_keys = _kinds(
        {**vocabulary.probe_required, **vocabulary.probe_optional, **COMMON_PROBE_KEYS}
    )
    keys = {
        "id": {"type": "string", "pattern": f"^{ID_SYNTAX}$"},
        "symptom": _TEXT,
        "note": _TEXT,
        "links": _one_or_many(_TEXT),
        "evidence": _enum(EVIDENCE),
        "tier": _enum(TIERS),
        "when": _references("condition"),
        "match": _references(f"{framework}-pattern"),
        "remedy": {"anyOf": [_enum(n for n, s in remedies if not s.required), *with_arguments]},
        "probe": _one_or_many(_table(probe_keys, vocabulary.probe_required)),
    }
    return _table(keys, REQUIRED_RULE_KEYS)


def _pattern(framework: str, vocabulary: Vocabulary) -> Schema:
    nested = {"$ref": f"#/definitions/{framework}-pattern"}
    keys = {
        "op": _references(f"{framework}-op"),
        "through": _references(f"{framework}-op"),
        "dtype": _references("dtype"),
        "size": _RANGE,
        "rank": _RANGE,
        "attrs": {"type": "object", "propertyNames": {"enum": sorted(vocabulary.attrs)}},
        "operands": _one_or_many(nested),
        "any_operand": nested,
        "feeds": nested,
    }
    return _table({key: keys[key] for key in keys if key in vocabulary.pattern_keys})


def _table(keys: Mapping[str, Schema], required: Iterable[str] = ()) -> Schema:
    return {
        "type": "object",
        "properties": keys,
        "required": list(required),
        "additionalProperties": False,
    }


def _enum(words: Iterable[str]) -> Schema:
    return {"enum": sorted(words)}


def _one_or_many(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _references(name: str) -> Schema:
    return _one_or_many({"$ref": f"#/definitions/{name}"})


def _kinds(kinds: Mapping[str, Any]) -> dict[str, Schema]:
    return {key: _kind(kind) for key, kind in kinds.items()}


def _kind(kind: Any) -> Schema:
    if isinstance(kind, frozenset):
        return _enum(kind)
    if get_origin(kind) is list:
        return _one_or_many(_kind(get_args(kind)[0]))
    return {"type": _JSON_TYPES[kind]}
