"""Installs safecast when the first framework is imported, and costs next to nothing until then.

This runs at the start of any child Python, of any version and environment. So it stands alone, and
imports only what every start-up has loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def watch() -> None:
    if not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())
        if os.environ.get("SAFECAST_SUMMARY") == str(os.getpid()):
            import atexit

            atexit.register(
                _sum_up, os.getpid(), os.getenv("SAFECAST_JOB", "").split(os.pathsep)[0]
            )


def _sum_up(process: int, folder: str) -> None:
    """For `safecast run`, whose program may be a launcher that imports no framework itself."""
    if process == os.getpid() and os.path.isdir(folder) and os.listdir(folder):
        try:
            from safecast._job import print_summary
        except (ImportError, SyntaxError):  # another environment's Python: `run` has a stand-in
            return
        print_summary(folder)


class _Watcher:
    """A finder runs under the one lock of all imports, where importing more may deadlock. So it
    leaves the work to a loader, which holds only the lock of its own module."""

    def __init__(self) -> None:
        added = (entry.partition(":")[0] for entry in os.getenv("SAFECAST_ADAPTERS", "").split())
        self._frameworks = {*filter(str.isalnum, os.listdir(_PACKAGE + "/frameworks")), *added}

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name not in self._frameworks:
            return None
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def create_module(self, spec: "Any") -> "Any":
        from importlib.util import find_spec

        try:
            _install()
        except ImportError as error:
            import warnings

            message = "safecast is NOT guarding " + sys.executable + ", which cannot import it: "
            warnings.warn(message + str(error), RuntimeWarning, stacklevel=2)
        finally:
            # A new list, as another thread may be looping over the old one.
            sys.meta_path = [f for f in sys.meta_path if not isinstance(f, _Watcher)]
        self._loader = getattr(find_spec(spec.name), "loader", self._loader)  # with safecast's hook
        if spec.loader is self:
            spec.loader = self._loader
        return self._loader.create_module(spec)


def _install() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 (a child may be any Python)
        raise ImportError("it needs Python 3.10 or later")
    from importlib.machinery import PathFinder
    from importlib.util import find_spec, module_from_spec

    # The parent may have found safecast in a way that children do not inherit.
    if "safecast" not in sys.modules and find_spec("safecast") is None:
        spec = PathFinder.find_spec("safecast", [os.path.dirname(_PACKAGE)])
        if spec and spec.loader:
            sys.modules["safecast"] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules["safecast"])
    from safecast._installation import autostart

    autostart()
