"""The contract between safecast and a framework, and the registry of adapters.

An adapter is a module with `ADAPTER`, an instance of `Adapter`, which gives a framework its rules.
Every `install()` imports that module, so its methods import the framework only when they are
called. Each further tool is a protocol that the adapter may also meet:

| protocol | where | gives |
|---|---|---|
| `SelfChecks` | `safecast.self_check.check` | the self-check |
| `Diagnoses` | `safecast.diagnose.backend` | `verify` and `diagnose` |
| `Records` | `safecast.record.writer` | `record` |
| `Compares` | `safecast.compare.referee` | `compare` |
| `Hunts` | `safecast.hunt.generator` | `hunt` |
| `Sweeps` | `safecast.conformance.sweep.measure` | `conform` |
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from safecast._errors import SafecastError
from safecast.host import Host
from safecast.table import Facts, Rule, Vocabulary

if TYPE_CHECKING:
    from safecast.table.graph import GraphView
    from safecast.table.match import Matcher

Detach = Callable[[], None]
"""Undoes what the function that returned it did."""
Where = Callable[[], "str | None"]
"""Gives the user's line of a match, as "file.py:12", since the Python stack may not hold it."""


class Guard(Protocol):
    """What an adapter may ask of the installed guard."""

    @property
    def cures(self) -> bool:
        """False in the mode "warn", where `fire` never asks for a cure."""

    @property
    def devices(self) -> tuple[str, ...]:
        """Those to guard."""

    def facts(self, device: str = "cpu") -> Facts:
        """The framework's facts as of now. Not cached."""

    def active_rules(self, facts: Facts) -> tuple[Rule, ...]:
        """The rules to apply under `facts` and the user's switches. Not cached."""

    def matcher(self, rules: Iterable[Rule]) -> Matcher:
        """For some or all of the active rules. `safecast rules explain` gives its own."""

    def fire(self, rule: Rule, *sites: Where | None, device: str = "cpu") -> bool:
        """Reports a rule's matches in one program; True if the adapter is to cure them.

        Raises KnownFaultError in the mode "raise".
        """

    def refuse(self, rule: Rule, advice: str, where: Where | None) -> None:
        """Raises KnownFaultError for a fault that has no cure."""


class Probes(Protocol):
    """Runs in a sandbox. After any exception, a probe's outcome is unknown."""

    def run_probe(self, probe: Mapping[str, Any]) -> str | None:
        """What the real compiler did wrong, its own errors included, or None.

        Raises NotImplementedError if this release or host cannot run the probe, and SafecastError
        if the probe is malformed.
        """

    def probe_graphs(self, probe: Mapping[str, Any]) -> Iterable[GraphView]:
        """What the hook would see of the probe."""


class Adapter(ABC):
    name: str
    """The module whose import attaches the adapter."""
    distribution: str
    """The package that holds the compiler, and whose version the rules key on."""
    version_module: str
    """The module with that package's `__version__`."""
    vocabulary: Vocabulary
    devices: tuple[str, ...] = ("cpu",)
    """Those that it can guard."""
    out_of_reach: str = "programs on other devices than the CPU"
    """For `doctor`."""
    preload: str = ""
    """A module that imports the framework, if a process may fork after that."""

    def describe(self, host: Host, version: str) -> Facts:
        """Must not import the framework: it also describes releases that are not installed."""
        return Facts(version, host.arch, host.os, host.features, host.virtual)

    def gpu_flags(self) -> str:
        """What `Facts.flags` holds on a GPU."""
        return ""

    @abstractmethod
    def attach(self, guard: Guard) -> Detach:
        """Called once the framework is imported. Raises SafecastError if it cannot protect."""

    @abstractmethod
    def probes(self) -> Probes: ...

    def rank(self) -> int | None:
        """This process's place in a distributed job, if it is in one. Asked only once attached."""
        return None

    def installed_version(self) -> str | None:
        if version := getattr(sys.modules.get(self.version_module), "__version__", None):
            return str(version)
        from importlib import metadata

        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return None


@functools.cache
def adapters() -> Mapping[str, Adapter]:
    """Those of `frameworks/`. SAFECAST_ADAPTERS="name:module" adds one that is in the making."""
    folders = sorted(os.listdir(os.path.join(os.path.dirname(__file__), "frameworks")))
    entries = [f"{name}:safecast.frameworks.{name}" for name in folders if name.isalnum()]
    found = {}
    for entry in entries + os.environ.get("SAFECAST_ADAPTERS", "").split():
        name, _, module = entry.partition(":")
        try:
            found[name] = importlib.import_module(module).ADAPTER
        except (ImportError, AttributeError, ValueError) as error:
            raise SafecastError(f"{module!r} is no adapter for {name}: {error}") from error
    return found


def vocabularies() -> dict[str, Vocabulary]:
    return {name: adapter.vocabulary for name, adapter in adapters().items()}
