"""What probes showed: the record that ships with the table, and the user's own cache."""

from __future__ import annotations

import functools
import json
import os
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from safecast._errors import SafecastWarning
from safecast.table.load import SHIPPED
from safecast.table.model import Facts, Rule
from safecast.table.ranges import is_prerelease, parse_version

NOT_RUN = " "
_CACHE_FORMAT = 1
_MEASURED_KEYS = ("id", "match", "remedy", "probe")


class Measurement(Enum):
    """Of one rule on one release and CPU. The value is its mark in a record or a cache."""

    CURED = "C"
    """The fault is present, and the rule alone cures it."""
    UNCURED = "U"
    ABSENT = "."
    UNKNOWN = "-"
    """A probe could not run, and no other showed the fault."""

    @property
    def outcome(self) -> str:
        return {".": "absent", "-": "unknown"}.get(self.value, "present")


@dataclass
class CpuRecord:
    arch: str
    features: str
    rules: dict[str, str] = field(default_factory=dict)
    """For each rule, a mark for each release."""


@dataclass
class Record:
    """One framework's release matrix on one device."""

    releases: list[str] = field(default_factory=list)
    """Oldest first."""
    cpus: dict[str, CpuRecord] = field(default_factory=dict)
    """Or the cards, by name."""

    @staticmethod
    def path(framework: str, device: str = "cpu") -> Path:
        return SHIPPED / "measured" / f"{framework}{'' if device == 'cpu' else f'-{device}'}.json"

    @classmethod
    def read(cls, framework: str, device: str = "cpu") -> Record:
        if not (path := cls.path(framework, device)).exists():
            return cls()
        data = json.loads(path.read_bytes())
        return cls(data["releases"], {name: CpuRecord(**cpu) for name, cpu in data["cpus"].items()})

    def column(self, version: str) -> int | None:
        """The place of a release that was measured. A nightly never was."""
        points = [] if is_prerelease(version) else list(map(parse_version, self.releases))
        return points.index(point) if (point := parse_version(version)) in points else None

    def measurements(self, rule_id: str, facts: Facts) -> set[Measurement]:
        """Those of this release, on the CPUs of this architecture."""
        if (column := self.column(facts.version)) is None:
            return set()
        rows = (cpu.rules.get(rule_id, "") for cpu in self.cpus.values() if cpu.arch == facts.arch)
        return {Measurement(mark) for row in rows if (mark := row[column : column + 1].strip())}

    def nearest(self, rule_id: str, facts: Facts) -> list[str]:
        """The releases whose outcome stands for this one: itself if the rule was measured on it,
        and else the closest on either side. Empty for a rule that was never measured."""
        known = self._known(rule_id, facts)
        if (column := self.column(facts.version)) is not None and column in known:
            return [self.releases[column]]
        point, is_early = parse_version(facts.version), is_prerelease(facts.version)
        points = {column: parse_version(self.releases[column]) for column in known}
        later = [n for n in known if points[n] > point or (is_early and points[n] == point)]
        earlier = [n for n in known if points[n] < point]
        return [self.releases[n] for n in (*earlier[-1:], *later[:1])]

    def _known(self, rule_id: str, facts: Facts) -> list[int]:
        """The columns with an outcome on the most similar CPU, or on one that never differed."""

        def distance(cpu: CpuRecord) -> tuple[bool, int]:
            vectors = _vector_features(cpu.features) ^ _vector_features(facts.features)
            return cpu.arch != facts.arch, len(vectors)

        rows = (
            _outcomes(cpu.rules.get(rule_id, ""))
            for cpu in sorted(self.cpus.values(), key=distance)
        )
        own, *others = [row for row in rows if row] or [{}]
        alike = [row for row in others if all(row[n] == own[n] for n in row.keys() & own.keys())]
        return sorted(set(own).union(*alike))


@functools.lru_cache(maxsize=256)
def _outcomes(marks: str) -> dict[int, bool]:
    """By column, whether the fault is present."""
    return {n: mark != Measurement.ABSENT.value for n, mark in enumerate(marks) if mark in "CU."}


@functools.lru_cache(maxsize=32)
def _vector_features(features: str | frozenset[str]) -> frozenset[str]:
    names = features.split() if isinstance(features, str) else features
    return frozenset(names) & {"avx2", "avx512f", "bf16", "sve", "sve2"}


shipped_record = functools.cache(Record.read)


def is_measured(framework: str, version: str, device: str = "cpu") -> bool:
    return shipped_record(framework, device).column(version) is not None


def release_before(framework: str, version: str) -> str | None:
    releases = reversed(shipped_record(framework, "cpu").releases)
    return next((r for r in releases if parse_version(r) < parse_version(version)), None)


def cache_folder() -> Path:
    if chosen := os.environ.get("SAFECAST_CACHE", "").strip():
        return Path(os.path.expanduser(chosen))
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "safecast")


class Cache:
    """The measurements of one release on one CPU under one set of flags.

    Each is a file, named after the rule's content.
    """

    def __init__(self, framework: str, facts: Facts, cpu: str) -> None:
        self.setup = [framework, facts.version, facts.arch, facts.os, cpu, facts.virtual]
        self.setup += [sorted(facts.features), facts.flags, facts.device, *facts.gpu.items()]
        self._root = cache_folder() / f"measurements-{_CACHE_FORMAT}"

    def read(self, rules: Iterable[Rule]) -> dict[str, Measurement]:
        if not os.path.isdir(self._root) or not os.path.isdir(self._folder):
            return {}
        found, damaged = {}, 0
        for rule in rules:
            try:
                with open(self._path(rule), "rb") as file:
                    name, mark = file.read(1000).decode().split()
                if name != rule.id:
                    raise ValueError(name)
                found[rule.id] = Measurement(mark)
            except FileNotFoundError:
                continue
            except (OSError, ValueError):
                damaged += 1
        if damaged:
            warn_of_cache(
                f"ignores {damaged} unreadable results in {self._folder}; run `safecast check`"
            )
        return found

    def write(self, rule: Rule, measurement: Measurement) -> None:
        try:
            store(self._path(rule), f"{rule.id} {measurement.value}\n")
        except OSError as error:
            problem = f"cannot store results in {cache_folder()}: {error.strerror}"
            warn_of_cache(f"{problem}; set SAFECAST_CACHE")

    @functools.cached_property
    def _folder(self) -> Path:
        return self._root / digest(self.setup)

    def _path(self, rule: Rule) -> Path:
        from safecast.table.write import as_data

        return self._folder / digest(as_data(rule, _MEASURED_KEYS))


def store(path: Path, text: str) -> None:
    """Replaces a file of the cache whole, so that writers need no lock."""
    partial = path.with_name(f".{os.urandom(8).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text)
        partial.replace(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise


def digest(data: object) -> str:
    import hashlib

    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


@functools.cache  # once for each problem
def warn_of_cache(problem: str) -> None:
    warnings.warn(f"safecast {problem}", SafecastWarning, stacklevel=1)
