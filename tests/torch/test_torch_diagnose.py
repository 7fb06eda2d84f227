"""`verify`, `diagnose` and `hunt` on the real PyTorch."""

import json
from pathlib import Path

import pytest

from safecast.frameworks.torch.hunt.generator import TorchGenerator
from safecast.frameworks.torch.run.program import operands_of
from safecast.guard.activation import load_table
from safecast.guard.settings import Settings
from safecast.hunt.generator import SOURCES
from safecast.sandbox.session import Session

pytestmark = pytest.mark.usefixtures("compiler")


@pytest.fixture
def command(python):
    def run(name, *arguments):
        done = python("-m", "safecast", name, "--json", *arguments)
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    return run


@pytest.mark.parametrize(
    ("fault", "program"),
    [
        (
            "inductor-avg-pool-gradient-in-ceil-mode",
            """
            step = torch.compile(lambda x: F.avg_pool2d(x.tanh(), 3, 2, ceil_mode=True).sin())
            step((secret * torch.rand(1, 1, 6, 6)).requires_grad_()).sum().backward()
            """,
        ),
        ("aten-histc-counts-in-half", "(secret * torch.ones(300_000)).bfloat16().histc(2, 0, 4)"),
        (
            "inductor-neutral-arithmetic-returns-operand",
            "torch.compile(lambda x: x * torch.ones_like(x))(secret * torch.ones(4))",
        ),
        (
            "aten-causal-attention-with-negative-scale",
            "F.scaled_dot_product_attention(*torch.rand(3, 1, 1, 4, 8), scale=-1, is_causal=True)",
        ),
    ],
    ids=["compiled gradient", "eager kernel", "aliasing", "wrong in float64 too"],
)
def test_diagnose_goes_from_script_to_rule(command, python, write, needs_fault, fault, program):
    needs_fault(fault)
    lines = ["import torch, torch.nn.functional as F", "secret = 0.987654", *program.splitlines()]
    script = write("private_model.py", "\n".join(map(str.strip, lines)))
    code, report = command("diagnose", "--ignore-table", "--out", "found", script)
    assert (code, report["verdict"]) == (0, "cured")
    ops = 2 if "ones_like" in program else 1
    assert len(report["faults"][0]["ops"]) == ops
    folder = script.parent / "found"
    written = "".join(path.read_text() for path in folder.iterdir())
    assert "private_model" not in written and "98765" not in written
    assert python(folder / "reproducer.py").returncode == 1
    own = {"SAFECAST_RULES": str(folder / "rule.toml"), "SAFECAST_IGNORE_TABLE": "1"}
    assert python("-m", "safecast", "run", folder / "reproducer.py", **own).returncode == 0


def test_a_users_own_bug_gets_no_rule(command, write):
    script = write("bug.py", "import torch; torch.compile(torch.mm)(*[torch.ones(2, 3)] * 2)")
    code, report = command("diagnose", "--ignore-table", "--out", "found", script)
    assert (code, report["verdict"], report["files"]) == (3, "own bug", [])


def test_verify_passes_healthy_training(command, write):
    script = write("train.py", """
        import torch
        from torch import nn
        model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 1))
        torch.compile(model)(torch.randn(16, 8)).square().mean().backward()
    """)  # fmt: skip
    code, report = command("verify", script)
    assert (code, report["findings"]) == (0, [])
    assert report["coverage"] > 0.9


def test_a_seed_draws_the_same_program_in_any_process():
    def drawn(seeds):
        with Session(600, 60) as session:
            generator = TorchGenerator(session, load_table(Settings()).of("torch"))
            cases = {(s, n): generator.draw(s, n).case for n in seeds for s in SOURCES}
        return {
            key: (case.program, *(x.memory.data for x in operands_of(case).values()))
            for key, case in cases.items()
        }

    first = drawn("abcd")
    assert first == drawn("dcba")
    assert len(set(first.values())) == len(first)


@pytest.mark.parametrize(
    "line",
    [
        "(x * inf).long()",
        "x.expand(2, 4).t().copy_(x[:, None])",
        "x[::2][1:].copy_(x[::2][:1])",
        "x.index_put_([tensor([1, 1])], x[:2].clone())",
    ],
)
def test_a_hunt_draws_nothing_that_torch_leaves_undefined(line):
    from safecast.frameworks.torch.guard import probe_language
    from safecast.frameworks.torch.hunt.undefined import RejectUndefined, Undefined

    with pytest.raises(Undefined), RejectUndefined():
        probe_language.run(line, {"x": probe_language.distinct(4)})


def test_a_seeded_hunt_finds_nothing(command):
    _, summary = command("hunt", "--framework", "torch", "--jobs", 1, "--out", "o", "--programs", 8)
    assert summary["findings"] == []
    assert summary["verdicts"]["not judged"] <= 2, summary["not_judged"]


