"""Run by child processes, because `install()` puts this folder on their PYTHONPATH."""

import os
import sys

__import__("_safecast_watcher").watch()

# Step aside for the sitecustomize that this one hides, if there is any.
_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if error.name != "sitecustomize":
        raise
    sys.modules["sitecustomize"] = _this_module
