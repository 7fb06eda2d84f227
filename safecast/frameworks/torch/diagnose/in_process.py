"""Runs a judge in the user's process, whose program must go on as it would have."""

from __future__ import annotations

from collections.abc import Callable

from safecast._errors import error_summary
from safecast._signals import handlers_wait
from safecast.frameworks.torch import private
from safecast.judge import Verdict
from safecast.self_check.check import Uncheckable


def verdict_of(judge: Callable[[], Verdict]) -> Verdict:
    try:
        with handlers_wait(), private.without_modes(), private.unprofiled():
            return judge()
    except (Uncheckable, NotImplementedError) as reason:
        return Verdict("unchecked", str(reason))
    except Exception as error:
        return Verdict("unchecked", f"checking it raised {error_summary(error)}")
