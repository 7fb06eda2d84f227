"""Find the compiler fault behind a script's crash or wrong result, and write a rule for it."""

from __future__ import annotations

import argparse
import dataclasses
import shlex
import tempfile
from pathlib import Path
from typing import Any

from safecast.cli import _shared, verify
from safecast.cli._progress import Progress
from safecast.diagnose.diagnosis import Diagnosis
from safecast.diagnose.finding import Finding
from safecast.diagnose.releases import find_uv
from safecast.diagnose.report import appraisal, explanation, prepare_folder, rule_id, write_folder
from safecast.diagnose.verify import percent
from safecast.sandbox import tail
from safecast.sandbox.session import Session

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
    parser.add_argument(
        "--releases",
        action="store_true",
        help="download other releases with uv, to find the first bad one and try the newest",
    )
    verify.configure(parser)


def run(args: argparse.Namespace) -> int:

    with tempfile.TemporaryFile() as output:
        launch = verify.launch_of(args, output.fileno())
        if args.releases:
            find_uv()  # its lack stops us now, not after the search
        prepare_folder(args.out)
        with Progress() as bar, Session(args.budget, args.hang_after, bar.step) as session:
            session.enter_context(_shared.signals_as_interrupts())
            diagnosis = Diagnosis(session, launch, args.min_coverage)
            diagnosis.run(args.releases)
            files = write_folder(diagnosis.findings, args.out, args.keep_data)
        last_words = tail(output, _OUTPUT_SHOWN)
    if diagnosis.verdict == "own bug":
        _shared.say(f"safecast: the program's output ends with:\n{last_words}")
    if args.json:
        _shared.print_json({
            "verdict": diagnosis.verdict,
            "stopped_by": session.stopped_by,
            "faults": list(map(_describe, diagnosis.findings)),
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


def _describe(finding: Finding) -> dict[str, Any]:

    return {
        **verify.describe_finding(finding),
        "known_as": finding.known_as,
        "rule": finding.draft and rule_id(finding),
        "remedy": finding.draft and finding.draft.remedy,
        "proven": finding.is_proven,
        "needs_own_data": finding.description and finding.description.is_private,
        "plain": finding.draft and finding.draft.is_plain,
        "fires_on_healthy": finding.corpus,
        "cost": finding.cost,
        "reproduces": finding.reproduces,
        "component": finding.cause and finding.cause.component,
        "workaround": finding.workaround
        and {"variables": finding.workaround.variables, "code": finding.workaround.code},
        "releases": finding.releases and dataclasses.asdict(finding.releases),
    }


def _print(diagnosis: Diagnosis, files: list[Path], keep_data: bool) -> None:

    for finding in diagnosis.findings:
        verify.print_finding(finding)
        if finding.known_as:
            print(f"  This is the known fault {finding.known_as}. {finding.advice}")
        for sentence in explanation(finding) if finding.description else ():
            print(f"  {sentence}")
        if finding.workaround:
            print(f"  workaround without safecast: {finding.workaround.workaround}")
        if finding.draft:
            proof = "proven by a rerun" if finding.is_proven else "NOT proven by a rerun"
            print(f"  remedy: {finding.draft}; {proof}")
            for sentence in appraisal(finding):
                print(f"  {sentence}")
        if finding.description and finding.description.is_private:
            print("  It fails only on the program's own numbers, which a rule's probe then holds.")
            if not keep_data:
                print("  --keep-data would write a reproducer with them.")
    for refusal in diagnosis.last_run.refusals:
        print(refusal)
    if not diagnosis.findings:
        verify.print_unjudged(diagnosis.last_run)
    print(_conclusion(diagnosis))
    for path in files:
        print(f"wrote {path}")
    if diagnosis.has_rules:
        print(f"To use the rule: SAFECAST_RULES={shlex.quote(str(files[0]))} safecast run ...")


def _conclusion(diagnosis: Diagnosis) -> str:
    ending = diagnosis.last_run.ending
    judged = f"{percent(diagnosis.last_run.coverage.share)} of the sampled work"
    if diagnosis.verdict == "own bug" and diagnosis.has_rules:
        return f"The fault is cured, but the program still {ending}, for a reason of its own."
    return {
        "healthy": f"No fault of the compiler was found in the {judged} that was judged, so no "
        "rule was written.",
        "own bug": f"The program {ending}, and no fault of the compiler was found in the {judged} "
        "that was judged. The cause seems to lie in the program itself, so no rule was written.",
        "known": "The table has this fault already, so no rule was written for it.",
        "cured": "Cured.",
        "no remedy": "No remedy works on this fault, so no rule was written for it.",
        "unfinished": f"The search is unfinished. The program {ending or 'was still running'}, "
        f"and {judged} was judged.",
    }[diagnosis.verdict]
