"""Three wrong answers from torch.compile, on any CPU.

python examples/torch_compile.py
safecast run examples/torch_compile.py
"""

import torch


@torch.compile
def push(history):
    history[1:] = history[:-1].clone()
    return history


@torch.compile
def tenths(x):
    return x // 0.1


@torch.compile
def weighted(x):
    return x * torch.ones_like(x)


history = torch.arange(4.0)[:, None].repeat(1, 24)
print("shifted rows, which should be [0, 0, 1, 2]:", push(history)[:, 0].int().tolist())
print("1.0 // 0.1, which should be 9:", tenths(torch.ones(1)).int().item())
x = torch.ones(1)
weighted(x).zero_()
print("x after its product is zeroed, which should be 1:", x.int().item())
