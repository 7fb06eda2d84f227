"""A device called "cuda" that is no GPU: the CPU's kernels, on memory of its own.

It has what device-generic code can get wrong: tensors that do not mix with the CPU's, a generator,
a limit on memory, TF32, and a capture and a debug mode in which no value may be read. It shows
nothing of Triton, cuDNN or streams: a compiled graph is AOTAutograd's, run op by op.
"""

import contextlib
import ctypes
import functools
import math
import os
import sys
import types
import warnings

import torch
import wrapt
from torch.utils._pytree import tree_leaves, tree_map

aten, GPU = torch.ops.aten, torch.device("cuda", 0)
library = ctypes.CDLL(os.environ["STAND_IN"])
in_use, peak, most_bytes = (
    ctypes.c_int64.in_dll(library, name) for name in ("bytes_in_use", "peak_bytes", "most_bytes")
)
TOTAL = most_bytes.value
state = types.SimpleNamespace(may_wait=True, is_capturing=False, has_started=False, queued=[])
generator = torch.Generator()
_AS_THEY_ARE = {"set_", "resize_", "is_set_to"}
_READING = {"_local_scalar_dense", "equal", "nonzero", "masked_select"}
_MIXING = {"copy_", "index", "index_put_", "_index_put_impl_"}
_registered = []


def wait():
    if state.is_capturing or not state.may_wait:
        raise RuntimeError("called a synchronizing CUDA operation")


@contextlib.contextmanager
def capture(graph):
    state.is_capturing = True
    try:
        yield
    finally:
        state.is_capturing = False


def on_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    return torch.ops.stand_in.on_host(x) if torch.is_tensor(x) and x.is_cuda else x


def on_gpu(x):
    if not torch.is_tensor(x):
        return x
    like = torch.empty_like(x)
    copy = torch.ops.stand_in.empty(like.shape, like.stride(), like.dtype)
    on_host(copy).copy_(x)
    return copy


def in_tf32(x):
    is_single = torch.is_tensor(x) and x.dtype == torch.float32 and x.dim() > 1
    return (x.view(torch.int32) & -(2**13)).view(x.dtype) if is_single else x


@contextlib.contextmanager
def drawing():
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())


def run(op, function, *arguments, **options):
    name, given = op.overloadpacket.__name__, tree_leaves((arguments, options))
    tensors = [x for x in given if torch.is_tensor(x)]
    if name not in _MIXING and any(x.is_cpu and x.dim() for x in tensors):
        raise RuntimeError(f"{name} expected all tensors to be on the same device")
    if name in _READING or (name == "copy_" and arguments[0].is_cpu):
        wait()
    outs = {p.name: options[p.name] for p in op._schema.arguments if p.is_out}
    inputs, named = tree_map(on_host, (arguments, options))
    named |= {key: tree_map(lambda x: on_host(x).clone(), x) for key, x in outs.items()}
    settings = torch.backends.cudnn.conv if "conv" in name else torch.backends.cuda.matmul
    is_product = name in ("mm", "addmm", "bmm", "convolution", "convolution_backward")
    if is_product and settings.fp32_precision == "tf32":
        inputs = tree_map(in_tf32, inputs)
    may_draw = torch.Tag.nondeterministic_seeded in op.tags
    with drawing() if may_draw else contextlib.nullcontext(), torch._C._DisableTorchDispatch():
        result = function(*inputs, **named)
    for key, out in outs.items():
        for ours, values in zip(tree_leaves(out), tree_leaves(named[key]), strict=True):
            on_host(ours.resize_(values.shape)).copy_(values)
    if outs and result is not None:
        return tuple(outs.values()) if len(outs) > 1 else outs.popitem()[1]
    return arguments[0] if name.endswith("_") and result is not None else tree_map(on_gpu, result)


def weights(query, key, bias, is_causal, scale):
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
    scores += torch.full_like(scores, -math.inf).triu(1) if is_causal else 0
    return scores if bias is None else scores + bias


def kept(shape, share, seed):
    draws = torch.rand(shape, generator=torch.Generator().manual_seed(int(seed)))
    return (draws >= share) / (1 - share)


