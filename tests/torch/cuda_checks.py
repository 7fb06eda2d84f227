"""The guard and the self-check on the device "cuda". test_cuda.py runs these in a child."""

import contextlib
import dataclasses
import uuid

import pytest
import torch
from torch import nn

import safecast
from safecast.frameworks.torch import private
from safecast.frameworks.torch.guard import probe_language
from safecast.frameworks.torch.guard.dispatcher import DISPATCHER
from safecast.guard.activation import load_table
from safecast.guard.settings import Settings
from safecast.self_check.budget import BUDGET
from safecast.table.write import as_data, as_toml

pytestmark = [
    pytest.mark.usefixtures("compiler"),
    pytest.mark.filterwarnings(
        "ignore", "error::safecast.SafecastWarning", "ignore:safecast has not measured"
    ),
]
aten, F, RULES = torch.ops.aten, nn.functional, load_table(Settings()).rules


def normal(*shape, dtype=torch.float32):
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return drawn.to("cuda", dtype)


def checks():
    return safecast.status().self_check


def fired():
    return {status.id for status in safecast.status() if status.fired}


@pytest.fixture
def checked(by_default, monkeypatch):
    """Installs the self-check alone, and gives a list that gets its verdicts on the GPU."""

    def install(**settings):
        def note(event):
            if (event.kind, event.device) == ("checked", "cuda"):
                verdicts.append((event.program, event.verdict))

        verdicts = []
        safecast.install(cuda=True, on_event=note, **settings)
        BUDGET._start_anew()
        return verdicts

    monkeypatch.setenv("SAFECAST_IGNORE_TABLE", "1")
    yield install
    safecast.uninstall()
    DISPATCHER.unregister_idle()


@contextlib.contextmanager
def planted(op):
    right = private.kernel_behind(op, "CUDA")

    def kernel(keys, *arguments, **options):
        result = right(keys, *arguments, **options)
        if (first := result[0] if isinstance(result, tuple) else result).dtype != torch.float64:
            first[(-1,) * first.dim()] += 1 + first.abs().max()
        return result

    undo = private.register_kernel(op, "CUDA", kernel)
    try:
        yield
    finally:
        safecast.uninstall()
        DISPATCHER.unregister_idle()
        undo()


@contextlib.contextmanager
def without_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def attention_gradients(length=192, dropout=0.0):
    """Each score is near -120."""
    q, k, v = (normal(1, 2, length, 64 + n)[..., :64].bfloat16() / 4 for n in range(3))
    q[..., 0], k[..., 0] = -30, 32
    leaves = [x.requires_grad_() for x in (q, k, v)]
    mask = q.new_zeros(length, length).expand(1, 2, length, length)
    result = aten._scaled_dot_product_cudnn_attention(*leaves, mask, True, dropout)[0]
    return result, *torch.autograd.grad(result.float().sum(), leaves)


def exact_attention_gradients(length=192):
    q, k, v = (normal(1, 2, length, 64 + n)[..., :64].bfloat16().cpu() / 4 for n in range(3))
    q[..., 0], k[..., 0] = -30, 32
    q, k, v = leaves = [x.double().requires_grad_() for x in (q, k, v)]
    result = (q @ k.mT / 8).softmax(-1) @ v
    return result, *torch.autograd.grad(result.sum(), leaves)


def assert_near(got, want, share=0.05):
    for ours, right in zip(got, want, strict=True):
        torch.testing.assert_close(
            ours.detach().cpu().double(), right, rtol=0, atol=share * (1 + right.abs().max().item())
        )


@pytest.fixture
def has_cudnn_fault():
    if attention_gradients()[1].isfinite().all():
        pytest.skip("this cuDNN gives no NaN")


def test_without_the_switch_nothing_is_cured_and_all_counts_as_unchecked(
    by_default, has_cudnn_fault
):
    events = []
    safecast.install(on_event=events.append)
    assert attention_gradients()[1].isnan().any()
    torch.compile(lambda x: x.sin() + 1)(normal(4))
    assert not fired() and not checks()
    assert "1 unchecked" in checks().headline()
    assert "each eager kernel: unchecked: it runs on cuda" in repr(checks())
    assert "SAFECAST_CUDA=1" in repr(checks())
    assert {x.device for x in events if x.program == "<lambda>"} == {"cuda"}


