"""A strided 1x1 convolution that gives NaN if the memory it is handed once held NaN.

It takes torch 2.7 to 2.9, an Arm CPU with bf16, and DNNL_DEFAULT_FPMATH_MODE=BF16.
Set SAFECAST_DISABLE=1 to see the fault.
"""

import torch

import safecast

safecast.install()

layer = torch.nn.Conv2d(17, 17, kernel_size=1, stride=2)
images = torch.randn(2, 17, 8, 8)

spoiled = 0
for _ in range(20):
    leftovers = [torch.full((size,), torch.nan) for size in range(100, 20_000, 100)]
    del leftovers
    spoiled += bool(layer(images).isnan().any())
print(f"NaN in {spoiled} of 20 calls")
