"""Shields ML programs from known faults in the compilers under them.

import safecast
safecast.install()

PYTEST_DONT_REWRITE: else pytest warns if a program imports this before it calls `pytest.main()`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from safecast._errors import KnownFaultError, SafecastError, SafecastWarning

if TYPE_CHECKING:
    import os
    from collections.abc import Callable, Iterable

    from safecast._events import Event
    from safecast._status import RuleStatus, Statuses
    from safecast.self_check.result import CheckResult

__version__ = "0.1.0"
__all__ = [
    "Event",
    "KnownFaultError",
    "RuleStatus",
    "SafecastError",
    "SafecastWarning",
    "install",
    "status",
    "uninstall",
    "verify",
]


def __getattr__(name: str) -> object:
    """On demand, to keep the import free."""
    if module := {"Event": "_events", "RuleStatus": "_status"}.get(name):
        return getattr(__import__(f"{__name__}.{module}", fromlist=[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def install(
    *,
    disable: bool | str | Iterable[str] | None = None,
    force: str | Iterable[str] | None = None,
    exact: bool | None = None,
    mode: Literal["fix", "warn", "raise"] | None = None,
    rules: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
    verify: bool | None = None,
    check_budget: float | None = None,
    cuda: bool | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> None:
    """Guards this process and the Python processes that it starts.

    Works before or after a framework is imported, and imports none. An argument left out keeps
    the value of an earlier call. `disable`, `force` and `rules` add to their environment
    variables; the others override theirs.

    Args:
        disable: True for all rules, or rule ids. Wins over `force`.
        force: ids of rules to apply whatever the host, release and tier.
        exact: also cure the faults that stay within rounding.
        mode: on a known fault, cure it, only warn, or raise KnownFaultError.
        rules: rule files or folders, which override shipped rules by id.
        verify: by default, each program's first call and a sample of its later ones are checked
            against an independent run, and healed if wrong. True checks more, whatever that costs.
            False stops the checks, and keeps what was healed.
        check_budget: the share of the process's time for the later checks; 0.02 by default.
        cuda: also guard and check programs on NVIDIA GPUs. That has never run on a real one.
        on_event: gets each `Event` of this process, in the thread where it happens.

    Raises:
        SafecastError: a setting or rule file is bad. Nothing has changed then.
    """
    from safecast import _state

    if not (on_event is None or callable(on_event)):
        raise SafecastError(f"on_event must be a function, got {type(on_event).__name__}")
    switches: dict[str, Any] = {"disable": disable, "force": force, "exact": exact, "mode": mode}
    switches |= {"rules": rules, "verify": verify, "check_budget": check_budget, "cuda": cuda}
    _state.install(**switches, on_event=on_event, is_programs_own=True)


def uninstall() -> None:
    """Removes the guard and restores the environment variables that `install` set."""
    from safecast import _state

    _state.uninstall()


def status() -> Statuses:
    """Each rule's `id`, `state`, `reason`, `evidence`, and how often it `fired`.

    The list's `self_check` is None, or like a result of `verify` for all that has run so far. Its
    `to_json()` gives all of this as plain data.
    """
    from safecast import _state

    return _state.status()


def verify(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CheckResult:
    """Calls `fn(*args, **kwargs)` once, and checks every compiled program that this runs.

    The result is true only if all of them were checked and right. It has the function's `value`,
    healed where needed, the `findings` and the `coverage`. The frameworks forget what they have
    compiled, before the call and after it.
    """
    from safecast import _state

    if not callable(fn):
        raise SafecastError(f"verify takes a function and its arguments, got {type(fn).__name__}")
    return _state.verify(lambda: fn(*args, **kwargs))
