"""Pickle an `augment` function for another process, but only if it will do the same there as here.

The user's own code goes whole, with the current values of its variables. A library is imported anew there, so only
those are allowed whose results depend on no state. Whatever else the function reaches keeps it in the job's process.
"""

import dis
import inspect
import io
import pickle
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from tapetrain.data.streaming.augment_calls import Augment

_MOST_BYTES = 2**22
_FOR_ARRAYS = {"cv2", "numpy", "PIL", "scipy", "skimage"}
_OF_PYTHON = {"bisect", "collections", "copy", "dataclasses", "enum", "functools", "itertools", "math", "operator"}
# What the pickles of functions, classes and modules are made of.
_IN_PICKLES = {"abc", "builtins", "cloudpickle", "copyreg", "future__", "reprlib", "thread", "types", "typing"}
_STATELESS = _FOR_ARRAYS | _OF_PYTHON | _IN_PICKLES | {"frozen_importlib", "frozen_importlib_external"}
_REACHING_OUTSIDE = {"__import__", "eval", "exec", "globals", "hash", "id", "input", "open", "print"}
_OF_DATACLASSES = {"__hash__", "__repr__"}  # The generated methods that call `hash` and `id`.
_pickling = threading.Lock()  # cloudpickle has one list of the modules to send whole.


def snapshot(function: Augment) -> bytes | None:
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
        name = _module_of(value)
        is_the_users = _is_the_users(name)
        if not is_the_users and not _is_stateless(name):
            raise pickle.PicklingError(name)
        is_checked = is_the_users and isinstance(value, FunctionType) and value.__name__ not in _OF_DATACLASSES
        if is_checked and any(_ways_out(value.__code__)):
            raise pickle.PicklingError(value.__name__)
        if is_the_users and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self.registered.append(sys.modules[name])
        return super().reducer_override(value)


def _module_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    own = getattr(value, "__module__", None) if inspect.isroutine(value) or inspect.isclass(value) else None
    return own or type(value).__module__


def _is_the_users(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_installed = "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    return name == "__main__" or (file.endswith(".py") and not is_installed)


def _is_stateless(name: str) -> bool:
    return name.partition(".")[0].lstrip("_") in _STATELESS and not _is_the_users(name)


def _ways_out(code: CodeType) -> Iterator[str]:
    """What the code imports or calls that a pickle does not show."""
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME" and not _is_stateless(step.argval):
            yield step.argval or "."
        elif step.opname == "LOAD_GLOBAL" and step.argval in _REACHING_OUTSIDE:
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _ways_out(step.argval)


class _BoundedFile(io.BytesIO):
    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > _MOST_BYTES:
            raise pickle.PicklingError("too large")
        return super().write(content)