def test_cudnns_gradient_is_cured_by_its_rule(has_cudnn_fault):
    events = []
    safecast.install(cuda=True, on_event=events.append)
    assert_near(attention_gradients(), exact_attention_gradients())
    assert [(x.rule, x.device) for x in events if x.rule] == [
        ("cudnn-attention-gradient-nan", "cuda")
    ]


def test_with_dropout_both_passes_drop_the_same_scores(has_cudnn_fault):
    safecast.install(cuda=True)
    result, by_query, _, by_value = attention_gradients(dropout=0.5)
    value = normal(1, 2, 192, 66)[..., :64].bfloat16() / 4
    # The result is linear in the values, so it is their product with their gradient.
    assert by_query.isfinite().all()
    assert (by_value.float() * value).sum().item() == pytest.approx(
        result.float().sum().item(), 0.05
    )


def test_other_lengths_meet_no_rule():
    safecast.install(cuda=True)
    assert_near(attention_gradients(128), exact_attention_gradients(128))
    assert not fired()


def test_cudnns_gradient_is_healed_with_no_rule(checked, has_cudnn_fault):
    checked()
    with pytest.warns(safecast.SafecastWarning, match="kernel of .*cudnn_attention_backward"):
        assert_near(attention_gradients(), exact_attention_gradients())
    assert_near(attention_gradients(), exact_attention_gradients())


def triangular(left):
    sides = normal(3, 2, 37) if left else normal(3, 37, 2)
    lower = normal(3, 2, 2).tril(-1) + torch.eye(2, device="cuda")
    return torch.linalg.solve_triangular(lower, sides, upper=False, left=left)


def masked_attention():
    q, mask = normal(1, 2, 72, 8), normal(1, 2, 72, 72)
    return aten._scaled_dot_product_efficient_attention(q, q, q, mask, True)[:2]


def upsampled(batch):
    images = normal(batch, 6, 4, 5).contiguous(memory_format=torch.channels_last)
    return F.interpolate(images, scale_factor=2.0)


SLICED = {
    "scan": ("cuda-scan-past-32-bits", lambda: normal(7, 3, 11).cumsum(1)),
    "scan over the batch": ("cuda-scan-past-32-bits", lambda: normal(7, 31).cumprod(0)),
    "scan in place": ("cuda-scan-past-32-bits", lambda: normal(7, 3, 11).cumsum_(-2)),
    "images": ("cuda-upsample-past-32-bits", lambda: upsampled(5)),
    "one image": ("cuda-upsample-past-32-bits", lambda: upsampled(1)),
    "solve": ("cuda-wide-triangular-solve", lambda: triangular(True)),
    "solve from the right": ("cuda-wide-triangular-solve", lambda: triangular(False)),
    "attention": ("cuda-attention-mask-past-32-bits", masked_attention),
}


@pytest.mark.parametrize("name", SLICED)
def test_slices_give_the_whole_calls_values_and_strides(name, write):
    identifier, program = SLICED[name]
    rule = as_data(RULES[identifier], ("id", "symptom", "evidence", "match", "remedy", "probe"))
    rule["when"], rule["remedy"]["most"] = {"versions": ">=0", "device": "cuda"}, 16
    pattern = rule["match"][0]
    for tests in (pattern, pattern.get("attrs", {})):
        tests |= {key: ">16" for key, x in tests.items() if isinstance(x, str) and len(x) > 6}
    want = program()
    safecast.install(cuda=True, rules=write("small.toml", as_toml("torch", [rule])))
    torch.testing.assert_close(program(), want, check_stride=True)
    assert fired() == {identifier}


