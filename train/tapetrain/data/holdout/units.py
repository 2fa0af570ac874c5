"""Hold out whole units, at random and from every stratum. A unit is an example with its copies, a group or a series."""

from collections.abc import Callable, Iterable

import numpy as np

from tapetrain.data.order import derive, permute
from tapetrain.data.per_row import top_bits

_BITS = 22

Facts = tuple[np.ndarray, np.ndarray, np.ndarray]  # Some examples' units as hashes, their strata, and which are barred.


def choose_units(chunks: Iterable[Facts], fraction: float, seed: int) -> Callable[[np.ndarray], np.ndarray]:
    """Choose the units to hold out, but no barred one. Return a function that tells from hashes which those are.

    Units whose hashes begin alike count as one. That bounds the memory, and keeps every unit whole.
    """
    sizes, commonness = np.zeros(2**_BITS, np.int32), np.zeros(2**_BITS, np.int32)
    barred = np.zeros(2**_BITS, bool)
    for hashes, strata, trained in chunks:
        units = top_bits(hashes, _BITS)
        np.add.at(sizes, units, np.int32(1))
        np.minimum.at(commonness, units, strata - np.int32(2**30))  # Below the zeros that the table starts with.
        barred[units[trained]] = True
    units = np.flatnonzero(sizes)
    held = np.zeros(2**_BITS, bool)
    held[units[_held(units, sizes[units], commonness[units], barred[units], fraction, seed)]] = True
    return lambda hashes: held[top_bits(hashes, _BITS)]


def _held(
    units: np.ndarray, sizes: np.ndarray, strata: np.ndarray, barred: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Line the units of each stratum up in a random order, and take them from the front."""
    strata = np.unique(strata, return_inverse=True)[1]
    totals = np.bincount(strata, sizes)
    # A huge unit would overshoot. It is taken last, and the share of its stratum is one of the other units alone.
    is_huge = sizes > 2 * np.maximum(fraction * totals, 1)[strata]
    wanted = np.diff(np.rint(fraction * np.cumsum(np.bincount(strata, sizes * ~is_huge))), prepend=0)
    lateness = np.where(barred, 2, is_huge)
    order = np.argsort((strata * 4 + lateness) << _BITS | permute(units, 2**_BITS, derive(seed, "holdout")))
    strata, sizes = strata[order], sizes[order]
    before = np.cumsum(sizes) - sizes - (np.cumsum(totals) - totals)[strata]
    taken = before + sizes / 2 <= wanted[strata]
    if len(totals) <= max(fraction * totals.sum() / 2, 1):  # Unless rare classes would swamp the holdout,
        taken |= before == 0  # each is in both splits.
    is_last = before + sizes == totals[strata]
    return order[taken & ~is_last & ~barred[order]]
