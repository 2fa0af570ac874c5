"""Set a job's data up: `open_data` reads the files' headers, and `load` then reads and checks the examples."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from tapetrain.base import console
from tapetrain.base.channels import Channels
from tapetrain.base.inputs import Input, InputStatistics
from tapetrain.base.peers import ALONE, Peers
from tapetrain.data import sharding
from tapetrain.data.checking import Check
from tapetrain.data.checksums import Checksums
from tapetrain.data.column_statistics import ColumnStatistics, measure
from tapetrain.data.examples import Examples, Splits
from tapetrain.data.holdout.holding_out import Findings, first_look, held_out, without_trained_examples
from tapetrain.data.holdout.trained import Trained
from tapetrain.data.needs import DataNeeds
from tapetrain.data.opening import Listing, describe_inputs, find_splits
from tapetrain.data.order import Order
from tapetrain.data.statistics import Statistics
from tapetrain.formats import staging
from tapetrain.settings import Choices, Settings
from tapetrain.storage import scratch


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
    def past_inputs(self) -> dict[str, Input]:
        """The inputs that end with the window, or all of them if all are known over a forecast's horizon."""
        known = self.train.known_ahead
        return {name: described for name, described in self.inputs.items() if name not in known} or self.inputs

    @property
    def has_weights(self) -> bool:
        return any(examples.weights for examples in self.splits.values())

    @property
    def statistics(self) -> dict[str, Statistics]:
        return self.findings.statistics

    def left_out(self, split: str) -> int:
        """How many of the examples that were given for a split are not scored, since they were trained on."""
        new = self.findings.new_examples.get(self.splits[split].fingerprint)
        return new.left_out if new and split != "train" else 0


@dataclass(frozen=True)
class OpenedData:
    """Data that can be identified, but whose examples have not been read yet."""

    splits: Splits
    channels: Channels
    settings: Settings  # With `shuffle`, `check` and `ignore_label` resolved.
    needs: DataNeeds
    peers: Peers

    def resolved_horizon(self) -> Choices:
        """What horizon=auto came to, unless that is 0."""
        cut = self.splits["train"].cut
        horizon = cut.span - cut.window if cut else 0
        return {"horizon": horizon} if horizon and self.settings.horizon is None else {}

    def load(self, known: Findings | None = None, trained: Trained | None = None) -> Data:
        """Stage the examples, check them and hold some out.

        A resume has most of that `known`. `trained` records the examples that the model has already been trained on.
        """
        settings, peers = self.settings, self.peers
        check = Check(settings, self.needs, peers, settings.check == "quick", self.needs.measures_inputs)
        with scratch.located_in(settings.scratch_dir):
            splits = self._staged()
            findings = known or first_look(splits, check, trained)
            if findings.holdout:
                parts = held_out(splits.pop("train"), findings.holdout, peers)
                splits = parts | splits
            splits, findings = without_trained_examples(splits, findings, check)
            findings = findings.model_copy(update={"statistics": check.run(splits, findings.statistics)})
        splits = {split: sharding.with_samples(part, peers, split == "train") for split, part in splits.items()}
        train = splits["train"]
        inputs = describe_inputs(splits, {name for found in findings.statistics.values() for name in found.with_nan})
        by_column = {
            name: measure(train, column, peers)
            for name, column in train.inputs.items()
            if inputs[name].columns or inputs[name].missing
        }
        for name, columns in by_column.items():
            if not self.needs.inputs:  # A model that is fine-tuned keeps its vocabularies.
                inputs[name] = _with_vocabularies(inputs[name], columns)
            if check.measure_inputs and inputs[name].dtype != "string":
                means, variances = [column.mean for column in columns], [column.spread**2 for column in columns]
                findings.statistics["train"].inputs[name] = InputStatistics(mean=means, variance=variances)
        order = Order(len(train), settings.shuffle or "rows", settings.seed, train.example_bytes)
        return Data(splits, inputs, findings, order, column_statistics=by_column, peers=peers)

    def glance(self) -> Data:
        """The training data with its labels counted, but with few of its inputs read and none held out."""
        splits = {"train": self.splits["train"]}
        statistics = Check(self.settings, self.needs, self.peers, quick=True, measure_inputs=False).run(splits, {})
        splits["train"] = train = sharding.with_samples(splits["train"], self.peers, trains=True)
        inputs = describe_inputs(splits)
        by_column = {name: measure(train, train.inputs[name], self.peers) for name in inputs if inputs[name].columns}
        return Data(splits, inputs, Findings(statistics=statistics), Order(len(train)), column_statistics=by_column)

    @property
    def has_pictures(self) -> bool:
        return any(column.picture for column in self.splits["train"].inputs.values())

    def _staged(self) -> Splits:
        folders = [channel for channel in self.channels.given().values() if isinstance(channel, Path)]
        staged = staging.stage(plan_staging(self.splits, self.settings.shuffle), folders)
        splits = {split: examples.staged(staged) for split, examples in self.splits.items()}
        held = staging.hold_short_rows(splits["train"].stored) if self.settings.shuffle == "rows" else {}
        return {split: examples.staged(held) for split, examples in splits.items()}


