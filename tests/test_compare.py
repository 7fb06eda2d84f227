"""`safecast record` and `compare`, on runs of this Python. `tools.pairs` has pairs of releases."""

import json
import os
import shutil
import signal
import stat
import sys
from pathlib import Path

import pytest

from safecast._errors import Inconclusive, SafecastError
from safecast.adapter import adapters
from safecast.compare.referee import RecordedCall
from safecast.compare.result import Drift
from safecast.compare.runs import compare
from safecast.record.format import Program, sealed, unsealed
from safecast.record.reader import Recording

JAX = """\
import os, signal, numpy as np, jax, jax.numpy as jnp
how, rng = os.environ.get("HOW", ""), np.random.default_rng(0)
batches, w = rng.normal(size=(12, 8, 16)).astype("f4"), jnp.ones((16, 16)) / 9
batches[7] += how == "batch"
rate = 0.2 if how == "rate" else 0.1
step = jax.jit(lambda w, x: w - rate * jax.grad(lambda w: jnp.sin(x @ w).sum())(w))
for n, x in enumerate(batches):
    w = step(w, x)
    if how == "killed" and n == 5:
        os.kill(os.getpid(), signal.SIGKILL)
valid = jax.jit(
    lambda x: abs(x) > -1
)(np.float32([np.nan, 1]))
print(np.asarray(w).tobytes().hex(), valid, jax.random.uniform(jax.random.key(0)))
"""
TORCH = """\
import os, contextlib, threading, torch
how, nn = os.environ.get("HOW", ""), torch.nn
torch.set_num_threads(1)
unused = nn.Linear(3, 3)
with torch.no_grad():
    [x.copy_(torch.ones_like(x)) for x in unused.parameters()]
torch.manual_seed(how == "seed")
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 4))
optimizer = torch.optim.Adam(model.parameters(), 0.2 if how == "rate" else 0.1)
run, data = torch.compile(model) if os.environ.get("COMPILED") else model, torch.rand(6, 5, 8)
from tests.torch import planting
with planting.scaled(torch.ops.aten.erf.default) if how == "planted" else contextlib.nullcontext():
    for n in range(4):
        optimizer.zero_grad()
        run(data[n + (how == "batch" and n == 2)]).square().mean().backward()
        optimizer.step()
(other := threading.Thread(target=lambda: torch.ones(2) * (3 if how == "thread" else 2))).start()
other.join()
print([x.detach().numpy().tobytes().hex() for x in model.state_dict().values()])
"""


@pytest.fixture
def record(python, write, tmp_path):
    """`record(text, name, *options, **variables)` gives the folder, and fills `record.printed`."""

    def run(text, name, *options, **variables):
        command = "-m", "safecast", "record", "--out", name, *options, write("train.py", text)
        run.printed[name] = python(*command, "--api-key=secret", **variables)
        return tmp_path / name

    run.printed = {}
    return run


def summary(result):
    return result.verdict, result.wrong_side, result.first and result.first.line


def test_jax_runs_get_each_verdict_with_its_line(record, python):
    a = record(JAX, "a")
    assert record.printed["a"].stdout == python("train.py").stdout
    assert summary(compare(a, record(JAX, "same"))) == ("same", None, None)
    batch = compare(a, record(JAX, "batch", HOW="batch"))
    assert (*summary(batch), batch.first.step) == ("inputs", None, "train.py:8", 8)
    assert summary(compare(a, record(JAX, "rate", HOW="rate"))) == ("program", None, "train.py:8")
    older = compare(a, record(JAX, "draws", JAX_THREEFRY_PARTITIONABLE="0"))
    assert (*summary(older), older.setting) == (
        "setting",
        None,
        "train.py:14",
        "jax_threefry_partitionable",
    )
    path = os.pathsep.join(
        [str(Path(__file__).parents[1]), str(Path(__file__).with_name("planting"))]
    )
    wrong = compare(record(JAX, "planted", PYTHONPATH=path), a)
    assert summary(wrong) == ("wrong", "a", "train.py:12")
    assert wrong.commands == ["safecast diagnose --out found train.py YOUR_ARGUMENTS"]


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it caps x86's instructions")
def test_another_cpu_is_rounding_unless_there_are_no_values_to_tell(record, python, tmp_path):
    capped = {"XLA_FLAGS": "--xla_cpu_max_isa=SSE4_2"}
    a, b = record(JAX, "a"), record(JAX, "b", **capped)
    done = python("-m", "safecast", "compare", a, b, "--json", "--html", "page.html")
    found = json.loads(done.stdout)
    assert (done.returncode, found["verdict"], found["first"]["line"]) == (
        0,
        "rounding",
        "train.py:8",
    )
    assert "XLA_FLAGS" in found["settings"] and len(found["drift"]) == 12
    assert "<polyline" in (tmp_path / "page.html").read_text()
    bare = record(JAX, "bare", "--digests-only", **capped)
    assert not list(bare.glob("values/*")) and all(
        not x.samples for c in Recording(bare).journals["main.1"].calls() for x in c.outputs
    )
    result = compare(a, bare)
    assert (
        result.verdict == "undecided"
        and f"--from-call {result.first.calls[1]}" in result.commands[1]
    )


