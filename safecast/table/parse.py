"""Turns one parsed TOML document into rules, or says exactly what is wrong with it."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from safecast._errors import SafecastError
from safecast.table.fields import inside, many, some, table, typed, typed_table, word
from safecast.table.model import Condition, Pattern, Remedy, Rule
from safecast.table.ranges import Range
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

T = TypeVar("T")

_SHORT = reprlib.Repr()
_SHORT.maxstring = 200

FORMAT = 1
MAX_PATTERN_DEPTH = 8
ID_SYNTAX = r"[a-z][a-z0-9]*(-[a-z0-9]+)+"
REQUIRED_RULE_KEYS = ("id", "symptom", "evidence", "when", "match", "remedy", "probe")
COMMON_PROBE_KEYS = {
    "fails_on": str,
    "masked_on": str,
    "corrupts_memory": bool,
    "device": frozenset(DEVICES),
}
_RULE_KEYS = (*REQUIRED_RULE_KEYS, "tier", "note", "links")
_CONDITION_KEYS = ("versions", "arch", "os", "features", "lacks", "virtual", "device")


def parse_document(
    document: dict[str, Any], source: str, vocabularies: Mapping[str, Vocabulary]
) -> list[Rule]:
    # Before all else: a newer format may have keys that would be reported as typos.
    stated = _peek(document, "format")
    if type(stated) is int and stated > FORMAT:
        raise SafecastError(
            f"the file has format {stated}; this safecast reads up to {FORMAT}, so upgrade safecast"
        )
    fields = table(document, ("format", "framework", "rule"), ("format", "framework"))
    if type(stated) is not int or stated != FORMAT:
        raise SafecastError(f"format must be the number {FORMAT}, got {reprlib.repr(stated)}")
    framework = word(fields["framework"], "framework", vocabularies)
    parser = _RuleParser(framework, vocabularies[framework], source)
    rules: dict[str, Rule] = {}
    for number, entry in enumerate(many(fields.get("rule", [])), start=1):
        with inside(f"rule {_SHORT.repr(_peek(entry, 'id') or number)}"):
            rule = parser.rule(entry)
            if rules.setdefault(rule.id, rule) is not rule:
                raise SafecastError("an earlier rule in this file has the same id")
    return list(rules.values())


def _peek(entry: Any, key: str) -> Any:
    items = entry.items() if isinstance(entry, dict) else ()
    return next((value for spelling, value in items if word(spelling) == key), None)


def _read(fields: Mapping[str, Any], key: str, parse: Callable[[Any], T], default: T) -> T:
    if key not in fields:
        return default
    with inside(key):
        return parse(fields[key])


def _each(parse: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    return lambda value: tuple(map(parse, some(value)))


def _words(kind: str, valid: tuple[str, ...] | None = None) -> Callable[[Any], frozenset[str]]:
    return lambda value: frozenset(word(item, kind, valid) for item in some(value))


def _expanded(kind: str, groups: Mapping[str, tuple[str, ...]]) -> Callable[[Any], frozenset[str]]:
    return lambda value: frozenset().union(*[groups[word(x, kind, groups)] for x in some(value)])


def _text(value: Any) -> str:
    return " ".join(typed(value, str).split())


def _numbers(value: Any) -> Range:
    return Range.of_numbers(str(value))


def _attribute_test(value: Any) -> Range | frozenset[str]:
    if isinstance(value, bool):
        return frozenset({str(value).lower()})
    if isinstance(value, str) and word(value) == "inf":
        return _numbers("inf")
    if isinstance(value, list) or (isinstance(value, str) and value.strip()[:1].isalpha()):
        return _words("word")(value)
    return _numbers(value)


def _condition(entry: Any) -> Condition:
    fields, ranges = table(entry, (*_CONDITION_KEYS, *GPU_VERSIONS), ["versions"]), {}
    for key in filter(fields.__contains__, ("versions", *GPU_VERSIONS)):
        with inside(key):
            ranges[key] = Range.of_versions(typed(fields[key], str))
    versions = ranges.pop("versions")
    device = _read(fields, "device", lambda value: word(value, "device", DEVICES), "cpu")
    if ranges and device == "cpu":
        raise SafecastError(f"{min(ranges)!r} is of a GPU, so it needs device = 'cuda'")
    return Condition(
        versions=versions,
        arch=_read(fields, "arch", _words("architecture", ARCHITECTURES), frozenset()),
        os=_read(fields, "os", _words("OS", SYSTEMS), frozenset()),
        features=_read(fields, "features", _words("feature"), frozenset()),
        lacks=_read(fields, "lacks", _words("feature"), frozenset()),
        virtual=_read(fields, "virtual", lambda value: typed(value, bool), None),
        device=device,
        gpu=ranges,
    )


class _RuleParser:
    def __init__(self, framework: str, vocabulary: Vocabulary, source: str) -> None:
        self._framework = framework
        self._vocabulary = vocabulary
        self._source = source
        self._listed_ops = _expanded("op", vocabulary.op_words())

    def _ops(self, value: Any) -> frozenset[str]:
        prefix, names = self._vocabulary.any_op_prefix, set[str]()
        if not prefix:
            return self._listed_ops(value)
        for item in some(value):
            is_any = re.fullmatch(rf"{re.escape(prefix)}\w+", word(item))
            names |= {word(item).removeprefix(prefix)} if is_any else self._listed_ops(item)
        return frozenset(names)

    def rule(self, entry: Any) -> Rule:
        fields = table(entry, _RULE_KEYS, REQUIRED_RULE_KEYS)
        identifier = _read(fields, "id", word, "")
        if not re.fullmatch(ID_SYNTAX, identifier):
            raise SafecastError("an id is two or more words of letters and digits, like 'my-rule'")
        with inside("match"):
            patterns = _each(self._root_pattern)(fields["match"])
        with inside("remedy"):
            remedy = self._remedy(fields["remedy"], patterns)
        return Rule(
            id=identifier,
            framework=self._framework,
            symptom=_read(fields, "symptom", _text, ""),
            evidence=_read(fields, "evidence", lambda v: word(v, "evidence level", EVIDENCE), ""),
            tier=_read(fields, "tier", lambda value: word(value, "tier", TIERS), "default"),
            note=_read(fields, "note", _text, ""),
            links=_read(fields, "links", lambda value: tuple(map(_text, many(value))), ()),
            when=_read(fields, "when", _each(_condition), ()),
            match=patterns,
            remedy=remedy,
            probes=_read(fields, "probe", _each(self._probe), ()),
            source=self._source,
        )

    def _root_pattern(self, entry: Any) -> Pattern:
        pattern = self._pattern(entry, depth=1)
        if not pattern.ops:
            raise SafecastError("the key 'op' is missing")
        if pattern.through:
            raise SafecastError("'through' belongs in the pattern of an operand, or of 'feeds'")
        return pattern

    def _pattern(self, entry: Any, depth: int) -> Pattern:
        if depth > MAX_PATTERN_DEPTH:
            raise SafecastError(f"patterns nest at most {MAX_PATTERN_DEPTH} deep")

        def nested(value: Any) -> Pattern:
            return self._pattern(value, depth + 1)

        fields = table(entry, self._vocabulary.pattern_keys)
        return Pattern(
            ops=_read(fields, "op", self._ops, frozenset()),
            dtypes=_read(fields, "dtype", _expanded("dtype", DTYPES), frozenset()),
            size=_read(fields, "size", _numbers, None),
            rank=_read(fields, "rank", _numbers, None),
            attrs=_read(fields, "attrs", self._attrs, ()),
            operands=_read(fields, "operands", _each(nested), ()),
            any_operand=_read(fields, "any_operand", nested, None),
            feeds=_read(fields, "feeds", nested, None),
            through=_read(fields, "through", self._ops, frozenset()),
        )

    def _attrs(self, entry: Any) -> tuple[tuple[str, Range | frozenset[str]], ...]:
        fields = table(entry, self._vocabulary.attrs)
        for key, value in fields.items():
            with inside(key):
                fields[key] = _attribute_test(value)
        return tuple(fields.items())

    def _remedy(self, entry: Any, patterns: tuple[Pattern, ...]) -> Remedy:
        fields = {"name": entry} if isinstance(entry, str) else typed(entry, dict)
        if _peek(fields, "name") is None:
            raise SafecastError("the key 'name' is missing")
        name = word(_peek(fields, "name"), "remedy", self._vocabulary.remedies)
        spec = self._vocabulary.remedies[name]
        arguments = typed_table(fields, {"name": str, **spec.required}, spec.optional)
        del arguments["name"]
        unhandled = {op for pattern in patterns for op in pattern.ops} - set(spec.ops)
        if spec.ops and unhandled:
            raise SafecastError(
                f"{name!r} cannot handle {min(unhandled)!r}, only {', '.join(sorted(spec.ops))}"
            )
        needs = tuple((key, frozenset({value})) for key, value in spec.preconditions.items())
        return Remedy(name, arguments, needs)

    def _probe(self, entry: Any) -> Mapping[str, Any]:
        optional = {**self._vocabulary.probe_optional, **COMMON_PROBE_KEYS}
        probe = typed_table(entry, self._vocabulary.probe_required, optional)
        for key in ("fails_on", "masked_on"):
            _read(probe, key, Range.of_versions, None)
        return probe
