"""Writes docs/vocabulary.md from the adapters' vocabularies: python -m tools.vocabulary_page"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tomllib

from safecast.adapter import vocabularies
from safecast.table import RemedySpec, Vocabulary
from tools import lab, matrix

PAGE = lab.CHECKOUT / "docs" / "vocabulary.md"
_HEAD = """\
<!-- tools/vocabulary_page.py writes this page, from the code and tools/vocabulary.toml. -->
# Vocabulary

The words that each framework adds to [the rule format](rules.md).
[rule.schema.json](rule.schema.json) lists the ops.
"""


def page() -> str:
    """Raises KeyError for a word that is described but unknown, or a remedy or key that is not."""
    meanings = tomllib.loads(Path(__file__).with_name("vocabulary.toml").read_text())
    sections = (_section(name, vocabularies()[name], own) for name, own in meanings.items())
    return "\n".join([_HEAD, *(line for section in sections for line in section)])


def _section(name: str, vocabulary: Vocabulary, meanings: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"## {meanings['title']}", "", meanings["about"])
    for what, words in (
        ("Groups of ops", vocabulary.op_groups),
        ("Features, beside the CPU's", vocabulary.features),
    ):
        if words:
            yield f"{what}: {_code(words)}.\n"

    yield from ("| attribute | value |", "|---|---|")
    if rest := _undescribed(vocabulary.attrs, meanings["attributes"]):
        yield f"| {_code(sorted(rest))} | {meanings['own_attributes']}. |"
    yield from _rows(meanings["attributes"])

    uses = Counter(rule.remedy.name for rule in matrix.TABLE.of(name))
    yield from ("", "| remedy | arguments | what it does | cost | rules |", "|---|---|---|---|---|")
    keys = {**vocabulary.probe_required, **vocabulary.probe_optional}
    for known, kind in ((vocabulary.remedies, "remedies"), (keys, "probes")):
        if missing := _undescribed(known, meanings[kind]):
            raise KeyError(f"tools/vocabulary.toml lacks {missing}")
    for word, meaning in meanings["remedies"].items():
        yield f"| `{word}` | {_remedy_cells(vocabulary.remedies[word], meaning)} | {uses[word]} |"

    yield from ("", "| key of a probe | value |", "|---|---|", *_rows(meanings["probes"]), "")


def _remedy_cells(spec: RemedySpec, meaning: str) -> str:
    needs = "".join(f" Precondition: `{k} = {word}`." for k, word in spec.preconditions.items())
    return f"{_code([*spec.required, *spec.optional])} | {meaning}{needs} | {spec.cost}"


def _undescribed(known: Collection[str], meanings: Mapping[str, str]) -> set[str]:
    described = {word for key in meanings for word in key.split()}
    if unknown := described.difference(known):
        raise KeyError(f"no vocabulary has {unknown}")
    return set(known) - described


def _rows(meanings: Mapping[str, str]) -> Iterator[str]:
    return (f"| {_code(key.split())} | {meaning} |" for key, meaning in meanings.items())


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


if __name__ == "__main__":
    PAGE.write_text(page())
