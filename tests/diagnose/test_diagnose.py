import os
import signal
import subprocess
import sys

import pytest

from tools import diagnose_faults
from tools.diagnose_burial import buried
from tools.lab import CHECKOUT, Interpreter

HERE = Interpreter([sys.executable], {"PYTHONPATH": str(CHECKOUT)})
NAN_TEST = "import jax; jax.jit(lambda x: abs(x) >= 0)(float('nan'))"


@pytest.mark.parametrize(
    ("identifier", "kind"),
    [
        ("abs-of-complex-iota", "crash"),
        ("sub-byte-dot", "error"),
        ("e3m4-sqrt-rounds-twice", "wrong result"),
        ("sharded-update-unclamped", "wrong result"),
    ],
)
def test_a_buried_fault_gets_a_rule_that_cures_it(identifier, kind, needs_fault, tmp_path):
    result = diagnose_faults.try_fault(HERE, needs_fault(identifier), tmp_path / "case", True, [])
    assert (result.problem, result.kind, result.is_located) == ("", kind, True)
    assert result.ops_before >= 200 and result.ops_after == 1


def test_two_faults_get_two_rules_and_nothing_of_the_users_gets_out(
    command, write, tmp_path, needs_fault
):
    needs_fault("nan-at-least-zero")
    needs_fault("update-overwrites-its-source")
    script = write(
        "secret_project.py",
        """\
        import jax, numpy as np
        salaries = np.float32([31337, np.nan, 27182, 14142, 17320])

        @jax.jit
        def secret_check(x):
            with jax.named_scope("secret_scope"):
                return abs(x * 4711) >= 0

        secret_check(salaries)
        jax.jit(lambda x: x.at[1:].set(x[:-1])[None])(salaries)
        """,
    )
    code, report = command("diagnose", "--ignore-table", "--out", "out", script)
    assert (code, report["verdict"]) == (0, "cured")
    assert [fault["proven"] for fault in report["faults"]] == [True, True]
    files = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert set(files) == {
        "rule.toml",
        "report.md",
        "reproducer.py",
        "report-2.md",
        "reproducer-2.py",
    }
    assert files["rule.toml"].count("[[rule]]") == 2
    for text in files.values():
        for private in ("secret", str(tmp_path), "31337", "27182", "4711", "4.711"):
            assert private not in text
    assert "safecast" not in files["reproducer.py"]


def test_two_faults_in_one_program_get_a_rule_each(command, write, needs_fault):
    needs_fault("nan-at-least-zero")
    needs_fault("update-overwrites-its-source")
    script = write(
        "both.py",
        """\
        import jax, numpy as np
        both = jax.jit(lambda x: (abs(x) >= 0, x.at[1:].set(x[:-1])[None]))
        signs, shifted = both(np.float32([1, 2, 3, np.nan]))
        assert (signs.tolist(), shifted.tolist()) == ([True, True, True, False], [[1, 1, 2, 3]])
        """,
    )
    code, report = command("diagnose", "--ignore-table", "--out", "out", script)
    assert (code, report["verdict"], report["last_run"]["returncode"]) == (0, "cured", 0)
    assert [fault["proven"] for fault in report["faults"]] == [True, True]


def test_a_fault_that_the_reference_interpreter_shares_is_found(command, write, needs_fault):
    needs_fault("unsigned-constant-start")
    script = write(
        "index.py",
        """\
        import jax, numpy as np
        jax.jit(lambda x: jax.lax.dynamic_slice(x, [np.uint8(200)], [1]))(np.arange(256))
        """,
    )
    code, report = command("verify", "--ignore-table", script)
    assert (code, [finding["ops"] for finding in report["findings"]]) == (1, [["dynamic_slice"]])


def test_a_known_fault_is_named(command, write, tmp_path, needs_fault):
    needs_fault("nan-at-least-zero")
    code, report = command("diagnose", "--out", "out", write("nan.py", NAN_TEST))
    assert (code, report["verdict"]) == (0, "known")
    assert report["faults"][0]["known_as"] == "nan-at-least-zero"
    assert not os.listdir(tmp_path / "out")


def test_a_known_fault_whose_rule_is_off_is_named(python, write, needs_fault):
    off = needs_fault("nan-at-least-zero").id
    done = python(
        "-m",
        "safecast",
        "diagnose",
        "--out",
        "out",
        write("nan.py", NAN_TEST),
        SAFECAST_DISABLE=off,
    )
    assert f"known fault {off}. That rule is switched off" in done.stdout


@pytest.mark.parametrize(
    "bug",
    [
        "assert jax.jit(lambda x: x + 1)(1) == 3",
        "jax.jit(lambda x: x + 1)(1); os.abort()",
        "jax.jit(lambda x: jax.pure_callback(lambda x: os.abort(), x, x))(1)",
    ],
    ids=["assertion", "abort", "abort in a callback"],
)
def test_the_programs_own_bug_gets_no_rule(bug, command, write, tmp_path):
    script = write("bug.py", f"import os, jax\n{bug}")
    code, report = command("diagnose", "--ignore-table", "--out", "out", script)
    assert (code, report["verdict"], os.listdir(tmp_path / "out")) == (3, "own bug", [])


def test_an_endless_loop_is_not_blamed_on_the_compiler(command, write, survivors):
    script = write(
        "loop.py", "import jax; jax.lax.while_loop(lambda n: n > 0, lambda n: n % 7 + 1, 1)"
    )
    _, report = command("diagnose", "--ignore-table", "--hang-after", "3", "--out", "out", script)
    assert (report["faults"], report["files"], survivors()) == ([], [], [])
    assert "a loop that may be endless" in str(report["last_run"]["not_judged"])


def test_an_interrupt_keeps_the_best_result_so_far(
    write, tmp_path, needs_fault, survivors, terminal
):
    script = write("model.py", buried(needs_fault("nan-at-least-zero").probes[0]))
    with subprocess.Popen(
        [
            sys.executable,
            "-m",
            "safecast",
            "diagnose",
            "--ignore-table",
            "--out",
            "out",
            script,
            "log",
        ],
        env={**os.environ, **HERE.env},
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=terminal[0],
        text=True,
    ) as process:
        terminal[1]("proving")
        process.send_signal(signal.SIGINT)
        assert "NOT proven" in process.stdout.read()
    assert (process.returncode, survivors()) == (130, [])
    assert "Not proven" in (tmp_path / "out" / "rule.toml").read_text()
    assert (tmp_path / "out" / "reproducer.py").exists()


def test_earlier_results_are_not_overwritten(python, write):
    earlier = write("out/rule.toml", "mine")
    done = python("-m", "safecast", "diagnose", "--out", "out", write("nan.py", NAN_TEST))
    assert (done.returncode, earlier.read_text()) == (2, "mine")
    assert "rule.toml exists" in done.stderr


@pytest.mark.slow
@pytest.mark.lab
def test_nine_in_ten_faults_of_the_table_are_cured(lab):
    done = subprocess.run(
        [sys.executable, "-m", "tools.diagnose_faults"], cwd=CHECKOUT, check=False
    )
    assert done.returncode == 0
