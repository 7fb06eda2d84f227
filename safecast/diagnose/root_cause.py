"""Finds by experiment what a maintainer will ask, and what a user will ask of a rule."""

from __future__ import annotations

import contextlib
from typing import Any

from safecast._errors import Inconclusive
from safecast.diagnose.backend import Backend
from safecast.diagnose.finding import Finding
from safecast.diagnose.releases import search_releases
from safecast.diagnose.run_reproducer import run_script
from safecast.table import Rule


def appraise(finding: Finding, guarded: Backend[Any], rule: Rule) -> None:
    """What else the drafted rule fires on, and what it costs the call that showed the fault."""
    finding.corpus, finding.cost = {}, None
    with contextlib.suppress(Inconclusive):
        finding.corpus = dict(guarded.fires_on_healthy(rule))
    if finding.failure.kind == "wrong result":  # else there is no time without it
        with contextlib.suppress(Inconclusive):
            bare = finding.backend.seconds(finding.whole)
            cured = guarded.seconds(finding.whole) if bare else None
            finding.cost = cured / bare if cured and bare else None


def explain(finding: Finding, with_releases: bool = False) -> None:
    """Runs the reproducer: as it is, with each workaround, and on other releases."""
    backend, description = finding.backend, finding.description
    if not description:  # the table knows the fault
        return
    session, script = backend.session, description.reproducer
    session.progress("running the reproducer, and looking for the component at fault")
    bare = run_script(session, script, description.variables)
    finding.reproduces = bare.shows(finding.failure)
    if not finding.reproduces:
        return
    with contextlib.suppress(Inconclusive):
        for cause in backend.causes(finding.case):
            if not cause.workaround:
                finding.cause = finding.cause or cause
                continue
            variables = {**description.variables, **cause.variables}
            if run_script(session, f"{cause.code}\n{script}", variables).is_right:
                finding.cause, finding.workaround = finding.cause or cause, cause
                break
    if with_releases:
        finding.releases = search_releases(backend, description, bare)
