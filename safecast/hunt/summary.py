"""A hunt in figures: the JSON report, which the page and the terminal show too."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import asdict
from typing import Any

from safecast.hunt.model import CAUGHT, CURED, DISPUTED, FINDINGS, OFF, RIGHT, UNJUDGED, CaseResult
from safecast.hunt.search import Hunt

VERDICTS = (RIGHT, CURED, OFF, *FINDINGS, UNJUDGED)


def summarize(hunt: Hunt) -> dict[str, Any]:
    results = sorted(hunt.results.values(), key=lambda each: each.seconds)
    verdicts, reasons = Counter[str](), Counter[str]()
    cured, groups = (
        defaultdict[str, list[CaseResult]](list),
        defaultdict[str, list[CaseResult]](list),
    )
    for each in results:
        verdict, reason = each.verdict, each.detail
        if verdict == CAUGHT:
            group = hunt.groups.get(each.key)
            if group and group.verdict != DISPUTED:
                verdict = group.verdict
                groups[each.key].append(each)
            else:
                verdict, reason = UNJUDGED, group.detail if group else "its diagnosis was cut short"
        elif verdict == CURED and len(each.rules) == 1:
            cured[each.rules[0]].append(each)
        verdicts[verdict] += 1
        reasons[reason] += verdict == UNJUDGED
    caught = [{**asdict(hunt.groups[key]), **_tally(own)} for key, own in groups.items()]
    return {
        **hunt.header,
        "seconds": hunt.seconds,
        "programs": len(results),
        "guarded_runs": sum(each.is_guarded for each in results),
        "verdicts": {verdict: verdicts[verdict] for verdict in VERDICTS},
        "findings": [group for group in caught if group["verdict"] in FINDINGS],
        "rules_off": [group for group in caught if group["verdict"] == OFF],
        "cured": [{"rule": rule, **_tally(own)} for rule, own in cured.items()],
        "not_judged": dict((+reasons).most_common()),
    }


def _tally(results: list[CaseResult]) -> dict[str, Any]:
    return {"programs": len(results), "first_seen": results[0].seconds}
