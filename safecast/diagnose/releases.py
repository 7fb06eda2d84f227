"""Runs a reproducer on other releases of the compiler, each in an environment that uv builds."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from safecast._errors import SafecastError
from safecast.adapter import adapters
from safecast.diagnose.backend import Backend, Description
from safecast.diagnose.finding import ReleaseHistory
from safecast.diagnose.run_reproducer import ScriptExit, run_script

_UV_SECONDS = 1800.0
_NEWER_PYTHONS = 3

IsWrong = Callable[[str], "bool | None"]
"""Of a release. None if it cannot be installed, or fails in another way."""


def find_uv() -> str:
    beside_python = os.path.dirname(sys.executable)
    if path := shutil.which("uv") or shutil.which("uv", path=beside_python):
        return path
    raise SafecastError("--releases needs uv: pip install uv")


def first_bad(installed: str, older: Iterator[str], is_wrong: IsWrong) -> tuple[str, str | None]:
    """The earliest release seen to be wrong, and the one before it if that is seen to be right.

    `older` goes back in time. Steps back ever further and then bisects, as most faults are young.
    """
    releases, seen = [installed], {0: is_wrong(installed)}
    bad, other = 0, None
    while other is None or other > bad + 1:
        if other is None:
            releases += islice(older, 2 * bad + 2 - len(releases))
            if (place := len(releases) - 1) == bad:
                return releases[bad], None
        else:
            place = (bad + other) // 2
        seen[place] = is_wrong(releases[place])
        bad, other = (place, other) if seen[place] else (bad, place)
    return releases[bad], releases[other] if seen[other] is False else None


def search_releases(
    backend: Backend[Any], description: Description, failure: ScriptExit
) -> ReleaseHistory:
    framework, session = adapters()[backend.framework], backend.session
    name, installed = framework.distribution, str(framework.installed_version()).partition("+")[0]
    own_python, uv = "{}.{}".format(*sys.version_info), find_uv()
    outcomes: dict[str, bool | None] = {installed: True}

    def call_uv(*arguments: str) -> str | None:
        returncode, output = session.run([uv, "--quiet", *arguments], _UV_SECONDS, os.environ)
        return output if returncode == 0 else None

    def latest(requirement: str, python: str) -> str | None:
        (path := session.new_path(".in")).write_text(requirement)
        options = ("--no-deps", "--only-binary", ":all:", "--python-version", python)
        resolved = call_uv("pip", "compile", *options, "--python", sys.executable, str(path))
        found = re.search(r"^[\w.-]+==([^\s+]+)", resolved or "", re.MULTILINE)
        return found[1] if found else None

    def older() -> Iterator[str]:
        release: str | None = installed
        while release := latest(f"{name}<{release}", own_python):
            yield release

    def is_wrong(release: str, python: str = sys.executable) -> bool | None:
        if release not in outcomes:
            session.progress(f"running the reproducer on {name} {release}")
            folder, outcomes[release] = session.new_path(), None
            own = str(folder / "bin" / "python")
            install = ("pip", "install", "--python", own, "--only-binary", ":all:")
            is_built = call_uv("venv", "--no-project", "--python", python, str(folder)) is not None
            if is_built and call_uv(*install, *backend.requirements(release)) is not None:
                ending = run_script(session, description.reproducer, description.variables, own)
                if ending.is_right or ending.resembles(failure):
                    outcomes[release] = not ending.is_right
            shutil.rmtree(folder, ignore_errors=True)
        return outcomes[release]

    # The newest release may need a newer Python than this one.
    newest, needed = latest(name, own_python), sys.executable
    for minor in range(sys.version_info.minor + 1, sys.version_info.minor + 1 + _NEWER_PYTHONS):
        if newest and (newer := latest(f"{name}>{newest}", f"3.{minor}")):
            newest, needed = newer, f">=3.{minor}"
    newest_is_wrong = is_wrong(newest, needed) if newest else None
    return ReleaseHistory(name, *first_bad(installed, older(), is_wrong), newest, newest_is_wrong)
