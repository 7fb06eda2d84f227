"""The summary as one HTML page that loads nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any
from urllib.parse import quote

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2127; background: #fff;
  max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.1rem; margin: 1.6rem 0 .3rem }
table { border-collapse: collapse } th { font-weight: 600; text-align: left }
td, th { padding: .2rem .8rem .2rem 0; border-bottom: 1px solid #dde; vertical-align: top }
div { overflow-x: auto } svg { max-width: 40rem; font-size: 12px }
"""
_WIDTH, _HEIGHT, _MARGIN = 560, 160, 30


class _Markup(str):
    """Text that is HTML already. All other text is escaped."""


def render(summary: Mapping[str, Any]) -> str:
    title = escape(f"Hunt on {summary['framework']} {summary['release']}")
    findings = (
        [
            _Markup(f'<a href="{quote(each["folder"])}/report.md">{escape(each["verdict"])}</a>'),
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
        "Programs": _table(list(summary["verdicts"]), [list(summary["verdicts"].values())]),
        "Findings": _table(["what", "symptom", "seen", "programs", "rules", "remedy"], findings),
        "Groups of faults against time": _curve(
            [group["first_seen"] for group in groups], summary["seconds"]
        ),
        "Cured by the guard": _table(["rule", "programs", "first at second"], cured),
        "Known, with a rule that is off": _table(["rule", "symptom", "programs"], off),
        "Not judged": _table(["why", "programs"], summary["not_judged"].items()),
    }
    about = (
        f"{summary['programs']:,} programs in {summary['seconds']:.0f} s on {summary['cpu']}, from "
        f"{', '.join(summary['sources'])} with seed {summary['seed']}. A rule matched "
        f"{summary['guarded_runs']:,}, which also ran guarded."
    )
    body = "".join(f"<h2>{name}</h2>\n{html}\n" for name, html in sections.items() if html)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><style>{_STYLE}</style>
<h1>{title}</h1>
<p>{escape(about)}</p>
{body}</html>
"""


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cells(tag: str, row: Sequence[object]) -> str:
        texts = (cell if isinstance(cell, _Markup) else escape(str(cell)) for cell in row)
        return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>\n"

    body = "".join(cells("td", row) for row in rows)
    return body and f"<div><table>{cells('th', headings)}{body}</table></div>"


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
