"""The switches, from environment variables and from the arguments of `install`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from safecast._errors import SafecastError, unknown
from safecast.host import TARGET_VARIABLE

MODES = ("fix", "warn", "raise")
_CHECK_BUDGET = 0.02
_TRUTH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


@dataclass(frozen=True)
class Settings:
    disable_all: bool = False
    disable: frozenset[str] = frozenset()
    force: frozenset[str] = frozenset()
    exact: bool = False
    mode: str = "fix"
    rules: tuple[str, ...] = ()
    ignore_table: bool = False
    verify: bool | None = None
    """None checks within the budget, and True thoroughly."""
    check_budget: float = _CHECK_BUDGET
    events: str = ""
    """The file to which they are added."""
    cuda: bool = False
    """Off by default, since nothing has been measured on a GPU."""

    @property
    def devices(self) -> tuple[str, ...]:
        return ("cpu", "cuda") if self.cuda else ("cpu",)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Settings:
        def truth(name: str) -> bool:
            return _TRUTH[_choice(name, environment.get(name, ""), _TRUTH)]

        if _TRUTH.get(environment.get("SAFECAST_DISABLE", "").strip().lower()):
            # The way out must work whatever else is wrong.
            try:
                others = cls.from_environment({**environment, "SAFECAST_DISABLE": ""})
            except SafecastError:
                others = cls()
            return replace(others, disable_all=True)
        events = environment.get("SAFECAST_EVENTS", "").strip()
        has_verify = environment.get("SAFECAST_VERIFY", "").strip()
        return cls(events=events and _path(events)).with_arguments(
            disable=environment.get("SAFECAST_DISABLE"),
            force=environment.get("SAFECAST_FORCE"),
            exact=truth("SAFECAST_EXACT"),
            mode=_choice("SAFECAST_MODE", environment.get("SAFECAST_MODE") or "fix", MODES),
            rules=[
                path.strip() for path in environment.get("SAFECAST_RULES", "").split(os.pathsep)
            ],
            ignore_table=truth("SAFECAST_IGNORE_TABLE"),
            verify=truth("SAFECAST_VERIFY") if has_verify else None,
            check_budget=environment.get("SAFECAST_CHECK_BUDGET", "").strip() or None,
            cuda=truth("SAFECAST_CUDA") or environment.get(TARGET_VARIABLE) == "cuda",
        )

    def with_arguments(
        self,
        disable: Any = None,
        force: Any = None,
        exact: Any = None,
        mode: Any = None,
        rules: Any = None,
        ignore_table: bool = False,
        verify: Any = None,
        check_budget: Any = None,
        cuda: Any = None,
    ) -> Settings:
        if isinstance(disable, str):
            disable = _TRUTH.get(disable.strip().lower(), disable)
        for name, value in (("exact", exact), ("verify", verify), ("cuda", cuda)):
            if value not in (None, True, False):
                raise SafecastError(f"{name} must be True or False, got {value!r}")
        paths = [_path(item) for item in _items("rules", rules) if item != ""]
        return replace(
            self,
            disable_all=self.disable_all or disable is True,
            disable=self.disable | _ids("disable", None if isinstance(disable, bool) else disable),
            force=self.force | _ids("force", force),
            exact=self.exact if exact is None else bool(exact),
            mode=self.mode if mode is None else _choice("mode", str(mode), MODES),
            rules=(*(path for path in self.rules if path not in paths), *paths),
            ignore_table=self.ignore_table or ignore_table,
            verify=self.verify if verify is None else bool(verify),
            check_budget=self.check_budget if check_budget is None else _share(check_budget),
            cuda=self.cuda if cuda is None else bool(cuda),
        )

    def for_rule_alone(self, rule_id: str, all_ids: Iterable[str]) -> Settings:
        """Settings under which that rule cures, and no other is on."""
        only = frozenset({rule_id})
        others = frozenset(all_ids) - only
        return replace(
            self, disable_all=False, mode="fix", force=only, disable=others, verify=False
        )

    def to_environment(self) -> dict[str, str]:
        """The variables that give these settings; a default is the empty string."""
        return {
            "SAFECAST_DISABLE": "1" if self.disable_all else ",".join(sorted(self.disable)),
            "SAFECAST_FORCE": ",".join(sorted(self.force)),
            "SAFECAST_EXACT": "1" if self.exact else "",
            "SAFECAST_MODE": "" if self.mode == "fix" else self.mode,
            "SAFECAST_RULES": os.pathsep.join(self.rules),
            "SAFECAST_IGNORE_TABLE": "1" if self.ignore_table else "",
            "SAFECAST_VERIFY": "" if self.verify is None else str(int(self.verify)),
            "SAFECAST_CHECK_BUDGET": (
                "" if self.check_budget == _CHECK_BUDGET else str(self.check_budget)
            ),
            "SAFECAST_EVENTS": self.events,
            "SAFECAST_CUDA": "1" if self.cuda else "",
        }


def why_unguarded(device: str, guarded: Iterable[str]) -> str | None:
    if device in guarded:
        return None
    return f"it runs on {device}" + ", which needs SAFECAST_CUDA=1" * (device == "cuda")


def _choice(name: str, value: str, valid: Iterable[str]) -> str:
    word = value.strip().lower()
    if word not in valid:
        choices = [choice for choice in valid if choice]
        raise SafecastError(f"{name}: {unknown('value', word, choices)} (of {', '.join(choices)})")
    return word


def _share(value: Any) -> float:
    text = str(value).strip()
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%")) / (100 if "%" in text else 1)) < 1:
            return share
    raise SafecastError(f"the check budget must be a share below 1, as 0.02 or 2%; got {value!r}")


def _items(name: str, value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str | os.PathLike):
        return [value]
    if not isinstance(value, Iterable):
        raise SafecastError(f"{name} must be a string or a list of strings, got {value!r}")
    return list(value)


def _ids(name: str, value: Any) -> frozenset[str]:
    return frozenset(" ".join(map(str, _items(name, value))).replace(",", " ").lower().split())


def _path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise SafecastError(f"rules must be paths, got {value!r}")
    # Absolute, because child processes may start in another folder.
    return os.path.abspath(os.path.expanduser(value))
