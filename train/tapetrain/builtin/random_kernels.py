"""Features of a series from fixed convolutions, after MiniRocket. With few examples they rival a trained network.

See Dempster, Schmidt and Webb, "MiniRocket", KDD 2021. A feature is the share of steps at which a filter is positive.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from tapetrain.builtin.family import layers, ops

NAME = "random_kernels"  # How the names of these layers begin.
_SIZE, _MOST_DILATIONS, _FEATURES, _MOST_FILTERS = 9, 8, 4032, 1008
_STEEPNESS = 500.0  # A filter's answer is a steep ramp. With a jump, rounding could change a prediction.
_GOLDEN = 0.6180339887  # Its multiples spread evenly between whole numbers.


def fired(x: Any, length: int, name: str) -> list[Any]:
    """For each dilation, 6 where a filter is positive and else 0. `x` has the values' channels, then their changes'."""
    widest = max((length - 1) // (_SIZE - 1), 1)
    dilations = np.unique(np.rint(np.geomspace(1, widest, _MOST_DILATIONS))).astype(int).tolist()
    filters = min(_FEATURES // len(dilations), _MOST_FILTERS)
    fixed = {"padding": "same", "kernel_initializer": "zeros", "trainable": False, "dtype": "float32"}
    outputs = [
        layers.Conv1D(filters, _SIZE, dilation_rate=rate, name=f"{NAME}_{name}_{rate}", **fixed)(x)
        for rate in dilations
    ]
    return [ops.relu6(values) for values in outputs]


def kernel(shape: Sequence[int], random: np.random.Generator) -> np.ndarray:
    """Each filter has three taps of 2 among six of -1, on a few channels of either the values or their changes."""
    _, channels, filters = shape
    patterns = np.array([np.isin(range(_SIZE), high) * 3.0 - 1 for high in combinations(range(_SIZE), 3)])
    half, chosen = channels // 2, np.zeros((channels, filters))
    for number in range(filters):
        count = int(2 ** random.uniform(0, np.log2(min(half, _SIZE) + 1)))
        chosen[random.choice(half, count, replace=False) + half * (number // len(patterns) % 2), number] = 1
    return np.resize(patterns, (filters, _SIZE)).T[:, None] * chosen * _STEEPNESS


def bias(outputs: Sequence[np.ndarray], random: np.random.Generator) -> np.ndarray:
    """Each filter's threshold is a quantile of what it gives for one example. `outputs` are (steps, filters)."""
    filters, ordered = outputs[0].shape[-1], [np.sort(values, axis=0) for values in outputs]
    examples, shares = random.integers(len(outputs), size=(filters,)), np.arange(1, filters + 1) * _GOLDEN % 1
    columns = [ordered[example][:, number] for number, example in enumerate(examples)]
    thresholds = np.array([column[int(share * len(column))] for column, share in zip(columns, shares, strict=True)])
    return -thresholds - 1e-3 * _STEEPNESS  # A little aside, so that values which equal it give exactly 0.
