"""The sweep on the real compilers: it passes guarded, and it can fail."""

import contextlib
import importlib.util
import json
import os

import pytest

from safecast.campaign import run_jobs
from safecast.conformance.sweep.cells import FAULTS, INEXACT, Result, SweepCase
from safecast.conformance.sweep.plan import OPS, Plan
from safecast.conformance.sweep.report import sweep
from safecast.conformance.sweep.runner import Job
from tools.lab import CHECKOUT

CONFORM = ("-m", "safecast", "conform")
DOUBLE_ROUNDING = SweepCase("convert", "int32", "bfloat16", shape=(4099,))


def results_of(done):
    assert done.returncode in (0, 1), done.stderr
    return [Result.from_json(record) for record in json.loads(done.stdout)["results"]]


def run_cells(cells, *, exact=True, jobs=1):
    results, workers = [], [Job("jax", "exact" if exact else "default") for _ in range(jobs)]
    run_jobs(workers, cells, lambda job, cell: [job.run(cell)], results.append)
    return results


def mismatches(results):
    return [f"{r.cell}: {r.final}" for r in results if r.final.verdict in FAULTS + INEXACT]


@pytest.fixture
def in_workers(write, monkeypatch):
    """`in_workers(code)` runs the code at the start of each worker."""

    def arrange(code):
        folder = write("startup/sitecustomize.py", code).parent
        monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{CHECKOUT}")

    return arrange


# One test, so that parallel pytest workers do not each repeat the sweep.
@pytest.mark.parametrize("level", ["quick", pytest.param("full", marks=pytest.mark.slow)])
def test_a_level_passes_guarded_and_misses_each_rule_switched_off(level, tmp_path, monkeypatch):
    plan = Plan(level=level)
    swept = sweep(plan, "exact", jobs=os.cpu_count(), journal_path=tmp_path / "journal").results
    assert mismatches(swept) == []
    assert {r.cell.op for r in swept if r.final.checked} == set(OPS)
    assert sum(r.final.verdict == "unsupported" for r in swept) < len(swept) / 10

    cured_by = {}
    for result in swept:
        if result.unguarded.verdict in FAULTS + INEXACT and len(result.guarded.rules) == 1:
            cured_by.setdefault(result.guarded.rules[0], result.cell)
    assert cured_by
    # Each program met only its own rule, so all can be switched off at once.
    monkeypatch.setenv("SAFECAST_DISABLE", ",".join(cured_by))
    assert len(mismatches(run_cells(list(cured_by.values())))) == len(cured_by)


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 9))]
)
def test_random_programs_give_the_references_answer_when_guarded(seed):
    cells = Plan(level="full", seed=seed, ops=("chain",)).cells()[:80]
    results = run_cells(cells, exact=False, jobs=2)
    assert [f"{r.cell}: {r.guarded}" for r in results if r.guarded.verdict != "right"] == []


def test_a_rule_of_the_exact_tier_cures_only_there(write, monkeypatch):
    name = 'id = "integer-to-narrow-float-rounds-twice"'
    rules = (CHECKOUT / "rules" / "jax_small_types.toml").read_text()
    demoted = write("demoted.toml", rules.replace(name, f'{name}\ntier = "exact"'))
    monkeypatch.setenv("SAFECAST_RULES", str(demoted))
    (default,), (exact,) = (run_cells([DOUBLE_ROUNDING], exact=e) for e in (False, True))
    assert (default.unguarded.verdict, default.guarded.verdict) == ("last-bit", "last-bit")
    assert (exact.unguarded.verdict, exact.guarded.verdict) == ("last-bit", "right")


def test_a_broken_remedy_is_caught(in_workers):
    in_workers("""
        from safecast.frameworks.jax.guard.remedies import converts
        converts.float32_rounded_to_odd = lambda x: x.convert("int16").convert("float32")
    """)
    (result,) = run_cells([DOUBLE_ROUNDING])
    assert (result.unguarded.verdict, result.guarded.verdict) == ("last-bit", "wrong")


def test_an_abort_and_a_hang_are_results_and_the_sweep_goes_on(in_workers):
    in_workers("""
        import os, time
        from safecast.conformance.sweep import trials
        planted, real = {"neg": os.abort, "abs": lambda: time.sleep(600)}, trials.trial_for
        trials.trial_for = lambda cell: planted.get(cell.op, lambda: real(cell))()
    """)
    cells = [SweepCase(op, "int32", shape=(3,)) for op in ("neg", "abs", "sign")]
    with contextlib.closing(Job("jax", "off")) as job:
        died = job.run(cells[0])
        job.describe()  # starts the next worker under the long timeout
        job.timeout = 1
        hung = job.run(cells[1])
        del job.timeout
        right = job.run(cells[2])
    assert [r.final.verdict for r in (died, hung, right)] == ["died", "hung", "right"]


@pytest.mark.lab
@pytest.mark.slow
def test_casts_that_abort_on_sve_are_cured(lab, tmp_path):
    options = ("--op", "convert", "--dtype", "bfloat16", "--exact", "--json", "--out", tmp_path)
    results = results_of(lab("neoverse-n2", "jax==0.5.0").run(*CONFORM, *options, timeout=3600))
    assert any(result.unguarded.verdict == "died" for result in results)
    assert mismatches(results) == []


@pytest.mark.lab
def test_tvm_shifts_are_wrong_unguarded_and_right_guarded(lab, tmp_path):
    tvm = lab("native", "apache-tvm==0.27.0.post1", "pytest")
    options = ("--framework", "tvm", "--dtype", "int8,float32", "--jobs", "1", "--out", tmp_path)
    results = results_of(tvm.run(*CONFORM, *options, "--json"))
    wrong = {result.cell.op for result in results if result.unguarded.verdict == "wrong"}
    assert wrong == {"shift_left", "shift_right_arithmetic"}
    assert {result.guarded.verdict for result in results} == {"right"}


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
def test_torch_shifts_and_isclose_are_right(python):
    results = results_of(python(*CONFORM, "--framework", "torch", "--json"))
    assert mismatches(results) == []
    assert len({result.cell.op for result in results if result.final.checked}) == 4
