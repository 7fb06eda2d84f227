"""Guard every Python of this virtual environment."""

from __future__ import annotations

import argparse

from safecast.cli import _shared
from safecast.guard import site_packages


def configure(parser: argparse.ArgumentParser) -> None:
    """Takes no arguments."""


def run(args: argparse.Namespace, on: bool = True) -> int:
    path = site_packages.switch(on)
    if args.json:
        _shared.print_json({"enabled": on, "file": str(path)})
    else:
        print(f"safecast is {'on' if on else 'off'} for {path.parent}")
    return 0
