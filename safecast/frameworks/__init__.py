"""The contract between the guard and a framework's adapter.

An adapter is a folder here, found by its name. It holds:

- `__init__.py` with `FRAMEWORK`, a `Framework`. Every `install()` imports it, so it is data only.
- `facts.py` with `describe(host: Host, version: str) -> Facts`, which must not import the
  framework: it also describes releases that are not installed.
- `hook.py` with `attach(guard: Guard) -> Callable[[], None]`, called once the framework is
  imported. It returns what undoes it, or raises SafecastError if it cannot protect.
- `probe.py` with `run(probe: Mapping[str, Any]) -> str | None`, which runs a rule's probe on the
  real compiler, and returns what was wrong, or None.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Protocol

from safecast.host import Host
from safecast.table import Facts, Rule, Vocabulary


class Guard(Protocol):
    """What an adapter may ask of the installed guard."""

    def facts(self) -> Facts:
        """The framework's facts as of now. Not cached."""

    def active_rules(self, facts: Facts) -> tuple[Rule, ...]:
        """The rules to apply under `facts` and the user's switches. Not cached."""

    def fire(self, rule: Rule, where: Callable[[], str | None] | None = None) -> bool:
        """Reports a match; True if the adapter is to cure it. Raises in the mode "raise".

        `where` gives the user's line, as "file.py:12", if the Python stack may not hold it.
        """

    def refuse(self, rule: Rule, advice: str, where: Callable[[], str | None] | None) -> None:
        """Raises KnownFaultError for a fault that has no cure."""


@dataclass(frozen=True)
class Framework:
    name: str
    """The adapter's folder, and the module whose import attaches it."""
    distribution: str
    """The package that holds the compiler, and whose version the rules key on."""
    version_module: str
    """The module with that package's `__version__`."""
    vocabulary: Vocabulary

    def part(self, name: str) -> ModuleType:
        return importlib.import_module(f"{__name__}.{self.name}.{name}")

    def installed_version(self) -> str | None:
        if version := getattr(sys.modules.get(self.version_module), "__version__", None):
            return str(version)
        from importlib import metadata

        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return None

    def describe(self, host: Host, version: str) -> Facts:
        facts: Facts = self.part("facts").describe(host, version)
        return facts


@functools.cache
def all_frameworks() -> Mapping[str, Framework]:
    (folder,) = __path__
    names = [n for n in os.listdir(folder) if os.path.isfile(os.path.join(folder, n, "hook.py"))]
    return {name: importlib.import_module(f"{__name__}.{name}").FRAMEWORK for name in sorted(names)}


def vocabularies() -> dict[str, Vocabulary]:
    return {name: framework.vocabulary for name, framework in all_frameworks().items()}
