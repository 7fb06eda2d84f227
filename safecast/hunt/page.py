"""A hunt's summary as a page."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any
from urllib.parse import quote

from safecast.campaign.page import Markup, document, table

_STYLE = "svg { max-width: 40rem; font-size: 12px }"
_WIDTH, _HEIGHT, _MARGIN = 560, 160, 30


def render(summary: Mapping[str, Any]) -> str:
    title = f"Hunt on {summary['framework']} {summary['release']}"
    findings = (
        [
            Markup(f'<a href="{quote(each["folder"])}/report.md">{escape(each["verdict"])}</a>'),
            *(each[key] for key in ("symptom", "detail", "programs")),
            ", ".join(each["rules"]),
            each["remedy"],
        ]
        for each in summary["findings"]
    )
    off = ([*each["rules"], each["symptom"], each["programs"]] for each in summary["rules_off"])
    cured = ([each["rule"], each["programs"], each["first_seen"]] for each in summary["cured"])
    groups = (*summary["findings"], *summary["rules_off"], *summary["cured"])
    sections = {
        "Programs": table(list(summary["verdicts"]), [list(summary["verdicts"].values())]),
        "Findings": table(["what", "symptom", "seen", "programs", "rules", "remedy"], findings),
        "Groups of faults against time": _curve(
            [group["first_seen"] for group in groups], summary["seconds"]
        ),
        "Cured by the guard": table(["rule", "programs", "first at second"], cured),
        "Known, with a rule that is off": table(["rule", "symptom", "programs"], off),
        "Not judged": table(["why", "programs"], summary["not_judged"].items()),
    }
    about = (
        f"{summary['programs']:,} programs in {summary['seconds']:.0f} s on {summary['cpu']}, from "
        f"{', '.join(summary['sources'])} with seed {summary['seed']}. A rule matched "
        f"{summary['guarded_runs']:,}, which also ran guarded."
    )
    body = "".join(f"<h2>{name}</h2>\n{html}\n" for name, html in sections.items() if html)
    return document(title, _STYLE, f"<p>{escape(about)}</p>\n{body}")


def _curve(moments: Sequence[float], seconds: float) -> str:
    if not (moments and seconds):
        return ""
    rise = _HEIGHT / len(moments)
    steps = "".join(f"H{_WIDTH * at / seconds:.1f}v{-rise:.2f}" for at in sorted(moments))
    box = f"{-_MARGIN} -10 {_WIDTH + 2 * _MARGIN} {_HEIGHT + _MARGIN}"
    return (
        f'<svg viewBox="{box}" role="img" aria-label="{len(moments)} in {seconds:.0f} s">'
        f'<path d="M0 0V{_HEIGHT}H{_WIDTH}" fill="none" stroke="#889"/>'
        f'<path d="M0 {_HEIGHT}{steps}H{_WIDTH}" fill="none" stroke="#c42b2b" stroke-width="2"/>'
        f'<g text-anchor="end"><text x="-5" y="5">{len(moments)}</text>'
        f'<text x="-5" y="{_HEIGHT}">0</text>'
        f'<text x="{_WIDTH}" y="{_HEIGHT + 15}">{seconds:.0f} s</text></g></svg>'
    )
