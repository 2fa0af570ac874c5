"""Find each split's files and open its examples, and refuse whatever the headers show to be wrong."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from tapetrain.base.channels import Channel, Channels
from tapetrain.base.console import some, warn
from tapetrain.base.errors import InputError
from tapetrain.base.inputs import Input
from tapetrain.base.names import serving_name, unused_name
from tapetrain.base.peers import ALONE, Peers
from tapetrain.data import sharding
from tapetrain.data.examples import Examples, FileRows, Splits
from tapetrain.data.holdout import leaks
from tapetrain.data.keys import Keys, NoLabels
from tapetrain.data.named_columns import Names, array_with, names_of
from tapetrain.data.needs import DataNeeds
from tapetrain.data.splits import SplitFiles, choose_splits, choose_tables
from tapetrain.data.windows import Windows
from tapetrain.formats.columns import Column, check_widths, open_columns, overlap
from tapetrain.formats.finding import find_sources
from tapetrain.formats.sources import Source
from tapetrain.settings import Settings
from tapetrain.storage import scratch

MAX_EXAMPLES = 2**31 - 1
Listing = dict[Channel, list[Source]]


def find_splits(
    channels: Channels, settings: Settings, needs: DataNeeds, peers: Peers = ALONE, listing: Listing | None = None
) -> Splits:
    """Read the headers, which are enough to identify the data. Tables have none, so they are converted."""
    sharded = settings.sharded == "true" and peers.count > 1
    peers, warnings = peers if sharded else ALONE, list[str]()
    listing = listing or {
        channel: sharding.sources_of_all(channel, peers) if sharded else find_sources(channel)
        for channel in dict.fromkeys(channels.given().values())
    }
    needs = needs._replace(takes_nan=needs.takes_nan or settings.allow_nan == "true")
    with scratch.located_in(settings.scratch_dir):
        try:
            found = _files_by_split(listing, channels, settings, needs, warnings, peers)
        except NoLabels as error:
            if needs.needs_labels:
                raise
            # A model with its own train_step or compute_loss may need none.
            splits = find_splits(channels, settings.model_copy(update={"label_keys": ()}), needs, peers, listing)
            return splits | {"train": replace(splits["train"], missing_labels=str(error))}
        if settings.validation_split and "validation" in found:
            path = found["validation"].sources[0].path
            raise InputError(f"validation_split is set, but {path} already holds validation data. Leave one out.")
        splits = _open_splits(found, settings, needs, warnings, peers)
    for warning in warnings:
        warn(warning)
    describe_inputs(splits)  # Refuses splits whose shapes disagree.
    return {split: sharding.with_shards(examples, peers) for split, examples in splits.items()}


def _files_by_split(
    listing: Listing, channels: Channels, settings: Settings, needs: DataNeeds, warnings: list[str], peers: Peers
) -> dict[str, SplitFiles]:
    if not listing[channels.given()["train"]][0].is_table:
        if any(described.read_from for described in needs.inputs.values()):
            raise InputError(f"The model was trained on a table, but {channels.train} holds arrays. Give a table.")
        return choose_splits(channels, listing, settings, warnings)
    from tapetrain.data.tables import convert_splits  # Late, since it imports pyarrow.

    sources = choose_tables(channels, listing, settings, warnings)
    return convert_splits(sources, sources.keys() - channels.given(), settings, needs, warnings, peers)


def _open_splits(
    found: dict[str, SplitFiles], settings: Settings, needs: DataNeeds, warnings: list[str], peers: Peers
) -> Splits:
    """Give the examples of every split that has files, under the training data's names."""
    first = found["train"]
    own = [names_of(first.sources[0], key) for key in (*first.keys.inputs, *first.keys.labels)]
    names = max(peers.gather(own), key=any)  # Those of the host that has the first file.
    splits = {
        split: replace(open_examples(part, peers, names), takes_nan=needs.takes_nan) for split, part in found.items()
    }
    train = splits["train"]
    for column in train.inputs.values():
        if column.dtype.kind in "SU" and not (column.table_columns or needs.takes_arrays_of_text):
            raise InputError(
                f"{column.origin} holds text, which this model reads only in a table. "
                "Save the data as CSV or Parquet, or pass a DataFrame."
            )
    windows = _windows(train, first.keys, settings, needs, peers)
    if not (windows and windows.horizon):
        leaks.refuse_labels_named_in_inputs(train, bool(windows))
    warnings.extend(windows.doubts_about(train) if windows else ())
    for split, examples in splits.items():
        if split != "train" and settings.allow_overlap == "false":
            leaks.refuse_the_training_files(train, split, examples)
        named = _named_like(train, examples) if split != "train" else train
        splits[split] = windows.cut(named, peers, literally=needs.reads_tables_literally) if windows else named
        if windows and (cut := splits["train"].cut):  # The other splits follow the training data's calendar.
            windows = replace(windows, calendar=cut.series.calendar)
    if (most := max(len(examples.columns[0]) for examples in splits.values())) > MAX_EXAMPLES:
        raise InputError(f"There are {most:,} examples; the limit is {MAX_EXAMPLES:,}.")
    return splits


