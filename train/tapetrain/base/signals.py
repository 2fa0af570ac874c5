"""SIGTERM, SIGHUP and Ctrl-C: they stop start-up at once, and training where it can be saved."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

T = TypeVar("T")
_PATIENCE_SECONDS = 0.5
_received: int | None = None
_received_at = 0.0
_deferring = False


class Stopped(BaseException):
    """A signal ended the job. Not an Exception, so that no library's handler swallows it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}.")
        self.signal = signal_number
        self.exit_code = 128 + signal_number


def received() -> int | None:
    return _received


def seconds_since() -> float:
    """The seconds since the signal, or 0 if there was none."""
    return 0.0 if _received is None else time.monotonic() - _received_at


def check() -> None:
    if _received is not None:
        raise Stopped(_received)


def interruptibly(work: Callable[[], T]) -> T:
    """Do work that may hang in native code, where Python handles no signal. After one, the work is left behind."""
    outcome: Future[T] = Future()
    threading.Thread(target=fulfil, args=(outcome, work), daemon=True).start()
    return result_of(outcome)


def fulfil(outcome: Future[T], work: Callable[[], T]) -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)


def result_of(outcome: Future[T]) -> T:
    """Wait for another thread's work, but not for long after a signal."""
    while not wait([outcome], _PATIENCE_SECONDS).done:
        check()
    return outcome.result()


def relay(number: int) -> None:
    """Note a signal that another host received."""
    global _received, _received_at
    if _received is None:
        _received, _received_at = number, time.monotonic()


def _handle(number: int, _frame: FrameType | None) -> None:
    if _received is None:  # A second signal must not interrupt the clean-up after the first.
        relay(number)
        if not _deferring:
            raise Stopped(number)


@contextmanager
def handled() -> Iterator[None]:
    """Turn the signals into `Stopped`. Without a handler, Linux drops them for a container's PID 1."""
    global _received
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Not under nohup, nor in a program that has a use for it.
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, _handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _received = None


@contextmanager
def deferred() -> Iterator[None]:
    """Only note a signal; the code inside asks `received` when it is ready to stop."""
    global _deferring
    previous, _deferring = _deferring, True
    try:
        yield
    finally:
        _deferring = previous
