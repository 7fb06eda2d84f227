"""A sweep's report as a page."""

from __future__ import annotations

from collections import defaultdict
from html import escape

from safecast.campaign.page import Markup, document, table
from safecast.conformance.reference.formats import FORMATS
from safecast.conformance.sweep.cells import FAULTS, INEXACT, VERDICTS, Outcome, Result
from safecast.conformance.sweep.plan import CONTEXTS, OPS
from safecast.conformance.sweep.report import Report

# A square shows the worst state of its programs. From best to worst: the mark, and its meaning.
_STATES = {
    "unsupported": ("&ndash;", "not offered"),
    "right": ("&middot;", "right"),
    "cured": ("c", "cured by the guard"),
    "refused": ("r", "refused with a clear error"),
    "inexact": ("~", "last bit or sign of zero"),
    "wrong": ("X", "wrong value, error, hang or death"),
}
_STYLE = """
.grid { font-size: 12px }
.grid th { padding: 0 .5rem 0 0; width: 8.5rem; min-width: 8.5rem; text-align: right }
.grid thead th + th { writing-mode: vertical-rl; transform: rotate(180deg); text-align: left;
  width: auto; min-width: 0; padding: .3rem 0 0 }
.grid td, .key { width: 22px; min-width: 22px; height: 20px; padding: 0; text-align: center;
  border: 1px solid #fff }
.grid a { display: block; color: inherit; text-decoration: none }
.key { display: inline-block }
.legend { white-space: nowrap; margin-right: .8rem }
.unsupported { background: #eee } .right { background: #d9f0dd } .cured { background: #9cc8f5 }
.refused { background: #d5bdf2 } .inexact { background: #fbdc7d }
.wrong { background: #c42b2b; color: #fff }
summary { cursor: pointer; margin: .3rem 0 } :target { background: #fff6d6 }
"""


def render(report: Report) -> str:
    by_op = defaultdict(list)
    for result in report.results:
        by_op[result.cell.op].append(result)
    plan = report.plan
    values = sum(result.final.checked for result in report.results)
    legend = " ".join(
        f'<span class="legend"><span class="key {state}">{mark}</span> {meaning}</span>'
        for state, (mark, meaning) in _STATES.items()
    )
    counts = [[side, *map(str, tally.values())] for side, tally in report.counts().items()]
    body = f"""<p>Level {plan.level}, seed {plan.seed}, guard {report.guard}, active rules:
{len(report.active_rules)}. Of {len(report.results):,} programs and {values:,} values,
<strong>{len(report.failures):,} programs fail</strong>.</p>
{table(["programs", *VERDICTS], counts)}
<p>{legend}</p>
<p>A column is the operands' dtype. A row is the target of a cast, or the context of another op.</p>
{"".join(_section(op, by_op[op]) for op in OPS if op in by_op)}
"""
    return document(f"Conformance of {report.compiler} on {report.machine}", _STYLE, body)


def _state_of(result: Result) -> str:
    verdict = result.final.verdict
    if verdict in FAULTS + INEXACT:
        return "wrong" if verdict in FAULTS else "inexact"
    return "cured" if verdict == "right" != result.unguarded.verdict else verdict


def _severity(result: Result) -> int:
    return list(_STATES).index(_state_of(result))


def _is_notable(result: Result) -> bool:
    return _state_of(result) not in ("unsupported", "right")


def _anchor(result: Result) -> str:
    cell = result.cell
    parts = (cell.op, cell.dtype, cell.target, cell.context, *cell.shape, cell.seed)
    return escape("-".join(map(str, parts)))


def _named(result: Result) -> Markup:
    return Markup(f'<span id="{_anchor(result)}">{escape(str(result.cell))}</span>')


def _section(op: str, results: list[Result]) -> str:
    notable = sorted(filter(_is_notable, results), key=_severity, reverse=True)
    rows = (
        [_named(r), _said(r.unguarded), _said(r.guarded), " ".join(r.final.rules)] for r in notable
    )
    details = (
        f"<details><summary>{len(notable)} of {len(results)} programs met a fault</summary>"
        f"{table(['program', 'unguarded', 'guarded', 'rules'], rows)}</details>"
    )
    return f'<h2 id="{op}">{op}</h2>{_grid(results)}{details if notable else ""}\n'


def _said(outcome: Outcome | None) -> str:
    if outcome is None:
        return "not run"
    share = f" in {outcome.mismatched} of {outcome.checked}" if outcome.mismatched else ""
    return f"{outcome.verdict}{share}: {outcome.detail}" if outcome.detail else outcome.verdict


def _grid(results: list[Result]) -> str:
    squares = defaultdict(list)
    for result in results:
        squares[result.cell.target or result.cell.context, result.cell.dtype].append(result)
    labels, dtypes = ({key[i] for key in squares} for i in (0, 1))
    columns = [name for name in FORMATS if name in dtypes]
    rows = "".join(
        f"<tr><th>{row}</th>{''.join(_square(squares[row, name]) for name in columns)}</tr>"
        for row in (*FORMATS, *CONTEXTS)
        if row in labels
    )
    head = "".join(f"<th>{name}</th>" for name in ("", *columns))
    return f'<div class="scroll"><table class="grid"><thead><tr>{head}</thead>{rows}</table></div>'


def _square(results: list[Result]) -> str:
    if not results:
        return "<td></td>"
    worst = max(results, key=_severity)
    mark, meaning = _STATES[_state_of(worst)]
    hint = f"{len(results)} programs: {meaning}"
    if _is_notable(worst):
        mark = f'<a href="#{_anchor(worst)}">{mark}</a>'
        hint = f"{worst.cell}: {meaning}"
    return f'<td class="{_state_of(worst)}" title="{escape(hint)}">{mark}</td>'
