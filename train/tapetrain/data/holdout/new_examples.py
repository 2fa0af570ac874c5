"""Of data that the user gives to be scored, keep only the examples that are new to the model."""

import math
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.peers import ALONE, Peers
from tapetrain.data import sharding
from tapetrain.data.examples import Examples
from tapetrain.data.holdout.assignment import as_text, from_text
from tapetrain.data.holdout.survey import are_copies, read_contents, read_group_codes, read_labels
from tapetrain.data.holdout.trained import Trained
from tapetrain.data.per_row import PerRow
from tapetrain.data.row_set import RowSet
from tapetrain.data.series import read_groups
from tapetrain.formats.windows import Runs, WindowedColumn

_FEWEST = 20


class NewExamples(BaseModel):
    kept: str | None = None  # A bit for each example, as text. None if all are new.
    left_out: int = 0
    note: str = ""

    def flags(self, count: int) -> np.ndarray:
        """For each of the `count` examples, whether it is new."""
        if self.kept is None:
            return np.ones(count, bool)
        return np.unpackbits(from_text(self.kept), count=count, bitorder="little").astype(bool)

    def of(self, examples: Examples, peers: Peers = ALONE) -> Examples:
        if self.kept is None:
            return examples
        return sharding.with_shards(replace(examples, subset=RowSet(from_text(self.kept))), peers)


def find_new(examples: Examples, trained: Trained, by_groups: bool, peers: Peers = ALONE) -> NewExamples:
    """Leave out the copies of training examples, and with `by_groups` the examples of a group that was trained on."""
    if not trained.hashes.count:
        return NewExamples()
    per_row = PerRow(len(examples), peers if examples.shards else ALONE)
    with console.progress("Looking for training examples"):
        is_old = (
            _trained_windows(examples, trained, per_row.peers) if examples.cut else _copies(examples, trained, per_row)
        )
    causes = ["are copies of training examples"] if is_old.any() else []
    if examples.groups and not examples.windowed:
        groups = (read_group_codes if trained.is_folded else read_groups)(examples.groups, per_row)
        shares_a_group = _among(trained, groups, per_row) & ~is_old
        if shares_a_group.any() and by_groups:
            is_old |= shares_a_group
            causes.append(f"share their {examples.groups.key!r} with training examples")
        elif shares_a_group.any():
            console.warn(
                f"{shares_a_group.mean():.0%} of the examples in {examples.files[0].path} share their "
                f"{examples.groups.key!r} with training examples. To score only new ones, train with it in group_key. "
                "If the same ones come back in use, set group_key=[]."
            )
    if not (left_out := int(is_old.sum())):
        return NewExamples()
    found = f"{left_out:,} of the {len(examples):,} examples in {examples.files[0].path} {', or '.join(causes)}"
    refuse_too_few(len(examples) - left_out, len(examples), found)
    kept = as_text(np.packbits(~is_old, bitorder="little"))
    return NewExamples(kept=kept, left_out=left_out, note=f"{found}, and are left out of the scores")


def _copies(examples: Examples, trained: Trained, per_row: PerRow) -> np.ndarray:
    is_copy = _among(trained, read_contents(examples, per_row, {}, trained.is_folded), per_row)
    if trained.stamps:
        contents = read_contents(examples, per_row, trained.stamps, trained.is_folded)
        labels = read_labels(examples, per_row)
        matches = _among(trained, contents, per_row) & ~is_copy
        agreeing = _among(trained, contents + labels, per_row) & matches
        if are_copies(int(matches.sum()), int(agreeing.sum()), labels[:: -(-len(labels) // 1024)]):
            is_copy |= matches
    return is_copy & _is_beyond_chance(float(is_copy.mean()), trained.chance_share, len(is_copy))


def _trained_windows(examples: Examples, trained: Trained, peers: Peers) -> np.ndarray:
    """Whether each window has a label inside a training window. Those may begin at any step, whatever the stride."""
    cut = examples.cut
    assert cut
    runs = cut.runs
    if not trained.chance_share:
        runs = Runs(runs.firsts, (runs.counts - 1) * runs.stride + 1, 1, runs.order)
    every = examples.with_columns(lambda column: column.on(runs) if isinstance(column, WindowedColumn) else column)
    learned = runs.places(np.flatnonzero(_copies(every, trained, PerRow(int(runs.borders[-1]), peers))))
    firsts = cut.runs.places(np.arange(len(examples)))
    earliest, latest = firsts + cut.first_label - cut.span + 1, firsts + cut.span - 1
    return np.searchsorted(learned, earliest) != np.searchsorted(learned, latest, side="right")


def refuse_too_few(kept: int, total: int, found: str) -> None:
    if kept < min(_FEWEST, total / 2):
        raise InputError(
            f"{found}, which leaves too few to score. Give examples that the model was not trained on. "
            "To score these anyway, set allow_overlap=true."
        )


def _among(trained: Trained, hashes: np.ndarray, per_row: PerRow) -> np.ndarray:
    return np.concatenate([trained.hashes.has(hashes[chunk]) for chunk in per_row.chunks()])


def _is_beyond_chance(share: float, by_chance: float, count: int) -> bool:
    """Where few inputs are possible, new examples equal training examples too, and must be scored."""
    if not by_chance:
        return True
    return by_chance < 0.5 and share > by_chance + 0.1 + 3 * math.sqrt(by_chance / count)