@pytest.mark.parametrize("identifier", dict.fromkeys(rule for rule, _ in SLICED.values()))
def test_a_huge_probe_is_well_formed_and_meets_its_rule(identifier):
    """On the device "meta", which holds no data."""
    from safecast.frameworks.torch.ir.calls import Call, named_arguments, op_name
    from safecast.table.match import Matcher

    (probe,), matcher, matches, names = (
        RULES[identifier].probes,
        Matcher([RULES[identifier]]),
        [],
        {},
    )

    class Matching(private.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            matches.extend(matcher.find(Call(op_name(op), named_arguments(op, args, kwargs or {}))))
            return op(*args, **kwargs or {})

    with torch.device("meta"), Matching():
        probe_language.run(probe.get("inputs", [""])[0], names)
        got, want = (probe_language.run(probe[key], names) for key in ("program", "expect"))
    assert got.shape == want.shape and len(matches) == 1


def as_cuda_rule(write, identifier):
    rule = RULES[identifier]
    when = [dataclasses.replace(condition, device="cuda") for condition in rule.when]
    data = as_data(dataclasses.replace(rule, when=tuple(when)))
    del data["framework"]
    return write("on_cuda.toml", as_toml("torch", [data]))


def test_a_rule_without_a_device_stays_on_the_cpu():
    safecast.install(cuda=True, force=[])
    step = torch.compile(lambda x: (x / 7).ceil() + x // 0.1)
    step(normal(4))
    assert not fired()
    step(normal(4).cpu())
    assert fired()


def test_each_op_of_a_graph_meets_the_rules_of_its_own_device(write):
    def rule(device):
        return f"""
            [[rule]]
            id = "sine-on-{device}"
            symptom = "None."
            evidence = "reported"
            when = {{ versions = ">=0", device = "{device}" }}
            match = {{ op = "sin" }}
            remedy = "fallback"
            probe = {{ program = "sin(ones(1))" }}
        """

    header = 'format = 1\nframework = "torch"\n'
    safecast.install(cuda=True, rules=write("sine.toml", header + rule("cpu") + rule("cuda")))
    x = torch.arange(4.0)
    got = torch.compile(lambda x, y: x.cuda().sin() + y)(x, normal(4))
    assert fired() == {"sine-on-cuda"}
    torch.testing.assert_close(got, x.cuda().sin() + normal(4))


KERNELS = {
    "product": (aten.mm.default, lambda: normal(3, 4) @ normal(4, 5)),
    "large product": (aten.mm.default, lambda: normal(40, 600) @ normal(600, 4000)),
    "convolution": (aten.convolution.default, lambda: F.conv1d(normal(2, 3, 8), normal(4, 3, 3))),
    "scatter": (
        aten.index_add.default,
        lambda: normal(3, 2).index_add(0, torch.tensor([0, 2, 2], device="cuda"), normal(3, 2)),
    ),
    "attention": (
        aten._scaled_dot_product_efficient_attention.default,
        lambda: masked_attention()[0],
    ),
    "solve": (aten.linalg_solve_triangular.default, lambda: triangular(True)),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_wrong_kernel_is_healed(name, checked):
    op, program = KERNELS[name]
    want = program().cpu().double()
    with planted(op):
        checked()
        with pytest.warns(safecast.SafecastWarning, match="the kernel of"):
            assert_near([program()], [want], 0.01)


@torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex)
def test_a_wrong_graph_and_its_gradient_are_healed(checked, monkeypatch):
    from torch._inductor import compile_fx

    usual = compile_fx._recursive_post_grad_passes

    def spoil(graph, *arguments):
        usual(graph, *arguments)
        for node in graph.graph.find_nodes(op="call_function", target=aten.cos.default):
            private.retarget(node, aten.tanh.default)

    monkeypatch.setattr(compile_fx, "_recursive_post_grad_passes", spoil)
    checked()
    x = normal(8).requires_grad_()
    with pytest.warns(safecast.SafecastWarning, match="compiler gets"):
        torch.testing.assert_close(torch.compile(lambda x: x.cos() * 2)(x), x.cos() * 2)
    with pytest.warns(safecast.SafecastWarning, match="the gradient by input 0"):
        torch.compile(lambda x: x.sin())(x).sum().backward()
    torch.testing.assert_close(x.grad, x.cos())


def train(way, precision, dropout=0.0):
    torch.manual_seed(0)
    layers = nn.Conv1d(8, 32, 3), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(dropout), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(32 * 14, 64), nn.LayerNorm(64), nn.Linear(64, 4))
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    optimizer = torch.optim.SGD(model.to("cuda", dtype).parameters(), 0.1)
    forward = torch.compile(model) if way == "compiled" else model
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.deterministic = True
    try:
        for _ in range(3):
            with torch.autocast("cuda", enabled=precision == "autocast"):
                loss = forward(normal(16, 8, 16, dtype=dtype)).float().square().mean()
            loss.backward()
            optimizer.step()
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.compiler.reset()
    return [*model.state_dict().values(), torch.cuda.get_rng_state(), torch.get_rng_state()]


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "autocast"])
@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_healthy_training_is_checked_and_keeps_its_bits(way, precision, checked):
    want = train(way, precision)
    verdicts = checked(verify=True)
    torch.testing.assert_close(train(way, precision), want, rtol=0, atol=0)
    found = checks().to_json()
    assert {(op, "right") for op in ("convolution", "convolution_backward", "mm")} <= set(verdicts)
    assert not checks().findings
    assert way == "eager" or (found["right"] and found["tracing_right"]), repr(checks())
    assert "raised" not in repr(checks())


