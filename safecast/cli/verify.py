"""Run a script or module, and check what the compiler made of it against independent judges."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

from safecast._errors import SafecastError
from safecast.adapter import adapters
from safecast.cli import _shared
from safecast.cli._progress import Progress
from safecast.cli._shared import count
from safecast.diagnose.backend import backend_types
from safecast.diagnose.finding import Finding
from safecast.diagnose.launch import Launch
from safecast.diagnose.verify import Verification, percent
from safecast.guard import site_packages
from safecast.guard.activation import load_table
from safecast.guard.settings import Settings
from safecast.sandbox.session import Session

FOUND, PROGRAM_FAILED, UNFINISHED, INTERRUPTED = 1, 3, 4, 130
_NAMES_SHOWN = 3
_REMARKS = {
    "piece": "seen in a piece of the program, compiled alone; the whole has no useful bound",
    "run": "a replay in another process is right, so the ops at fault are not known",
    "tracing": "no rule reaches the tracing; leave the function uncompiled, as the self-check of "
    "safecast.install() does once it has seen the fault",
    "differentiation": "it takes tangents or a gradient's gradient, which no replay does; "
    "safecast.install() runs such a graph uncompiled",
    "derivative": "no rule reaches autograd's formulas; the self-check of safecast.install() takes "
    "the derivative another way once it has seen the fault",
}
_EFFECTS = {
    True: "its cure changed the result",
    False: "its cure changed no bit of the calls examined",
    None: "whether its cure changed the result is not known",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--budget",
        type=_shared.positive(float),
        default=900.0,
        metavar="SECONDS",
        help="stop after this long, with the best result so far (default: 900)",
    )
    parser.add_argument(
        "--hang-after",
        type=_shared.positive(float),
        default=60.0,
        metavar="SECONDS",
        help="suspect a hang if one compile or call takes this long (default: 60)",
    )
    parser.add_argument(
        "--call",
        type=_shared.positive(int),
        action="append",
        default=[],
        metavar="N",
        help="judge the Nth call of each program too, beside calls 1, 8, 64 and 512",
    )
    parser.add_argument(
        "--min-coverage",
        type=percentage,
        default=0.5,
        metavar="PERCENT",
        help="exit with 4 if less of the work than this was judged (default: 50)",
    )
    _shared.add_program_arguments(parser)


def percentage(text: str) -> float:
    if not 0 <= (number := float(text.removesuffix("%"))) <= 100:
        raise ValueError(text)
    return number / 100


def launch_of(args: argparse.Namespace, output: int | None) -> Launch:

    program = _shared.program_arguments(args)
    if not any(adapters()[name].installed_version() for name in backend_types()):
        raise SafecastError(f"this command needs {' or '.join(backend_types())}: none is installed")
    settings = Settings.from_environment(os.environ).with_arguments(ignore_table=args.ignore_table)
    load_table(settings)  # a bad rule file stops us here, not in the middle of the program
    return Launch(program, settings, args.call, output)


def run(args: argparse.Namespace) -> int:

    launch = launch_of(args, sys.stderr.fileno() if args.json else None)
    with Progress() as progress, Session(args.budget, args.hang_after, progress.step) as session:
        session.enter_context(_shared.signals_as_interrupts())
        result = Verification(session, launch)
        with session.until_stopped():
            result.run(share=0.5)
    if args.json:
        _shared.print_json({**describe(result), "stopped_by": session.stopped_by})
    else:
        _print(result, session.stopped_by, args.min_coverage)
    if result.findings or result.refusals:
        return FOUND
    if session.stopped_by == "interrupt":
        return INTERRUPTED
    if session.stopped_by or not result.ending or result.ending.returncode is None:
        return UNFINISHED
    if result.ending.returncode:
        return PROGRAM_FAILED
    return UNFINISHED if result.coverage.share < args.min_coverage else 0


def describe(result: Verification) -> dict[str, Any]:
    return {
        "returncode": result.ending and result.ending.returncode,
        "programs": result.programs,
        "calls": result.calls,
        "calls_judged": result.calls_judged,
        "coverage": result.coverage.share,
        "rules_fired": [
            {"rule": rule, "changed_result": effect}
            for rule, effect in result.cure_effects().items()
        ],
        "averted": [
            {"rule": rule, "detail": fault.failure.detail, "lines": fault.lines}
            for rule, fault in result.averted.items()
        ],
        "findings": list(map(describe_finding, result.findings)),
        "refusals": result.refusals,
        "not_judged": [
            {"reason": reason, "programs": list(programs.values())}
            for reason, programs in result.unjudged.items()
        ],
    }


def describe_finding(finding: Finding) -> dict[str, Any]:
    return {
        "kind": finding.failure.kind,
        "detail": finding.failure.detail,
        "lines": finding.lines,
        "program": finding.program,
        "call": finding.call,
        "ops": finding.ops,
        "seen_in": finding.seen_in,
        "judges": finding.opinions_in_words,
    }


def _lines_of(finding: Finding) -> list[str]:
    return [line.removeprefix(os.getcwd() + os.sep) for line in finding.lines] or ["unknown line"]


def print_finding(finding: Finding) -> None:
    first, *others = _lines_of(finding)
    when = f"call {finding.call} of" if finding.call else "compiling"
    print(f"{first}: {finding.failure.kind} in {when} {finding.program}")
    if finding.ops:
        print(f"  ops: {_some(finding.ops, 8)}")
    if others:
        print(f"  also from: {_some(others, _NAMES_SHOWN)}")
    print(f"  {finding.failure.detail}")
    for judge, opinion in finding.opinions_in_words.items():
        print(f"  {judge}: {opinion}")
    if remark := _REMARKS.get(finding.seen_in):
        print(f"  {remark}")


def print_unjudged(result: Verification) -> None:
    for reason, programs in result.unjudged.items():
        names = _some(list(dict.fromkeys(programs.values())), _NAMES_SHOWN)
        print(f"not judged, in {count(len(programs), 'program')}: {reason}\n  {names}")


def _print(result: Verification, stopped_by: str | None, min_coverage: float) -> None:
    for finding in result.findings:
        print_finding(finding)
    for refusal in result.refusals:
        print(refusal)
    for rule, effect in result.cure_effects().items():
        print(f"{rule} fired; {_EFFECTS[effect]}")
        if fault := result.averted.get(rule):
            print(f"  without it, at {_lines_of(fault)[0]}: {fault.failure.detail}")
    print_unjudged(result)
    if stopped_by:
        print(f"Stopped early ({stopped_by}).")
    if result.ending and result.ending.returncode != 0:
        print(f"The program {result.ending}.")
    share = result.coverage.share
    print(
        f"{count(len(result.findings) + len(result.refusals), 'finding')} in "
        f"{count(result.programs, 'compiled program')}; "
        f"{result.calls_judged} of {count(result.calls, 'call')} examined, "
        f"and {percent(share)} of the sampled work judged."
    )
    print(_conclusion(result, bool(stopped_by), min_coverage))


def _conclusion(result: Verification, is_stopped: bool, min_coverage: float) -> str:
    judged = f"the {percent(result.coverage.share)} of the sampled work that could be judged"
    if result.findings:
        said = "The compiler gets this program wrong"
        if any(finding.replays for finding in result.findings):
            said += ", and `safecast diagnose` looks for a cure"
    elif result.refusals:
        said = "This program meets a known compiler fault, which was not cured"
    elif is_stopped or result.returncode is None or result.coverage.share < min_coverage:
        said = f"It is too early to call this program right, with only {judged}"
    elif result.returncode:
        said = f"The program failed, but the compiler was right in {judged}"
    else:
        said = f"The compiler was right in {judged}"
    is_cured = any(effect is not False for effect in result.cure_effects().values())
    if is_cured and not (result.has_own_guard or site_packages.is_enabled()):
        said += (
            "; but it ran under safecast's cures, which your own run lacks until it calls "
            "safecast.install() or starts with `safecast run`"
        )
    return f"{said}."


def _some(items: list[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
