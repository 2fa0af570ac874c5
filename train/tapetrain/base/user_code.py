"""The user's own code: objects that `fit` was given, and functions that a setting names as FILE.py:FUNCTION."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

from tapetrain.base.console import some
from tapetrain.base.errors import InputError, blaming

_run_by_jobs: WeakSet[ModuleType] = WeakSet()  # A later job in this process runs their files again.


@dataclass(frozen=True)
class UsersCode:
    model: Any = None  # A Keras model, or a function that builds one.
    callbacks: Any = None
    augment: Any = None
    folder: Path | None = None  # Where a setting's FILE.py may be.
    _modules: dict[Path, ModuleType] = field(default_factory=dict, repr=False, compare=False)

    def function(self, setting: str) -> Callable[..., Any]:
        """Load FILE.py:FUNCTION. A job runs each file once, so that its functions share its variables."""
        file, _, name = setting.rpartition(":")
        path = _file(file, self.folder)
        if path.resolve() not in self._modules:
            self._modules[path.resolve()] = _imported(path)
        module = self._modules[path.resolve()]
        if not callable(function := getattr(module, name, None)):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
            raise InputError(f"{path} has no function {name!r}. It defines {some(own) or 'none'}.")
        return function


def _imported(path: Path) -> ModuleType:
    """Run a file under its own name where that is free, so that a neighbour that imports it gets the same module."""
    sys.path.insert(0, str(path.parent.resolve()))  # So that it can import its neighbours, as a script can.
    taken = sys.modules.get(path.stem)
    taken = None if taken in _run_by_jobs else taken
    if taken and Path(getattr(taken, "__file__", None) or "").resolve() == path.resolve():
        return taken
    name = path.stem if taken is None and path.stem.isidentifier() else f"tapetrain_user_{len(_run_by_jobs)}"
    module_spec = importlib.util.spec_from_file_location(name, path)
    assert module_spec and module_spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    _run_by_jobs.add(module)
    with blaming(f"{path} failed on import"):
        # Not exec_module, which would write __pycache__ into a channel.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _file(name: str, code: Path | None) -> Path:
    places = [*([code / name] if code else []), Path(name)]
    for path in places:
        if path.is_file():
            return path
    raise InputError(f"The file is not at {' or '.join(map(str, places))}. In a container, use a code channel.")