def test_a_hunt_leaves_the_users_compile_cache_alone(python, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    (temporary := tmp_path / "tmp").mkdir()
    hunt = ("hunt", "--framework", "torch", "--source", "models", "--programs", 1, "--jobs", 1)
    done = python("-m", "safecast", *hunt, "--json", "--out", "o", TMPDIR=str(temporary))
    assert json.loads(done.stdout)["verdicts"]["not judged"] == 0
    assert list(temporary.glob("torchinductor_*/*/*.so")) == []


MISTRACED = """
import torch
from torch._dynamo.output_graph import OutputGraph

create = OutputGraph.create_proxy
OutputGraph.create_proxy = lambda self, kind, target, *rest, **options: create(
    self, kind, "neg" if target == "abs" else target, *rest, **options
)
calls = []

@torch.compile(backend="eager")
def step(x):
    calls.append(1)
    y = x.cos().abs()
    return y + 1

@torch.compile(backend="eager")
def broken(x):
    x = x + 1
    torch._dynamo.graph_break()

step(torch.rand(4)), broken(torch.ones(2))
assert len(calls) == 1
"""


def test_a_fault_of_the_tracing_is_found_at_its_op_and_line(command, write, tmp_path):
    script = write("mistraced.py", MISTRACED)
    code, report = command("verify", script)
    (finding,) = report["findings"]
    assert (code, report["returncode"]) == (1, 0)
    assert (finding["seen_in"], finding["ops"]) == ("tracing", ["abs"])
    assert (
        ".abs()"
        in Path(script).read_text().splitlines()[int(finding["lines"][0].split(":")[-1]) - 1]
    )
    assert "its tracing, as it has a graph break" in [x["reason"] for x in report["not_judged"]]
    code, report = command("diagnose", "--out", str(tmp_path / "out"), script)
    assert (code, report["verdict"], report["faults"][0]["ops"]) == (1, "no remedy", ["abs"])


PENALTY = """
import sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 4), {middle}, nn.Linear(4, 1))
step = torch.compile(model)
for call in range(4):
    x = torch.randn(6, 5, requires_grad=True)
    loss = step(x).sum()
    if call == 2:  # none of the sampled calls
        loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward()
seen = [*(p.grad for p in model.parameters()), *model.buffers(), torch.rand(1)]
open(sys.argv[1], "w").write(repr([x.tolist() for x in seen]))
"""
TANGENT = """
import torch
from torch.autograd import forward_ad
step, x = torch.compile(lambda x: x * x * x), torch.rand(2, 4)
step(x)
with forward_ad.dual_level():
    step(x)
    step(forward_ad.make_dual(x, torch.ones_like(x)))
"""


@pytest.mark.parametrize(
    ("fault", "program"),
    [
        ("aot-tangent-is-lost", TANGENT),
        ("aot-second-gradient-is-lost", PENALTY.format(middle="nn.Tanh()")),
        ("aot-second-gradient-is-lost", PENALTY.format(middle="nn.BatchNorm1d(4), nn.Dropout()")),
    ],
    ids=["tangent", "penalty", "penalty with draws and writes"],
)
def test_a_lost_derivative_is_no_bug_of_the_users(command, write, needs_fault, fault, program):
    needs_fault(fault)
    script = write("derivative.py", program)
    code, report = command("diagnose", "--ignore-table", "--out", "found", script, "seen")
    assert (code, report["verdict"]) == (1, "no remedy")
    assert report["faults"][0]["seen_in"] == "differentiation"


def test_judging_a_cured_second_gradient_changes_nothing(command, python, write, tmp_path):
    script = write("penalty.py", PENALTY.format(middle="nn.Tanh()"))
    assert python("-m", "safecast", "run", script, tmp_path / "plain").returncode == 0
    _, report = command("verify", script, tmp_path / "judged")
    assert (report["findings"], report["returncode"]) == ([], 0)
    assert (tmp_path / "judged").read_text() == (tmp_path / "plain").read_text()
    reasons = [x["reason"] for x in report["not_judged"]]
    assert any("second gradients are not compared" in x for x in reasons)


def test_cured_or_healthy_tangents_are_no_finding(command, write):
    _, report = command("verify", write("tangent.py", TANGENT))
    assert (report["findings"], report["returncode"]) == ([], 0)
    assert not any("differentiation" in x["reason"] for x in report["not_judged"])


def test_a_backward_pass_that_draws_again_is_found(command, write, needs_fault):
    needs_fault("aot-memory-budget-redraws-random")
    script = write(
        "redraws.py",
        """
        import torch, torch._functorch.config
        torch._functorch.config.activation_memory_budget = 0.0
        step = torch.compile(lambda x: torch.nn.functional.dropout(x, 0.5))
        step(torch.ones(64).requires_grad_())
        """,
    )
    code, report = command("verify", "--ignore-table", script)
    assert code == 1 and "gradient" in report["findings"][0]["detail"]
