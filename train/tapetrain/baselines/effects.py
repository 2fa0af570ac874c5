"""What the inputs that are known in advance add to a series at each step, such as a holiday or the day of the week.

A forecast takes these effects out of the window, continues what is left, and adds the effects of the horizon. So one
weight serves every step, and last week's holiday is not forecast again. An effect may grow with the window's level.
"""

from collections.abc import Sequence

import numpy as np

from tapetrain.baselines import forecasts, linear

_SWEEPS = 2


def of(known: np.ndarray, level: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Give (windows, steps, targets). `kernel` has a column for each target, and then one for each target's level."""
    fixed, growing = np.split(known @ kernel.astype(known.dtype), 2, axis=-1)
    return fixed + growing * level


def fit(past: np.ndarray, future: np.ndarray, groups: Sequence[np.ndarray], zero: np.ndarray) -> np.ndarray:
    """Fit the kernel on standardised series. Each of the `groups` of features gets a penalty of its own.

    The effects and the forecast of the rest depend on each other, so they are fitted in turn.
    """
    steps, level = past.shape[1], past.mean(axis=1, keepdims=True)
    kernel = _given(past, future, groups, forecasts.repeating(steps, future.shape[1], 1))
    rest = np.concatenate([past, future], axis=1) - of(np.concatenate(groups, axis=-1), level, kernel)
    before, after = np.split(rest, [steps], axis=1)
    return _given(past, future, groups, forecasts.fit(before, after, forecasts.find_season(before, after), zero)[0])


def _given(past: np.ndarray, future: np.ndarray, groups: Sequence[np.ndarray], forecast: np.ndarray) -> np.ndarray:
    """The best effects, if the rest is continued by the kernel `forecast`."""

    def missed(values: np.ndarray) -> np.ndarray:
        return values[:, len(forecast) :] - forecast.T.astype(values.dtype) @ values[:, : len(forecast)]

    misses, parts = missed(np.concatenate([past, future], axis=1)), list(map(missed, groups))
    levels = past.mean(axis=1)
    kernels = [_of_one_target(misses[..., target], parts, levels[:, target]) for target in range(past.shape[2])]
    return np.stack(kernels, axis=-1).reshape(len(kernels[0]), -1)


def _of_one_target(misses: np.ndarray, parts: list[np.ndarray], level: np.ndarray) -> np.ndarray:
    """Give (features, 2): the fixed effects, and those that grow with the level."""
    tables = [*parts, *(part * (level - level.mean())[:, None, None] for part in parts)]
    tables = [(table - table.mean(axis=0)).reshape(misses.size, -1) for table in tables]
    left, weights = (misses - misses.mean(axis=0)).reshape(-1, 1), np.ones(misses.size)
    kernels = [np.zeros((table.shape[1], 1)) for table in tables]
    for number, table in list(enumerate(tables)) * _SWEEPS:
        left = left + table @ kernels[number]
        kernels[number] = linear.fit(table, left, weights, "", in_order=True)[0]
        left = left - table @ kernels[number]
    fixed, growing = np.split(np.vstack(kernels), 2)
    return np.hstack([fixed - growing * level.mean(), growing])
