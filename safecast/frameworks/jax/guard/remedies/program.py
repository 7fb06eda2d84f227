"""Remedies that change how a whole program is compiled. None overrules what the user has set."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

from safecast.frameworks.jax.facts import xla_flag
from safecast.frameworks.jax.private import CompileOptions

_DISABLED_PASSES = "xla_disable_hlo_passes"
_LIBRARY_OPTION = re.compile(r"xla_cpu_experimental_\w+_fusion_type")
_LIBRARY_PREFIX = "LIBRARY_FUSION_TYPE_"


class Refusal(Exception):
    """The program must not be compiled. The message is the rule's advice."""


class OptionConflict(Exception):
    """A rule wants another value for an option than the user, or an earlier rule."""


class Options:
    """The user's compile options, and what rules add to them."""

    def __init__(self, users: CompileOptions) -> None:
        self._users = users
        self.added: dict[str, Any] = {}

    def value(self, name: str) -> Any:
        """As it stands, or None if nobody has set it."""
        given = {**dict(self._users.env_option_overrides), **self.added}
        return given[name] if name in given else xla_flag(name)

    def merged(self) -> Any:
        if not self.added:
            return self._users
        changed = copy.deepcopy(self._users)
        changed.env_option_overrides = [
            *{**dict(self._users.env_option_overrides), **self.added}.items()
        ]
        return changed


def refuse(options: Options, advice: str) -> None:
    raise Refusal(advice)


def disable_passes(options: Options, passes: Sequence[str]) -> None:
    """The option replaces the list, so it has to repeat the passes that are off already."""
    earlier = _items(options.value(_DISABLED_PASSES)) + _items(xla_flag(_DISABLED_PASSES))
    options.added[_DISABLED_PASSES] = ",".join(sorted({*earlier, *passes}))


def compile_options(options: Options, /, **arguments: Mapping[str, Any]) -> None:
    conflicts = []
    for name, wanted in arguments["options"].items():
        current = options.value(name)
        if name == _DISABLED_PASSES:
            disable_passes(options, _items(wanted))
        elif current is None:
            options.added[name] = wanted
        elif _LIBRARY_OPTION.fullmatch(name):
            options.added[name] = _uses_that_both_allow(wanted, current)
        elif _spelling(current) != _spelling(wanted):
            conflicts.append(f"it needs {name}={wanted}, which is set to {current}")
    if conflicts:
        raise OptionConflict("; ".join(conflicts))


def _uses_that_both_allow(wanted: str, current: str) -> str:
    """The option is a set. In XLA_FLAGS, "+use" and "-use" edit the default one."""

    def uses(items: list[str]) -> set[str]:
        return {
            _LIBRARY_PREFIX + i.lstrip("+-").upper().removeprefix(_LIBRARY_PREFIX) for i in items
        }

    allowed, given = uses(_items(wanted)), _items(current)
    if given and all(item[0] in "+-" for item in given):
        allowed -= uses([item for item in given if item[0] == "-"])
    else:
        allowed &= uses(given)
    return ",".join(sorted(allowed))


def _items(value: object) -> list[str]:
    return str(value or "").replace(",", " ").split()


def _spelling(value: object) -> str:
    return {"true": "1", "false": "0"}.get(text := str(value).lower(), text)