def _windows(rows: Examples, keys: Keys, settings: Settings, needs: DataNeeds, peers: Peers) -> Windows | None:
    if not settings.window:
        return None
    known = {name: column for name, column in rows.inputs.items() if column.key in keys.future}
    for label in rows.labels.values():
        if any(overlap(column, label) for column in known.values()):
            raise InputError(f"future_keys holds the label {label.key!r}, so the model could copy it. Take it out.")
    calendar = None
    if rows.times and any(column.is_known_ahead for column in rows.times.table_columns):
        taken = {*rows.inputs, *rows.labels, *(serving_name(column.name) for column in rows.table)}
        calendar = unused_name("calendar", taken)
    if (horizon := settings.horizon) is None:
        horizon = int(bool(known or calendar) or any(peers.gather(leaks.labels_are_among_inputs(rows))))
    return Windows(
        settings.window,
        settings.stride,
        horizon,
        time_key=keys.time,
        most_repeated=settings.window // 4 if needs.fills_short_gaps else 0,
        future_inputs=tuple(known),
        calendar_input=calendar,
    )


def open_examples(part: SplitFiles, peers: Peers = ALONE, names: Sequence[Names | None] = ()) -> Examples:
    """Open a split's columns, with one example for each row. `names` are of each input's and label's columns."""
    sources, keys = part.sources, part.keys
    named = {key: found for key, found in zip((*keys.inputs, *keys.labels), names, strict=False) if found}
    chosen = ((source, {key: array_with(source, key, named.get(key)) for key in keys.all}) for source in sources)
    stored, counts, fingerprint = open_columns(chosen, peers)
    if not stored:
        raise InputError(f"There are no examples in {some(str(source.path) for source in sources)}. Save at least one.")
    files = [FileRows(source.path, rows, source.host) for source, rows in zip(sources, counts, strict=True) if rows]
    columns: dict[str, Column] = dict(stored)
    inputs, labels = ({serving_name(key): columns[key] for key in group} for group in (keys.inputs, keys.labels))
    weights, groups, times = (columns.get(key or "") for key in (keys.weights, keys.group, keys.time))
    examples = Examples(
        inputs, labels, weights, fingerprint, tuple(files), groups, times, table=part.table, layout=part.layout
    )
    return _checked(replace(examples, column_names={serving_name(key): found for key, found in named.items()}))