def _with_vocabularies(described: Input, statistics: list[ColumnStatistics]) -> Input:
    columns = [
        replace(column, vocabulary=found.vocabulary if column.type == "category" else (), rare=found.rare)
        for column, found in zip(described.columns, statistics, strict=False)
    ]
    return replace(described, columns=tuple(columns))


def open_data(
    channels: Channels,
    settings: Settings,
    needs: DataNeeds,
    peers: Peers = ALONE,
    earlier_shuffle: str | None = None,
    listing: Listing | None = None,
) -> OpenedData:
    """A resume gives its `earlier_shuffle`. A caller that has listed the channels' files gives that `listing`."""
    splits = find_splits(channels, settings, needs, peers, listing)
    with scratch.located_in(settings.scratch_dir):
        shuffle = _resolved_shuffle(splits, channels, settings, peers, earlier_shuffle)
    resolved: Choices = {"shuffle": shuffle, "check": settings.check or ("quick" if channels.on_demand else "full")}
    if gaps := {name: str(label) for part in splits.values() for name, label in part.labels_for_gaps.items()}:
        given = settings.per_head("ignore_label", splits["train"].labels)
        resolved["ignore_label"] = gaps | {name: label for name, label in given.items() if label is not None}
    return OpenedData(splits, channels, settings.model_copy(update=resolved), needs, peers)


def plan_staging(splits: Splits, shuffle: str | None) -> staging.Plan:
    columns = dict.fromkeys(column for examples in splits.values() for column in examples.stored)
    return staging.Plan.of(list(columns), read_by_row=splits["train"].stored if shuffle == "rows" else ())


def converted_bytes(splits: Splits) -> int:
    """About the scratch space that tables take once they are converted. Text counts as short cells."""
    columns = (column for examples in splits.values() for column in examples.stored)
    return sum(
        column.nbytes // column.dtype.itemsize * min(column.dtype.itemsize + 8 * (column.dtype.kind == "S"), 256)
        for column in columns
    )


def _resolved_shuffle(splits: Splits, channels: Channels, settings: Settings, peers: Peers, earlier: str | None) -> str:
    """Choose blocks on slow storage, or if rows would need more scratch space than is free."""
    by_rows, by_blocks = (plan_staging(splits, way).scratch_bytes for way in ("rows", "blocks"))
    needs_room = by_rows > by_blocks and not settings.shuffle
    # Every host gathers here, whatever its data, since the hosts have yet to compare theirs.
    of_hosts = peers.gather([needs_room, needs_room and by_rows > scratch.free_bytes()])
    needs_room, lacks_room = map(any, zip(*of_hosts, strict=True))
    if settings.shuffle:
        return settings.shuffle
    # A table has been converted onto a local disk, wherever it came from.
    if splits["train"].table or (earlier == "rows" and channels.on_network):
        return "rows"
    if channels.prefers_large_reads:
        return "blocks"
    if earlier:
        return "blocks" if earlier == "blocks" and needs_room else "rows"
    if lacks_room:
        console.warn(
            f"There is too little scratch space to inflate the training data ({console.size(by_rows)}), so it is read "
            "in place, with shuffle=blocks. For shuffle=rows, set scratch_dir to a larger disk."
        )
    return "blocks" if lacks_room else "rows"
