"""Where a job's data comes from."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tapetrain.base.errors import InputError, blaming
from tapetrain.base.user_code import UsersCode


@dataclass(frozen=True, eq=False)
class GivenArrays:
    """A dict of arrays that Python gave in place of an archive."""

    by_key: Mapping[str, Any]
    origin: str  # Such as "given as train".

    def __str__(self) -> str:
        return f"the dict {self.origin}"


@dataclass(frozen=True, eq=False)
class GivenTable:
    """A DataFrame or an Arrow table that Python gave."""

    frame: Any
    origin: str

    def __str__(self) -> str:
        return f"the table {self.origin}"


@dataclass(frozen=True)
class DataFunction:
    """FILE.py:FUNCTION, which returns a dict of arrays or a table."""

    setting: str

    def __str__(self) -> str:
        return self.setting

    def call(self, code: UsersCode) -> GivenArrays | GivenTable:
        function = code.function(self.setting)
        with blaming(f"{self} failed"):
            returned = function()
        if given := _given(returned, f"from {self}"):
            return given
        raise InputError(f'{self} returned a {type(returned).__name__}. Return a dict such as {{"X": x, "y": y}}.')


Channel = Path | str | GivenArrays | GivenTable | DataFunction  # Text is an S3 URI, which a Path would mangle.


@dataclass(frozen=True)
class Channels:
    train: Channel | None
    validation: Channel | None = None
    test: Channel | None = None
    code: Path | None = None
    slow: bool = False  # Whether the folders are mounts that fetch on demand, where random reads are slow.
    on_network: bool = False  # Whether the training data is on EFS or FSx, where only large reads are fast.

    def given(self) -> dict[str, Channel]:
        paths = {"train": self.train, "validation": self.validation, "test": self.test}
        return {split: path for split, path in paths.items() if path is not None}

    def called(self, code: UsersCode) -> "Channels":
        """Put in place of each function what it returns."""
        functions = dict.fromkeys(channel for channel in self.given().values() if isinstance(channel, DataFunction))
        data: dict[Channel, Any] = {function: function.call(code) for function in functions}
        return replace(self, **{split: data.get(channel, channel) for split, channel in self.given().items()})

    @property
    def on_demand(self) -> bool:
        """Whether the training data is fetched as it is read."""
        return self.slow or isinstance(self.train, str)

    @property
    def prefers_large_reads(self) -> bool:
        return self.on_demand or self.on_network


def _given(value: Any, origin: str) -> GivenArrays | GivenTable | None:
    if isinstance(value, Mapping):
        return GivenArrays(value, origin)
    if hasattr(value, "columns") and (hasattr(value, "iloc") or hasattr(value, "__arrow_c_stream__")):
        return GivenTable(value, origin)
    return None


def is_function(channel: str) -> bool:
    return bool(re.fullmatch(r".+\.py:\w+", channel)) and not channel.startswith("s3://")


def as_channel(value: Any, argument: str = "the data") -> Channel:
    if given := _given(value, f"given as {argument}"):
        return given
    if not isinstance(value, str | os.PathLike):
        raise InputError(
            f"{argument} is a {type(value).__name__}. Pass the path of a file or of a folder, an s3:// URI, "
            'a DataFrame, or a dict of arrays such as {"X": x, "y": y}.'
        )
    if is_function(str(value)):
        return DataFunction(str(value))
    return value if isinstance(value, str) and value.startswith("s3://") else Path(value)


def local_path(given: str | os.PathLike) -> Path:
    """Refuse an S3 URI where a local path is needed. A Path would take s3://bucket for the folder s3:/bucket."""
    if isinstance(given, str) and given.startswith("s3://"):
        raise InputError(
            f"{given} is in S3, but a local path is needed here. `tapetrain download` fetches a job's model, "
            "and `aws s3 cp` copies files either way."
        )
    return Path(given)
