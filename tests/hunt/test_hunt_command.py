"""`safecast hunt` as a user meets it, on the toy compiler, whose one fault is known exactly."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from safecast.cli import main
from safecast.hunt import page
from tools.lab import CHECKOUT

RULE = CHECKOUT / "tests" / "toy" / "rule.toml"
HUNT = ("-m", "safecast", "hunt", "--framework", "toyc", "--jobs", "1")


@pytest.fixture
def hunt(python, toy):
    """Gives the exit status and the summary."""

    def run(*arguments, out="out", **variables):
        done = python(*HUNT, "--json", "--out", out, *arguments, **toy, **variables)
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    return run


@pytest.fixture
def rule_at(write):
    """The toy's rule with another pattern."""
    pattern = '{ op = "neg", operands = { op = "abs" } }'
    return lambda op: str(write("own.toml", RULE.read_text().replace(pattern, f'{{op = "{op}"}}')))


def programs(folder):
    """Each number in the journal, with its verdict and what was seen."""
    lines = map(json.loads, (folder / "hunt.jsonl").read_text().splitlines())
    entries = [line["program"] for line in lines if "program" in line]
    return [(entry["number"], entry["verdict"], entry["detail"]) for entry in entries]


def test_many_failures_of_one_cause_leave_one_folder_whose_rule_cures_them(
    hunt, python, toy, tmp_path
):
    status, summary = hunt("--programs", 60, "--jobs", 2)
    (finding,) = summary["findings"]
    assert (status, finding["verdict"], finding["ops"]) == (1, "new", ["abs", "neg"])
    assert finding["programs"] == summary["verdicts"]["new"] == 60 - summary["verdicts"]["right"]
    assert finding["programs"] > 1
    folder = tmp_path / "out" / finding["folder"]
    assert list(folder.parent.iterdir()) == [folder]
    assert python(folder / "reproducer.py", **toy).returncode == 1
    assert summary == json.loads((tmp_path / "out" / "summary.json").read_text())
    assert f'href="{finding["folder"]}/report.md"' in (tmp_path / "out/summary.html").read_text()

    rules = str(folder / "rule.toml")
    status, again = hunt("--programs", 60, "--source", "graphs", out="again", SAFECAST_RULES=rules)
    assert (status, again["findings"]) == (0, [])
    assert again["verdicts"]["cured"] == finding["programs"]


def test_a_rule_that_fires_and_does_not_cure_is_a_miss(hunt, rule_at):
    status, summary = hunt("--programs", 5, "--source", "probes", SAFECAST_RULES=rule_at("abs"))
    assert status == 1
    assert [(f["verdict"], f["rules"]) for f in summary["findings"]] == [
        ("miss", ["neg-after-abs"])
    ]


def test_a_cure_that_spoils_a_healthy_program_is_a_harm(hunt, rule_at, write, tmp_path):
    write("site/sitecustomize.py", "import toyc; toyc.OPS['fence'] = lambda n: n + 1")
    rule = rule_at("double")
    status, summary = hunt("--programs", 10, "--source", "graphs", SAFECAST_RULES=rule)
    (harm,) = (each for each in summary["findings"] if each["verdict"] == "harm")
    assert (status, harm["rules"], harm["ops"]) == (1, ["neg-after-abs"], ["double"])
    files = {path.name for path in (tmp_path / "out" / harm["folder"]).iterdir()}
    assert files == {"report.md", "reproducer.py"}


def test_a_fault_whose_rule_was_switched_off_is_no_finding(hunt):
    name = "neg-after-abs"
    status, summary = hunt(
        "--programs", 5, "--rule", name, SAFECAST_RULES=str(RULE), SAFECAST_DISABLE=name
    )
    assert (status, summary["findings"], summary["sources"]) == (0, [], ["probes"])
    assert [(each["rules"], each["programs"]) for each in summary["rules_off"]] == [([name], 5)]


def test_shards_divide_the_programs_of_a_seed(hunt, tmp_path):
    def seen(out, *arguments):
        hunt(*arguments, out=out, SAFECAST_RULES=str(RULE))
        return programs(tmp_path / out)

    whole = seen("whole", "--programs", 20)
    assert seen("second", "--programs", 10, "--shard", "2/2") == whole[1::2]
    assert seen("other", "--programs", 20, "--seed", 1) != whole


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_it_goes_on_where_it_was_stopped(stop, status, hunt, toy, tmp_path):
    journal, variables = tmp_path / "out" / "hunt.jsonl", {"SAFECAST_RULES": str(RULE)}
    command = [sys.executable, *HUNT, "--out", journal.parent]
    with subprocess.Popen(command, env={**os.environ, **toy, **variables}) as first:
        while first.poll() is None and not (journal.exists() and journal.stat().st_size > 2000):
            time.sleep(0.01)
        first.send_signal(stop)
    assert first.returncode == status
    before = journal.read_text()
    journal.write_text(before + '{"program": {"num')
    total = before.count("\n") + 5
    status, summary = hunt("--programs", total, **variables)
    assert (status, summary["programs"], summary["interrupted"]) == (0, total, False)
    assert journal.read_text().startswith(before)
    assert [number for number, _, _ in programs(journal.parent)] == list(range(total))


def test_the_budget_counts_earlier_runs_and_another_hunt_is_refused(hunt, python, toy, tmp_path):
    _, first = hunt("--budget", 0.01, SAFECAST_RULES=str(RULE))
    assert hunt("--budget", 0.01, SAFECAST_RULES=str(RULE))[1] == first
    before = (tmp_path / "out" / "hunt.jsonl").read_text()
    done = python(*HUNT, "--out", "out", "--seed", 7, **toy, SAFECAST_RULES=str(RULE))
    assert (done.returncode, "its seed is 0, not 7" in done.stderr) == (2, True)
    assert (tmp_path / "out" / "hunt.jsonl").read_text() == before


def test_a_hunt_that_judges_nothing_does_not_pass(hunt, python, toy, write):
    write("site/sitecustomize.py", "import toyc; del toyc.interpret")
    status, summary = hunt("--programs", 3)
    assert (status, summary["verdicts"]["not judged"]) == (4, 3)
    done = python(*HUNT, "--out", "out", **toy)
    assert (done.returncode, "no program can be judged here" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--framework", "tvm"], "--framework"),
        (["--shard", "0/2"], "I from 1 to N"),
        (["--shard", "3"], "I from 1 to N"),
        (["--source", "graps"], "the nearest valid one is 'graphs'"),
        (["--rule", "int2-sorts"], "the nearest valid one is 'int2-sort'"),
        (["--rule", "int2-sort", "--source", "models"], "--source leaves out"),
        (["--memory", "0.1"], "in GB"),
        ([], "neither empty nor a hunt's"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(arguments, message, write, tmp_path, capsys):
    kept = write("out/notes.txt", "mine")
    assert main(["hunt", "--out", str(kept.parent), *arguments]) == 2
    assert message in capsys.readouterr().err
    assert list(kept.parent.iterdir()) == [kept]


def test_a_compilers_words_stay_text_on_the_page(hunt):
    _, summary = hunt("--programs", 20)
    summary["findings"][0]["detail"] = summary["cpu"] = "<script>"
    summary["not_judged"] = {"<script>": 1}
    html = page.render(summary)
    assert ("<script" in html, html.count("&lt;script&gt;")) == (False, 3)
