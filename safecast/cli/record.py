"""Record every call of an unmodified script or module, for `safecast compare`."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from safecast.cli import _shared
from safecast.record import launch
from safecast.record.format import DEFAULT_CAP
from safecast.record.reader import Recording

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+\.?\d*) ?([kmgt]?)i?b?", text.strip().lower())):
        raise ValueError(text)
    return int(float(found[1]) * _UNITS[found[2]])


def call_number(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def add_cap(parser: argparse.ArgumentParser) -> None:
    words = "the most bytes of values to keep, as 500M; 1G by default"
    parser.add_argument("--cap", type=size, default=DEFAULT_CAP, metavar="SIZE", help=words)
    words = "keep values only from this call on"
    parser.add_argument("--from-call", type=call_number, default=0, metavar="N", help=words)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="a new one")
    parser.add_argument("--digests-only", action="store_true", help="keep none of your tensors")
    add_cap(parser)
    _shared.add_script_arguments(parser)


def run(args: argparse.Namespace) -> int:
    arguments, output = _shared.program_arguments(args), 2 if args.json else None
    code = launch.record(
        sys.executable, arguments, args.out, args.cap, args.digests_only, args.from_call, output
    )
    threads = len(Recording(args.out).journals)
    size = sum(path.stat().st_size for path in args.out.rglob("*") if path.is_file())
    if args.json:
        _shared.print_json(
            {"folder": str(args.out), "returncode": code, "threads": threads, "bytes": size}
        )
    elif threads:
        _shared.say(f"safecast: recorded {size / 2**20:.1f} MiB in {args.out}")
    else:
        _shared.say("safecast: recorded nothing: the program made no call of JAX or PyTorch")
    return code if code >= 0 else 128 - code