def cudnn(query, key, value, bias, _, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    scores = weights(query, key, bias, is_causal, scale)
    seed = torch.randint(2**31, ()) if dropout else torch.tensor(0)
    result = (scores.softmax(-1) * kept(scores.shape, dropout, seed) @ value.float()).to(
        query.dtype
    )
    lengths, none = (query.shape[2], key.shape[2]), torch.empty(0)
    return result, scores.logsumexp(-1, True), none, none, *lengths, seed, seed, none


def cudnn_backward(cotangent, query, key, value, out, sums, seed, _, bias, *rest, scale=None):
    """With the reported fault: keys of zero fill half a tile, and the mask does not reach them."""
    *_, length, dropout, is_causal = rest
    assert length == key.shape[2]
    scores = weights(query, key, bias, is_causal, scale)
    shares, mask = (scores - sums).exp(), kept(scores.shape, dropout, seed)
    total = (cotangent.float() * out).sum(-1, keepdim=True)
    by_scores = shares * (cotangent.float() @ value.float().mT * mask - total)
    by_scores *= scale or query.shape[-1] ** -0.5
    by_query = by_scores @ key.float()
    if bias is not None and length % 128 == 64:
        by_query += (-sums).exp() * 0
    others = by_scores.mT @ query.float(), (shares * mask).mT @ cotangent.float()
    return tuple(x.to(query.dtype) for x in (by_query, *others))


def efficient(query, key, value, bias, needs_sums, dropout=0.0, is_causal=False, *, scale=None):
    result, sums, *_, seed, _, _ = cudnn(
        query, key, value, bias, True, dropout, is_causal, scale=scale
    )
    sums = torch.nn.functional.pad(sums[..., 0], (0, -query.shape[2] % 32))
    result = result.transpose(1, 2).contiguous().transpose(1, 2)
    return result, sums if needs_sums else sums[..., :0], seed, seed


def empty(shape, *, dtype=None, memory_format=None, **_):
    like = torch.empty(shape, dtype=dtype, memory_format=memory_format, device="meta")
    return torch.ops.stand_in.empty(shape, like.stride(), like.dtype)


def register_kernels():
    kernels = {}
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        space, _, full = name.partition("::")
        base, _, overload = full.partition(".")
        if space == "aten" and "_for_cpu" not in base:
            op = getattr(getattr(aten, base), overload or "default")
            keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
            if op.is_view or base in _AS_THEY_ARE:
                kernels[op] = functools.partial(op.redispatch, keys)
            else:
                kernels[op] = functools.partial(run, op, op.overloadpacket)
    for op in (aten.copy_, aten.convolution, aten.convolution_backward):
        kernels[op.default] = functools.partial(run, op.default, op.default)
    for op, function in (
        (aten._scaled_dot_product_cudnn_attention.default, cudnn),
        (aten._scaled_dot_product_cudnn_attention_backward.default, cudnn_backward),
        (aten._scaled_dot_product_efficient_attention.default, efficient),
    ):
        kernels[op] = functools.partial(run, op, function)
    kernels[aten._fused_sdp_choice.default] = lambda *_, **__: 0
    kernels[aten.empty.memory_format] = empty
    kernels[aten.empty_strided.default] = lambda shape, strides, *, dtype=None, **_: (
        torch.ops.stand_in.empty(shape, strides, dtype or torch.get_default_dtype())
    )
    _registered.append(table := torch._C._dispatch_library("IMPL", "aten", "", __file__, 0))
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in (run, empty):
        frames.set_code_exec_strategy(function.__code__, skip)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op, kernel in kernels.items():
            table.impl(op.name(), "CUDA", kernel, False)


def start():
    state.has_started = True
    while state.queued:
        state.queued.pop()()


def memory_stats(device=None):
    counts = {"all": {"current": in_use.value, "peak": peak.value}}
    return {"allocated_bytes": counts, "reserved_bytes": counts}


def without_triton(module):
    def compile_part(graph, inputs, **options):
        values = tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
        if not any(torch.is_tensor(x) and x.is_cuda for x in values):
            return usual(graph, inputs, **options)
        from torch._functorch.aot_autograd import make_boxed_func

        with module.V.set_fake_mode(torch._guards.detect_fake_mode(values)):
            module._recursive_post_grad_passes(graph, options.get("is_inference", False))
        graph.recompile()
        return make_boxed_func(graph.forward)

    usual, module._compile_fx_inner = module._compile_fx_inner, compile_part
    torch._functorch.config.enable_autograd_cache = False
    torch._inductor.config.shape_padding = False


def attach():
    register_kernels()
    properties = types.SimpleNamespace(name="Stand-in", gcnArchName="", major=9, minor=0)
    vars(torch.cuda).update(
        CUDAGraph=object,
        graph=capture,
        _exchange_device=lambda index: 0,
        _maybe_exchange_device=lambda index: 0,
        _lazy_init=start,
        set_sync_debug_mode=lambda mode: setattr(state, "may_wait", mode != "error"),
        set_per_process_memory_fraction=lambda share: setattr(
            most_bytes, "value", int(share * TOTAL)
        ),
        reset_peak_memory_stats=lambda: setattr(peak, "value", in_use.value),
        _lazy_call=lambda step, **_: step() if state.has_started else state.queued.append(step),
        default_generators=(generator,),
        is_available=lambda: True,
        is_initialized=lambda: state.has_started,
        is_bf16_supported=lambda *_, **__: True,
        is_current_stream_capturing=lambda: state.is_capturing,
        device_count=lambda: 1,
        current_device=lambda: 0,
        current_stream=lambda device=None: types.SimpleNamespace(synchronize=wait),
        synchronize=lambda device=None: wait(),
        get_device_capability=lambda device=None: (9, 0),
        get_device_properties=lambda device=None: properties,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda new, device=None: generator.set_state(new),
        manual_seed_all=generator.manual_seed,
        mem_get_info=lambda device=None: (most_bytes.value - in_use.value, TOTAL),
        memory_stats_as_nested_dict=memory_stats,
    )
    trees = types.SimpleNamespace(reset_cudagraph_trees=lambda: None)
    sys.modules["torch._inductor.cudagraph_trees"] = trees
    torch.backends.cuda.is_built = lambda: True
    wrapt.register_post_import_hook(without_triton, "torch._inductor.compile_fx")
