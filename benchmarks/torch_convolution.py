"""What the guard adds to one convolution, with its rule forced on. Runs on any CPU torch.

python benchmarks/torch_convolution.py
"""

import statistics
import time

import torch

import safecast

RULE = "acl-conv-unzeroed-padding"
ROUNDS = 60


def convolution(input, weight, *, backward=False, **options):
    x, w = torch.randn(input), torch.randn(weight, requires_grad=backward)
    if backward:
        return lambda: torch.autograd.grad(torch.conv2d(x, w, **options).sum(), w)
    return lambda: torch.conv2d(x, w, **options)


CASES = {
    "no cure, too small for oneDNN": convolution((1, 4, 4, 4), (4, 4, 3, 3)),
    "no cure, oneDNN, tiny": convolution((2, 4, 4, 4), (4, 4, 3, 3)),
    "no cure, oneDNN, tiny, with backward": convolution((2, 4, 4, 4), (4, 4, 3, 3), backward=True),
    "no cure, oneDNN, a ResNet layer": convolution((1, 64, 56, 56), (64, 64, 3, 3), padding=1),
    "cured, the reported shape": convolution((2, 17, 8, 8), (17, 17, 1, 1), stride=2),
}


def microseconds(call):
    best = float("inf")
    for _ in range(20):
        start = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - start)
    return best * 1e6


def main():
    torch.set_num_threads(1)
    print(f"{f'torch {torch.__version__}':40} unguarded     added  ratio")
    for name, call in CASES.items():
        pairs = []
        for _ in range(ROUNDS):
            unguarded = microseconds(call)
            safecast.install(force=RULE, verify=False)
            pairs.append((unguarded, microseconds(call) - unguarded))
            safecast.uninstall()
        base, added = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name:40} {base:6.1f} us {added:6.1f} us  {1 + added / base:5.2f}", flush=True)


if __name__ == "__main__":
    main()
