"""The report as one HTML page that loads nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from html import escape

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
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2127; background: #fff;
  max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.1rem; margin: 1.6rem 0 .3rem }
table { border-collapse: collapse }
th { font-weight: 500; text-align: left }
.scroll { overflow-x: auto }
.list td, .list th { padding: .2rem .8rem .2rem 0; border-bottom: 1px solid #dde;
  vertical-align: top; overflow-wrap: break-word }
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
    title = escape(f"Conformance of {report.compiler} on {report.machine}")
    values = sum(result.final.checked for result in report.results)
    legend = " ".join(
        f'<span class="legend"><span class="key {state}">{mark}</span> {meaning}</span>'
        for state, (mark, meaning) in _STATES.items()
    )
    counts = [[side, *map(str, tally.values())] for side, tally in report.counts().items()]
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><style>{_STYLE}</style>
<h1>{title}</h1>
<p>Level {plan.level}, seed {plan.seed}, guard {report.guard}, active rules:
{len(report.active_rules)}. Of {len(report.results):,} programs and {values:,} values,
<strong>{len(report.failures):,} programs fail</strong>.</p>
{_table(["programs", *VERDICTS], (("", row) for row in counts))}
<p>{legend}</p>
<p>A column is the operands' dtype. A row is the target of a cast, or the context of another op.</p>
{"".join(_section(op, by_op[op]) for op in OPS if op in by_op)}
</html>
"""


def _state(result: Result) -> str:
    verdict = result.final.verdict
    if verdict in FAULTS + INEXACT:
        return "wrong" if verdict in FAULTS else "inexact"
    return "cured" if verdict == "right" != result.unguarded.verdict else verdict


def _severity(result: Result) -> int:
    return list(_STATES).index(_state(result))


def _is_notable(result: Result) -> bool:
    return _state(result) not in ("unsupported", "right")


def _anchor(result: Result) -> str:
    cell = result.cell
    parts = (cell.op, cell.dtype, cell.target, cell.context, *cell.shape, cell.seed)
    return escape("-".join(map(str, parts)))


def _section(op: str, results: list[Result]) -> str:
    notable = sorted(filter(_is_notable, results), key=_severity, reverse=True)
    rows = (
        (_anchor(r), [str(r.cell), _said(r.unguarded), _said(r.guarded), " ".join(r.final.rules)])
        for r in notable
    )
    details = (
        f"<details><summary>{len(notable)} of {len(results)} programs met a fault</summary>"
        f"{_table(['program', 'unguarded', 'guarded', 'rules'], rows)}</details>"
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
    mark, meaning = _STATES[_state(worst)]
    hint = f"{len(results)} programs: {meaning}"
    if _is_notable(worst):
        mark = f'<a href="#{_anchor(worst)}">{mark}</a>'
        hint = f"{worst.cell}: {meaning}"
    return f'<td class="{_state(worst)}" title="{escape(hint)}">{mark}</td>'


def _table(headings: list[str], rows: Iterable[tuple[str, list[str]]]) -> str:
    """Each row comes with its anchor, or with none."""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(
        (f'<tr id="{anchor}">' if anchor else "<tr>")
        + "".join(f"<td>{escape(text)}</td>" for text in texts)
        for anchor, texts in rows
    )
    return f'<div class="scroll"><table class="list"><tr>{head}{body}</table></div>'
