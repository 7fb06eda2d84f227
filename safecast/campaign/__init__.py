"""What `hunt` and `conform` share: many programs on a few jobs, a journal, and a page."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Protocol, TypeVar


class Closable(Protocol):
    def close(self) -> None: ...


Job = TypeVar("Job", bound=Closable)
Task = TypeVar("Task")
Entry = TypeVar("Entry")


def run_jobs(
    jobs: Sequence[Job],
    tasks: Iterable[Task],
    work: Callable[[Job, Task], Iterable[Entry]],
    record: Callable[[Entry], None],
) -> None:
    """Gives each task to a free job, and records all that comes of it, one entry at a time.

    However it ends, the jobs are closed. What a task gives after that is not recorded, since its
    process was killed.
    """
    lock, pending, is_stopped = threading.Lock(), iter(tasks), False

    def next_tasks() -> Iterator[Task]:
        while True:
            with lock:
                taken = [] if is_stopped else list(itertools.islice(pending, 1))
            if not taken:
                return
            yield from taken

    def serve(job: Job) -> None:
        for entry in (entry for task in next_tasks() for entry in work(job, task)):
            with lock:
                if is_stopped:
                    return
                record(entry)

    with ThreadPoolExecutor(len(jobs)) as pool:
        threads = [pool.submit(serve, job) for job in jobs]
        try:
            for thread in wait(threads, return_when=FIRST_EXCEPTION).done:
                thread.result()
        finally:
            with lock:
                is_stopped = True
            is_busy = True
            while is_busy:  # a thread may be just about to start its process
                is_busy = bool(wait(threads, timeout=0.05).not_done)
                for job in jobs:
                    job.close()
