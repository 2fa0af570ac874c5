"""Tell what an input is, from its shape and a sample of its values: a table, a sequence, token ids or an image."""

import math

import numpy as np

from tapetrain.base.inputs import Input, Shape
from tapetrain.data.token_ids import SMOOTH, are_tokens, correlation


def kind_of(described: Input, sample: list[np.ndarray], label_positions: set[Shape], is_sequence: bool) -> str:
    """One of the kinds that the families suit. `is_sequence` tells that the user asked for a model of sequences."""
    shape = described.shape
    stacked = np.array(sample, np.float64) if None not in shape else None
    if len(shape) == 1:
        if are_tokens(described, sample):
            return "padded_tokens" if stacked is not None and _end_in_zeros(stacked) else "tokens"
        has_steps = is_sequence or stacked is None or shape in label_positions or _is_a_series(stacked)
        return "sequence" if has_steps else "table"
    if len(shape) == 2:
        if shape[:1] in label_positions and shape not in label_positions:
            return "sequence"
        if not is_sequence and (shape[1] is None or shape in label_positions or _is_an_image(shape, sample, stacked)):
            return "image"
        if stacked is not None and stacked.shape[2] >= max(16, 4 * stacked.shape[1]):
            return "sequence_channels_first" if correlation(stacked) > SMOOTH else "sequence"
        return "sequence"
    if len(shape) == 3 and not is_sequence:
        return "image_channels_first" if shape[0] in (1, 3) and (shape[2] or 5) > 4 else "image"
    return "sequence" if is_sequence else "table"


def are_counts(windows: np.ndarray) -> bool:
    """Whether windows of a series of whole numbers hold quantities, as opposed to ids or states."""
    windows = windows.reshape(*windows.shape[:2], -1)[..., 0].astype(np.float64)
    values = windows[np.isfinite(windows[:, -1]), -1]
    distinct = len(np.unique(values))
    if distinct <= 2:
        return False
    lags = range(1, min(windows.shape[1], 64))
    if distinct > 8 and any(correlation(np.nan_to_num(windows), lag) > 0.5 for lag in lags):
        return True
    if np.ptp(values) > 10_000 or values.min() < 0:
        return values.min() < 0 or bool(values.std() < 0.5 * values.mean())
    heights = np.sqrt(np.bincount((values - values.min()).astype(np.int64)))
    # Counts have one peak, and thin out towards the greatest. Each step of the walk also has some noise.
    has_one_peak = np.abs(np.diff(heights)).sum() <= 2 * heights.max() - heights[0] + 0.85 * np.count_nonzero(heights)
    thins_out = heights[-max(len(heights) // 5, 1) :].mean() < 0.45 * heights.max()
    # So do ids that are sorted by how common they are, but they begin above 0, or go on far longer.
    are_ranks = heights.argmax() <= 4 and distinct > 8 and (values.min() > 0 or np.ptp(values) > 100)
    return bool(has_one_peak and thins_out and not are_ranks)


def _end_in_zeros(ids: np.ndarray) -> bool:
    """Whether rows end in 0 far more often than a 0 stands before another token."""
    inner = (ids[:, :-1] == 0) & (ids[:, 1:] != 0)
    return bool((ids[:, -1] == 0).mean() > 0.05 + 10 * inner.mean() and (ids[:, 0] != 0).all())


def _is_a_series(rows: np.ndarray) -> bool:
    spreads, side = rows.std(axis=0), math.isqrt(rows.shape[1])
    # A table's columns have units of their own. A flattened image has constant corners, or repeats row by row.
    if rows.shape[1] < 16 or spreads.max() > 100 * spreads.min() or correlation(rows) <= SMOOTH:
        return False
    return not (side * side == rows.shape[1] and correlation(rows, side) > correlation(rows, side // 2) + 0.1)


def _is_an_image(shape: Shape, sample: list[np.ndarray], stacked: np.ndarray | None) -> bool:
    sides = sorted(sample[0].shape)
    if sides[0] < 8 or sides[1] > 4 * sides[0]:
        return False
    values = np.concatenate([example.ravel() for example in sample]).astype(np.float64)
    are_bytes = values.min() >= 0 and 1 < values.max() <= 255 and bool((values == np.rint(values)).all())
    smooth = stacked is not None and min(correlation(stacked), correlation(stacked.swapaxes(1, 2))) > SMOOTH
    return are_bytes or shape[0] == shape[1] or (smooth and sides[1] <= 2 * sides[0])
