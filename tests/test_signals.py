"""A program's signal handlers work as ever while safecast does."""

import contextlib
import faulthandler
import signal
import threading

import pytest

from safecast._signals import handlers_errors_pass, handlers_wait


def test_a_handlers_error_passes_what_catches_all_errors(timeout_signal):
    handler = signal.getsignal(signal.SIGUSR1)
    with (
        pytest.raises(TimeoutError),
        handlers_errors_pass(),
        contextlib.suppress(Exception),
        handlers_errors_pass(),
    ):
        timeout_signal()
    assert signal.getsignal(signal.SIGUSR1) is handler


def test_a_handler_waits_and_then_runs_once(timeout_signal):
    steps = []
    with pytest.raises(TimeoutError), handlers_wait():
        with handlers_wait():
            timeout_signal()
        steps.append("done")
    with handlers_wait():
        assert steps == ["done"]


def test_a_handler_may_replace_itself(timeout_signal):
    signal.signal(signal.SIGUSR1, lambda number, _: signal.signal(number, signal.SIG_IGN))
    with handlers_errors_pass():
        timeout_signal()
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN


def test_a_handler_in_c_stays_in_place(timeout_signal, tmp_path):
    with open(tmp_path / "stack", "w") as file:
        faulthandler.register(signal.SIGUSR1, file)
        with handlers_errors_pass():
            pass
        timeout_signal()
        faulthandler.unregister(signal.SIGUSR1)
    assert "test_signals.py" in (tmp_path / "stack").read_text()


def test_work_in_another_thread_holds_up_no_handler(timeout_signal):
    has_begun, may_end = threading.Event(), threading.Event()

    def work():
        with handlers_wait():
            has_begun.set()
            may_end.wait()

    threading.Thread(target=work, daemon=True).start()
    assert has_begun.wait(60)
    with pytest.raises(TimeoutError):
        timeout_signal()
    may_end.set()
