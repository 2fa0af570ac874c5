"""Find out whether a head is a forecast: whether its targets continue some channels of an input."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tapetrain.base.peers import Peers
from tapetrain.baselines.kinds import past_of
from tapetrain.data.examples import Examples
from tapetrain.formats.columns import Column
from tapetrain.formats.windows import WindowedColumn

_MOST_CHANNELS = 1024


class Followed(NamedTuple):
    input: str
    channels: list[int]  # For each target.


def find_followed(examples: Examples, head: str, peers: Peers) -> Followed | None:
    label = examples.labels[head]
    inputs = {
        name: column
        for name, column in examples.inputs.items()
        if column.dtype.kind in "iuf" and not column.ragged and 1 <= len(column.shape) <= 2
    }
    if label.ragged or label.dtype.kind not in "iuf" or (examples.cut and examples.cut.span == examples.cut.window):
        return None
    inputs = {name: column for name, column in inputs.items() if math.prod(column.largest[1:]) <= _MOST_CHANNELS}
    if examples.cut:
        inputs = {name: column for name, column in inputs.items() if name not in examples.known_ahead}
        for name, column in inputs.items():
            if channels := _named(column, label):
                return Followed(name, channels)
        if label.table_columns:
            return None
    for name, column in inputs.items():
        if channels := _equal(examples, column, label, peers) if examples.cut else _continued(examples, column, label):
            return Followed(name, channels)
    return None


def _named(column: Column, label: Column) -> list[int] | None:
    """The channels that are the labels' own columns, of a table or of one array."""
    held: list[str] | list[int]
    wanted: list[str] | list[int]
    ours, theirs = column.stored.pieces[0], label.stored.pieces[0]
    if label.table_columns:
        held, wanted = ([it.name for it in part.table_columns] for part in (column, label))
    elif ours.member == theirs.member:
        shape = ours.whole_shape if ours.columns else ours.shape
        entries = np.arange(math.prod(shape)).reshape(1, *shape)
        held, wanted = (entries[piece.columns or ...].ravel().tolist() for piece in (ours, theirs))
    else:
        return None
    places = {name: place for place, name in enumerate(held)}
    return [places[name] for name in wanted] if set(wanted) <= set(places) else None


def _equal(examples: Examples, column: Column, label: Column, peers: Peers) -> list[int] | None:
    """The channels that hold the very values of the labels, for arrays such as X and y, which have no names."""
    assert examples.cut
    rows, found = examples.random_rows(256), None
    if len(rows := rows[column.is_here(rows)]):
        earlier = WindowedColumn(label.stored, examples.cut.runs, 0, examples.cut.window)
        x, y = (
            replace(examples, held={}).take(part, rows).astype(np.float32).reshape(len(rows) * examples.cut.window, -1)
            for part in (column, earlier)
        )
        # A channel must have every value that the target has. It may have others where those are missing.
        matches = [(x == target[:, None])[~np.isnan(target)].all(axis=0) for target in y.T]
        found = [int(match.argmax()) for match in matches] if all(match.any() for match in matches) else None
    return next(filter(None, peers.gather(found) if examples.shards else [found]), None)


def _continued(examples: Examples, column: Column, label: Column) -> list[int] | None:
    """The channels that the first labels follow about as closely as their own steps do, in ready-cut windows."""
    rows = examples.random_rows()
    x = past_of(examples.take(column, rows), list(range(math.prod(column.largest[1:]))))
    y = examples.take(label, rows).astype(np.float64)
    if x.shape[1] < 3 or len(rows) < 20 or y.ndim > 3 or not np.isfinite(x).all():
        return None
    lags = range(1, min(x.shape[1] // 2, 32) + 1)
    own = np.array([np.mean(np.square(x[:, -1] - x[:, -1 - lag]), axis=0) for lag in lags])
    lag, least = 1 + own.argmin(axis=0), own.min(axis=0)
    is_a_series = least < 1.2 * x[:, -1].var(axis=0)  # Independent columns would give 2.
    spreads = x.std(axis=0)
    # Every step of a window is drawn from the same series, unlike a table's columns.
    is_a_series &= (spreads.max(axis=0) < 1.5 * spreads.min(axis=0)) & (np.ptp(x.mean(axis=0), axis=0) < spreads[-1])
    nearest = x[:, -lag, np.arange(x.shape[2])]
    # The labels' first step: a row of them is either one step of several targets, or several steps of one.
    for first in [y[:, 0]] if y.ndim == 3 else [y.reshape(len(y), -1), y.reshape(len(y), -1)[:, :1]]:
        misses = [np.mean(np.square(target[:, None] - nearest), axis=0) for target in first.T[: x.shape[2] + 1]]
        ratios = np.where(is_a_series & (least > 0), np.array(misses) / np.maximum(least, 1e-300), np.inf)
        channels = np.abs(np.log(ratios + 1e-9)).argmin(axis=1)
        chosen = ratios[np.arange(len(ratios)), channels]
        if len(set(channels)) == first.shape[1] and (chosen > 0.5).all() and (chosen < 1.5).all():
            return channels.tolist()
    return None
