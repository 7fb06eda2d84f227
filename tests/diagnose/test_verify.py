import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

from safecast.frameworks.jax.run.loops import Turns
from safecast.frameworks.jax.run.program import arguments_of, case_of
from safecast.frameworks.jax.run.reader import read
from safecast.frameworks.jax.run.worker import Worker
from safecast.guard.settings import Settings
from safecast.judge import Case
from safecast.sandbox.session import Session
from tools import verify_healthy, verify_planted, verify_programs
from tools.lab import CHECKOUT

NAN_TEST = "nan-at-least-zero"


def test_a_finding_names_the_line_and_the_guard_removes_it(command, write, needs_fault):
    needs_fault(NAN_TEST)
    script = write(
        "model.py",
        """\
        import jax, jax.numpy as jnp, numpy as np

        @jax.jit
        def step(w, x):
            def layer(h, _):
                h = jnp.tanh(h @ w)
                jax.debug.print("{}", h[0, 0])
                return h, jnp.abs(h * x) >= 0
            return jax.lax.scan(layer, w, length=3)[1].sum()

        step(np.full((8, 8), 0.1, np.float32), np.float32([1, 2, 3, 4, 5, 6, 7, np.nan]))
        """,
    )
    code, report = command("verify", "--ignore-table", script)
    (finding,) = report["findings"]
    assert (code, finding["kind"], finding["ops"]) == (1, "wrong result", ["abs", "compare"])
    assert finding["lines"] == [f"{script}:8"]
    assert finding["judges"]["XLA op by op, unoptimised"] == "gives the right result"
    code, report = command("verify", script)
    assert (code, report["findings"], report["calls_judged"]) == (0, [], 1)
    assert {"rule": NAN_TEST, "changed_result": True} in report["rules_fired"]
    (averted,) = report["averted"]
    assert (averted["rule"], averted["lines"]) == (NAN_TEST, [f"{script}:8"])
    assert "24 of 192 elements differ" in averted["detail"]


def test_a_cure_that_changed_nothing_is_told_apart(command, write, needs_fault):
    needs_fault(NAN_TEST)
    _, report = command(
        "verify", write("fine.py", "import jax; jax.jit(lambda x: abs(x) >= 0)(1.0)")
    )
    assert report["rules_fired"] == [{"rule": NAN_TEST, "changed_result": False}]


def test_a_quotient_that_flips_a_ceiling_is_found(command, write, needs_fault):
    needs_fault("divide-by-constant-visibly")
    program = "import jax, numpy as np; jax.jit(lambda x: jax.lax.ceil(x / 7))(np.full(3, 21.0))"
    code, report = command("verify", "--ignore-table", write("ceil.py", program))
    assert code == 1 and "got 4.0 where 3.0 is right" in report["findings"][0]["detail"]


def test_too_little_coverage_does_not_pass(command, write):
    script = write("lapack.py", "import jax, numpy as np; jax.lax.linalg.hessenberg(np.eye(9))")
    code, report = command("verify", "--min-coverage", "99", script)
    assert (code, report["findings"]) == (4, [])
    assert 0 < report["coverage"] < 0.99


def test_a_fault_in_a_late_step_of_an_ode_solve_is_found(command, needs_fault):
    pytest.importorskip("diffrax")
    needs_fault("ynn-8-bit-saturates")
    code, report = command("verify", "--ignore-table", verify_planted.__file__, "late_ode")
    assert (code, report["findings"][0]["ops"]) == (1, ["convert", "reduce"])


def test_without_time_for_every_turn_the_last_is_still_reached():
    lowered = jax.jit(lambda x: jax.lax.fori_loop(0, 10**6, lambda _, n: n + 2, x)).lower(0)
    case, seen = Case(read(lowered.as_text(), None), (np.zeros((), np.int32),)), []
    with Session(600, 600) as session:
        worker = Worker(session, Settings())
        constants = case_of(case.program.ops, case.program.ops[-1].inputs(), arguments_of(case))
        turns = Turns(worker, case.program.ops[-1], worker.values(constants), seconds=0)
        for turn in turns:
            turns.advance(results := worker.judge(turn).stored(turn.program))
            seen.append(sorted(map(int, results)))
    assert (seen, turns.skipped) == ([[1, 2], [10**6, 2 * 10**6]], 10**6 - 2)


@pytest.mark.slow
def test_distilgpt2_is_judged_whole_and_a_fault_in_it_is_found(command, needs_fault):
    pytest.importorskip("safetensors")
    code, report = command("verify", verify_programs.__file__, "distilgpt2_f32", "distilgpt2_bf16")
    assert code == 0 and report["coverage"] > 0.95
    needs_fault("ynn-8-bit-saturates")
    code, report = command("verify", "--ignore-table", verify_planted.__file__, "distilgpt2")
    assert (code, report["findings"][0]["ops"]) == (1, ["convert", "reduce"])


