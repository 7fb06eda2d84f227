"""Starts the recorder in the program under `safecast verify`, and in the Pythons that it starts."""

import os
import sys

# The next sitecustomize on the path is the guard's, which steps aside for the user's in turn.
_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
finally:
    sys.modules.setdefault("sitecustomize", _this_module)


class _Watcher:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "jax" or self not in sys.meta_path:  # type: ignore[comparison-overlap]
            return None
        from importlib.util import find_spec

        sys.meta_path = [f for f in sys.meta_path if f is not self]  # type: ignore[comparison-overlap]
        find_spec(name)  # wakes the guard first, so that the recorder sees programs before it does
        if "safecast" in sys.modules:
            from safecast.diagnose.recorder import start_with_jax

            start_with_jax()
        return find_spec(name)


sys.meta_path.insert(0, _Watcher())  # type: ignore[arg-type]
