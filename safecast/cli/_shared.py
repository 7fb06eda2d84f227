"""What several commands parse and print alike."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import signal
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO

from safecast import host
from safecast._errors import SafecastError, printable, unknown
from safecast.adapter import adapters
from safecast.guard.activation import load_table
from safecast.guard.settings import Settings
from safecast.table import Rule, Table
from safecast.table.vocabulary import DEVICES

REPORT_FORMAT = 1
_EVIDENCE_LABELS = {"reported": "reported only, not measured"}


def settings_and_table() -> tuple[Settings, Table]:
    settings = Settings.from_environment(os.environ)
    return settings, load_table(settings)


def rules_named(ids: Iterable[str], table: Table) -> list[Rule]:
    wanted = [identifier.strip().lower() for identifier in ids]
    for identifier in wanted:
        if identifier not in table.rules:
            raise SafecastError(unknown("rule", identifier, table.rules))
    return [table.rules[identifier] for identifier in wanted]


def evidence_label(evidence: str) -> str:
    return _EVIDENCE_LABELS.get(evidence, evidence)


def print_json(report: Mapping[str, Any], file: TextIO | None = None) -> None:
    print(json.dumps({"format": REPORT_FORMAT, **report}, indent=2), file=file)


def print_columns(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print((indent + "  ".join(map(str.ljust, row, widths))).rstrip())


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return positive_number


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def names(kind: str, lists: list[str], valid: Collection[str]) -> tuple[str, ...]:
    given = sorted({name.strip().lower() for words in lists for name in words.split(",")})
    for name in given:
        if name not in valid:
            raise SafecastError(unknown(kind, name, valid))
    return tuple(given)


def add_ignore_table(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ignore-table",
        action="store_true",
        help="leave out the shipped rules; keep those of SAFECAST_RULES",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=str.lower, choices=DEVICES, default="cpu", help="default: cpu"
    )


def use_device(device: str, frameworks: Iterable[str] = ()) -> None:
    """For this process and its sandboxes."""
    if device == "cpu":
        return
    from safecast.host import nvidia

    for name in frameworks:
        if device not in adapters()[name].devices:
            raise SafecastError(f"--device {device}: safecast guards {name} only on the CPU")
    if not nvidia.gpus():
        raise SafecastError(f"--device {device}: nvidia-smi lists no GPU on this host")
    os.environ[host.TARGET_VARIABLE] = device


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    add_ignore_table(parser)
    add_script_arguments(parser)


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    """`script.py args` or `-m module args`, as for python itself."""
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")


def program_arguments(args: argparse.Namespace) -> list[str]:
    """What would follow `python` on a command line."""
    if args.module:
        return ["-m", *args.module, *args.script]
    script: list[str] = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not script:
        raise SafecastError("name a script, or a module after -m")
    if not os.path.exists(script[0]):
        raise SafecastError(f"{script[0]}: no such file")
    if script[0].lower().endswith(".ipynb"):
        raise SafecastError(
            f"{script[0]} is a notebook; make a script of it with `jupyter nbconvert --to script`"
        )
    return script


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def print_gaps(gaps: Sequence[Mapping[str, str]]) -> None:
    if gaps:
        print("Known, and without a rule:")
        print("".join(f"  {gap['symptom']} ({gap['reason']})\n" for gap in gaps), end="")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Takes SIGTERM and SIGHUP for Ctrl-C."""
    with contextlib.ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGHUP):
            undo.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
