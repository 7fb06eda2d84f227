"""Warns of rules that load, and yet can never match or never be measured."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from safecast._errors import unknown
from safecast.table.model import Condition, Pattern, Rule
from safecast.table.ranges import Range, parse_version
from safecast.table.vocabulary import AttributeSpec, OpSpec, Vocabulary


def mistakes(rule: Rule, vocabulary: Vocabulary, features: Collection[str]) -> Iterator[str]:
    """Those that show without the framework. `features` are the CPU features that exist."""
    for condition in rule.when:
        yield from _in_condition(condition, {*features, *vocabulary.features})
    for number, pattern in enumerate(rule.match, start=1):
        for problem in (*_in_pattern(pattern, vocabulary), *_in_remedy(rule, pattern, vocabulary)):
            yield f"pattern {number}: {problem}"
    for argument, known in vocabulary.remedies[rule.remedy.name].known.items():
        strays = (word for word in rule.remedy.arguments.get(argument, ()) if word not in known)
        yield from (f"remedy: {argument}: {unknown('name', word, known)}" for word in strays)
    for number, probe in enumerate(rule.probes, start=1):
        yield from (f"probe {number}: {problem}" for problem in _in_probe(probe))


def _in_condition(condition: Condition, known: Collection[str]) -> Iterator[str]:
    for feature in sorted((condition.features | condition.lacks) - set(known)):
        yield f"when: {unknown('feature', feature, known)}"
    for feature in sorted(condition.features & condition.lacks):
        yield f"when: {feature!r} is in both 'features' and 'lacks', so this never holds"


def _in_pattern(pattern: Pattern, vocabulary: Vocabulary) -> Iterator[str]:
    specs, ops = [vocabulary.ops.get(op, OpSpec()) for op in pattern.ops], _some(pattern.ops)
    if (most := _most_operands(pattern, vocabulary)) < len(pattern.operands):
        yield f"{len(pattern.operands)} operands are described, and {ops} takes at most {most}"
    elif most == 0 and pattern.any_operand:
        yield f"{ops} has no operand"
    if (
        specs
        and pattern.dtypes
        and all(s.gives and pattern.dtypes.isdisjoint(s.gives) for s in specs)
    ):
        yield f"{ops} never gives {_some(pattern.dtypes)}; describe its operands instead"
    for key, test in (("size", pattern.size), ("rank", pattern.rank)):
        if test and not _counts_in(test):
            yield f"no tensor has a {key} of {test.text}"
    if pattern.rank and pattern.size and _counts_in(pattern.rank) == {0} and 1 not in pattern.size:
        yield f"a tensor of rank 0 has one element, and not {pattern.size.text}"
    for name, attribute_test in pattern.attrs:
        yield from _in_attribute(name, attribute_test, vocabulary.attrs[name], pattern.ops)
    for inner in (*pattern.operands, pattern.any_operand, pattern.feeds):
        yield from _in_pattern(inner, vocabulary) if inner else ()


def _in_attribute(
    name: str, test: Range | frozenset[str], spec: AttributeSpec, ops: frozenset[str]
) -> Iterator[str]:
    if spec.ops and ops and ops.isdisjoint(spec.ops):
        yield f"{_some(ops)} has no attribute {name!r}"
    if isinstance(test, Range):
        if not spec.numbers:
            choices = f" such as {_some(spec.words)}" if spec.words else ""
            yield f"{name} holds a word{choices}, and never the number {test.text}"
    elif spec.words is not None:
        for word in sorted(test.difference(spec.words)):
            if spec.words:
                yield f"{name}: {unknown('value', word, spec.words)}"
            else:
                yield f"{name} holds numbers, and never the word {word!r}"


def _in_remedy(rule: Rule, pattern: Pattern, vocabulary: Vocabulary) -> Iterator[str]:
    remedy = rule.remedy
    for position in remedy.arguments.get("operands", ()):
        most = _most_operands(pattern, vocabulary)
        if most < math.inf and not 0 <= position < most:
            yield f"{remedy.name} is to act on operand {position}, which {_some(pattern.ops)} lacks"
    for name, words in remedy.preconditions:
        stated, needs = dict(pattern.attrs).get(name), f"{remedy.name} needs {name} = {min(words)}"
        if stated is None:
            yield f"{needs}, so the pattern matches only there; say so in its attrs"
        elif isinstance(stated, frozenset) and words.isdisjoint(stated):
            yield f"{needs}, which the pattern excludes, so it never matches"


def _in_probe(probe: Mapping[str, Any]) -> Iterator[str]:
    try:
        parse_version(probe.get("since", "0"))
    except ValueError as error:
        yield f"since: {error}; write it like '0.5.0'"


def _most_operands(pattern: Pattern, vocabulary: Vocabulary) -> float:
    limits = (vocabulary.ops.get(op, OpSpec()).operands for op in pattern.ops)
    return max((math.inf if limit is None else limit for limit in limits), default=math.inf)


def _counts_in(test: Range) -> set[int]:
    """Whole numbers from 0 that are in the range: those near its bounds, if there is any."""
    bounds = (point[0] for point in (*test.excluded, *(point for _, point in test.clauses)))
    near = {int(bound) + step for bound in bounds if math.isfinite(bound) for step in (-1, 0, 1)}
    return {count for count in {0, 1, *near} if count >= 0 and count in test}


def _some(words: Collection[str]) -> str:
    return " or ".join(sorted(words)[:3]) + " and the like" * (len(words) > 3)
