"""The self-check's loop, budget and cache, on the toy compiler and on a clock of the test's own."""

import os
from collections import Counter
from pathlib import Path

import pytest

import safecast
from safecast.self_check.budget import BUDGET
from safecast.self_check.check import _slowdown
from safecast.self_check.schedule import Progress, Schedule


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("safecast._clock.now", lambda: now[0])
    monkeypatch.setattr(BUDGET, "share", 0.02)
    monkeypatch.setattr(BUDGET, "is_paused", False)
    monkeypatch.setattr(BUDGET, "is_thorough", False)
    BUDGET._start_anew()
    yield now
    monkeypatch.undo()
    BUDGET._start_anew()


def test_an_hour_keeps_the_budget_and_no_program_starves(clock):
    costs = {Schedule(Progress(calls=32)): cost for cost in (0.001, 0.3, 3, 0.3)}
    checks, spent = Counter(), 0
    while clock[0] < 3600:
        for schedule, cost in costs.items():
            clock[0] += 0.05
            if clock[0] >= schedule.wake and schedule.is_due(0, bool):
                BUDGET.spend(cost)
                clock[0] += cost
                checks[schedule] += 1
                spent += cost
    assert 0.018 < spent / clock[0] < 0.021
    assert min(checks[schedule] for schedule in costs) >= 15


@pytest.mark.parametrize("cost", [0.05, 0.25, 1, 5])
def test_a_loop_does_not_pay_for_what_a_long_compile_has_earned(clock, cost):
    schedule, spent, clock[0] = Schedule(Progress(seconds=cost)), [], 600
    assert schedule.is_due(0, bool)
    while clock[0] < 1200:
        clock[0] += 0.1
        if clock[0] >= schedule.wake and schedule.is_due(0, bool):
            BUDGET.spend(cost)
            spent.append(clock[0])
    assert cost * sum(moment < 660 for moment in spent) <= 0.025 * 60
    assert cost * len(spent) >= 0.015 * 600


def test_a_program_that_is_no_longer_called_holds_up_no_other(clock):
    gone, busy = object(), object()
    assert not BUDGET.is_turn_of(gone)
    clock[0] = 1
    assert not BUDGET.is_turn_of(busy)
    clock[0] = 7
    assert BUDGET.is_turn_of(busy)


@pytest.mark.parametrize("text", ["0.05", " 5% ", "5 %"])
def test_the_budget_is_a_share_and_reaches_children(monkeypatch, text):
    monkeypatch.setenv("SAFECAST_CHECK_BUDGET", text)
    safecast.install(verify=True)
    assert (BUDGET.share, os.environ["SAFECAST_CHECK_BUDGET"]) == (0.05, "0.05")


@pytest.mark.parametrize("value", [2, -0.1, "nan", "much", True, "%5"])
def test_a_bad_budget_is_refused(value):
    with pytest.raises(safecast.SafecastError, match="must be a share"):
        safecast.install(check_budget=value)


@pytest.mark.parametrize(
    ("seconds", "said"), [(3, " A call takes about 3.0x as long now."), (2, "")]
)
def test_a_dear_heal_says_what_it_costs(monkeypatch, seconds, said):
    monkeypatch.setattr("timeit.timeit", lambda run, number: run())
    assert _slowdown(lambda name: seconds if name else 1, "plain") == said


CHAIN = "import safecast, toyc; safecast.install(verify=True); {}; print(toyc.compile({})([3]))"


@pytest.mark.parametrize("damage", [b"", b"{", b"[1, 2, 3]", b"\xff", b"[" * 5000], ids=len)
def test_a_damaged_or_closed_cache_is_not_heard_of(python, toy, damage):
    command = ("-W", "error", "-c", CHAIN.format("0", ["inc"]))
    python(*command, **toy)
    (stored,) = Path(os.environ["SAFECAST_CACHE"]).glob("verdicts-*/*")
    stored.write_bytes(damage)
    for cache in ({}, {"SAFECAST_CACHE": "/dev/null/none"}):
        done = python(*command, **toy, **cache)
        assert (done.stdout, done.stderr) == ("[4]\n", "")
