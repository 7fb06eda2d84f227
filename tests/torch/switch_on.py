"""Runs the statement in the first argument after install(), to switch fast math on.

Prints, as JSON, the guard's state before and after, and which probes are wrong with and without it.
"""

import json
import os  # noqa: F401 (for the statement)
import sys

import torch

import safecast
from safecast.adapter import vocabularies
from safecast.frameworks.torch.guard import probe
from safecast.table import load

RULE = "acl-conv-unzeroed-padding"


def state():
    hooked = "BackendSelect" in torch._C._dispatch_dump("aten::mkldnn_convolution")
    return [next(status.state for status in safecast.status() if status.id == RULE), hooked]


def wrong():
    return [bool(probe.run_probe(each)) for each in load(vocabularies()).rules[RULE].probes]


safecast.install()
report = {"before": state()}
exec(sys.argv[1])
report |= {"after": state(), "wrong_guarded": wrong()}
safecast.uninstall()
print(json.dumps({**report, "wrong_unguarded": wrong()}))