@pytest.mark.parametrize("repeats", [False, True])
def test_dropout_leaves_the_generator_alone(repeats, checked):
    with torch._inductor.config.patch(fallback_random=repeats):
        want = train("compiled", "float32", 0.3)
        checked(verify=True)
        torch.testing.assert_close(train("compiled", "float32", 0.3), want, rtol=0, atol=0)
    assert bool(checks()) == repeats, repr(checks())
    assert repeats or "draws on a GPU cannot be repeated" in repr(checks())


def test_a_call_that_is_not_checked_waits_for_nothing(checked):
    checked(check_budget=1e-9)
    step, x, blank = torch.compile(lambda x, y: (x @ x).relu() + y), normal(8, 8), normal(8) * 0
    step(x, blank)
    BUDGET.spend(10)
    with without_waiting():
        for _ in range(40):
            step(x, blank).softmax(0).sum()
    assert checks().to_json()["checked_calls"] == 1 and "raised" not in repr(checks())


def test_nothing_is_checked_while_a_cuda_graph_is_captured(checked):
    step, x = torch.compile(lambda x: (x @ x).relu()), normal(8, 8)
    verdicts = checked(verify=True)
    step(x)
    before = list(verdicts)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        step(x).softmax(0)
    assert verdicts == before != []


def test_reduce_overhead_counts_as_unchecked(checked):
    checked()
    torch.compile(lambda x: x.sin() + 1, mode="reduce-overhead")(normal(4))
    assert not checks() and "runs as a CUDA graph" in repr(checks())


def test_a_graph_on_two_devices_counts_as_unchecked(checked):
    checked()
    torch.compile(lambda x: x.cuda().sin())(torch.ones(4))
    assert not checks() and "several devices" in repr(checks())


def test_a_program_that_just_fits_runs(checked):
    x, rows = normal(2**11, 2**11), torch.arange(2**11, device="cuda")
    step, want = torch.compile(lambda x: x + 1), (x + 1).sum().item()
    step(x[:4])
    verdicts = checked(verify=True)
    total = torch.cuda.mem_get_info()[1]
    held = torch.cuda.memory_stats_as_nested_dict()["reserved_bytes"]["all"]["current"]
    torch.cuda.set_per_process_memory_fraction((held + 1.4 * x.nbytes) / total)
    try:
        assert step(x).sum().item() == want
        kept = x.softmax(0)
        x.index_add_(0, rows, kept)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not checks().findings and {("<lambda>", "unchecked"), ("_softmax", "unchecked")} <= set(
        verdicts
    )
