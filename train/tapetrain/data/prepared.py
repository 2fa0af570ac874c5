"""A job's data: found from the files' headers, and then loaded and checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tapetrain.base import console
from tapetrain.base.channels import Channel, Channels
from tapetrain.base.errors import InputError
from tapetrain.base.inputs import Input, InputStatistics
from tapetrain.base.model_places import BUILT_IN_MODELS
from tapetrain.base.peers import ALONE, Peers
from tapetrain.data import sharding
from tapetrain.data.checking import Check
from tapetrain.data.checksums import Checksums
from tapetrain.data.column_statistics import ColumnStatistics, measure
from tapetrain.data.examples import Examples, ModelTraits
from tapetrain.data.holdout.holding_out import Findings, FirstLook, with_local_copy
from tapetrain.data.keys import NoLabels
from tapetrain.data.opening import describe_inputs, open_splits
from tapetrain.data.order import Order
from tapetrain.data.splits import SplitFiles, choose_splits, choose_tables
from tapetrain.data.statistics import Statistics
from tapetrain.formats import staging
from tapetrain.formats.finding import find_sources
from tapetrain.formats.sources import Source
from tapetrain.settings import Settings

Splits = dict[str, Examples]


@dataclass(frozen=True)
class Data:
    splits: Splits
    inputs: dict[str, Input]
    findings: Findings
    order: Order  # Of the training examples.
    checksums: Checksums = field(default_factory=dict)
    # By input, for each of its columns. Only a table's inputs have these, and those with missing values.
    column_statistics: dict[str, list[ColumnStatistics]] = field(default_factory=dict)
    peers: Peers = ALONE  # For taking samples, where each host has its own files.

    @property
    def train(self) -> Examples:
        return self.splits["train"]

    @property
    def has_weights(self) -> bool:
        return any(examples.weights for examples in self.splits.values())

    @property
    def statistics(self) -> dict[str, Statistics]:
        return self.findings.statistics


def traits_of(
    settings: Settings, model_is_given: bool = False, inputs: Mapping[str, Input] | None = None
) -> ModelTraits:
    """`inputs` are those of a model to fine-tune, as its earlier job described them."""
    built_in, inputs = settings.model in BUILT_IN_MODELS and not model_is_given, inputs or {}
    takes_nan = built_in or settings.allow_nan == "true" or any(described.missing for described in inputs.values())
    return ModelTraits(built_in, takes_nan, inputs)


def find_splits(
    channels: Channels, settings: Settings, model: ModelTraits | None = None, peers: Peers = ALONE
) -> Splits:
    """Read the headers, which are enough to identify the data. Tables have none, so they are converted."""
    sharded = settings.sharded == "true" and peers.count > 1
    listed = {
        channel: sharding.sources_of_all(channel, peers) if sharded else find_sources(channel)
        for channel in dict.fromkeys(channels.given().values())
    }
    return splits_in(listed, channels, settings, model, peers if sharded else ALONE)


def splits_in(
    listed: dict[Channel, list[Source]],
    channels: Channels,
    settings: Settings,
    model: ModelTraits | None = None,
    peers: Peers = ALONE,
) -> Splits:
    model, warnings = model or traits_of(settings), list[str]()
    try:
        found = _files_by_split(listed, channels, settings, model, warnings, peers)
    except NoLabels as error:
        if model.built_in:
            raise
        # A model with its own train_step or compute_loss may need none.
        splits = splits_in(listed, channels, settings.model_copy(update={"label_keys": ()}), model, peers)
        return splits | {"train": replace(splits["train"], missing_labels=str(error))}
    if settings.validation_split and "validation" in found:
        path = found["validation"].sources[0].path
        raise InputError(f"validation_split is set, but {path} already holds validation data. Leave one out.")
    splits = open_splits(found, settings, model, warnings, peers)
    for warning in warnings:
        console.warn(warning)
    describe_inputs(splits)  # Refuses splits whose shapes disagree.
    return {split: sharding.with_shards(examples, peers) for split, examples in splits.items()}


def _files_by_split(
    listed: dict[Channel, list[Source]],
    channels: Channels,
    settings: Settings,
    model: ModelTraits,
    warnings: list[str],
    peers: Peers,
) -> dict[str, SplitFiles]:
    if not listed[channels.given()["train"]][0].is_table:
        if any(described.columns for described in model.inputs.values()):
            raise InputError(f"The model was trained on a table, but {channels.train} holds arrays. Give a table.")
        return choose_splits(channels, listed, settings, warnings)
    from tapetrain.data.tables import convert_splits  # Late, since it imports pyarrow.

    sources = choose_tables(channels, listed, settings, warnings)
    return convert_splits(sources, sources.keys() - channels.given(), settings, model, warnings, peers)


def load_data(splits: Splits, channels: Channels, shuffle: str, look: FirstLook, known: Findings | None = None) -> Data:
    """Make the examples readable at random, check them and hold some out. A resume has most of that `known`."""
    check, settings = look.check, look.check.settings
    folders = [channel for channel in channels.given().values() if isinstance(channel, Path)]
    staging.stage(plan_staging(splits, shuffle), settings.scratch_dir, folders)
    if shuffle == "rows":
        staging.hold_short_rows(splits["train"].stored, settings.scratch_dir)
    findings = known or look.at(splits)
    if findings.holdout:
        sides = findings.holdout.split(splits["train"])
        sides["validation"] = with_local_copy(sides["validation"], settings.scratch_dir)
        sides = {split: sharding.with_shards(side, check.peers) for split, side in sides.items()}
        splits = sides | {split: examples for split, examples in splits.items() if split != "train"}
    findings = findings.model_copy(update={"statistics": check.run(splits, findings.statistics)})
    splits = {split: sharding.with_samples(part, check.peers, split == "train") for split, part in splits.items()}
    order = Order(len(splits["train"]), shuffle, settings.seed, splits["train"].example_bytes)
    inputs = describe_inputs(splits, {name for found in findings.statistics.values() for name in found.with_nan})
    by_column = {
        name: measure(splits["train"], column, check.peers)
        for name, column in splits["train"].inputs.items()
        if inputs[name].columns or inputs[name].missing
    }
    for name, columns in by_column.items() if check.measure_inputs else ():
        if inputs[name].dtype != "string":
            means, variances = [column.mean for column in columns], [column.spread**2 for column in columns]
            findings.statistics["train"].inputs[name] = InputStatistics(mean=means, variance=variances)
    return Data(splits, inputs, findings, order, column_statistics=by_column, peers=check.peers)


def check_for(channels: Channels, settings: Settings, built_in: bool = False, peers: Peers = ALONE) -> Check:
    quick = (settings.check or ("quick" if channels.on_demand else "full")) == "quick"
    return Check(settings, quick, built_in and settings.normalize != "false", peers, built_in)


def plan_staging(splits: Splits, shuffle: str) -> staging.Plan:
    columns = dict.fromkeys(column for examples in splits.values() for column in examples.stored)
    return staging.Plan.of(list(columns), read_by_row=splits["train"].stored if shuffle == "rows" else ())


def converted_bytes(splits: Splits) -> int:
    """About the scratch space that tables take once they are converted. Text counts as short cells."""
    columns = (column for examples in splits.values() for column in examples.stored)
    return sum(
        column.nbytes // column.dtype.itemsize * min(column.dtype.itemsize + 8 * (column.dtype.kind == "S"), 256)
        for column in columns
    )


def shuffle_for(channels: Channels, settings: Settings) -> str:
    return settings.shuffle or ("blocks" if channels.on_demand or channels.on_network else "rows")


def choose_shuffle(
    splits: Splits, channels: Channels, settings: Settings, peers: Peers = ALONE, earlier: str | None = None
) -> str:
    """Choose blocks if rows would need more scratch space than is free. A resume keeps its `earlier` choice."""
    shuffle = shuffle_for(channels, settings)
    if splits["train"].table:  # It has been converted onto a local disk, wherever it came from.
        return settings.shuffle or "rows"
    if earlier == "rows" and channels.on_network and not settings.shuffle:
        return earlier
    if settings.shuffle or shuffle == "blocks":
        return shuffle
    by_rows, by_blocks = (plan_staging(splits, way).scratch_bytes for way in ("rows", "blocks"))
    if earlier:
        return "blocks" if earlier == "blocks" and any(peers.gather(by_rows > by_blocks)) else "rows"
    if not any(peers.gather(by_rows > by_blocks and by_rows > staging.free_bytes(settings.scratch_dir))):
        return "rows"
    console.warn(
        f"There is too little scratch space to inflate the training data ({console.size(by_rows)}), so it is read in "
        "place, with shuffle=blocks. For shuffle=rows, set scratch_dir to a larger disk."
    )
    return "blocks"