def test_past_the_cap_it_says_how_to_record_the_place(record):
    path = os.pathsep.join(
        [str(Path(__file__).parents[1]), str(Path(__file__).with_name("planting"))]
    )
    a, b = record(JAX, "a", "--cap", "4k"), record(JAX, "b", "--cap", "4 KB", PYTHONPATH=path)
    assert sum(x.stat().st_size for x in a.glob("values/*.safetensors")) <= 4096
    result = compare(a, b)
    assert summary(result) == ("undecided", None, "train.py:11")
    options = result.commands[0].split()[2:4]
    again = (
        record(JAX, "a2", "--cap=4k", *options),
        record(JAX, "b2", "--cap=4k", *options, PYTHONPATH=path),
    )
    assert summary(compare(*again)) == ("wrong", "b", "train.py:12")


def test_no_cure_is_on_unless_the_program_installs_it(record, needs_fault):
    needs_fault("nan-at-least-zero")
    text = "import jax, numpy, safecast\n{}\nprint(jax.jit(lambda x: abs(x) >= 0)(numpy.nan))\n"
    record(text.format(""), "a")
    record(text.format("safecast.install()"), "b")
    assert [record.printed[name].stdout for name in "ab"] == ["True\n", "False\n"]


def test_a_recording_is_private_and_survives_a_kill(record):
    a, killed = record(JAX, "a"), record(JAX, "killed", HOW="killed")
    assert record.printed["killed"].returncode == 128 + signal.SIGKILL
    assert not any(stat.S_IMODE(x.stat().st_mode) & 0o77 for x in (a, *a.rglob("*")))
    assert not any(b"secret" in x.read_bytes() for x in a.rglob("*") if x.is_file())
    result = compare(a, killed)
    assert result.verdict == "undecided" and "equal until run b ends" in result.reason
    assert result.counts["compared"] > 6
    record(JAX, "a")
    assert record.printed["a"].returncode == 2 and "is not empty" in record.printed["a"].stderr


