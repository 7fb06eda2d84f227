"""What the guard adds to `import torch`, and to one healthy eager call.

python benchmarks/torch_eager.py

Unguarded, guarded and an unguarded control take turns; the control's figure shows the noise.
"""

import resource
import statistics
import subprocess
import sys
import time

import torch

import safecast

SIDES = ("unguarded", "guarded", "control")


def calls():
    x, n, q = torch.rand(16) + 1, torch.arange(16), torch.randn(1, 1, 4, 8)
    image, weight, gradient = (
        torch.randn(1, 4, 4, 4),
        torch.randn(4, 4, 3, 3),
        torch.randn(1, 4, 2, 2),
    )
    geometry = None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, True, False]
    operands = torch.randn(1, 16, 2, 2), torch.randn(1, 16, 4, 4), torch.randn(16, 16, 1, 1)
    strided = *operands, None, [2, 2], *geometry[2:]
    backward = torch.ops.aten.convolution_backward.default
    attention = torch.nn.functional.scaled_dot_product_attention
    return {
        "add, which no rule names": lambda: x + x,
        "conv2d, which no rule names": lambda: torch.conv2d(image, weight),
        "convolution_backward": lambda: backward(gradient, image, weight, *geometry),
        "flash attention": lambda: attention(q, q, q),
        "integers % number": lambda: n % 3,
        "floats % number": lambda: x % 0.5,
        "fmod of two tensors": lambda: torch.fmod(x, x),
        "fmod in place": lambda: x.fmod_(3.0),
        "strided 1x1 convolution_backward": lambda: backward(*strided),
        "sinh": lambda: torch.sinh(x),
    }


def microseconds(call):
    start = time.perf_counter()
    for _ in range(50):
        call()
    return (time.perf_counter() - start) / 50 * 1e6


def in_turns(measure, rounds):
    """`measure(is_guarded)` for each side, in rotating order."""
    samples = {side: [] for side in SIDES}
    for round in range(rounds):
        for n in range(len(SIDES)):
            side = SIDES[(round + n) % len(SIDES)]
            samples[side].append(measure(side == "guarded"))
    return [samples[side] for side in SIDES]


def import_seconds(is_guarded):
    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before, guard = used(), "import safecast; safecast.install(verify=False); " * is_guarded
    subprocess.run([sys.executable, "-c", f"{guard}import torch"], check=True)
    return used() - before


def main():
    torch.set_num_threads(1)
    named = calls()

    def measure(is_guarded):
        if is_guarded:
            safecast.install(verify=False)
        best = [min(microseconds(call) for _ in range(5)) for call in named.values()]
        safecast.uninstall()
        return best

    print(f"{f'torch {torch.__version__}, microseconds':32} unguarded  added  (control)")
    sides = [zip(*side, strict=True) for side in in_turns(measure, 15)]
    for name, *times in zip(named, *sides, strict=True):
        bare, guarded, control = map(statistics.median, times)
        print(f"{name:32} {bare:9.1f} {guarded - bare:6.1f}  ({control - bare:.1f})")
    bare, *others = in_turns(import_seconds, 12)
    guarded, control = (
        statistics.median(a / b for a, b in zip(times, bare, strict=True)) for times in others
    )
    print(f"import torch: {statistics.median(bare):.2f} s, {guarded:.3f}x ({control:.3f}x)")


if __name__ == "__main__":
    main()
