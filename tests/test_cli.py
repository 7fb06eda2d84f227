import json
import os
import re
import signal
import subprocess
import sys

import pytest

import safecast
from safecast.cli import main
from tools.lab import CHECKOUT

RULE = "nan-at-least-zero"
STORED = CHECKOUT / "tests" / "data" / "format_1.toml"
EXAMPLES = CHECKOUT / "examples"


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        code = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in arguments else out + err

    return run


def test_doctor_gives_each_rules_state_and_reason(cli):
    code, report = cli("doctor", "--json")
    rules = {rule["id"]: rule for rule in report["rules"]}
    assert (code, report["format"], rules[RULE]["state"]) == (0, 1, "active")
    assert "SAFECAST_EXACT=1" in rules["divide-by-constant-rounds-twice"]["reason"]
    assert f"table     {report['table']}" in cli("doctor")[1]


@pytest.mark.parametrize(
    ("variables", "words", "step"),
    [
        ({}, "jaxlib", "safecast"),
        ({"SAFECAST_DISABLE": RULE}, "not cured: abs(x) >= 0", "unset SAFECAST_DISABLE"),
        ({"SAFECAST_DISABLE": "1"}, "NOT guarded", "unset SAFECAST_DISABLE"),
        ({"SAFECAST_MODE": "warn"}, ": 0 cured", "unset SAFECAST_MODE"),
    ],
)
def test_doctor_fits_a_screen_and_ends_with_one_step(cli, monkeypatch, variables, words, step):
    monkeypatch.setattr("safecast.frameworks.tvm.ADAPTER.installed_version", lambda: "0.27.0.post1")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    text = cli("doctor")[1]
    lines = text.splitlines()
    assert len(lines) <= 30 and max(map(len, lines)) <= 100
    assert words in text and "out of reach" in text and "apache-tvm" in text
    assert lines[-1].startswith("Next: ") and step in lines[-1]


def test_the_help_groups_every_command_and_the_version_is_one(python):
    shown = python("-m", "safecast", "--help").stdout
    modules = (CHECKOUT / "safecast" / "cli").glob("[a-z]*.py")
    assert sorted(re.findall(r"^  (\w+)  ", shown, re.MULTILINE)) == sorted(p.stem for p in modules)
    assert "My numbers are wrong:" in shown
    assert python("-m", "safecast", "--version").stdout == f"safecast {safecast.__version__}\n"


def test_a_long_command_shows_a_bar_on_a_terminal_and_nothing_in_a_log(python, toy, terminal):
    toy = {**toy, "SAFECAST_RULES": str(CHECKOUT / "tests" / "toy" / "rule.toml")}
    command = ["-m", "safecast", "check", "neg-after-abs"]
    assert python(*command, **toy).stderr == ""
    subprocess.run([sys.executable, *command], env={**os.environ, **toy}, stderr=terminal[0])
    assert "1/1" in terminal[1]("neg-after-abs: mitigated")


@pytest.mark.parametrize(
    ("version", "words"), [("99.0", "UNMEASURED"), ("0.10.2", "needless from 0.1")]
)
def test_doctor_speaks_of_other_releases(cli, monkeypatch, version, words):
    monkeypatch.setattr("jaxlib.version.__version__", version)
    assert words in cli("doctor", "--all")[1]


@pytest.mark.parametrize(
    "command",
    [
        ["doctor", "--all"],
        ["rules", "list"],
        ["rules", "show", "stored-rule"],
        ["advise", "jaxlib==0.7.0"],
    ],
)
def test_a_rule_known_only_from_a_report_is_labelled(cli, monkeypatch, command):
    monkeypatch.setenv("SAFECAST_RULES", str(STORED))
    assert "reported only" in cli(*command)[1]


@pytest.mark.parametrize(
    ("rule", "disabled", "code", "verdict"),
    [
        (RULE, "", 0, "mitigated"),
        (RULE, RULE, 1, "vulnerable"),
        ("sort-of-many-operands", "", 0, "unaffected"),
    ],
)
def test_check_gives_a_verdict_and_fails_on_an_open_fault(
    cli, monkeypatch, rule, disabled, code, verdict
):
    monkeypatch.setenv("SAFECAST_DISABLE", disabled)
    exit_code, output = cli("check", rule)
    assert exit_code == code
    assert f"{rule}  {verdict}" in output


@pytest.mark.parametrize(("exact", "code"), [("", 0), ("1", 1)])
def test_an_open_last_bit_fault_fails_check_only_if_exactness_is_asked(
    cli, monkeypatch, exact, code
):
    rule = "divide-by-constant-rounds-twice"
    monkeypatch.setenv("SAFECAST_EXACT", exact)
    monkeypatch.setenv("SAFECAST_DISABLE", rule)
    assert cli("check", rule)[0] == code


