"""A framework that the package has never heard of gets every command from one module."""

import json
import re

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


def test_verify_finds_its_fault(safecast, write):
    done = safecast("verify", "--json", "model.py")
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["ops"]) == (1, ["abs", "neg"])
    done = safecast("verify", "model.py", SAFECAST_RULES=RULE)
    assert done.returncode == 0
    *_, fired, averted, counts, conclusion = done.stdout.splitlines()
    assert fired == "neg-after-abs fired; its cure changed the result"
    assert re.match(r"  without it, at model.py:\d: .*6", averted)
    assert counts.startswith("0 findings in 1 compiled program; 1 of 1 call examined, and 100%")
    assert re.match("The compiler was right in the 100% .* which your own run lacks", conclusion)
    write("own.py", f"import safecast; safecast.install(); {PROGRAM}")
    assert safecast("verify", "own.py", SAFECAST_RULES=RULE).stdout.endswith("could be judged.\n")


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


def test_the_self_check_heals_it_and_the_next_process_starts_healed(safecast):
    first, second = (safecast("run", "--verify", "model.py") for _ in range(2))
    assert first.stdout == second.stdout == "[-6]\n"
    assert ("gets chain wrong" in first.stderr, "gets chain" in second.stderr) == (True, False)
    assert "healed by the variant 'fenced'" in second.stderr


def test_calls_are_sampled_and_inputs_that_come_to_life_are_checked(safecast, write):
    write("late.py", """
        import toyc
        chain = toyc.compile(["abs", "neg"])
        print([chain([0]) for _ in range(10)][-1], chain([3]))
    """)  # fmt: skip
    assert safecast("run", "--verify", "late.py").stdout == "[0] [-3]\n"


@pytest.mark.parametrize(("kills", "printed"), [(3, "[-6]\n"), (5, "[6]\n")])
def test_only_many_deaths_in_a_row_suspend_a_check(safecast, write, kills, printed):
    write("killed.py", f"""
        import os, toyc
        right = toyc.interpret
        toyc.interpret = lambda ops, x: os._exit(9) if len(ops) == 4 else right(ops, x)
        {PROGRAM}
    """)  # fmt: skip
    for _ in range(kills):
        assert safecast("run", "--verify", "killed.py").returncode == 9
    done = safecast("run", "--verify", "model.py")
    assert (done.stdout, "1 unchecked" in done.stderr) == (printed, kills == 5)
