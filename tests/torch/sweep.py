"""Random convolutions and their gradients against float64, with NaN in all new memory.

Prints, as JSON, how many are wrong without the guard and with it. Takes the number of shapes.
"""

import json
import random
import sys

import torch

import safecast
from safecast.frameworks.torch.guard.probe import nan_in_new_memory
from safecast.frameworks.torch.guard.probe_language import integers as small_integers


def random_case(seed):
    choose = random.Random(seed).choice
    axes, groups, transposed = choose([1, 2, 2, 2, 2, 3]), choose([1] * 5 + [2]), choose([0, 0, 1])

    def each(*values):
        return [choose(values) for _ in range(axes)]

    kernel = choose([each(1), each(1, 2, 3), each(2, 3) if axes == 3 else each(1, 3, 5)])
    options = {"stride": each(1, 1, 2, 3), "dilation": each(1, 1, 2), "padding": each(0, 0, 1)}
    if transposed:
        options["output_padding"] = [choose(range(step)) for step in options["stride"]]
    channels = [1, 2, 3, 4, 5] if axes == 3 else [1, 2, 3, 4, 5, 6, 7, 8, 17, 18, 19, 35]
    into, out = choose(channels), choose(channels)
    extent = each(5, 6) if transposed or axes == 3 else each(9, 10, 12)
    x = small_integers(choose([2, 3]), into * groups, *extent)
    if axes == 2:
        x = x.contiguous(memory_format=choose([torch.contiguous_format, torch.channels_last]))
    weight = small_integers(
        *((into * groups, out) if transposed else (out * groups, into)), *kernel
    )
    tensors = [x, weight, *choose([[], [small_integers(out * groups)]])]
    convolve = getattr(torch, f"conv{'_transpose' * transposed}{axes}d")

    def compute(dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
        output = convolve(*leaves, groups=groups, **options)
        return output, *torch.autograd.grad((output * small_integers(*output.shape)).sum(), leaves)

    return compute


def fired():
    return sum(status.fired for status in safecast.status())


def run(cases, wanted):
    """The seeds that are wrong, and the strides of each result."""
    with nan_in_new_memory():
        results = [compute(torch.float32) for compute in cases]
    wrong = [
        seed
        for seed, (got, want) in enumerate(zip(results, wanted, strict=True))
        if not all(torch.equal(a.double(), b) for a, b in zip(got, want, strict=True))
    ]
    # The stride of an axis of size 1 means nothing.
    return wrong, [
        [
            stride
            for t in result
            for stride, size in zip(t.stride(), t.shape, strict=True)
            if size > 1
        ]
        for result in results
    ]


def main():
    cases = [random_case(seed) for seed in range(int(sys.argv[1]))]
    wanted = [compute(torch.float64) for compute in cases]
    unguarded, strides = run(cases, wanted)
    safecast.install()
    guarded, guarded_strides = run(cases, wanted)
    moved = [seed for seed, layout in enumerate(strides) if layout != guarded_strides[seed]]
    counts = {"shapes": len(cases), "wrong_unguarded": len(unguarded), "cured": fired()}
    print(json.dumps({**counts, "wrong_guarded": guarded, "other_strides": moved}))


if __name__ == "__main__":
    main()
