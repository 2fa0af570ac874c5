"""Tell token ids from measurements that are whole numbers."""

import numpy as np

from tapetrain.base.inputs import Input

SMOOTH = 0.6  # Neighbouring measurements have a higher correlation than this.


def are_tokens(described: Input, sample: list[np.ndarray]) -> bool:
    if "int" not in described.dtype or len(described.shape) != 1 or (described.shape[0] or 8) < 8:
        return False
    stacked = np.array(sample, np.float64) if None not in described.shape else None
    values = np.concatenate(sample).astype(np.float64)
    least, greatest = values.min(), values.max()
    # Ids start near 0, after a few reserved ones. 255 is the top of an image's or a sensor's byte.
    if not 0 <= least <= max(4, greatest / 100) or not least + 3 <= greatest < 500_000 or greatest == 255:
        return False
    # Neighbouring measurements are alike. Neighbouring ids are not, padding aside.
    before, after = (
        np.concatenate([row[part] for row in sample]).astype(np.float64) for part in (slice(-1), slice(1, None))
    )
    both = (before > 0) & (after > 0)
    if both.sum() < 2 or correlation(np.stack([before[both], after[both]], axis=1)) > SMOOTH:
        return False
    # Any id can stand anywhere, so the positions look alike, unlike a table's columns. The first may be a start token.
    alike = stacked is None or all(
        np.abs(np.diff(row[1:])).mean() < limit * values.std()
        for row, limit in ((stacked.mean(0), 0.25), (stacked.std(0), 0.5))
    )
    # Ids are spread evenly, or crowd near the least. Measurements gather round their mean, and sparse counts below 1.
    return bool(alike and values.std() > 0.5 * (values.mean() - least) and values[values > 0].mean() >= 1.5)


def correlation(values: np.ndarray, distance: int = 1) -> float:
    """The median correlation, over the examples, of values that lie `distance` apart on the last axis."""
    centred = values - values.mean(axis=0)
    first, second = centred[..., :-distance], centred[..., distance:]
    scale = np.sqrt((first**2).sum(axis=0) * (second**2).sum(axis=0))
    return float(np.median((first * second).sum(axis=0)[scale > 0] / scale[scale > 0])) if (scale > 0).any() else 0.0
