"""Events, and the summary of a whole job. The toy compiler stands in where any would do."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter

import pytest

import safecast
from tools.lab import CHECKOUT

RULE = "neg-after-abs"
FIRE = "import toyc; toyc.compile(['abs', 'neg'])"
SECRET = 987654


@pytest.fixture
def ruled(toy):
    """The toy with its rule forced on, so that nothing warns of an unmeasured release."""
    rule = str(CHECKOUT / "tests" / "toy" / "rule.toml")
    return {**toy, "SAFECAST_RULES": rule, "SAFECAST_FORCE": RULE}


@pytest.fixture
def run(python):
    return lambda *arguments, **variables: python("-m", "safecast", "run", *arguments, **variables)


@pytest.fixture
def events(tmp_path):
    return lambda: list(map(json.loads, (tmp_path / "events").read_text().splitlines()))


def test_a_caught_fault_is_told_in_three_ways_without_data_or_arguments(run, write, toy, events):
    script = write("model.py", """\
        import logging, sys, safecast, toyc
        logging.basicConfig(format="%(levelname)s %(safecast_kind)s %(safecast_line)s")
        safecast.install(on_event=lambda event: print(event.kind, event.variant))
        toyc.compile(["abs", "neg"])([int(sys.argv[1].removeprefix("--key="))])
    """)  # fmt: skip
    done = run("--verify", script, f"--key={SECRET}", SAFECAST_EVENTS="events", **toy)
    assert done.stdout == "checked None\nwrong None\nhealed fenced\n"
    assert f"WARNING wrong {script}:4" in done.stderr
    assert f"{script}:4: SafecastWarning" in done.stderr
    assert [event["kind"] for event in events()] == ["attached", "checked", "wrong", "healed"]
    assert str(SECRET) not in done.stderr + str([{**each, "time": 0} for each in events()])


def test_an_event_keeps_the_keys_of_format_1(run, write, ruled, events):
    run(write("model.py", FIRE), SAFECAST_EVENTS="events", **ruled)
    stored = json.loads((CHECKOUT / "tests" / "data" / "event_format_1.json").read_text())
    assert {key: type(events()[-1][key]) for key in stored} == {
        k: type(v) for k, v in stored.items()
    }


@pytest.mark.parametrize("path", ["/dev/full", "no/such/folder", "."])
def test_neither_a_bad_file_nor_a_callback_that_raises_breaks_the_program(python, ruled, path):
    code = (
        f"import safecast; safecast.install(on_event=lambda _: 1 / 0); {FIRE}; {FIRE}; print('on')"
    )
    done = python("-W", "error", "-c", code, SAFECAST_EVENTS=path, **ruled)
    assert (done.stdout, done.stderr.count("events do not reach")) == ("on\n", 2)


def test_a_line_that_does_not_fit_the_disk_leaves_no_half(python, ruled, events):
    code = (
        "import resource, safecast, toyc; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    )
    code += "; safecast.install(); [toyc.compile(['abs', 'neg']) for _ in range(20)]"
    assert python("-B", "-c", code, SAFECAST_EVENTS="events", **ruled).returncode == 0
    assert 0 < len(events()) < 20


def test_on_event_must_be_a_function_and_the_status_is_plain_json():
    with pytest.raises(safecast.SafecastError, match="on_event must be a function"):
        safecast.install(on_event="events.jsonl")
    safecast.install(verify=True)
    status = json.loads(json.dumps(safecast.status().to_json()))
    assert {"id", "state", "fired"} <= status["rules"][0].keys()
    assert status["self_check"]["not_right"] == []


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_eight_processes_tear_and_lose_no_line_and_are_all_summed_up(
    run, write, ruled, events, method
):
    script = write("many.py", f"""
        import multiprocessing, toyc

        def work():
            for _ in range(10_000):
                toyc.compile(["abs", "neg"])

        if __name__ == "__main__":
            toyc.compile(["abs", "neg"])
            for _ in range(8):
                multiprocessing.get_context("{method}").Process(target=work).start()
    """)  # fmt: skip
    done = run(script, SAFECAST_EVENTS="events", **ruled)
    fired = Counter(event["process"] for event in events() if event["kind"] == "fired")
    assert sorted(fired.values()) == [1] + [10_000] * 8
    assert done.stderr.startswith(f"safecast: fired: {RULE} x80001\n")


@pytest.mark.parametrize("launcher", ["python", "shell"])
def test_a_launcher_that_imports_no_framework_gets_a_summary(run, write, ruled, launcher):
    command = [sys.executable, str(write("model.py", FIRE))]
    script = write("launch.py", f"import subprocess; subprocess.run({command}); exit(3)")
    shell = ["sh", "-c", f"{' '.join(command)}; exit 3"]
    done = run(*([script] if launcher == "python" else shell), **ruled)
    assert (done.returncode, done.stderr) == (3, f"safecast: fired: {RULE} x1\n")


def test_a_terminated_job_dies_of_it_and_leaves_its_events(write, ruled, events, tmp_path):
    script = write("model.py", f"{FIRE}; print(flush=True); import time; time.sleep(600)")
    (scratch := tmp_path / "tmp").mkdir()
    variables = {**ruled, "SAFECAST_EVENTS": str(tmp_path / "events"), "TMPDIR": str(scratch)}
    with subprocess.Popen(
        [sys.executable, "-m", "safecast", "run", script],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        job.stdout.readline()
        job.terminate()
        summary = job.communicate(timeout=60)[1]
    assert (job.returncode, events()[-1]["rule"]) == (-signal.SIGTERM, RULE)
    assert (summary, os.listdir(scratch)) == (f"safecast: fired: {RULE} x1\n", [])


@pytest.mark.parametrize("workers", ["0", "1"])
def test_pytest_credits_a_child_to_its_test(python, write, ruled, workers):
    write("pytest.ini", "[pytest]")
    write("test_it.py", f"""
        import subprocess, sys

        def test_child():
            subprocess.run([sys.executable, "-c", {FIRE!r}], check=True)

        def test_own():
            {FIRE}
    """)  # fmt: skip
    plugins = ("-p", "safecast._pytest_plugin", "-p", "xdist.plugin", "-n", workers)
    done = python(
        "-m", "pytest", *plugins, "--safecast", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **ruled
    )
    assert f"safecast: fired: {RULE} x2" in done.stdout
    assert "test_it.py::test_own, test_it.py::test_child" in done.stdout


def test_a_warning_in_a_notebook_names_the_cell(python, ruled):
    code = "import IPython; IPython.InteractiveShell.instance().run_cell(%r, store_history=True)"
    done = python("-c", code % f"import safecast; safecast.install(mode='warn')\n{FIRE}", **ruled)
    assert "Cell In[1], line 2: known compiler fault" in done.stderr


def test_the_example_feeds_prometheus(python, needs_fault):
    from prometheus_client.parser import text_string_to_metric_families

    rule = needs_fault("nan-at-least-zero").id
    families = text_string_to_metric_families(
        python(CHECKOUT / "examples/events_prometheus.py").stdout
    )
    samples = [
        s for family in families for s in family.samples if s.name == "safecast_events_total"
    ]
    assert [sample.value for sample in samples if sample.labels["rule"] == rule] == [1]


def test_the_example_feeds_opentelemetry(python, needs_fault):
    rule = needs_fault("nan-at-least-zero").id
    span = json.loads(python(CHECKOUT / "examples/events_opentelemetry.py").stdout)
    assert [event["name"] for event in span["events"]] == ["safecast.fired", "safecast.checked"]
    assert span["events"][0]["attributes"]["rule"] == rule
