"""Choose the holdout, by what makes examples alike: their series, their groups, their times or their copies."""

import math
from dataclasses import dataclass

import numpy as np

from tapetrain.base.console import counted
from tapetrain.base.errors import InputError
from tapetrain.data.holdout import overlaps
from tapetrain.data.holdout.assignment import GAP, KEPT, Holdout, held_in_blocks, is_held
from tapetrain.data.holdout.strata import find_strata
from tapetrain.data.holdout.stretches import Stretches, Timeline
from tapetrain.data.holdout.survey import Survey, read_labels
from tapetrain.data.holdout.trained import Trained
from tapetrain.data.holdout.units import choose_units
from tapetrain.data.per_row import PerRow, mixed, top_bits
from tapetrain.data.series import read_groups, read_times
from tapetrain.data.statistics import Statistics
from tapetrain.formats.columns import Share
from tapetrain.formats.tables.dates import are_since_1970, is_named_like_a_time

_MOST_SORTED = 2**20  # Of more times than this, evenly spaced ones give the quantile.
_MOST_COMPARED = 2**22  # Hashes at once.
_FEWEST_TO_EXPECT = 10  # A class of which the holdout should get so many must not be absent from it.
Assignment = tuple[np.ndarray, list[str]]  # Each example's split, and what the plan says of them.


class CannotSpare(InputError):
    """No holdout of the size asked for leaves examples in both splits."""


