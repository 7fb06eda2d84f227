"""A comparison in words, and as one HTML page with a plot."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from html import escape

from safecast.campaign import page
from safecast.compare.result import Result

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 760, 300, 56, 44, 14
_STYLE = """
svg { width: 100%; height: auto; max-width: 760px } svg text { font-size: 12px; fill: #555 }
.grid { stroke: #dde } .drift { fill: none; stroke: #1f6fb2; stroke-width: 1.5 }
.dot { fill: #1f6fb2 } .first { stroke: #c0392b; stroke-dasharray: 4 3 }
.list th { font-weight: 600 } .list td:first-child { color: #555; white-space: nowrap }
"""


def rows(result: Result) -> Iterator[tuple[str, str]]:
    if first := result.first:
        program = f" of {first.program}" if first.program != first.op else ""
        calls = ", ".join(
            f"call {n} of run {side}"
            for side, n in zip("ab", first.calls, strict=True)
            if n is not None
        )
        thread = f"; thread {first.thread}" if first.thread != "main.1" else ""
        heading = "drift began" if result.verdict == "rounding" else "first"
        yield (
            heading,
            f"{first.line}: {first.op}{program}, step {first.step}"
            + f" ({calls}{thread})" * bool(calls),
        )
        if first.size is not None:
            yield "difference", _relative(first.size)
        if first.errors != (None, None):
            yield (
                "errors",
                "a {}, b {}, against the reference".format(*map(_relative, first.errors)),
            )
    if result.rule:
        yield "rule", result.rule
    if len(sizes := [size for _, size in result.drift if size]) > 1:
        yield "drift", f"{sizes[0]:.1e} at first, {max(sizes):.1e} at most, {sizes[-1]:.1e} at last"
    if counts := result.counts:
        words = "{compared} compared, {differing} differ, {judged} of those judged"
        yield "calls", f"{words}; {{unpaired}} unpaired".format(**counts)
    for name, (a, b) in {**result.releases, **result.settings}.items():
        yield name, f"a {a}, b {b}"
    yield from (("note", note) for note in result.notes)
    yield from (("next", command) for command in result.commands)


def _relative(size: float | None) -> str:
    return "not known" if size is None else f"{size:.1e}" if size else "0"


def html(result: Result) -> str:
    body = f"<p>{escape(result.reason[:1].upper() + result.reason[1:])}.</p>"
    if points := [(call, size) for call, size in result.drift if size > 0]:
        mark = result.first.calls[0] if result.first and result.verdict != "rounding" else None
        body += (
            f"<h2>The difference over the run</h2>{_plot(points, mark, result.counts['compared'])}"
        )
    body += f"<h2>Details</h2>{page.table([], rows(result))}"
    side = f" (run {result.wrong_side})" if result.wrong_side in ("a", "b") else ""
    return page.document(f"Verdict: {result.verdict}{side}", _STYLE, body)


def _plot(points: Sequence[tuple[int, float]], mark: int | None, calls: int) -> str:
    last = max(points[-1][0], mark or 0, calls - 1, 1)
    powers = [math.log10(max(size, 1e-20)) for _, size in points]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    right, floor = _WIDTH - 2 * _MARGIN, _HEIGHT - _BOTTOM

    def x(call: float) -> float:
        return round(_LEFT + (right - _LEFT) * call / last, 1)

    def y(power: float) -> float:
        return round(floor - (floor - _MARGIN) * (power - low) / (high - low), 1)

    parts = []
    for power in range(low, high + 1, (high - low) // 8 + 1):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(power)}H{right}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(power) + 4}" text-anchor="end">1e{power}</text>')
    for call in sorted({round(last * n / 4) for n in range(5)}):
        parts.append(f'<text x="{x(call)}" y="{floor + 18}" text-anchor="middle">{call:,}</text>')
    parts.append(
        f'<text x="{x(last / 2)}" y="{_HEIGHT - 6}" text-anchor="middle">call of run a</text>'
    )
    places = [(x(call), y(power)) for (call, _), power in zip(points, powers, strict=True)]
    parts.append(f'<polyline class="drift" points="{" ".join(f"{a},{b}" for a, b in places)}"/>')
    parts += [
        f'<circle class="dot" cx="{a}" cy="{b}" r="3"/>'
        for a, b in places[: 20 * (len(places) <= 20)]
    ]
    if mark is not None:
        parts.append(f'<path class="first" d="M{x(mark)} {_MARGIN}V{floor}"/>')
    label = "The relative difference of each call's results"
    dashes = " The dashed line is the first that matters." * (mark is not None)
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">'
    return f"{svg}{''.join(parts)}</svg><p>{label}, on a logarithmic scale.{dashes}</p>"
