"""Hold out the end of each series of windows, behind a gap, so that no time step is in both splits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tapetrain.base.console import counted
from tapetrain.data.holdout.assignment import GAP, KEPT, LEAST_KEPT, held_in_blocks, is_held
from tapetrain.data.holdout.trained import Trained
from tapetrain.data.holdout.units import Facts, choose_units
from tapetrain.data.labels import FEW_VALUES
from tapetrain.data.per_row import PerRow, mixed

_MOST_BLOCKS, _FEWEST_BLOCKS = 10, 3
_FEWEST_SERIES = 5  # For some to be held out whole.
_SURELY_TRAINED = 4  # So many windows in a row are not taken for trained ones by chance.


@dataclass(frozen=True)
class Timeline:
    locate: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # Each example's series, and its first step in it.
    series: int
    span: int  # The steps of a window and of its labels.
    stride: int


@dataclass
class Stretches:
    timeline: Timeline
    per_row: PerRow
    contents: np.ndarray  # Like the next three, one value per example.
    strata: np.ndarray
    labels: np.ndarray  # As hashes.
    is_late: np.ndarray | None  # With time_key: whether it is among the latest examples.
    trained: Trained | None
    fraction: float
    seed: int

    def choose(self) -> tuple[np.ndarray, list[str]]:
        """Give each example's split, and what the plan says of them."""
        if self._labels_name_the_series():
            return self._whole_series(), ["whole series, since each has one label"]
        cuts = self._cuts(self._lengths) if self.is_late is None else self._first_of(self.is_late)
        cuts = np.maximum(cuts, self._untrained_from)
        too_short = cuts < self.timeline.span
        if self.is_late is None:
            too_short |= cuts >= self._lengths
        else:
            too_short &= cuts > 0  # One that begins late is simply held out.
        notes = ["the end of each series" if self.timeline.series > 1 else "the end of the series"]
        if too_short.any():
            notes.append(f"{too_short.sum():,} series too short for both splits went whole to one")
        assigned = self._assigned(cuts, self._lengths, too_short)
        gaps_are_too_wide = np.mean(assigned == KEPT) < LEAST_KEPT * min((1 - self.fraction) / 0.9, 1)
        if gaps_are_too_wide and self.timeline.series >= _FEWEST_SERIES and not self._untrained_from.any():
            return self._whole_series(), ["whole series, since they are too short to divide"]
        return self._with_every_class(assigned, too_short) or (assigned, notes)

    def _whole_series(self) -> np.ndarray:
        return self._assigned(self._cuts(self._lengths), self._lengths, whole=self._lengths > 0)

    def _with_every_class(self, ends: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, list[str]] | None:
        """Hold out several stretches of each series, if its end alone lacks some classes. None if that is no help."""
        if self.is_late is not None or self._untrained_from.any() or not 0 < self.strata.max() < FEW_VALUES:
            return None
        best, missing, stride = None, self._missing_classes(ends), self.timeline.stride
        for parts in (2, 3, 4, 6, 8, 12, 16, 24, 32):
            periods = -(-self._lengths // (parts * stride)) * stride
            if not missing or periods.max() < 6 * (self.timeline.span - stride):  # The gaps would take too much.
                break
            assigned = self._assigned(self._cuts(periods), periods, whole)
            if (fewer := self._missing_classes(assigned)) < missing:
                best, missing = (assigned, [f"{counted(parts, 'part')} of each series, to cover the classes"]), fewer
        return best

    def _missing_classes(self, assigned: np.ndarray) -> int:
        counts = np.zeros((2, FEW_VALUES), np.int64)
        for chunk in self.per_row.chunks():
            for split, chosen in enumerate((assigned[chunk] == KEPT, is_held(assigned[chunk]))):
                counts[split] += np.bincount(self.strata[chunk][chosen], minlength=FEW_VALUES)
        absent = (counts == 0) & (counts.sum(axis=0) >= 5)
        return int(FEW_VALUES * absent[0].sum() + absent[1].sum())  # A class that is never trained on is far worse.

    def _assigned(self, cuts: np.ndarray, periods: np.ndarray, whole: np.ndarray) -> np.ndarray:
        """In each period of a series, windows from its cut on are held out. The `whole` series go to either split."""
        span, stride, assigned = self.timeline.span, self.timeline.stride, self.per_row.zeros(np.uint8)
        held_steps = (np.maximum(periods - cuts, 0) * (self._lengths / periods))[~whole].sum()
        block = max(min(max(held_steps // _MOST_BLOCKS, span), held_steps // _FEWEST_BLOCKS), 1)
        units = (self._units(chunk, series, whole[series]) for chunk, series, _ in self._located())
        is_chosen = choose_units(units, self.fraction, self.seed)
        for chunk, series, starts in self._located():
            part, offset = np.divmod(starts, periods[series])
            past_the_cut, names = offset - cuts[series], self._names[series]
            kept = (past_the_cut <= -span) | (cuts >= periods)[series]
            kept &= (part == 0) | (offset >= span - stride)
            blocks = held_in_blocks(mixed(names + mixed(part) + (past_the_cut // int(block)).astype(np.uint64)))
            by_time = np.where(past_the_cut >= 0, blocks, np.where(kept, KEPT, GAP))
            by_series = np.where(is_chosen(names), held_in_blocks(names), KEPT)
            assigned[chunk] = np.where(whole[series], by_series, by_time)
        return assigned

    def _units(self, chunk: slice, series: np.ndarray, is_whole: np.ndarray) -> Facts:
        series = series[is_whole]
        return self._names[series], self.strata[chunk][is_whole], self._untrained_from[series] > 0

    def _cuts(self, lengths: np.ndarray) -> np.ndarray:
        stride = self.timeline.stride
        return lengths - np.rint(lengths // stride * self.fraction).astype(np.int64) * stride

    def _located(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        return ((chunk, *self.timeline.locate(np.arange(chunk.start, chunk.stop))) for chunk in self.per_row.chunks())

    @cached_property
    def _lengths(self) -> np.ndarray:
        """For each series: where a window after its last would start."""
        lengths = np.zeros(self.timeline.series, np.int64)
        for _, series, starts in self._located():
            np.maximum.at(lengths, series, starts)
        return lengths + self.timeline.stride

    @cached_property
    def _names(self) -> np.ndarray:
        """A hash of each series' content, so that copies of a series go to one split."""
        names = np.zeros(self.timeline.series, np.uint64)
        for chunk, series, _ in self._located():
            np.add.at(names, series, self.contents[chunk])
        return names

    def _first_of(self, flags: np.ndarray) -> np.ndarray:
        firsts = self._lengths.copy()
        for chunk, series, starts in self._located():
            np.minimum.at(firsts, series[flags[chunk]], starts[flags[chunk]])
        return firsts

    @cached_property
    def _untrained_from(self) -> np.ndarray:
        """For each series: the first step after all that an earlier run trained on."""
        steps, stride = np.zeros(self.timeline.series, np.int64), self.timeline.stride
        if not self.trained:
            return steps
        for chunk, series, starts in self._located():
            known = self.trained.may_have(self.contents[chunk])
            surely = np.convolve(known, np.ones(_SURELY_TRAINED, np.int64))[: len(series)] == _SURELY_TRAINED
            np.maximum.at(steps, series[surely], starts[surely] + self.timeline.span)
        return -(-steps // stride) * stride

    def _labels_name_the_series(self) -> bool:
        """Whether each series has one label. A model could then learn it from the series' start, and know its end."""
        least, greatest = np.full(self.timeline.series, 2**64 - 1, np.uint64), np.zeros(self.timeline.series, np.uint64)
        for chunk, series, _ in self._located():
            np.minimum.at(least, series, self.labels[chunk])
            np.maximum.at(greatest, series, self.labels[chunk])
        constant = least == greatest
        if self._lengths[constant].sum() < 0.95 * self._lengths.sum():
            return False
        _, sharing = np.unique(least[constant], return_counts=True)
        # Whole series can be spared only where the others teach the same classes, or the label is a quantity.
        return len(sharing) > 1 and (float(np.median(sharing)) >= 2 or (len(sharing) >= 5 and not self.strata.any()))