@dataclass
class Chooser:
    survey: Survey
    statistics: Statistics  # Of all the examples.
    fraction: float
    seed: int
    trained: Trained | None = None  # What the model has already been trained on.
    finds_times: bool = True  # False under time_key=[].

    def __post_init__(self) -> None:
        self.examples, self.per_row = self.survey.examples, self.survey.per_row
        # Small columns are read whole by every host that has them.
        self._unshared = self.per_row if self.examples.shards else PerRow(self.per_row.rows)
        self._strata = find_strata(self.examples, self.statistics.labels, self.per_row)

    def holdout(self) -> Holdout:
        examples = self.examples
        if timeline := self._timeline():
            assigned, notes = self._by_stretches(timeline)
        elif found := self._by_groups() if examples.groups else self._by_time():
            assigned, notes = found
            self._leave_out_copies(assigned)
        else:
            assigned, notes = self._by_examples()
        if self.trained and self.survey.has_copies_to_separate:
            for chunk in self.per_row.chunks():
                assigned[chunk][is_held(assigned[chunk]) & self.trained.may_have(self.survey.contents[chunk])] = GAP
            notes.append("none that the earlier run trained on")
        holdout = Holdout.of(assigned, notes)
        kept, held = len(holdout.kept_rows), len(holdout.held_rows)
        if not (kept and held):
            raise CannotSpare(
                f"validation_split={self.fraction} of {len(examples):,} examples leaves one split empty"
                + self._why_one_split_is_empty(bool(timeline))
            )
        if gap := len(examples) - kept - held:
            holdout.notes.append(f"{counted(gap, 'example')} left out to keep the splits apart")
        return holdout

    def _why_one_split_is_empty(self, by_stretches: bool) -> str:
        if self.trained:
            return ": none may be held out that the model has been trained on. Give new examples as validation data."
        if by_stretches:
            return ": no training window may share a row with a held-out one. Change it, or use shorter windows."
        if column := self.examples.groups or self.examples.times:
            return f": examples with one value of {column.key!r} stay in one split. Give validation data."
        return ". Change it, or give validation data."

    def _by_examples(self) -> Assignment:
        if self.survey.has_copies_to_separate:
            notes = ["copies of an example are in one split"] if self.survey.repeated_share else []
            return self._by_units(self.survey.contents, self.trained), notes
        numbers = self.per_row.zeros(np.uint64)
        for chunk in self.per_row.chunks():
            numbers[chunk] = mixed(np.arange(chunk.start, chunk.stop))
        return self._by_units(numbers, None), []

    def _by_groups(self) -> Assignment:
        examples = self.examples
        assert examples.groups
        groups = read_groups(examples.groups, self._unshared)
        note = f"whole groups of {examples.groups.key!r}"
        if examples.times:
            numbers = np.unique(groups, return_inverse=True)[1]
            beginnings = np.full(numbers.max() + 1, np.inf)
            np.minimum.at(beginnings, numbers, self._times())
            late = self._latest(beginnings[numbers])
            if 0.5 * self.fraction < late.mean() < 2 * self.fraction:  # Else most groups begin together.
                note += f", the latest to begin by {examples.times.key!r}"
                return np.where(late, held_in_blocks(groups), KEPT), [note]
        return self._by_units(groups, self.trained), [note]

    def _by_time(self) -> Assignment | None:
        """Hold out the latest by time_key, or else by a column of dates that a table is sorted by."""
        if self.examples.times:
            return self._end_by(self.examples.times.key, self._times())
        if not (found := self._sorted_dates()):
            return None
        assigned, notes = self._end_by(*found)
        held, all_rows = np.bincount(self._strata[is_held(assigned)]), np.bincount(self._strata)
        held = np.pad(held, (0, len(all_rows) - len(held)))
        # The dates may be those on which one class after the other was loaded.
        is_one_sided = ((held == 0) | (held == all_rows)) & (all_rows * self.fraction >= _FEWEST_TO_EXPECT)
        fits = 0.5 * self.fraction < held.sum() / len(assigned) < 2 * self.fraction
        return (assigned, notes) if fits and not is_one_sided.any() else None

    def _sorted_dates(self) -> tuple[str, np.ndarray] | None:
        """The name and the values of an input that rises, or falls, from row to row."""
        examples = self.examples
        for column in examples.inputs.values() if self.finds_times else ():
            for place, part in enumerate(column.table_columns):
                if not (part.type == "date" or (part.type == "number" and is_named_like_a_time(part.name))):
                    continue
                times = examples.take(column, examples.random_rows())[:, place]
                if _is_sorted(times) and (part.type == "date" or are_since_1970(times[~np.isnan(times)])):
                    chunks = ((start, np.nan_to_num(chunk[:, place])) for start, chunk in column.scan_share(Share()))
                    return part.name, self._unshared.collected(chunks, np.float64)
        return None

    def _end_by(self, key: str, times: np.ndarray) -> Assignment:
        late, assigned = self._latest(times), self.per_row.zeros(np.uint8)
        # Neighbours in time are alike, so a block is a tenth of the late ones.
        step = -(-len(times) // _MOST_SORTED)
        borders = np.quantile(np.append(times[::step][late[::step]], times.max()), np.arange(1, 10) / 10)
        for chunk in self.per_row.chunks():
            assigned[chunk] = np.where(late[chunk], 1 + np.searchsorted(borders, times[chunk]), KEPT)
        return assigned, [f"the latest by {key!r}"]

    def _by_stretches(self, timeline: Timeline) -> Assignment:
        examples, labels = self.examples, read_labels(self.examples, self.per_row)
        late = self._latest(self._times()) if examples.times else None
        facts = self.survey.contents, self._strata, labels, late
        assigned, notes = Stretches(timeline, self.per_row, *facts, self.trained, self.fraction, self.seed).choose()
        notes[0] += f", by {examples.times.key!r}" if examples.times else ""
        return assigned, notes if examples.windowed else ["the examples are windows that overlap", *notes]

    def _by_units(self, units: np.ndarray, trained: Trained | None) -> np.ndarray:
        chunks, assigned = list(self.per_row.chunks()), self.per_row.zeros(np.uint8)
        barred = trained.may_have if trained else lambda hashes: np.zeros(len(hashes), bool)
        facts = ((units[chunk], self._strata[chunk], barred(units[chunk])) for chunk in chunks)
        is_chosen = choose_units(facts, self.fraction, self.seed)
        for chunk in chunks:
            held = np.flatnonzero(is_chosen(units[chunk]))
            assigned[chunk][held] = held_in_blocks(units[chunk][held])
        return assigned

    def _leave_out_copies(self, assigned: np.ndarray) -> None:
        """Leave out the training examples that have a held-out copy, in another group or at another time."""
        if not self.survey.has_copies_to_separate:
            return
        contents = self.survey.contents
        bits = max(math.ceil(math.log2(len(assigned) * self.fraction / _MOST_COMPARED)), 1)
        for part in range(2**bits):
            all_held = (contents[chunk][is_held(assigned[chunk])] for chunk in self.per_row.chunks())
            held = np.concatenate([hashes[top_bits(hashes, bits) == part] for hashes in all_held])
            held.sort()
            if not len(held):
                continue
            for chunk in self.per_row.chunks():
                rows = np.flatnonzero((assigned[chunk] == KEPT) & (top_bits(contents[chunk], bits) == part))
                hashes = contents[chunk][rows]
                assigned[chunk][rows[held[np.searchsorted(held, hashes) % len(held)] == hashes]] = GAP

    def _timeline(self) -> Timeline | None:
        """Where each example lies in its series, if they are windows."""
        examples = self.examples
        if cut := examples.cut:

            def locate(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                series = cut.series.series_of(places := cut.runs.places(rows))
                return series, places - cut.series.starts[series]

            return Timeline(locate, len(cut.series.lengths), cut.span, cut.runs.stride)
        if examples.groups or not self.survey.beginnings:  # Windows overlap only within their group.
            return None
        rows = examples.random_rows()
        found = [(*beginnings.share_that_overlaps(examples, rows), beginnings) for beginnings in self.survey.beginnings]
        share, stride, beginnings = max(found, key=lambda way: way[0])
        if share < overlaps.LEAST_SHARE or not self.survey.has_copies_to_separate:
            return None
        # Labels that are numbers may be the steps after the window.
        quantities = [labels.shape for labels in examples.labels.values() if not self._strata.any()]
        label_steps = max(((shape or (1,))[0] or 1 for shape in quantities), default=0)
        return beginnings.timeline(self.survey.contents, stride, label_steps)

    def _times(self) -> np.ndarray:
        """Each example's time. A window's is that of its first row."""
        examples = self.examples
        assert examples.times
        if not examples.cut or examples.cut.series.times is None:
            return read_times(examples.times, self._unshared)
        times = self.per_row.zeros(np.float64)
        for chunk in self.per_row.chunks():
            times[chunk] = examples.cut.series.times[examples.cut.runs.places(np.arange(chunk.start, chunk.stop))]
        return times

    def _latest(self, times: np.ndarray) -> np.ndarray:
        """Which are the latest times. Equal ones stay together, in the split that comes nearer to the fraction."""
        values, counts = np.unique(times[:: -(-len(times) // _MOST_SORTED)], return_counts=True)
        shares = np.cumsum(counts[::-1])[::-1] / counts.sum()
        return times >= (values[1 + np.abs(shares[1:] - self.fraction).argmin()] if len(values) > 1 else np.inf)


def _is_sorted(times: np.ndarray) -> bool:
    steps = np.sign(np.diff(times[~np.isnan(times)]))
    changes = int(np.count_nonzero(steps))
    return changes >= 9 and abs(int(steps.sum())) >= 0.9 * changes
