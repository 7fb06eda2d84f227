"""The command line: argument parsing and printing only.

A command is a module here. Its docstring is its help, and it has `configure(parser)` and
`run(args) -> int`. Only the module of the command that is asked for is imported.
"""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from safecast._errors import SafecastError, printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="safecast", description="Shields ML programs from known compiler faults."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    argv = sys.argv[1:] if argv is None else argv
    names = [found.name for found in pkgutil.iter_modules(__path__) if found.name[0] != "_"]
    for name in [name for name in argv[:1] if name in names] or names:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(run_command=module.run)
        module.configure(command)
    args = parser.parse_args(argv)
    try:
        exit_code = int(args.run_command(args))
        print(end="", flush=True)  # sys.stdout is None if it was closed
        return exit_code
    except BrokenPipeError:
        # The reader left, as `head` does. Python flushes once more at exit, which must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except SafecastError as error:
        print(f"safecast: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