def test_a_fault_deep_in_bfloat16_layers_is_found_under_pytest(command, write, needs_fault):
    needs_fault("update-overwrites-its-source")
    write(
        "test_model.py",
        """\
        import jax, jax.numpy as jnp, numpy as np

        def model(w, x):
            for _ in range(12):
                x = jnp.tanh(x @ w)
            x = x[0].astype(np.float32) @ w.astype(np.float32)
            return x.at[1:].set(x[:-1])[None]

        def test_shape():
            w = (np.random.default_rng(0).normal(size=(32, 32)) / 4).astype(jnp.bfloat16)
            assert jax.jit(model)(w, w).shape == (1, 32)
        """,
    )
    code, report = command("verify", "--ignore-table", "-m", "pytest", "-q", "test_model.py")
    assert (code, report["returncode"]) == (1, 0)
    (finding,) = report["findings"]
    assert finding["lines"][0].endswith("test_model.py:7")


def test_a_call_outside_the_sample_is_judged_on_request_even_in_a_child(
    command, write, needs_fault
):
    needs_fault(NAN_TEST)
    write(
        "child.py",
        """\
        import jax, numpy as np
        check = jax.jit(lambda x: abs(x) >= 0)
        for step in range(1, 21):
            check(np.float32([np.nan if step == 13 else step]))
        """,
    )
    parent = write(
        "parent.py", "import subprocess, sys; subprocess.run([sys.executable, 'child.py'])"
    )
    code, report = command("verify", "--ignore-table", "--call", "13", parent)
    assert (code, report["calls"], report["findings"][0]["call"]) == (1, 20, 13)


def test_what_is_not_judged_is_named_and_the_program_runs_as_ever(python, write):
    script = write(
        "model.py",
        """\
        import sys, jax, jax.numpy as jnp, numpy as np
        jax.jit(jax.lax.linalg.hessenberg)(np.eye(3))
        x = jnp.arange(4.0)
        y = jax.jit(lambda x: x + 1, donate_argnums=0)(x)
        print(__name__, sys.argv[1:], y)
        sys.exit(7)
        """,
    )
    done = python("-m", "safecast", "verify", script, "--budget", "x")
    assert done.returncode == 3
    assert "__main__ ['--budget', 'x'] [1. 2. 3. 4.]" in done.stdout
    assert "not judged, in 1 program: custom_call lapack_sgehrd" in done.stdout
    assert "The program exited with status 7.\n0 findings" in done.stdout


SPAWNER = """\
    import subprocess, sys, time
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print("started", flush=True)
    time.sleep(600)
    """


def test_the_budget_stops_the_program_and_its_children(command, write, survivors):
    code, report = command("verify", "--budget", "4", write("slow.py", SPAWNER))
    assert (code, report["returncode"], survivors()) == (4, None, [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_and_no_file(number, write, tmp_path, survivors):
    (tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "safecast", "verify", write("slow.py", SPAWNER)],
        env={**os.environ, "PYTHONPATH": str(CHECKOUT), "TMPDIR": str(tmp_path / "tmp")},
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(number)
        assert "Stopped early (interrupt)" in process.stdout.read()
    assert (process.returncode, survivors(), os.listdir(tmp_path / "tmp")) == (130, [], [])


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["absent.py"], "no such file"), ([], "name a script"), (["--budget", "0", "x"], "--budget")],
)
def test_bad_arguments_are_named(python, arguments, complaint):
    done = python("-m", "safecast", "verify", *arguments)
    assert done.returncode == 2 and complaint in done.stderr


def test_healthy_programs_give_no_finding(command):
    names = [
        "sharded_training",
        "flax_mlp_bf16",
        "reorderable_arithmetic",
        "special_functions",
        "indexing",
    ]
    code, report = command("verify", "--ignore-table", verify_programs.__file__, *names)
    assert (code, report["findings"]) == (0, [])
    assert report["calls_judged"] >= 10


@pytest.mark.slow
def test_no_healthy_program_gives_a_finding():
    assert verify_healthy.main(list(verify_programs.PROGRAMS)) == 0


@pytest.mark.lab
@pytest.mark.parametrize(("release", "findings"), [("0.4.30", 0), ("0.5.0", 1)])
def test_old_releases_are_recorded(lab, write, release, findings):
    script = write("nan.py", "import jax; jax.jit(lambda x: abs(x) >= 0)(float('nan'))")
    done = lab("native", f"jax=={release}").run(
        "-m", "safecast", "verify", "--ignore-table", script
    )
    assert done.returncode == findings and "1 of 1 call examined" in done.stdout
