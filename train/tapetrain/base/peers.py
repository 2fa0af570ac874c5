"""What reading the data needs of the other hosts. Every host must make the same calls, in the same order."""

from typing import Any, Protocol

import numpy as np


class Peers(Protocol):
    @property
    def index(self) -> int: ...

    @property
    def count(self) -> int: ...

    def gather(self, value: Any) -> list[Any]:
        """Give every host's JSON value, in the hosts' order."""

    def gather_arrays(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Give all hosts' arrays. Their names must differ."""


class Alone:
    index, count = 0, 1

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def gather_arrays(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return arrays


ALONE = Alone()