def test_run_guards_a_module_and_keeps_its_arguments_and_exit_code(python, write):
    write(
        "program.py",
        """
        import sys, jax
        print(__name__, sys.argv[1:], jax.jit(lambda x: abs(x) >= 0)(float("nan")))
        sys.exit(7)
        """,
    )
    done = python("-m", "safecast", "run", "-m", "program", "--json", "a b")
    assert (done.returncode, done.stdout) == (7, "__main__ ['--json', 'a b'] False\n")
    assert done.stderr == f"safecast: fired: {RULE} x1\n"
    done = python("-m", "safecast", "run", "--ignore-table", "program.py", "-m", "--", "x")
    assert done.stdout == "__main__ ['-m', '--', 'x'] True\n"


def test_run_dies_as_the_program_does(python, write):
    script = write("dies.py", "import signal; signal.raise_signal(signal.SIGTERM)")
    assert python("-m", "safecast", "run", script).returncode == -signal.SIGTERM


def test_advise_lists_the_faults_of_a_release_on_a_named_cpu(cli):
    def faults(cpu):
        report = cli("advise", "jaxlib==0.5.0", "--cpu", cpu, "--json")[1]
        return {fault["id"]: fault["newer_without"] for fault in report["faults"]}

    assert faults("Neoverse-V2")["sve-bf16-convert"] == "0.6.0"
    assert faults("neoverse_v2")[RULE] is None
    assert "sve-bf16-convert" not in faults("neoverse-n1")


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        (["advise", "jaxlib"], "write it like jaxlib==0.5.0"),
        (["advise", "jaxlb==0.5.0"], "the nearest valid one is 'jaxlib'"),
        (["advise", "jax==0.5.0", "--cpu", "neovers-v2"], "the nearest valid one is 'neoverse_v2'"),
        (["check", "sve-bf16"], "the nearest valid one is 'sve-bf16-convert'"),
        (["rules", "lint", __file__], "test_cli.py: not valid TOML"),
        (["run", "missing.py"], "missing.py: no such file"),
        (["run"], "name a script"),
    ],
)
def test_a_bad_request_is_named(cli, command, complaint):
    code, output = cli(*command)
    assert code == 2
    assert complaint in output


@pytest.mark.parametrize("command", [["doctor"], ["rules", "show", RULE]])
def test_a_reader_that_leaves_early_causes_no_traceback(command):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            [sys.executable, "-m", "safecast", *command], stdout=pipe, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_a_notebook_is_named_as_one(cli, write):
    code, output = cli("verify", write("model.ipynb", "{}"))
    assert code == 2 and "is a notebook" in output and "nbconvert" in output


def test_faults_without_a_rule_are_shown_for_their_releases(cli):
    assert "lax.cond on 2- or 4-bit" in cli("advise", "jaxlib==0.4.33")[1]
    assert "lax.cond on 2- or 4-bit" not in cli("advise", "jaxlib==0.12.2")[1]
    assert "false mask" in cli("doctor")[1]


@pytest.mark.parametrize(
    ("expression", "code", "words"),
    [
        ("abs(x) >= 0", 0, "model.py:2: compare matches pattern 1"),
        ("abs(x) > 0", 1, "it has comparison_direction gt, where ge is wanted"),
        ("abs(x) >= 1", 1, "operand 1 has value 1.0, where 0 is wanted"),
        ("-x >= 0", 1, "operand 0 comes from negate, not from abs"),
        ("-x", 1, "No op that the rule names"),
    ],
)
def test_explain_gives_the_nearest_miss_and_its_reason(python, write, expression, code, words):
    script = write("model.py", f"import jax, numpy\njax.jit(lambda x: {expression})(numpy.ones(2))")
    done = python("-m", "safecast", "rules", "explain", RULE, script, SAFECAST_DISABLE=RULE)
    assert (done.returncode, words in done.stdout) == (code, True), done.stdout + done.stderr


def test_a_closed_output_is_no_error(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)  # as Python leaves it after `>&-`
    assert main(["rules", "list"]) == 0


def test_the_first_example_shows_a_fault_and_its_cure(python):
    output = python(EXAMPLES / "jax_nan_passes_check.py").stdout
    assert output == "unguarded: [ True  True]\nguarded:   [False  True]\n"


def test_the_quantised_example_is_right_only_when_guarded(python):
    script = EXAMPLES / "jax_int8_model.py"
    assert int(python(script).stdout.split()[0]) > 0
    assert python("-m", "safecast", "run", script).stdout.startswith("0 of 256")


def test_the_example_rule_and_the_manuals_rule_cure_their_faults(cli, monkeypatch, write):
    manual = (CHECKOUT / "docs" / "rules.md").read_text()
    path = write("manual.toml", manual.split("```toml")[1].split("```")[0])
    monkeypatch.setenv("SAFECAST_RULES", f"{EXAMPLES / 'custom_rule.toml'}:{path}")
    monkeypatch.setenv("SAFECAST_IGNORE_TABLE", "1")
    assert "0 unaffected, 2 mitigated, 0 vulnerable" in cli("check")[1]
