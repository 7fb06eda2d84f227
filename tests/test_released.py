"""Files that the first release wrote, in data/released. Never edit them."""

import json
import shutil

import pytest

from tools.lab import CHECKOUT

RELEASED = CHECKOUT / "tests" / "data" / "released"
RULE = "update-overwrites-its-source"
# The keys of these tables depend on the rule, the release or the host.
OPEN = {"attrs", "details", "remedy"}


def missing(old, new, place="report"):
    """The keys of an old report that a new one lacks, or holds with another type."""
    if old is None or new is None or place.rpartition(".")[2] in OPEN:
        return []
    if type(old) is not type(new):
        return [place]
    if isinstance(old, dict):
        found = (missing(old[k], new[k], f"{place}.{k}") if k in new else [k] for k in old)
        return [key for keys in found for key in keys]
    return missing(old[0], new[0], place) if isinstance(old, list) and old and new else []


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("advise", ["advise", "--json", "jaxlib==0.12.1"]),
        ("check", ["check", "--json", "nan-at-least-zero", "sort-of-many-operands"]),
        ("doctor", ["doctor", "--json"]),
        ("show", ["rules", "show", "--json", "nan-at-least-zero"]),
        ("verify", ["verify", "--json", "--ignore-table", "shift.py"]),
        ("diagnose", ["diagnose", "--json", "--ignore-table", "--out", "found", "shift.py"]),
    ],
)
def test_a_report_keeps_its_keys_and_verdicts(python, tmp_path, needs_fault, name, command):
    if "shift.py" in command:
        needs_fault(RULE)
        shutil.copy(RELEASED / "shift.py.txt", tmp_path / "shift.py")
    old = json.loads((RELEASED / f"{name}.json").read_text())
    new = json.loads(python("-m", "safecast", *command).stdout)
    assert missing(old, new) == []
    for key in ("format", "verdict", "files"):
        assert new.get(key) == old.get(key)
    if name == "check":
        assert [r["verdict"] for r in new["rules"]] == [r["verdict"] for r in old["rules"]]


def test_a_folder_that_diagnose_wrote_still_cures(python, needs_fault):
    needs_fault(RULE)
    folder = RELEASED / "found"
    own = {"SAFECAST_RULES": str(folder), "SAFECAST_IGNORE_TABLE": "1"}
    reproducer = ("-m", "safecast", "run", folder / "reproducer.py.txt")
    assert python(*reproducer, SAFECAST_DISABLE="1").returncode == 1
    assert python("-m", "safecast", "rules", "lint", folder).stdout == "1 rule, no mistakes\n"
    assert "1 mitigated" in python("-m", "safecast", "check", **own).stdout
    assert python(*reproducer, **own).stdout == "right\n"
