"""One HTML page that loads nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2127; background: #fff;
  max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.1rem; margin: 1.6rem 0 .3rem }
table { border-collapse: collapse } th { font-weight: 500; text-align: left }
.scroll { overflow-x: auto }
.list td, .list th { padding: .2rem .8rem .2rem 0; border-bottom: 1px solid #dde;
  vertical-align: top; overflow-wrap: break-word }
"""


class Markup(str):
    """Text that is HTML already. All other text is escaped."""


def document(title: str, style: str, body: str) -> str:
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(title)}</title><style>{_STYLE}{style}</style>
<h1>{escape(title)}</h1>
{body}</html>
"""


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Empty if there are no rows."""

    def cells(tag: str, row: Sequence[object]) -> str:
        texts = (cell if isinstance(cell, Markup) else escape(str(cell)) for cell in row)
        return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>\n"

    body, head = "".join(cells("td", row) for row in rows), cells("th", headings)
    return body and f'<div class="scroll"><table class="list">{head}{body}</table></div>'
