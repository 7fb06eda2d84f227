"""Each way into Inductor reaches the guard, and the guard leaves the user's own settings alone."""

import concurrent.futures
import json
import os
import uuid

import pytest

import safecast
from tools.lab import CHECKOUT

torch = pytest.importorskip("torch", reason="torch is not installed")
pytestmark = [
    pytest.mark.usefixtures("compiler"),
    # torch warns of its own code, which must not hide safecast's warnings.
    pytest.mark.filterwarnings("ignore", "error::safecast.SafecastWarning"),
]

DIVISION = "inductor-float-floor-division-rounds-up"
SPLIT = "inductor-split-loop-skips-tail"
RIGHT, WRONG = [9.0] * 16, [10.0] * 16  # 0.1 is a little more than a tenth


def tenths(x):
    return x // 0.1


def ones():
    return torch.ones(16)


def line_of(function):
    return rf"test_routes.py:{function.__code__.co_firstlineno + 1}: known compiler fault"


class Tenths(torch.nn.Module):
    def forward(self, x):
        return tenths(x), x * torch.ones_like(x)


@pytest.fixture
def hits():
    """`hits(function)` compiles it anew under a tag of this test's, and counts cache hits."""
    counters = torch._dynamo.utils.counters

    def run(function):
        torch.compiler.reset()
        counters.clear()
        result = function()
        kinds = ("aot_autograd", "autograd_cache_hit"), ("inductor", "fxgraph_cache_hit")
        return result, [counters[group][name] for group, name in kinds]

    with torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex):
        yield run


def test_function_compiled_before_install_is_cured_until_uninstall():
    compiled = torch.compile(tenths)
    assert compiled(ones()).tolist() == WRONG
    safecast.install()
    assert compiled(ones()).tolist() == RIGHT
    safecast.uninstall()
    assert compiled(ones()).tolist() == WRONG


@pytest.mark.parametrize(
    "options",
    [
        {"dynamic": True},
        {"fullgraph": True, "options": {"fallback_random": True}},
        {"options": {"freezing": True}},
        {"options": {"cpp_wrapper": True}},
        {"mode": "max-autotune-no-cudagraphs"},
        {"mode": "lite"},
    ],
    ids=str,
)
def test_each_mode_of_inductor_is_guarded(options, fired):
    safecast.install()
    x = ones()
    with torch.no_grad():
        quotient, product = torch.compile(Tenths(), **options)(x)
    assert quotient.tolist() == RIGHT
    assert product.data_ptr() != x.data_ptr()
    assert DIVISION in fired()


@pytest.mark.slow
def test_ahead_of_time_package_is_cured(tmp_path):
    safecast.install()
    exported = torch.export.export(Tenths(), (ones(),))
    path = torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "a.pt2"))
    safecast.uninstall()
    assert torch._inductor.aoti_load_package(path)(ones())[0].tolist() == RIGHT


def test_other_thread_is_guarded():
    safecast.install()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.compile(tenths), ones()).result().tolist() == RIGHT


def test_branch_of_cond_is_guarded():
    safecast.install()
    compiled = torch.compile(lambda x: torch.cond(x.sum() > 0, tenths, lambda x: x + 1, (x,)))
    assert compiled(ones()).tolist() == RIGHT


def test_backward_graph_is_guarded_cold_and_warm_and_under_compiled_autograd(hits, fired):
    def gradient():
        """That of x % y by y is -(x // y)."""
        y = torch.full((16,), 0.1, requires_grad=True)
        torch.compile(lambda x, y: x % y)(ones(), y).backward(-ones())
        return y.grad.tolist()

    assert hits(gradient)[0] == WRONG
    safecast.install()
    assert hits(gradient) == (RIGHT, [0, 0])
    assert hits(gradient) == (RIGHT, [1, 2])
    with torch._dynamo.compiled_autograd._enable(torch.compile):
        assert gradient() == RIGHT
    assert DIVISION in fired()


def test_caches_stay_on_and_never_mix_guarded_and_unguarded_code(hits, fired):
    def run():
        return torch.compile(tenths)(ones()).tolist()

    assert hits(run) == (WRONG, [0, 0])
    safecast.install()
    assert hits(run) == (RIGHT, [0, 0])
    safecast.uninstall()
    assert hits(run) == (WRONG, [1, 1])
    safecast.install()
    assert hits(run) == (RIGHT, [1, 1])
    assert fired() == {DIVISION}
    safecast.install(disable=DIVISION)
    assert hits(run) == (WRONG, [0, 0])


def test_warning_names_the_line_that_a_cached_graph_has_now(hits):
    def same_graph_elsewhere(x):
        return x // 0.1

    safecast.install(mode="warn")
    for function, cached in ((tenths, [0, 0]), (same_graph_elsewhere, [1, 1])):
        with pytest.warns(safecast.SafecastWarning, match=f"{line_of(function)} {DIVISION}"):
            assert hits(lambda f=function: torch.compile(f)(ones()).tolist()) == (WRONG, cached)


