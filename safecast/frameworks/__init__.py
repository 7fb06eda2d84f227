"""The contract between safecast and a framework's adapter.

An adapter is a folder here with these parts, or a single module that holds them all:

- `__init__.py` with `FRAMEWORK`, a `Framework`. Every `install()` imports it, so it is data only.
- `facts.py` with `describe(host: Host, version: str) -> Facts`, which must not import the
  framework: it also describes releases that are not installed.
- `hook.py` with `attach(guard: Guard) -> Callable[[], None]`, called once the framework is
  imported. It returns what undoes it, or raises SafecastError if it cannot protect.
- `remedies`, with the function that each `RemedySpec` of the vocabulary names.
- `probe.py`, which runs in a sandbox, with
  - `run_probe(probe) -> str | None`: what the real compiler did wrong, its own errors included,
    or None. It raises NotImplementedError if this release or host cannot run the probe, and
    SafecastError if the probe is malformed. After any exception, the outcome is unknown.
  - `probe_graphs(probe) -> Iterable[GraphView]`: what the hook would see of the probe.
- optionally `self_check`; see `safecast.guard.self_check`.
- optionally `diagnose`, with `BACKEND`, a subclass of `safecast.diagnose.backend.Backend`.
- optionally, beside that, `hunt`, with `GENERATOR`, a `safecast.hunt.generator.Generator`.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from safecast._errors import SafecastError
from safecast._startup._safecast_autostart import adapters
from safecast.host import Host
from safecast.table import Facts, Rule, Vocabulary

if TYPE_CHECKING:
    from safecast.table.match import Matcher

Where = Callable[[], "str | None"]
"""Gives the user's line of a match, as "file.py:12", since the Python stack may not hold it."""


class Guard(Protocol):
    """What an adapter may ask of the installed guard."""

    @property
    def cures(self) -> bool:
        """False in the mode "warn", where `fire` never asks for a cure."""

    def facts(self) -> Facts:
        """The framework's facts as of now. Not cached."""

    def active_rules(self, facts: Facts) -> tuple[Rule, ...]:
        """The rules to apply under `facts` and the user's switches. Not cached."""

    def matcher(self, rules: Iterable[Rule]) -> Matcher:
        """For some or all of the active rules. `safecast rules explain` gives its own."""

    def fire(self, rule: Rule, *sites: Where | None) -> bool:
        """Reports a rule's matches in one program; True if the adapter is to cure them.

        Raises KnownFaultError in the mode "raise".
        """

    def refuse(self, rule: Rule, advice: str, where: Where | None) -> None:
        """Raises KnownFaultError for a fault that has no cure."""


@dataclass(frozen=True)
class Framework:
    name: str
    """The module whose import attaches the adapter."""
    distribution: str
    """The package that holds the compiler, and whose version the rules key on."""
    version_module: str
    """The module with that package's `__version__`."""
    vocabulary: Vocabulary
    forks: bool = False
    """A process may fork after importing it, which makes a sandbox cheap to lose."""
    adapter: str = ""
    """The adapter's module; `all_frameworks` fills it in."""

    def module_of(self, part: str) -> str:
        is_folder = hasattr(sys.modules[self.adapter], "__path__")
        return f"{self.adapter}.{part}" if is_folder else self.adapter

    def part(self, name: str) -> ModuleType:
        return importlib.import_module(self.module_of(name))

    def has_part(self, name: str) -> bool:
        folders = getattr(sys.modules[self.adapter], "__path__", None)
        paths = (os.path.join(folder, name) for folder in folders or ())
        return folders is None or any(os.path.isdir(p) or os.path.isfile(f"{p}.py") for p in paths)

    def remedy(self, name: str) -> Callable[..., Any]:
        module, _, function = self.vocabulary.remedies[name].function.rpartition(".")
        found: Callable[..., Any] = getattr(self.part(f"remedies.{module}".strip(".")), function)
        return found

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
    found = {}
    for name, module in adapters().items():
        try:
            found[name] = replace(importlib.import_module(module).FRAMEWORK, adapter=module)
        except (ImportError, AttributeError, ValueError) as error:
            raise SafecastError(f"{module!r} is no adapter for {name}: {error}") from error
    return found


def vocabularies() -> dict[str, Vocabulary]:
    return {name: framework.vocabulary for name, framework in all_frameworks().items()}