def _checked(examples: Examples) -> Examples:
    for column in examples.columns:
        check_widths(column)
        if column.dtype.kind == "M":
            raise InputError(
                f"{column.origin} has the type {column.dtype}. Save dates as text, with .astype(str), or as numbers."
            )
    for column in examples.inputs.values():
        if mixed := column.stored.mixed_types():
            warn(f"{mixed[0]} holds floats, but {mixed[1]} integers. Are they scaled alike?")
        # Tables of different widths are a mistake far more often than they are signals of different lengths.
        if column.shape == (None,) and column.dtype.kind == "f" and not column.stored.ragged_within_files:
            raise _other_shape(column, column)
    for column in examples.labels.values():
        if column.ragged and not any(other.ragged for other in examples.inputs.values()):
            first, other = (f"{shape} in {origin}" for shape, origin in list(column.origin_by_shape().items())[:2])
            raise InputError(
                f"Labels differ in shape, though inputs do not: {first}, and {other}. "
                "For several labels an example, save rows of zeros and ones."
            )
    for setting, key in {"group_key": examples.groups, "time_key": examples.times}.items():
        if key and key.shape not in ((), (1,)):
            raise InputError(f"{key.origin} has rows of {key.shape}, but {setting} needs one value per example.")
    weights = examples.weights
    if weights and (weights.dtype.kind in "SU" or not _has_a_weight_per_label(weights, examples)):
        raise InputError(
            f"{weights.origin} has rows of {weights.shape} {weights.dtype}, but weights are one number "
            "per example or per position. Set weight_key to another array, or to [] for none."
        )
    return examples


def _has_a_weight_per_label(weights: Column, examples: Examples) -> bool:
    shape = weights.shape[:-1] if weights.shape[-1:] == (1,) else weights.shape
    return not shape or any(label.shape[: len(shape)] == shape for label in examples.labels.values())


def _other_shape(reference: Column, column: Column) -> InputError:
    expected = next(iter(reference.origin_by_shape()))
    shape, origin = next(found for found in column.origin_by_shape().items() if found[0] != expected)
    return InputError(
        f"Archives disagree: {reference.origin} has examples of shape {expected}, but {origin} has "
        f"{shape}. Save them alike, or move one away."
    )


def _named_like(train: Examples, other: Examples) -> Examples:
    columns = ([*examples.inputs.values(), *examples.labels.values()] for examples in (train, other))
    for ours, theirs in zip(*columns, strict=True):
        check_widths(ours, theirs)
        # Labels may be a column in one split and flat in another.
        flat = {ours.shape, theirs.shape} <= {(), (1,)}
        if len(ours.shape) != len(theirs.shape) and not flat:
            raise _other_shape(ours, theirs)
        if (ours.dtype.kind in "SU") != (theirs.dtype.kind in "SU"):
            raise InputError(
                f"Archives disagree: {ours.origin} is {ours.dtype}, but {theirs.origin} is "
                f"{theirs.dtype}. Save both with one type."
            )
    return replace(
        other,
        inputs=dict(zip(train.inputs, other.inputs.values(), strict=True)),
        labels=dict(zip(train.labels, other.labels.values(), strict=True)),
    )


def describe_inputs(splits: dict[str, Examples], with_nan: Collection[str] = ()) -> dict[str, Input]:
    described = {}
    for name, first in splits["train"].inputs.items():
        columns = [examples.inputs[name] for examples in splits.values()]
        for column in columns:
            # A size that is fixed in training is part of the model; only lengths may still vary elsewhere.
            pairs = list(zip(first.shape, column.shape, strict=False))
            if any(ours not in (None, theirs) for ours, theirs in (pairs[-1:] if first.ragged else pairs)):
                raise _other_shape(first, column)
        axes = zip(*(column.shape for column in columns), strict=False)
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)
        # A table's model takes missing values even if the training data had none.
        missing = splits["train"].takes_nan and first.dtype.kind == "f" and bool(first.table_columns)
        shape = first.picture.pixels if first.picture and first.picture.pixels else shape
        described[name] = Input(
            shape, _fed_type(columns), first.table_columns, missing or name in with_nan, first.picture
        )
    return described


def _fed_type(columns: list[Column]) -> str:
    """Integers are fed as floats if some split has floats: pandas makes those of integers that once had a gap."""
    if columns[0].table_columns:
        return columns[0].table_columns[0].dtype
    kinds = {column.dtype.kind for column in columns}
    if kinds & set("SUf"):
        return "float32" if "f" in kinds else "string"
    return np.result_type(*(column.dtype for column in columns)).name
