"""Checks that need torch. test_torch.py runs them on a faulty release, on an emulated Arm CPU.

They also run on any other torch with SAFECAST_FORCE set, where nothing is wrong unguarded.
"""

import concurrent.futures
import copy
import os
import platform
import shutil

import pytest
import torch
from torch.nn.functional import conv2d as imported_early

import safecast
from safecast.adapter import vocabularies
from safecast.frameworks.torch.guard import probe
from safecast.frameworks.torch.guard.probe import nan_in_new_memory
from safecast.frameworks.torch.guard.probe_language import integers as small_integers
from safecast.table import load

RULE = "acl-conv-unzeroed-padding"
FORCED = os.environ.get("SAFECAST_FORCE")
EMULATED = platform.machine() == "aarch64"

pytestmark = [
    # torch's own imports and TorchScript warn of what is deprecated in them.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


def fired():
    return next(status.fired for status in safecast.status() if status.id == RULE)


def assert_cured(compute, want):
    """Wrong without the guard, if this is the faulty host, and exact with it."""
    with nan_in_new_memory():
        unguarded = compute()
    assert unguarded.isnan().any() == (not FORCED)
    safecast.install(force=FORCED)
    with nan_in_new_memory():
        guarded = compute()
    assert fired() > 0
    assert torch.equal(guarded.double(), want)
    assert guarded.stride() == unguarded.stride()


def layer(kind=torch.nn.Conv2d, channels=(17, 8), kernel=3, **options):
    module = kind(*channels, kernel, **options)
    for parameter in module.parameters():
        parameter.data = small_integers(*parameter.shape)
    return module


@pytest.fixture
def x():
    return small_integers(2, 17, 8, 8)


@pytest.fixture
def dilated(x):
    """A faulty layer, and its right output for x."""
    module = layer(dilation=2).eval()
    return module, copy.deepcopy(module).double()(x.double())


def test_probes_fail_unguarded_and_pass_guarded():
    probes = load(vocabularies()).rules[RULE].probes
    assert [bool(probe.run_probe(each)) for each in probes] == [not FORCED] * 3
    safecast.install(force=FORCED)
    assert [probe.run_probe(each) for each in probes] == [None] * 3


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_module_is_cured_in_each_mode_and_layout(x, dilated, mode, layout):
    module, want = dilated
    with mode():
        assert_cured(lambda: module(x.clone(memory_format=layout)), want)


def test_name_imported_before_install_is_cured(x):
    weight = small_integers(17, 17, 1, 1)
    want = torch.conv2d(x.double(), weight.double(), stride=2)
    assert_cured(lambda: imported_early(x, weight, stride=2), want)
    assert imported_early is torch.conv2d


def test_thread_started_before_install_is_cured(x, dilated):
    module, want = dilated
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert_cured(lambda: pool.submit(module, x).result(), want)


def test_torchscript_is_cured(x, dilated):
    module, want = dilated
    scripted = torch.jit.script(module)
    assert_cured(lambda: scripted(x), want)


@pytest.mark.slow
def test_vmap_is_cured(x, dilated):
    module, want = dilated
    assert_cured(lambda: torch.vmap(module)(x[:, None])[:, 0], want)


def test_mkldnn_tensors_are_cured(x, dilated):
    module, want = dilated
    operands = [tensor.detach().to_mkldnn() for tensor in (x, module.weight, module.bias)]
    assert_cured(lambda: torch.conv2d(*operands, dilation=2).to_dense(), want)


@pytest.mark.parametrize("fusion", ["relu", "add", "add in place"])
def test_ops_of_a_frozen_graph_are_cured(x, dilated, fusion):
    module, want = dilated
    ops, geometry = torch.ops.mkldnn, ([0, 0], [1, 1], [2, 2], 1)
    x = x.contiguous(memory_format=torch.channels_last)
    packed = ops._reorder_convolution_weight(module.weight.detach(), *geometry, list(x.shape))
    common = packed, module.bias, *geometry
    add = "add", 1.0, None, [], None

    def compute():
        ones = torch.ones(want.shape).contiguous(memory_format=torch.channels_last)
        if fusion == "relu":
            return ops._convolution_pointwise(x, *common, "relu", [], "")
        if fusion == "add":
            return ops._convolution_pointwise.binary(x, ones, *common, *add)
        ops._convolution_pointwise_.binary(ones, x, *common, *add)
        return ones

    with torch.no_grad():
        assert_cured(compute, want.relu() if fusion == "relu" else want + 1)


def test_gradient_of_a_gradient_is_cured():
    """The layer needs no cure, but autograd convolves over its batch of 3, with dilation."""

    def second_gradient(dtype):
        x = small_integers(3, 8, 12, 12).to(dtype).requires_grad_()
        module = layer(channels=(8, 8), stride=2).to(dtype)
        (by_input,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        return torch.autograd.grad((by_input * x.detach()).sum(), module.weight)[0]

    assert_cured(lambda: second_gradient(torch.float32), second_gradient(torch.float64))


@pytest.mark.parametrize("index", range(3), ids=["input", "weight", "bias"])
def test_gradients_of_a_transposed_layer_are_right(index):
    def gradients(dtype):
        x = small_integers(2, 8, 6, 6).to(dtype).requires_grad_()
        module = layer(torch.nn.ConvTranspose2d, (8, 17), dilation=2).to(dtype)
        output = module(x)
        loss = (output * small_integers(*output.shape)).sum()
        return torch.autograd.grad(loss, (x, module.weight, module.bias))

    safecast.install(force=FORCED)
    with nan_in_new_memory():
        got = gradients(torch.float32)[index]
    assert fired() == 1
    assert torch.equal(got.double(), gradients(torch.float64)[index])


@pytest.mark.parametrize(
    "options",
    [
        {"channels": (16, 8), "dilation": 2},
        {"kernel": 3, "stride": 2},
        {"kernel": 1},
        {"channels": (6, 8), "groups": 2, "dilation": 2},
        {"dilation": 2, "dtype": torch.bfloat16},
        {"kind": torch.nn.Conv3d, "dilation": 2},
    ],
    ids=str,
)
def test_healthy_convolution_is_left_alone(options):
    module = layer(**options).to(options.get("dtype", torch.float32))
    x = small_integers(2, module.in_channels, *[5] * len(module.stride)).to(module.weight.dtype)
    want = copy.deepcopy(module).double()(x.double()).to(x.dtype)
    safecast.install(force=FORCED)
    with nan_in_new_memory():
        assert torch.equal(module(x), want)
    assert fired() == 0


@pytest.mark.skipif(bool(FORCED), reason="only the faulty host has the Arm Compute Library")
def test_cure_stays_on_the_fast_kernel(x, dilated, capfd):
    safecast.install()
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        dilated[0](x)
    (line,) = (line for line in capfd.readouterr().out.splitlines() if ",convolution," in line)
    assert "gemm:acl" in line
    assert "wei:bf16" in line
    assert "ic20" in line


def test_torchs_own_errors_keep_their_words(x):
    safecast.install(force=FORCED)
    with pytest.raises(RuntimeError, match="to have 18 channels, but got 17"):
        torch.conv2d(x, small_integers(8, 18, 1, 1), stride=2)


def test_modes_name_the_rule_and_the_users_line(x, dilated):
    said = rf"convolution_checks.py:\d+: known compiler fault {RULE}"
    safecast.install(force=FORCED, mode="raise")
    with pytest.raises(safecast.KnownFaultError, match=said):
        dilated[0](x)
    safecast.install(mode="warn")
    with pytest.warns(safecast.SafecastWarning, match=said):
        dilated[0](x)


def test_uninstall_leaves_the_dispatcher_as_it_was():
    def kernels():
        return [
            torch._C._dispatch_dump(f"aten::{op}")
            for op in ("mkldnn_convolution", "convolution_backward")
        ]

    before = kernels()
    safecast.install(force=FORCED)
    assert kernels() != before
    safecast.uninstall()
    assert kernels() == before


@pytest.mark.slow
def test_graph_compiled_before_install_is_cured(x, dilated):
    module, want = dilated
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_cured(lambda: compiled(x), want)


@pytest.mark.slow
def test_dynamo_does_not_compile_the_guard(x, dilated):
    module, want = dilated
    graphs = []
    skipped = torch.compiler.disable(
        lambda x: torch.conv2d(x, module.weight, module.bias, dilation=2), recursive=False
    )
    safecast.install(force=FORCED)
    compiled = torch.compile(
        lambda x: skipped(x), backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert torch.equal(compiled(x).double(), want)
    assert (fired(), graphs) == (1, [])


@pytest.mark.slow
def test_exported_graph_is_the_users_own(x, dilated):
    module, want = dilated
    safecast.install(force=FORCED)
    program = torch.export.export(module, (x,)).run_decompositions()
    assert "pad" not in program.graph_module.code
    with nan_in_new_memory():
        assert torch.equal(program.module()(x).double(), want)


@pytest.mark.slow
@pytest.mark.skipif(EMULATED or not shutil.which("g++"), reason="Inductor needs a native g++")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("freezing", [False, True])
def test_inductor_reaches_the_guard(x, dilated, freezing):
    module, want = dilated
    safecast.install(force=FORCED)
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(lambda x: module(x).relu(), options={"freezing": freezing})
        compiled(x)
        before = fired()
        assert torch.equal(compiled(x).double(), want.relu())
    assert fired() == before + 1
