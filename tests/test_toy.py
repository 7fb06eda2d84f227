"""A framework that the package has never heard of gets every command from one module."""

import json

import pytest

from tools.lab import CHECKOUT

RULE = str(CHECKOUT / "tests" / "toy" / "rule.toml")
PROGRAM = "import toyc; print(toyc.compile(['inc', 'abs', 'neg', 'double'])([2]))"


@pytest.fixture
def safecast(python, write, toy):
    write("model.py", PROGRAM)
    return lambda *arguments, **variables: python("-m", "safecast", *arguments, **toy, **variables)


def test_it_is_checked_and_then_guarded_without_a_warning(safecast):
    assert safecast("run", "model.py").stdout == "[6]\n"
    assert "has not measured toyc 1.0" in safecast("run", "model.py", SAFECAST_RULES=RULE).stderr
    assert "1 mitigated" in safecast("check", "neg-after-abs", SAFECAST_RULES=RULE).stdout
    done = safecast("run", "model.py", SAFECAST_RULES=RULE)
    assert (done.stdout, done.stderr) == ("[-6]\n", "safecast: fired: neg-after-abs x1\n")


def test_verify_finds_its_fault(safecast):
    done = safecast("verify", "--json", "model.py")
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["ops"]) == (1, ["abs", "neg"])
    done = safecast("verify", "model.py", SAFECAST_RULES=RULE)
    assert done.returncode == 0
    assert done.stdout.splitlines()[-2:] == [
        "neg-after-abs fired; its cure changed the result",
        "0 findings in 1 compiled program; 1 of 1 call examined, "
        "and 100% of the sampled work judged.",
    ]


def test_a_run_in_which_nothing_was_judged_does_not_pass(safecast, write):
    write("idle.py", "import toyc")
    assert safecast("verify", "idle.py").returncode == 4
    assert safecast("verify", "--min-coverage", "0", "idle.py").returncode == 0
    assert safecast("verify", "--min-coverage", "101", "idle.py").returncode == 2


def test_diagnose_writes_a_rule_that_cures_it(safecast, python, toy):
    report = json.loads(safecast("diagnose", "--json", "--out", "out", "model.py").stdout)
    assert (report["verdict"], report["faults"][0]["proven"]) == ("cured", True)
    assert safecast("run", "model.py", SAFECAST_RULES="out/rule.toml").stdout == "[-6]\n"
    assert safecast("rules", "lint", "out/rule.toml").stdout == "1 rule, no mistakes\n"
    assert python("out/reproducer.py", **toy).returncode == 1


def test_a_case_needs_no_script(python, toy):
    code = """
from safecast.diagnose.investigate import investigate
from safecast.diagnose.model import Case
from safecast.diagnose.session import Session
from safecast.guard.settings import Settings
from toy_adapter import BACKEND
with Session(60, 60) as session:
    backend = BACKEND(session, Settings())
    print(investigate(backend, Case(("neg", "abs"), ([2],))))
    finding = investigate(backend, Case(("inc", "abs", "neg", "inc"), ([2],)))
    print(finding.ops, finding.draft, finding.is_proven)
"""
    done = python("-c", code, **toy)
    assert done.stdout == "None\n['abs', 'neg'] fence-before at neg True\n", done.stderr
