"""What the inputs that are known in advance add to a series at each step, such as a holiday or the day of the week.

A forecast takes these effects out of the window, continues what is left, and adds the effects of the horizon. So one
weight serves every step, and last week's holiday is not forecast again. An effect may grow with the window's level.
"""

from collections.abc import Sequence

import numpy as np

from tapetrain.baselines import forecasts

_SWEEPS, _FOLDS = 2, 8
_MOST_STEPS = 96  # Of the forecast that serves only to fit the effects.
_PENALTIES = np.logspace(-6, 1, 8)  # As shares of the features' mean square.
_EVIDENCE = 3.0  # In standard errors.
_JUMP = 0.5  # In standard deviations of the target.


def of(known: np.ndarray, level: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Give (windows, steps, targets). `kernel` has a column for each target, and then one for each target's level."""
    fixed, growing = np.split(known @ kernel.astype(known.dtype), 2, axis=-1)
    return fixed + growing * level


def fit(
    past: np.ndarray, future: np.ndarray, groups: Sequence[np.ndarray], is_named: bool, zero: np.ndarray
) -> np.ndarray:
    """Fit the kernel on standardised series. Each of the `groups` of features gets a penalty of its own.

    The effects and the forecast of the rest depend on each other, so they are fitted in turn. With `is_named`,
    the first group is of the user's own columns, which are not doubted as the calendar is.
    """
    steps, level = past.shape[1], past.mean(axis=1, keepdims=True)
    kernel = _given(past, future, groups, is_named, forecasts.repeating(steps, future.shape[1], 1))
    rest = np.concatenate([past, future], axis=1) - of(np.concatenate(groups, axis=-1), level, kernel)
    before, after = np.split(rest[:, max(steps - _MOST_STEPS, 0) :], [-future.shape[1]], axis=1)
    forecast = forecasts.fit(before, after, forecasts.find_season(before, after), zero)[0]
    return _given(past, future, groups, is_named, np.pad(forecast, [(steps - len(forecast), 0), (0, 0)]))


def _given(
    past: np.ndarray, future: np.ndarray, groups: Sequence[np.ndarray], is_named: bool, forecast: np.ndarray
) -> np.ndarray:
    """The best effects, if the rest is continued by the kernel `forecast`."""

    def missed(values: np.ndarray) -> np.ndarray:
        return values[:, len(forecast) :] - forecast.T.astype(values.dtype) @ values[:, : len(forecast)]

    misses, parts = missed(np.concatenate([past, future], axis=1)), list(map(missed, groups))
    levels = past.mean(axis=1)
    kernels = [
        _of_one_target(misses[..., target], parts, levels[:, target], is_named) for target in range(past.shape[2])
    ]
    return np.stack(kernels, axis=-1).reshape(len(kernels[0]), -1)


def _of_one_target(misses: np.ndarray, parts: list[np.ndarray], level: np.ndarray, is_named: bool) -> np.ndarray:
    """Give (features, 2): the fixed effects, and those that grow with the level."""
    order = _side_by_side(level)
    misses, parts, level = misses[order], [part[order] for part in parts], level[order]
    tables = [*parts, *(part * (level - level.mean())[:, None, None] for part in parts)]
    tables = [(table - table.mean(axis=0, dtype=np.float64)).reshape(misses.size, -1) for table in tables]
    left = (misses - misses.mean(axis=0)).ravel()
    kernels = [np.zeros(table.shape[1]) for table in tables]
    for number, table in list(enumerate(tables)) * _SWEEPS:
        left = left + table @ kernels[number]
        kernels[number] = _ridge(table, left, 0 if is_named and not number else _EVIDENCE)
        left = left - table @ kernels[number]
    fixed, growing = np.split(np.concatenate(kernels), 2)
    return np.column_stack([fixed - growing * level.mean(), growing])


def _side_by_side(level: np.ndarray) -> np.ndarray:
    """Order the windows so that each fold has a stretch of every series. A jump in the level begins a new series.

    A fold that held all of the largest series would be the only evidence that an effect grows with the level.
    """
    series = np.split(level, np.flatnonzero(np.abs(np.diff(level)) > _JUMP) + 1)
    return np.argsort(np.concatenate([(np.arange(len(it)) + 0.5) / len(it) for it in series]), kind="stable")


def _ridge(x: np.ndarray, y: np.ndarray, evidence: float) -> np.ndarray:
    """The weights at the best penalty, or zeros unless they clearly help on stretches that are left out in turn.

    Without that test, a level that wanders would be taken for a yearly cycle.
    """
    stretches = zip(np.array_split(x, _FOLDS), np.array_split(y, _FOLDS), strict=True)
    squares, products = map(np.array, zip(*((own.T @ own, own.T @ wanted) for own, wanted in stretches), strict=True))
    penalties = _PENALTIES[:, None, None] * np.eye(x.shape[1]) * max(np.trace(squares.sum(axis=0)) / x.shape[1], 1e-6)
    others = (squares.sum(axis=0) - squares)[:, None] + penalties, (products.sum(axis=0) - products)[:, None, :, None]
    weights = np.linalg.solve(*others)[..., 0]
    gains = np.sum(weights * (2 * products[:, None] - weights @ squares), axis=-1)  # (stretches, penalties)
    best = gains.sum(axis=0).argmax()
    if gains[:, best].mean() <= evidence * gains[:, best].std(ddof=1) / np.sqrt(_FOLDS):
        return np.zeros(x.shape[1])
    return np.linalg.solve(squares.sum(axis=0) + penalties[best], products.sum(axis=0))
