"""The command line: argument parsing and printing only.

A command is a module here. It is listed in `_COMMANDS`, and has `configure(parser)` and
`run(args) -> int`. Only the module of the command that is asked for is imported.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from safecast import __version__
from safecast._errors import SafecastError, printable

_COMMANDS = {
    "Protect my program": {
        "run": "run a script or command under the guard",
        "enable": "guard every Python of this environment",
        "disable": "undo that",
        "doctor": "which known faults this machine has, and what to do next",
        "check": "prove those faults and their cures on this machine's compiler",
    },
    "My numbers are wrong": {
        "verify": "is the compiler to blame, and at which line?",
        "diagnose": "shrink the fault, and write its cure and a bug report",
    },
    "My numbers changed": {
        "record": "keep every call of a run",
        "compare": "where two runs first differ, and which is right",
        "advise": "the known faults of any release, and the nearest release without them",
        "conform": "which ops and dtypes the installed compiler gets wrong, to the last bit",
    },
    "I maintain rules": {
        "rules": "list, show, lint and explain rules",
        "hunt": "search for new faults with generated programs",
    },
}


def _overview() -> str:
    groups = (
        "\n".join([f"{question}:", *(f"  {name:10}{words}" for name, words in group.items())])
        for question, group in _COMMANDS.items()
    )
    return "\n\n".join([*groups, "`safecast COMMAND --help` says more."])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="safecast",
        description="Shields ML programs from faults in the compilers under them.",
        usage="%(prog)s [-h] [--version] COMMAND ...",
        epilog=_overview(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"safecast {__version__}")
    commands = parser.add_subparsers(
        prog="safecast", required=True, metavar="COMMAND", help=argparse.SUPPRESS
    )
    argv = sys.argv[1:] if argv is None else argv
    names = [name for group in _COMMANDS.values() for name in group]
    for name in [name for name in argv[:1] if name in names] or names:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, description=module.__doc__)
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
