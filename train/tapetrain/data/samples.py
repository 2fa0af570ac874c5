"""The rows of the examples that a job looks at while it is set up. Sharded hosts have exchanged just these."""

import numpy as np

from tapetrain.data.examples import Examples
from tapetrain.data.order import Order

MOST_FIRST, _MOST_AT_RANDOM = 8, 1024
_MOST_BYTES, _FEWEST = 2**26, 8


def first(examples: Examples, count: int = MOST_FIRST) -> np.ndarray:
    return examples.rows(np.arange(min(count, len(examples))))


def at_random(examples: Examples, most: int = _MOST_AT_RANDOM) -> np.ndarray:
    """Always the same ones: those that `Order(len(examples), "rows")` begins with."""
    count = min(len(examples), most, _MOST_AT_RANDOM, max(_MOST_BYTES // examples.example_bytes, _FEWEST))
    return np.sort(examples.rows(Order(len(examples), "rows").examples(0, np.arange(count))))
