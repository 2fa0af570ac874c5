"""Get a user's model: from a function, a Python file or a .keras file."""

import inspect
import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tapetrain.base.errors import InputError, blaming, first_line
from tapetrain.base.runtime import keras
from tapetrain.base.user_code import UsersCode
from tapetrain.program.spec import Spec


def load(path: Path, needs_compile: bool) -> keras.Model:
    """Load a .keras file. Its compiled loss and metrics may fail to load, unless the job needs them."""
    try:
        return keras.saving.load_model(path)
    except Exception as error:
        chain = "".join(traceback.format_exception(error))
        missing = re.findall(r"Could not locate (?:function|class) '([^']*)'", chain)
        cause = f"it needs the code of {missing[0]!r}" if missing else first_line(error)
    with blaming(f"{path} does not load: {cause} (a model with custom layers needs a FILE.py:FUNCTION that loads it)"):
        model = keras.saving.load_model(path, compile=False)
    if needs_compile:
        raise InputError(
            f"{path} is compiled with something that does not load: {cause}. Set loss and metrics to train it without "
            "its compile settings, or load it in a FILE.py:FUNCTION."
        )
    return model


def callbacks(setting: str | None, code: UsersCode) -> list[Any]:
    """Get the callbacks from a list, from a function that returns one, or from the setting's FILE.py:FUNCTION."""
    given = code.function(setting) if setting else code.callbacks
    if callable(given):
        with blaming(f"{getattr(given, '__name__', 'The function for the callbacks')} failed"):
            given = given()
    return [] if given is None else keras.tree.flatten(given)


def call(function: Callable[..., keras.Model], spec: Spec) -> keras.Model:
    name = getattr(function, "__name__", "The model's function")
    with blaming(f"{name} failed"):
        parameters = list(inspect.signature(function).parameters.values())
        takes_spec = any(
            p.name == "spec" or (p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD) for p in parameters[:1]
        )
        model = function(spec) if takes_spec else function()
    if not isinstance(model, keras.Model):
        raise InputError(f"{name} must return a keras.Model, but it returned {type(model).__name__}.")
    return model