def test_error_is_safecasts_own_even_if_dynamo_suppresses_errors(hits):
    def cropped(x, scale):
        return (x * scale).flatten(1)[:, :40] + 0.5

    safecast.install(mode="raise", force=SPLIT)
    inputs = torch.ones(3, 32, 3, 3), torch.ones(32, 1, 1)
    for _ in ("cold", "warm"):
        with (
            torch._dynamo.config.patch(suppress_errors=True),
            pytest.raises(safecast.KnownFaultError, match=f"{line_of(cropped)} {SPLIT}"),
        ):
            hits(lambda: torch.compile(cropped)(*inputs))
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_allowed_line_is_cured_in_the_mode_raise():
    def allowed(x):
        return x // 0.1  # safecast: allow

    safecast.install(mode="raise")
    assert torch.compile(allowed)(ones()).tolist() == RIGHT


def test_users_passes_options_and_tag_are_kept():
    seen = []

    def note(graph):
        seen.append((torch._inductor.config.cpp.simdlen, torch.compiler.config.cache_key_tag[:4]))

    safecast.install()
    options = {"joint_custom_pre_pass": note, "post_grad_custom_post_pass": note, "cpp.simdlen": 1}
    with torch.compiler.config.patch(cache_key_tag="mine"):
        assert torch.compile(tenths, options=options)(ones()).tolist() == RIGHT
        assert torch.compiler.config.cache_key_tag == "mine"
    assert seen == [(1, "mine")] * 2


def test_graph_on_another_device_is_untouched(fired):
    tags = []
    options = {"joint_custom_pre_pass": lambda _: tags.append(torch.compiler.config.cache_key_tag)}
    safecast.install()
    assert torch.compile(tenths, options=options)(torch.ones(16, device="meta")).shape == (16,)
    assert (tags, fired()) == ([""], set())


def test_bug_in_a_remedy_warns_and_lets_the_program_run(write):
    rules = write(
        "rules.toml",
        """
        format = 1
        framework = "torch"
        [[rule]]
        id = "cannot-be-applied"
        symptom = "A view has no twin."
        evidence = "reported"
        when = { versions = ">=2" }
        match = { op = "permute" }
        remedy = "conceal"
        probe = { program = "ones(2, 2).t()" }
        """,
    )
    safecast.install(rules=[rules])
    with pytest.warns(safecast.SafecastWarning, match="safecast is NOT guarding this graph"):
        assert torch.compile(lambda x: x.t() + 1)(torch.eye(2)).tolist() == [[2, 1], [1, 2]]


def test_code_that_the_guard_failed_on_is_not_cached(hits, monkeypatch):
    def run():
        return torch.compile(tenths)(ones()).tolist()

    safecast.install()
    with monkeypatch.context() as patch, pytest.warns(safecast.SafecastWarning, match="NOT guard"):
        patch.setattr("safecast.frameworks.torch.ir.aten_graph.AtenGraph.attribute", None)
        assert hits(run) == (WRONG, [0, 0])
    assert hits(run) == (RIGHT, [0, 0])


def test_a_graph_whose_cure_fails_runs_uncompiled(monkeypatch):
    safecast.install()
    monkeypatch.setattr("safecast.frameworks.torch.guard.remedies.graph.formula_for", None)
    with (
        torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex),
        pytest.warns(safecast.SafecastWarning, match="runs uncompiled"),
    ):
        assert torch.compile(tenths)(ones()).tolist() == RIGHT


def test_compiling_works_while_the_guard_follows_fast_math():
    safecast.install(force="acl-conv-unzeroed-padding")
    assert torch.compile(tenths)(ones()).tolist() == RIGHT


def test_a_checkpoint_in_a_graph_that_runs_uncompiled_draws_once():
    def model(x, state):
        y = torch.utils.checkpoint.checkpoint(torch.dropout, x, 0.5, True, use_reentrant=False)
        return y, state.detach().add_(x)[1:]

    safecast.install()
    x = torch.ones(64, requires_grad=True)
    y, _ = torch.compile(model)(x, torch.ones(64))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_detached_input_comes_back_as_its_own_memory_with_a_gradient():
    def model(x, state):
        new = state.detach().add_(x)
        return (new * new).sum(), new

    safecast.install()
    x, state = torch.ones(16, requires_grad=True), torch.ones(16)
    loss, new = torch.compile(model)(x, state)
    assert (new.data_ptr(), state.tolist()) == (state.data_ptr(), [2] * 16)
    assert torch.autograd.grad(loss + new.sum(), x)[0].tolist() == [5] * 16


def test_the_precompile_cache_never_mixes_guarded_and_unguarded_code(python, write):
    script = write(
        "tenths.py",
        """
        import sys, safecast, torch
        torch.compiler.config.cache_key_tag = sys.argv[1]
        def tenths(x):
            return x // 0.1
        def run():
            torch.compiler.reset()
            print(torch.compile(tenths)(torch.ones(16))[0].item())
            torch.compiler.save_cache_artifacts()
        run()
        loaded = torch.compile(tenths)
        safecast.install()
        print(loaded(torch.ones(16))[0].item())
        run()
        safecast.uninstall()
        run()
        """,
    )
    tag = uuid.uuid4().hex
    for _ in ("cold", "warm"):
        done = python(script, tag, TORCH_CACHING_PRECOMPILE="1")
        assert done.stdout.split() == ["10.0", "9.0", "9.0", "10.0"], done.stderr


