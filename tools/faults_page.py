"""Writes the tables of docs/faults.md from the rules: python -m tools.faults_page"""

from __future__ import annotations

from safecast.adapter import adapters
from safecast.table import Condition, Rule
from safecast.table.gaps import all_gaps
from tools import lab, matrix

PAGE = lab.CHECKOUT / "docs" / "faults.md"
_GENERATED = "<!-- Below this line, tools/faults_page.py writes the page. -->"


def page() -> str:
    lines = [PAGE.read_text().partition(_GENERATED)[0] + _GENERATED, ""]
    lines += [
        "| rule | symptom | where |",
        "|---|---|---|",
        *map(_row, matrix.TABLE.rules.values()),
    ]
    lines += ["", "## Without a rule", "", "| symptom | where | why |", "|---|---|---|"]
    for framework, gaps in all_gaps().items():
        package = adapters()[framework].distribution
        lines += [f"| {g['symptom']} | {package} `{g['versions']}` | {g['reason']} |" for g in gaps]
    return lines[0] + "\n" + "\n".join(lines[1:]).replace("*", "\\*") + "\n"


def _row(rule: Rule) -> str:
    links = "".join(f" [[{n}]]({link})" for n, link in enumerate(rule.links, start=1))
    labels = [word for word in (rule.tier, rule.evidence) if word not in ("default", "native")]
    name = f"`{rule.id}`" + (f" ({', '.join(labels)})" if labels else "")
    package, places = adapters()[rule.framework].distribution, map(_place, rule.when)
    symptom = rule.symptom.replace("|", "\\|")
    return f"| {name} | {symptom}{links} | {package} {'; '.join(places)} |"


def _place(condition: Condition) -> str:
    words = (
        word for part in (condition.os, condition.arch, condition.features) for word in sorted(part)
    )
    gpu = [f"{key} `{versions.text}`" for key, versions in condition.gpu.items()]
    device = [] if condition.device == "cpu" else [f"on {condition.device}"]
    return " ".join([f"`{condition.versions.text}`", *words, *device, *gpu])


if __name__ == "__main__":
    PAGE.write_text(page())
