"""Prints the losses of healthy training, compiled and eager: `healthy_steps.py [--guard]`."""

import json
import sys

import torch

import safecast

if is_guarded := "--guard" in sys.argv:
    safecast.install()
torch.manual_seed(0)
nn, x, losses = torch.nn, torch.randn(8, 16), []
model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters())


def loss(x):
    return model(x).square().mean()


def penalty(x):
    (slope,) = torch.autograd.grad(loss(x := x.clone().requires_grad_()), x, create_graph=True)
    return slope.square().sum()


for step in (torch.compile(loss), torch.compile(torch.autocast("cpu")(loss)), penalty):
    for _ in range(3):
        optimizer.zero_grad()
        (value := step(x)).backward()
        optimizer.step()
        losses.append(value.item())
print(json.dumps([losses, is_guarded and safecast.status().self_check.to_json()]))
