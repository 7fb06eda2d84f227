"""What one `verify` or `diagnose` command holds, and must let go of however it ends."""

from __future__ import annotations

import contextlib
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from safecast.conformance.workers import CallFailed
from safecast.diagnose.bench import Budget, Inconclusive, Lab, OutOfTime
from safecast.diagnose.journal import Journal
from safecast.diagnose.launch import Launch, run_recorded
from safecast.diagnose.verification import Verification, Verifier


@dataclass
class Session:
    lab: Lab
    scratch: Path
    progress: Callable[[str], None]
    latest: Verification = field(default_factory=Verification)
    stopped_by: str | None = None

    def verify(self, launch: Launch, share: float, first_only: bool = False) -> Verification:
        """Runs the program for at most `share` of the time that is left, and judges what it did."""
        journal = Journal(Path(tempfile.mkdtemp(dir=self.scratch)))
        verifier = Verifier(self.lab, launch.settings, journal, self.progress)
        self.latest = verifier.result
        ending = run_recorded(launch, journal, self.lab.budget.left() * share)
        self.progress(f"the program {ending}")
        verifier.judge_all(ending, first_only)
        shutil.rmtree(journal.folder)
        return verifier.result

    @contextlib.contextmanager
    def until_stopped(self) -> Iterator[None]:
        """Ends the block quietly at Ctrl-C, when time is up, or if a step is impossible."""
        try:
            yield
        except KeyboardInterrupt:
            self.stopped_by = "interrupt"
        except OutOfTime:
            self.stopped_by = "budget"
        except (CallFailed, Inconclusive) as failure:
            self.stopped_by = str(failure)


@contextlib.contextmanager
def open_session(
    seconds: float, hang_after: float, progress: Callable[[str], None]
) -> Iterator[Session]:
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="safecast-"))
        lab = stack.enter_context(contextlib.closing(Lab(Budget(seconds), hang_after)))
        yield Session(lab, Path(scratch), progress)
