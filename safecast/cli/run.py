"""Run an unmodified script or module under the guard."""

from __future__ import annotations

import argparse
import os
import sys

from safecast.cli import _shared
from safecast.guard import children
from safecast.guard.activation import load_table
from safecast.guard.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verify",
        action="store_const",
        const=True,
        help="also check compiled programs against an independent run, and heal them",
    )
    _shared.add_program_arguments(parser)


def run(args: argparse.Namespace) -> int:
    program = _shared.program_arguments(args)
    settings = Settings.from_environment(os.environ).with_arguments(
        ignore_table=args.ignore_table, verify=args.verify
    )
    if not settings.disable_all:
        load_table(settings)  # a bad rule file stops us here, not in the middle of the program
    if args.json:
        from safecast.cli.doctor import examine

        _shared.print_json(examine(settings, load_table(settings)), file=sys.stderr)
        sys.stderr.flush()
    children.export(settings)
    os.environ[children.SUMMARY_VARIABLE] = str(os.getpid())
    # Becoming the program keeps its exit code, signals, tracebacks and __main__ just as they are.
    os.execv(sys.executable, [sys.executable, *program])
