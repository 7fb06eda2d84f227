"""Switches fast math on after install(), by the statement in the first argument.

Prints, as JSON, the guard's state before and after, and which probes are wrong with and without it.
"""

import json
import os
import sys

import torch

import safecast
from safecast.frameworks import vocabularies
from safecast.frameworks.torch import probe
from safecast.table import load

RULE = "acl-conv-unzeroed-padding"


def state():
    hooked = "BackendSelect" in torch._C._dispatch_dump("aten::mkldnn_convolution")
    return [next(status.state for status in safecast.status() if status.id == RULE), hooked]


def wrong():
    return [bool(probe.run(each)) for each in load(vocabularies()).rules[RULE].probes]


safecast.install()
report = {"watching": hasattr(os.putenv, "__wrapped__"), "before": state()}
exec(sys.argv[1])
report |= {"after": state(), "wrong_guarded": wrong()}
safecast.uninstall()
print(json.dumps({**report, "wrong_unguarded": wrong()}))
