import re
import shlex

import pytest

from tools.lab import CHECKOUT


@pytest.mark.parametrize(
    ("page", "script", "fault", "count"),
    [
        ("README.md", "model.py", "nan-at-least-zero", 3),
        ("docs/finding-a-fault.md", "echo.py", "update-overwrites-its-source", 5),
    ],
)
def test_the_commands_print_what_is_shown(
    python, write, needs_fault, by_default, page, script, fault, count
):
    needs_fault(fault)
    text = (CHECKOUT / page).read_text()
    write(script, re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    steps = re.findall(r"^\$ (.*?)\n(.*?)(?=^\$ |```)", text, re.DOTALL | re.MULTILINE)
    assert len(steps) == count
    for line, shown in steps:
        words = shlex.split(line)
        variables = dict([words.pop(0).split("=")]) if "=" in words[0] else {}
        done = python(*(["-m", *words] if words[0] == "safecast" else words[1:]), **variables)
        pattern = ".*".join(map(re.escape, " ".join(shown.split()).split("...")))
        printed = " ".join((done.stdout + done.stderr).split())
        assert re.search(pattern, printed), printed


@pytest.mark.parametrize(
    "page", sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")]), ids=lambda p: p.name
)
def test_each_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", each.replace(" ", "-")) for each in headings]