def test_the_body_of_a_flex_attention_is_cured_and_stays_fused():
    from torch.nn.attention.flex_attention import flex_attention

    def bias(score, batch, head, i, j):
        return torch.sinh(score / 8) - (i - j).abs() // 0.1 / 8 + (i - j) % 4.0

    safecast.install()
    q = torch.linspace(-1, 1, 256).view(1, 1, 16, 16)
    i, j = torch.arange(16)[:, None], torch.arange(16)
    with torch.no_grad():
        got = torch.compile(flex_attention)(q, q, q, score_mod=bias)
    torch.testing.assert_close(got, bias(q @ q.mT / 4, 0, 0, i, j).softmax(-1) @ q)


def test_a_c_wrapper_gets_the_cure_of_a_kernel():
    def attend(q):
        return torch.nn.functional.scaled_dot_product_attention(q, q, q, scale=-1.0, is_causal=True)

    safecast.install()
    q = torch.linspace(-1, 1, 96).view(1, 2, 6, 8)
    right = (torch.full((6, 6), -torch.inf).triu(1) - q @ q.mT).softmax(-1) @ q
    torch.testing.assert_close(torch.compile(attend, options={"cpp_wrapper": True})(q), right)


def test_a_regions_memory_budget_counts():
    region = getattr(torch.autograd.graph, "region_activation_memory_budget", None)
    if region is None or torch.__version__ < "2.16":
        pytest.skip("this release compiles no region with a budget of its own")

    def drop(x):
        with region(0.0):
            return torch.nn.functional.dropout(x, 0.5)

    safecast.install()
    x = torch.ones(64, requires_grad=True)
    y = torch.compile(drop)(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_each_op_is_judged_by_its_own_device(fired):
    safecast.install()
    assert torch.compile(lambda x: tenths(x.to("meta")))(ones()).shape == (16,)
    assert fired() == set()
    mixed = torch.compile(lambda x, other: (tenths(x), other.t()))
    assert mixed(ones(), torch.ones(2, 2, device="meta"))[0].tolist() == RIGHT


def test_users_rule_can_set_inductors_options(write):
    rules = write(
        "rules.toml",
        """
        format = 1
        framework = "torch"
        [[rule]]
        id = "scalar-sine"
        symptom = "Suppose that the vector sine were wrong."
        evidence = "reported"
        when = { versions = ">=2" }
        match = { op = "sin" }
        remedy = { name = "inductor-options", options = { "cpp.simdlen" = 1 } }
        probe = { program = "ones(16).sin()" }
        """,
    )
    widths = []
    note = {"joint_custom_pre_pass": lambda _: widths.append(torch._inductor.config.cpp.simdlen)}
    safecast.install(rules=[rules])
    torch.compile(lambda x: x.sin(), options=note)(ones())
    torch.compile(lambda x: x.cos(), options=note)(ones())
    assert widths == [1, None]


def test_both_ranks_of_torchrun_are_guarded(python, write, tmp_path):
    script = write(
        "train.py",
        """
        import json, os, torch, torch.distributed as dist

        class Model(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x // 0.1)

        rank = int(os.environ["RANK"])
        store = dist.FileStore("store", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(Model(16, 1))
        torch.compile(model)(torch.full((1, 16), [1.0, 6.0][rank])).sum().backward()
        with open(f"rank{rank}.json", "w") as file:
            json.dump(model.module.weight.grad[0].tolist(), file)
        dist.destroy_process_group()
        """,
    )
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    local = ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0"}
    done = python("-m", "safecast", "run", *torchrun, *local, script, **loopback)
    assert done.returncode == 0, done.stderr
    # The mean of 9 and 59. An unguarded rank would give 10 or 60.
    assert [json.loads((tmp_path / f"rank{n}.json").read_text()) for n in (0, 1)] == [[34] * 16] * 2


def test_importing_torch_under_the_guard_loads_no_compiler(python):
    code = (
        "import sys, safecast; safecast.install(); import torch; torch.ones(9) % 2.0;"
        "print([name for name in ('torch._dynamo', 'torch._inductor') if name in sys.modules])"
    )
    done = python("-W", "error::UserWarning", "-c", code)
    assert (done.stdout.strip(), done.stderr) == ("[]", "")


@pytest.mark.slow
def test_example_is_right_only_when_guarded(python):
    example = CHECKOUT / "examples" / "torch_compile.py"

    def is_right(*command):
        claims = [line.split("should be ")[1] for line in python(*command).stdout.splitlines()]
        return [len(set(claim.split(": "))) == 1 for claim in claims]

    assert is_right(example)[1:] == [False, False]
    assert is_right("-m", "safecast", "run", example) == [True] * 3
