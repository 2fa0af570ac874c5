"""The baselines of a forecast: the last value, the last season, and a linear model of the series' own past.

`past` is (windows, steps, targets) and `future` is (windows, steps ahead, targets), with the windows in time order.
"""

from itertools import product

import numpy as np

MOST_STEPS = 1024  # Of a window's end that the baselines read.
FEWEST_WINDOWS = 16  # For fitting a kernel.
_FOLDS = 8
_PENALTIES = np.append(np.logspace(-6, 1.5, 11), np.inf)  # As shares of the features' mean square.
_FREE = 30.0  # Makes the level and the constant so large that they are hardly penalised.
_RATES = (0.15, 0.4, 0.9)  # Of exponential smoothing.
_ENOUGH_WINDOWS = 2000  # From so many, the regression finds such weights by itself.
_HEAD_START = 2.5  # In log odds.


def repeating(steps: int, ahead: int, season: int) -> np.ndarray:
    """The kernel that repeats the last `season` steps. With 1 it repeats the last value."""
    kernel = np.zeros((steps, ahead))
    kernel[steps - season + np.arange(ahead) % season, np.arange(ahead)] = 1
    return kernel


def find_season(past: np.ndarray, future: np.ndarray) -> int | None:
    """The length of the season that is best to repeat, if it stands out from the lengths beside it."""
    steps, ahead = past.shape[1], min(future.shape[1], 96)
    every = max(past.shape[0] * past.shape[2] * ahead * steps // 2**25, 1)
    past, future = past[::every], future[::every, :ahead]
    misses = (future - past[:, steps - season + np.arange(ahead) % season] for season in range(1, steps + 1))
    # Without their mean, which a trend makes grow with the season's length.
    errors = np.array([np.mean(np.square(miss - miss.mean(axis=0))) for miss in misses])
    dips = [
        season
        for season in range(2, steps + 1)
        if errors[season - 1] < 0.85 * errors[season // 2 - 1 : season - 1].max()
        and errors[season - 1] <= errors[season - 2 : season + 1].min()
    ]
    least = min((errors[season - 1] for season in dips), default=0.0)
    return next((season for season in dips if errors[season - 1] <= 1.1 * least + 1e-12), None)


def fit(past: np.ndarray, future: np.ndarray, season: int | None, zero: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the kernel and the bias for standardised series. `zero` is what each target's 0 has become.

    Each candidate is a ridge regression that corrects a naive forecast. It is scored on each stretch of the data after
    being fitted on those before. The result is their mean, weighted towards the best, since a single choice is noisy.
    """
    (windows, steps, targets), ahead = past.shape, future.shape[1]
    # A row is a window of one target, then a constant, then its zero, and then its future.
    constants = np.broadcast_to(np.stack([np.ones(targets), zero]), (windows, 2, targets))
    rows = np.concatenate([past, constants, future], axis=1).swapaxes(1, 2)
    naive = [repeating(steps, ahead, length) for length in filter(None, (1, season))]
    naive += [np.full((steps, ahead), 1 / steps), *([_mean_season(steps, ahead, season)] if season else [])]
    if windows < _ENOUGH_WINDOWS:
        naive += [_smoothed(steps, ahead, rate, season) for rate in _RATES]
    starts = [np.pad(kernel, ((0, 2), (0, 0))) for kernel in naive]
    plain = _sums_by_stretch(rows, ahead)
    ways = [(plain, basis) for basis in _bases(steps)]
    if (levels := past.mean(axis=1) - zero).min() > 0 and levels.max() > 2 * levels.min():
        # A series that grows by a factor has errors that grow with it, so each window is divided by its level.
        ways.append((_sums_by_stretch(rows / levels[..., None], ahead), _relative_basis(steps)))
    tests = [(number, rest) for number, (_, rest) in enumerate(plain) if number >= _FOLDS // 4 and rest.any()]
    errors = np.zeros((len(ways), len(starts), len(_PENALTIES)))
    for (way, (sums, basis)), (number, test) in product(enumerate(ways), tests):
        ridge = _Ridge(sum(whole for whole, _ in sums[:number]), basis)
        errors[way] += np.log(ridge.errors(starts, test)) / len(tests)
    # The fewer independent windows there are, the less a small lead counts.
    odds = (errors.min() - errors) * 1.5 * np.sqrt(windows * targets / np.sqrt(ahead))
    # A level that drifts seems to return to its mean in any short record, so that needs more evidence. The last value
    # needs less: it has nothing to fit, and on a random walk it would be outvoted by its many near-equals.
    odds[2] -= _HEAD_START * _drift(past)
    odds[0, 0, -1] += _HEAD_START
    shares = np.exp(odds - odds.max())
    kernel = np.zeros((steps + 2, ahead))
    for (sums, basis), of_way in zip(ways, shares / shares.sum(), strict=True):
        ridge = _Ridge(sum(whole for whole, _ in sums), basis)
        kernel += sum(ridge.mean_kernel(start, of_start) for start, of_start in zip(starts, of_way, strict=True))
    return kernel[:steps], kernel[steps][:, None] + kernel[steps + 1][:, None] * zero


def _drift(past: np.ndarray) -> float:
    """From 0 to 1: how far the windows' levels lie apart, beside how far a level moves in one window's time."""
    levels, lag = past.mean(axis=1), min(past.shape[1], len(past) // 2)
    return float(np.clip(1 - np.var(levels[lag:] - levels[:-lag]) / max(np.var(levels), 1e-30), 0, 1))


def _mean_season(steps: int, ahead: int, season: int) -> np.ndarray:
    same_phase = (np.arange(-steps, 0)[:, None] - np.arange(ahead)) % season == 0
    return same_phase / same_phase.sum(axis=0)


def _smoothed(steps: int, ahead: int, rate: float, season: int | None) -> np.ndarray:
    """The kernel that adds the window's mean season to its level, which is smoothed exponentially."""
    weights = (1 - rate) ** np.arange(steps)[::-1]
    weights /= weights.sum()
    if not season or steps < 2 * season:
        return np.repeat(weights[:, None], ahead, axis=1)
    in_whole_seasons = np.arange(steps)[:, None] >= steps % season
    same_phase = in_whole_seasons & ((np.arange(steps)[:, None] - np.arange(steps + ahead)) % season == 0)
    profile = same_phase / same_phase.sum(axis=0) - in_whole_seasons / in_whole_seasons.sum()
    return profile[:, steps:] + (weights - profile[:, :steps] @ weights)[:, None]


def _bases(steps: int) -> list[np.ndarray]:
    """The features to try: the window less its mean; with a constant, for a trend; and with its mean as well."""
    centred = np.pad(np.eye(steps) - 1 / steps, ((0, 2), (0, 0)))
    constant = _FREE * np.eye(steps + 2)[:, [steps]]
    level = _FREE * np.pad(np.full((steps, 1), 1 / steps), ((0, 2), (0, 0)))
    return [centred, np.hstack([centred, constant]), np.hstack([centred, constant, level])]


def _relative_basis(steps: int) -> np.ndarray:
    above_zero = _FREE * np.append(np.full(steps, 1 / steps), [0, -1])
    return np.column_stack([_bases(steps)[0], above_zero])


def _sums_by_stretch(rows: np.ndarray, ahead: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each stretch: the sums of products of its rows, and of those that share no label with the stretch before."""
    sums = []
    for stretch in np.array_split(rows, _FOLDS):
        shared = min(ahead - 1, len(stretch) // 2)
        first, rest = (part.reshape(-1, rows.shape[2]) for part in np.split(stretch, [shared]))
        products = rest.T @ rest
        sums.append((products + first.T @ first, products))
    return sums


class _Ridge:
    """Ridge regressions on `basis` at every penalty, from the sums of products of some rows."""

    def __init__(self, sums: np.ndarray | int, basis: np.ndarray) -> None:
        assert isinstance(sums, np.ndarray)
        self._known, steps = len(basis), len(basis) - 2
        self._sums, squares = sums, basis.T @ sums[: self._known, : self._known] @ basis
        values, vectors = np.linalg.eigh(squares)
        self._directions = basis @ vectors
        scale = max(np.trace(squares[:steps, :steps]) / steps, 1e-12 * values[-1], 1e-30)
        self._shrunk = 1 / (np.maximum(values, 0) + scale * _PENALTIES[:, None])

    def errors(self, starts: list[np.ndarray], test: np.ndarray) -> np.ndarray:
        """The squared error on the rows of `test`, for each naive forecast and each penalty."""
        known, errors = self._known, []
        squares, products = test[:known, :known], test[:known, known:]
        rotated = self._directions.T @ squares @ self._directions
        for start in starts:
            fitted, missed = self._misses(start, self._sums), self._misses(start, test)
            naive = np.trace(test[known:, known:]) + np.sum(start * (squares @ start - 2 * products))
            overshoot = np.sum(self._shrunk @ (rotated * (fitted @ fitted.T)) * self._shrunk, axis=1)
            errors.append(naive + overshoot - 2 * self._shrunk @ np.sum(fitted * missed, axis=1))
        return np.maximum(errors, 1e-12 * np.trace(test))

    def mean_kernel(self, start: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """The kernels of all penalties, added up by their `shares`."""
        return shares.sum() * start + self._directions * (shares @ self._shrunk) @ self._misses(start, self._sums)

    def _misses(self, start: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """The products of each direction with what the naive forecast misses."""
        known = self._known
        return self._directions.T @ (sums[:known, known:] - sums[:known, :known] @ start)