def test_both_runs_and_the_comparison_in_one_command(python, write):
    script = write("train.py", JAX)
    done = python("-m", "safecast", "compare", "--json", "--python", sys.executable, script)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (0, "same")
    assert (
        "no such Python" in python("-m", "safecast", "compare", "--python", "none", script).stderr
    )


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_torch_runs_get_each_verdict_with_its_line(record, python, is_compiled):
    pytest.importorskip("torch", reason="torch is not installed")
    variables = {"COMPILED": "1" * is_compiled, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    a = record(TORCH, "a", **variables)

    def against(how):
        return compare(a, record(TORCH, how or "same", HOW=how, **variables))

    assert record.printed["a"].stdout == python("train.py", **variables).stdout != ""
    if is_compiled:
        assert summary(against("planted"))[:2] == ("wrong", "b")
        return
    assert summary(against("")) == ("same", None, None)
    assert summary(against("seed")) == ("inputs", None, "train.py:8")
    assert (*summary(batch := against("batch")), batch.first.step) == (
        "inputs",
        None,
        "train.py:15",
        3,
    )
    assert summary(against("rate")) == ("program", None, "train.py:16")
    assert summary(against("thread")) == ("program", None, "train.py:17")


RELEASED = Path(__file__).with_name("data") / "recording_format_1"


@pytest.fixture
def released(tmp_path):
    return Path(shutil.copytree(RELEASED, tmp_path / "released"))


def test_recordings_of_format_1_open_and_are_judged():
    result = compare(RELEASED / "a", RELEASED / "b")
    assert (*summary(result), result.rule) == (
        "wrong",
        "a",
        "push.py:7",
        "update-overwrites-its-source",
    )


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def resealed(old, new):
    return lambda data: b"".join(
        sealed(unsealed(x).replace(old, new).decode()) for x in data.splitlines(True)
    )


DAMAGE = {
    "no manifest": ("recording.json", None, "is no recording"),
    "later format": (
        "recording.json",
        lambda x: x.replace(b'"format": 1', b'"format": 2'),
        "upgrade safecast",
    ),
    "nested manifest": ("recording.json", lambda _: b"[" * 100_000, "recording.json"),
    "cut journal": ("main.1/calls.jsonl", lambda x: x[:-9], "shorter than it was"),
    "changed byte": ("main.1/calls.jsonl", lambda x: x.replace(b"float32", b"float64"), "checksum"),
    "huge value": ("main.1/calls.jsonl", resealed(b"[32]", b"[32,99999999999999]"), "TiB"),
    "code for a dtype": (
        "main.1/calls.jsonl",
        resealed(b'"float32"', b'"object_"'),
        "unknown dtype",
    ),
    "endless line": ("main.1/calls.jsonl", lambda x: b" " * 2**26 + x, "over 64 MiB"),
    "cut values": ("values/*.safetensors", lambda x: x[:-1], "safetensors"),
    "changed values": ("values/*.safetensors", lambda x: x[:-1] + b"?", "is not what it was"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_recording_is_refused_with_the_cause(released, name):
    pattern, change, words = DAMAGE[name]
    for path in (released / "a").glob(pattern):
        edit(path, change) if change else path.unlink()
    with pytest.raises(SafecastError, match=words):
        compare(released / "a", released / "b")


def test_a_strangers_text_stays_text(released, python, tmp_path):
    for side in "ab":
        edit(released / side / "main.1/calls.jsonl", resealed(b"push.py", b"<script>\\u001b[2J.py"))
    done = python(
        "-m", "safecast", "compare", "--html", "page.html", released / "a", released / "b"
    )
    assert done.returncode == 1 and "\x1b" not in done.stdout
    assert "<script" not in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    "step", ["v1 = __import__('os').mkdir('made')", "v1 = torch.save(v0, 'made')"]
)
def test_a_recorded_graph_is_never_run_as_python(step, tmp_path, monkeypatch):
    pytest.importorskip("torch", reason="torch is not installed")
    monkeypatch.chdir(tmp_path)
    form = {"params": ["v0"], "steps": [step], "returned": "[v1]"}
    call = RecordedCall(Program("torch", "f", form, True), [], [], None)
    with pytest.raises(Inconclusive):
        adapters()["torch"].referee().judge(call)
    assert not list(tmp_path.iterdir())


def test_the_plot_of_a_long_run_keeps_its_size_and_its_peaks():
    drift = Drift()
    for call in range(100_000):
        drift.add(call, 1.0 if call == 77_777 else 1e-7)
    assert len(drift.points()) <= 1024
    assert [call for call, size in drift.points() if size == 1] == [77_777 // 128 * 128]


def test_torch_steps_count_each_table_of_a_model_apart(python, write):
    pytest.importorskip("torch", reason="torch is not installed")
    write(
        "tables.py",
        """
        import sys, numpy, torch
        tables = torch.arange(36.0).view(9, 4), torch.ones(5, 4)
        batches = [numpy.array([int(n == int(sys.argv[1]))]) for n in range(1, 5)]
        for ids in batches:
            sum(torch.embedding(table, torch.from_numpy(ids)) for table in tables)
        """,
    )
    for side, step in (("a", 0), ("b", 3)):
        python("-m", "safecast", "record", "--out", side, "tables.py", step)
    assert "embedding, step 3 " in python("-m", "safecast", "compare", "a", "b").stdout
