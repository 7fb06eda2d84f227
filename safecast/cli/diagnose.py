"""Find the compiler fault behind a JAX script's crash or wrong result, and write a rule for it."""

from __future__ import annotations

import argparse
import shlex
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safecast.cli import _shared, verify

if TYPE_CHECKING:
    from safecast.diagnose.diagnosis import Diagnosis, Investigation

_EXIT_CODES = {
    "no remedy": verify.FOUND,
    "own bug": verify.PROGRAM_FAILED,
    "unfinished": verify.UNFINISHED,
}
_OUTPUT_SHOWN = 1500


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder for rule, reproducer and report",
    )
    parser.add_argument(
        "--keep-data",
        action="store_true",
        help="let the reproducer and report hold the program's own numbers, if no others fail",
    )
    verify.configure(parser)


def run(args: argparse.Namespace) -> int:
    from safecast.diagnose.diagnosis import Doctor, prepare_folder, write_folder
    from safecast.diagnose.session import open_session

    with tempfile.TemporaryFile() as output:
        launch = verify.launch_of(args, output.fileno())
        prepare_folder(args.out)
        with open_session(args.budget, args.hang_after, verify.progress_printer()) as session:
            doctor = Doctor(session, launch)
            doctor.diagnose()
            files = write_folder(doctor.diagnosis, args.out, args.keep_data)
        output.seek(max(0, output.seek(0, 2) - _OUTPUT_SHOWN))
        last_words = output.read().decode(errors="replace")
    diagnosis = doctor.diagnosis
    if diagnosis.verdict == "own bug":
        _shared.progress(f"safecast: the program's output ends with:\n{last_words}")
    if args.json:
        _shared.print_json({
            "verdict": diagnosis.verdict,
            "stopped_by": session.stopped_by,
            "faults": list(map(_describe, diagnosis.faults)),
            "files": list(map(str, files)),
            "last_run": verify.describe(diagnosis.last_run),
        })  # fmt: skip
    else:
        if session.stopped_by:
            print(f"Stopped early ({session.stopped_by}).")
        _print(diagnosis, files, args.keep_data)
    if session.stopped_by == "interrupt":
        return verify.INTERRUPTED
    return _EXIT_CODES.get(diagnosis.verdict, 0)


def _describe(fault: Investigation) -> dict[str, Any]:
    draft = fault.draft
    return {
        **verify.describe_finding(fault.finding),
        "known_as": fault.known_as,
        "rule": draft and draft.exhibit.rule_id,
        "remedy": draft and draft.cure.remedy,
        "proven": fault.is_proven,
        "needs_own_data": fault.exhibit and fault.exhibit.is_private,
    }


def _print(diagnosis: Diagnosis, files: list[Path], keep_data: bool) -> None:
    for fault in diagnosis.faults:
        verify.print_finding(fault.finding)
        if fault.known_as:
            print(f"  This is the known fault {fault.known_as}. {fault.advice}")
        if fault.draft:
            proof = "proven by a rerun" if fault.is_proven else "NOT proven by a rerun"
            print(f"  remedy: {fault.draft.cure}; {proof}")
        if fault.exhibit and fault.exhibit.is_private:
            print("  It fails only on the program's own numbers, which a rule's probe then holds.")
            if not keep_data:
                print("  --keep-data would write a reproducer with them.")
    for refusal in diagnosis.last_run.refusals:
        print(refusal)
    if not diagnosis.faults:
        verify.print_unjudged(diagnosis.last_run)
    print(_conclusion(diagnosis))
    for path in files:
        print(f"wrote {path}")
    if diagnosis.drafts:
        print(f"To use the rule: SAFECAST_RULES={shlex.quote(str(files[0]))} safecast run ...")


def _conclusion(diagnosis: Diagnosis) -> str:
    ending = diagnosis.last_run.ending
    if diagnosis.verdict == "own bug" and diagnosis.drafts:
        return f"The fault is cured, but the program still {ending}, for a reason of its own."
    return {
        "healthy": "No fault of the compiler was found, so no rule was written.",
        "own bug": f"The program {ending}, and no fault of the compiler was found. The cause seems "
        "to lie in the program itself, so no rule was written.",
        "known": "The table has this fault already, so no rule was written for it.",
        "cured": "Cured.",
        "no remedy": "No remedy works on this fault, so no rule was written for it.",
        "unfinished": f"The search is unfinished. The program {ending or 'was still running'}.",
    }[diagnosis.verdict]
