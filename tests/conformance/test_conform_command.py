"""`safecast conform` as a user meets it: its files, its resuming and its errors."""

import json
import re
import signal
import subprocess
import sys
import time
from dataclasses import asdict

import pytest

from safecast import SafecastError
from safecast.campaign.journal import open_journal
from safecast.cli import main
from safecast.conformance.sweep import page
from safecast.conformance.sweep.cells import Outcome, Result, SweepCase
from safecast.conformance.sweep.plan import Plan
from safecast.conformance.sweep.report import Report
from tools.lab import CHECKOUT

RIGHT = Outcome("right", 3)
RESULT = Result(SweepCase("add", "int8", shape=(3,)), RIGHT, None)


def report_of(guard, *results):
    return Report(Plan(), guard, "a compiler", "a machine", [], list(results))


def test_an_interrupted_sweep_goes_on_where_it_stopped(tmp_path, capsys):
    arguments = ["conform", "--level", "full", "--op", "add,sub", "--dtype", "int32"]
    arguments += ["--jobs", "1", "--out", str(tmp_path)]
    kept = tmp_path / "journal.jsonl"
    with subprocess.Popen([sys.executable, "-m", "safecast", *arguments], cwd=CHECKOUT) as first:
        while first.poll() is None and not (kept.exists() and kept.read_text().count("\n") > 2):
            time.sleep(0.01)
        first.send_signal(signal.SIGINT)
    assert first.returncode == 130
    # Marks a finished result, to see that it is not run again, and cuts the last line short.
    kept.write_text(kept.read_text().replace('"detail": ""', '"detail": "kept"', 1) + '{"cell')

    assert main(arguments) == 2
    assert "pass --resume" in capsys.readouterr().err
    assert main([*arguments, "--resume", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert report["counts"]["guarded"]["right"] == len(report["results"]) == 28
    assert report["results"][0]["unguarded"]["detail"] == "kept"
    assert {path.name for path in tmp_path.iterdir()} == {"report.json", "report.html"}


@pytest.mark.parametrize(
    ("header", "extra", "message"),
    [({"seed": 1}, "", "seed is 0, not 1"), ({"seed": 0}, "?\n", "damaged")],
)
def test_a_journal_that_does_not_fit_is_refused_and_kept(tmp_path, header, extra, message):
    path = tmp_path / "journal.jsonl"
    with open_journal(path, {"seed": 0}, Result.from_json) as add:
        add(asdict(RESULT))
        with pytest.raises(SafecastError, match="another run"), open_journal(path, {}, print):
            pass
    path.write_text(before := path.read_text() + extra)
    with pytest.raises(SafecastError, match=message), open_journal(path, header, Result.from_json):
        pass
    assert path.read_text() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "covert"], "the nearest valid one is 'convert'"),
        (["--dtype", "bfloat"], "the nearest valid one is 'bfloat16'"),
        (["--op", "sqrt", "--dtype", "int8"], "no such program"),
        (["--jobs", "0"], "at least 1"),
    ],
)
def test_a_bad_request_is_named_and_writes_nothing(tmp_path, capsys, arguments, message):
    assert main(["conform", "--out", str(tmp_path / "out"), *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("guard", "failures"), [("default", 1), ("exact", 2), ("off", 2)])
def test_the_default_tier_does_not_fail_on_a_last_bit(guard, failures):
    outcomes = [Outcome(verdict) for verdict in ("right", "last-bit", "died", "unsupported")]
    results = [Result(RESULT.cell, o, None if guard == "off" else o) for o in outcomes]
    assert len(report_of(guard, *results).failures) == failures


def test_a_filter_keeps_a_part_of_the_same_sweep():
    part = Plan(level="full", ops=("convert",), dtypes=("bfloat16",)).cells()
    assert {"bfloat16" in (cell.dtype, cell.target) for cell in part} == {True}
    assert set(part) < set(Plan(level="full").cells()) < set(Plan(level="complete").cells())


def test_the_page_has_a_square_for_each_pair_and_keeps_messages_as_text():
    hostile = Outcome("error", detail="<script src='x'>")
    html = page.render(
        report_of(
            "exact",
            Result(SweepCase("convert", "int8", "bool"), hostile, RIGHT),
            Result(SweepCase("convert", "int8", "float32"), RIGHT, RIGHT),
            Result(SweepCase("convert", "int8", "float32", "max"), RIGHT, hostile),
            Result(SweepCase("convert", "bool", "float32"), RIGHT, RIGHT),
        )
    )
    assert re.findall(r'<td class="(\w+)"', html) == ["cured", "right", "wrong"]
    assert "<script" not in html
    assert "&lt;script" in html
    assert all(f'id="{target[1:]}"' in html for target in re.findall(r'href="([^"]*)"', html))
