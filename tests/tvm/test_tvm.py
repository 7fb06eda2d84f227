"""TVM's shifts on each release. The checks themselves are in shift_checks.py."""

from pathlib import Path

import pytest

from safecast import table
from safecast.adapter import adapters, vocabularies
from safecast.host import Host
from tools.lab import CHECKOUT

NEWEST = ("apache-tvm==0.27.0.post1",)
# The oldest has shifts as calls and another walker, so CI runs both ends.
RELEASES = [
    pytest.param(("apache-tvm==0.25.0.post1", "apache-tvm-ffi==0.1.12"), id="0.25"),
    pytest.param(("apache-tvm==0.26.0",), id="0.26", marks=pytest.mark.slow),
    pytest.param(NEWEST, id="0.27"),
]


@pytest.mark.lab
@pytest.mark.parametrize("packages", RELEASES)
def test_shifts_agree_with_numpy(lab, packages):
    checks = Path(__file__).with_name("shift_checks.py")
    done = lab("native", *packages, "pytest").run("-m", "pytest", "-q", "--tb=short", checks)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.lab
def test_example_is_wrong_unguarded_and_right_guarded(lab):
    tvm = lab("native", *NEWEST, "pytest")
    example = CHECKOUT / "examples" / "tvm_shifts.py"
    right = "TVM:   [64, -128, 0, 0, 0, 0]"
    assert right in tvm.run(example).stdout
    unguarded = tvm.run(example, env={"SAFECAST_DISABLE": "1"}).stdout
    assert "TVM:" in unguarded
    assert right not in unguarded


def test_rule_applies_on_any_cpu_and_the_facts_need_no_import():
    rule = table.load(vocabularies()).rules["tvm-shift-out-of-range"]
    facts = adapters()["tvm"].describe(Host("aarch64", "macos"), "0.26.0")
    assert table.why_unaffected(rule, facts) is None
    assert facts.details == {"LLVM": "22 in the published wheel"}
