"""Undo `safecast enable`."""

from __future__ import annotations

import argparse

from safecast.cli import enable

configure = enable.configure


def run(args: argparse.Namespace) -> int:
    return enable.run(args, on=False)
