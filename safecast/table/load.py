"""Finds and reads rule files."""

from __future__ import annotations

import functools
import json
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from safecast._errors import SafecastError
from safecast.table.fields import inside
from safecast.table.model import Rule
from safecast.table.parse import parse_document
from safecast.table.vocabulary import Vocabulary

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_FILE_BYTES = 2 * 2**20
MAX_KEY_PARTS = 64
# The TOML parser takes memory quadratic in the parts of a dotted key.
_LONG_KEY = rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{MAX_KEY_PARTS}}}"""

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the rules inside the package; a checkout holds them beside it.
SHIPPED = _PACKAGE / "rules" if (_PACKAGE / "rules").is_dir() else _PACKAGE.parent / "rules"


@dataclass(frozen=True)
class Table:
    """A framework's shipped rules are read when first asked for, so no program pays for others."""

    _vocabularies: Mapping[str, Vocabulary]
    _users: Mapping[str, Rule]
    _has_shipped: bool

    @property
    def version(self) -> str:
        return str(json.loads((SHIPPED / "table.json").read_bytes())["version"])

    @functools.cached_property
    def rules(self) -> Mapping[str, Rule]:
        return self._merged(self._vocabularies)

    def of(self, framework: str) -> list[Rule]:
        return [rule for rule in self._merged([framework]).values() if rule.framework == framework]

    def _merged(self, frameworks: Iterable[str]) -> dict[str, Rule]:
        names = frameworks if self._has_shipped else ()
        shipped = (rule for name in names for rule in _shipped(name, self._vocabularies[name]))
        return {**{rule.id: rule for rule in shipped}, **self._users}


def load(
    vocabularies: Mapping[str, Vocabulary], paths: Iterable[str] = (), *, shipped: bool = True
) -> Table:
    """The shipped rules, overridden by id by each of `paths` in turn."""
    users: dict[str, Rule] = {}
    for path in paths:
        users.update(_read_path(Path(path), vocabularies))
    return Table(vocabularies, users, shipped)


@functools.cache
def _shipped(framework: str, vocabulary: Vocabulary) -> list[Rule]:
    files = sorted(SHIPPED.glob(f"{framework}_*.toml"))
    return [rule for file in files for rule in read_file(file, {framework: vocabulary})]


def _read_path(path: Path, vocabularies: Mapping[str, Vocabulary]) -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    for file in _rule_files(path):
        for rule in read_file(file, vocabularies):
            first = rules.setdefault(rule.id, rule)
            if first is not rule:
                raise SafecastError(f"{file}: rule {rule.id!r}: {first.source} has the same id")
    return rules


def _rule_files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            return [path]
        # Hidden files are editors' locks and macOS's metadata.
        visible = (file for file in path.iterdir() if not file.name.startswith("."))
        return sorted(file for file in visible if file.suffix.lower() == ".toml")
    except OSError as error:
        raise SafecastError(f"{path}: {error.strerror}") from None


def read_file(path: Path, vocabularies: Mapping[str, Vocabulary]) -> list[Rule]:
    with inside(str(path)):
        try:
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
            if len(data) > MAX_FILE_BYTES:
                raise SafecastError(f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
            text = data.decode("utf-8-sig")
            if path.parent != SHIPPED and re.search(_LONG_KEY, text):
                raise SafecastError(f"a dotted key has more than {MAX_KEY_PARTS} parts")
            document = tomllib.loads(text)
        except OSError as error:
            raise SafecastError(error.strerror) from None
        except UnicodeDecodeError as error:
            raise SafecastError(f"not UTF-8 at byte {error.start}; save it as UTF-8") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise SafecastError(f"not valid TOML: {error}") from None
        return parse_document(document, str(path), vocabularies)
