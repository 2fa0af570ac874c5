"""Processes that augment small examples, on which threads would only queue for Python's lock.

A worker must give what the job's own process would. So the function is sent anew with each pack, together with the
current values of all that it refers to, and a worker gives nothing if the function changes any of those.
"""

import os
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import CancelledError
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import cloudpickle
import numpy as np

from tapetrain.data.streaming.augment_calls import Augment, Calls
from tapetrain.data.streaming.augment_snapshot import snapshot

_PROGRAM = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; serve(int(sys.argv[2]))"
_ABOVE_THE_PACKAGE = Path(__file__).parents[3]


class Workers:
    """Each thread that asks gets a worker to itself."""

    def __init__(self) -> None:
        self._all: list[_Worker] = []
        self._idle: list[_Worker] = []
        self._ended = False
        self._lock = threading.Lock()

    def results(self, function: Augment, calls: Calls) -> list[np.ndarray] | None:
        """What the calls would make of their targets, or None if a worker cannot tell, for any reason."""
        if (sent := snapshot(function)) is None or (worker := self._idle_or_new()) is None:
            return None
        targets = worker.answer(sent, calls)
        with self._lock:
            if worker not in self._all:
                raise CancelledError
            self._idle.append(worker)
        return targets

    def end(self) -> None:
        """End all workers. Their packs are cancelled, and so are those still to come, until `begin` is called."""
        with self._lock:
            running, self._all, self._idle, self._ended = self._all, [], [], True
        for worker in running:
            worker.end()

    def begin(self) -> None:
        self._ended = False

    def _idle_or_new(self) -> "_Worker | None":
        with self._lock:
            if self._ended:
                raise CancelledError
            if self._idle:
                return self._idle.pop()
            try:
                worker = _Worker()
            except OSError:  # The system allows no more processes or files.
                return None
            self._all.append(worker)
            return worker


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-c", _PROGRAM, str(_ABOVE_THE_PACKAGE), str(theirs.fileno())]
            # In a session of its own, it gets no Ctrl-C, and can finish the pack that the last step needs.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self.end = weakref.finalize(self, _end, process)

    def answer(self, sent: bytes, calls: Calls) -> list[np.ndarray] | None:
        try:
            self._connection.send((sent, calls))
            return self._connection.recv()
        except (OSError, EOFError):
            return None


def _end(process: subprocess.Popen) -> None:
    with process:
        process.kill()


def serve(descriptor: int) -> None:
    """A worker's program."""

    def end_with_the_job() -> None:
        os.read(0, 1)  # Nothing is written there, so this returns when the job is gone.
        os._exit(0)

    threading.Thread(target=end_with_the_job, daemon=True).start()
    with Connection(descriptor) as job, suppress(OSError, EOFError):
        while True:
            job.send(_augmented(*job.recv()))


def _augmented(sent: bytes, calls: Calls) -> list[np.ndarray] | None:
    try:
        function = pickle.loads(sent)
        before = cloudpickle.dumps(function)
        calls.run(function, str)
        return calls.targets if cloudpickle.dumps(function) == before else None
    except Exception:  # The job runs the calls again, and reports a mistake with its place.
        return None
