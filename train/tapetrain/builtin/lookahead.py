"""Find out whether a label at each step could be read off the later steps of an input."""

import numpy as np

from tapetrain.base.heads import Label

_REACH, _MOST_CHANNELS = 4, 16  # For the linear trial: steps to each side.


def is_revealed(inputs: list[np.ndarray], labels: list[np.ndarray], ignored: Label | None) -> bool:
    if labels[0].dtype.kind in "SU":
        classes = np.unique(np.concatenate([row.ravel() for row in labels]))
        labels, ignored = [np.searchsorted(classes, row) for row in labels], None
    pairs = []
    for given, x, y in zip(inputs, _per_step(inputs), _per_step(labels), strict=True):
        # Zeros at either end may be padding, which holds no label's value.
        real = np.flatnonzero(given.reshape(len(given), -1).any(axis=1))
        if len(x) == len(y) and len(real):
            pairs.append((x[real[0] : real[-1] + 1, :256], y[real[0] : real[-1] + 1, :1]))
    return _is_a_later_input(pairs, ignored) or _follows_from_later_inputs(pairs, ignored)


def _is_a_later_input(pairs: list[tuple[np.ndarray, np.ndarray]], ignored: Label | None) -> bool:
    for shift in range(1, min(max((len(x) for x, _ in pairs), default=0) // 2, 48) + 1):
        later = np.concatenate([x[shift:] for x, _ in pairs])
        label = np.concatenate([y[:-shift] for _, y in pairs])
        if ignored is not None:
            later, label = later[label[:, 0] != ignored], label[label[:, 0] != ignored]
        if len(label) and label.std() > 0 and np.isclose(later, label).all(axis=0).any():
            return True
    return False


def _follows_from_later_inputs(pairs: list[tuple[np.ndarray, np.ndarray]], ignored: Label | None) -> bool:
    """Whether a linear fit predicts the labels only when it sees later steps, as when they are the next difference."""
    pairs = [(x[:, :_MOST_CHANNELS], y) for x, y in pairs if len(x) > 2 * _REACH]
    if not pairs:
        return False
    windows = np.concatenate([np.lib.stride_tricks.sliding_window_view(x, 2 * _REACH + 1, 0) for x, _ in pairs])
    label = np.concatenate([y[_REACH:-_REACH, 0] for _, y in pairs]).astype(np.float64)
    kept = np.flatnonzero((label != ignored) & np.isfinite(windows).all(axis=(1, 2)))[:20_000]
    windows, label = windows[kept].astype(np.float64), label[kept]
    if len(label) < 10 * windows.shape[1] * windows.shape[2] or not label.std():
        return False
    past, whole = _error(windows[..., : _REACH + 1], label), _error(windows, label)
    return past > 1e-6 and whole < 0.15 * past


def _error(windows: np.ndarray, label: np.ndarray) -> float:
    """The share of the variance that is left, or for two classes the share of mistakes."""
    x = windows.reshape(len(windows), -1)
    x = x - x.mean(axis=0)
    fitted = x @ np.linalg.lstsq(x, label - label.mean(), rcond=1e-7)[0]
    if len(np.unique(label)) > 2:
        return float(np.var(label - fitted) / label.var())
    is_high = label > label.mean()
    return float(np.mean((fitted > np.quantile(fitted, 1 - is_high.mean())) != is_high))


def _per_step(sample: list[np.ndarray]) -> list[np.ndarray]:
    """Each example as (steps, values). One-hot rows get their class's number as a first column."""
    rows = [example.reshape(len(example), -1) for example in sample]
    if all(row.shape[1] > 1 and np.isin(row, (0, 1)).all() and row.sum(axis=1).max() <= 1 for row in rows):
        return [np.column_stack([row.argmax(axis=1), row[:, :255]]) for row in rows]
    return rows
