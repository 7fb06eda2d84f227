"""Installs safecast when the first framework is imported, and costs next to nothing until then.

This runs at the start of any child Python, of any version and environment, and `safecast enable`
copies it. So it stands alone, and imports only what every start-up has loaded.
"""

import os
import sys

FRAMEWORKS = ("jax", "torch", "tvm")


def adapters() -> "dict[str, str]":
    """Each framework's adapter. SAFECAST_ADAPTERS="name:module" adds one that is in the making."""
    found = {name: "safecast.frameworks." + name for name in FRAMEWORKS}
    for entry in os.environ.get("SAFECAST_ADAPTERS", "").split():
        name, _, module = entry.partition(":")
        found[name] = module
    return found


def watch() -> None:
    if not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())  # type: ignore[arg-type]


class _Watcher:
    def __init__(self) -> None:
        self._frameworks = adapters()

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in self._frameworks or self not in sys.meta_path:  # type: ignore[comparison-overlap]
            return None
        from importlib.util import find_spec

        # A new list, as the import system is looping over the old one.
        sys.meta_path = [f for f in sys.meta_path if f is not self]  # type: ignore[comparison-overlap]
        try:
            _install()
        except ImportError as error:
            import warnings

            message = "safecast is NOT guarding " + sys.executable + ", which cannot import it: "
            warnings.warn(message + str(error), RuntimeWarning, stacklevel=2)
        return find_spec(name)  # asks safecast's own import hook too


def _install() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 (a child may be any Python)
        raise ImportError("it needs Python 3.10 or later")
    from importlib.machinery import PathFinder
    from importlib.util import find_spec, module_from_spec

    # The parent may have found safecast in a way that children do not inherit.
    if "safecast" not in sys.modules and find_spec("safecast") is None:
        home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        spec = PathFinder.find_spec("safecast", [home])
        if spec and spec.loader:
            sys.modules["safecast"] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules["safecast"])
    from safecast._installation import autostart

    autostart()
