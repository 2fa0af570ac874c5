"""Processes that augment small examples, on which threads would only queue for Python's lock.

A worker must give what the job's own process would. So the function is sent anew with each pack, together with the
current values of all that it refers to, and a worker gives nothing if the function changes any of those.
"""

import io
import pickle
import subprocess
import sys
import sysconfig
import threading
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from tapetrain.data.streaming.augment_calls import Augment, Calls

MOST_FUNCTION_BYTES = 2**22
_FRAMEWORKS = ("jax", "keras", "tensorflow", "torch")  # In each worker, one would take a gigabyte and claim the GPU.
_PACKAGE = Path(__file__).parents[2]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PROGRAM = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; serve(int(sys.argv[2]))"
_pickling = threading.Lock()  # cloudpickle has one list of the modules to send whole.


class Workers:
    """Each thread that asks gets a worker to itself. They end with this object."""

    def __init__(self) -> None:
        self._idle: list[_Worker] = []

    def results(self, function: Augment, calls: Calls) -> list[np.ndarray] | None:
        """What the calls would make of their targets, or None if a worker cannot tell, for any reason."""
        if (sent := snapshot(function)) is None:
            return None
        try:
            worker = self._idle_or_new()
            worker.connection.send((sent, calls))
            targets: list[np.ndarray] | None = worker.connection.recv()
        except (OSError, EOFError):
            return None
        self._idle.append(worker)
        return targets

    def _idle_or_new(self) -> "_Worker":
        try:
            return self._idle.pop()
        except IndexError:  # Several threads may ask at once, so looking first would not do.
            return _Worker()


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-u", "-c", _PROGRAM, str(_PACKAGE.parent), str(theirs.fileno())]
            # In a session of its own, it gets no Ctrl-C, and can finish the pack that the last step needs.
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        weakref.finalize(self, _end, process)


def _end(process: subprocess.Popen) -> None:
    process.kill()
    process.wait()


def serve(descriptor: int) -> None:
    """A worker's program. It ends when the job does."""
    sys.modules.update(dict.fromkeys(_FRAMEWORKS))  # type: ignore[arg-type]  # Importing one then fails.
    own_modules = set(sys.modules)
    with Connection(descriptor) as job, suppress(OSError, EOFError):
        while True:
            targets = _augmented(*job.recv())
            # A module of the user's that was imported here lacks what the job has changed in it.
            is_stale = any(_is_the_users(sys.modules[name]) for name in sys.modules.keys() - own_modules)
            job.send(None if is_stale else targets)


def _augmented(sent: bytes, calls: Calls) -> list[np.ndarray] | None:
    try:
        function = pickle.loads(sent)
        before = snapshot(function)
        calls.run(function, str)
    except Exception:  # The job runs the calls again, and reports a mistake with its place.
        return None
    return calls.targets if before and snapshot(function) == before else None


def snapshot(function: Augment) -> bytes | None:
    """Pickle a function with all that it refers to, but for installed libraries. None if that cannot be sent."""
    with _pickling:
        pickler = _Pickler(file := _BoundedFile())
        try:
            pickler.dump(function)
        except Exception:  # An object's own methods may raise anything.
            return None
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.registered: list[ModuleType] = []

    def reducer_override(self, value: Any) -> Any:
        owner = value if isinstance(value, FunctionType | type) else type(value)
        name = value.__name__ if isinstance(value, ModuleType) else owner.__module__ or ""
        bases = (base.__module__ for base in type(value).__mro__)
        if any(it.partition(".")[0] in _FRAMEWORKS for it in (name, *bases)):
            raise pickle.PicklingError(name)
        module = sys.modules.get(name)
        if module and _is_the_users(module) and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.registered.append(module)
        return super().reducer_override(value)


def _is_the_users(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None) or ""
    return bool(file) and "-packages" not in file and not file.startswith(_STANDARD_LIBRARY)


class _BoundedFile(io.BytesIO):
    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > MOST_FUNCTION_BYTES:
            raise pickle.PicklingError("too large")
        return super().write(content)
