"""Gives each Python that imports torch the stand-in for a GPU, which $STAND_IN names."""

import ctypes
import os
import sys

import wrapt


class LoadFirst:
    """torch asks only once whether it has CUDA, early in its import."""

    def find_spec(self, name, path, target=None):
        if name == "torch._C":
            ctypes.CDLL(os.environ["STAND_IN"])


sys.meta_path.insert(0, LoadFirst())
wrapt.register_post_import_hook(lambda _: __import__("stand_in").attach(), "torch")
