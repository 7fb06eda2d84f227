import os
import signal
import subprocess
import sys

import pytest

from tools import verify_healthy, verify_programs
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
    assert finding["seen_in"] == "piece" and finding["lines"][0].endswith("test_model.py:7")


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
        jax.jit(jax.lax.linalg.cholesky)(np.eye(3))
        jax.jit(lambda n: (jnp.arange(2**25 + 1) * n).max())(1)
        x = jnp.arange(4.0)
        y = jax.jit(lambda x: x + 1, donate_argnums=0)(x)
        print(__name__, sys.argv[1:], y)
        sys.exit(7)
        """,
    )
    done = python("-m", "safecast", "verify", script, "--budget", "x")
    assert done.returncode == 3
    assert "__main__ ['--budget', 'x'] [1. 2. 3. 4.]" in done.stdout
    assert "not judged, in 1 program: custom_call lapack_spotrf" in done.stdout
    assert "not judged, in 1 program: too large" in done.stdout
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
    names = ["flax_mlp_bf16", "reorderable_arithmetic", "special_functions", "indexing"]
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
