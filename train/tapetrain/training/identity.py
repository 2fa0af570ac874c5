"""What makes a run this run. A checkpoint is continued only if all of it is the same."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tapetrain.base.errors import InputError
from tapetrain.base.heads import Label
from tapetrain.hosts.cluster import Cluster
from tapetrain.settings import MODEL_PREFIX, TABLE, Settings

Config = dict[str, Any]
Comparison = tuple[str, Any, Any]  # What is compared, in words, and its two values.
# May change on a resume; or are compared by what they lead to, such as the model's layers or the data's content.
_NOT_COMPARED = {
    *("epochs", "patience", "micro_batch_size", "accumulation_steps", "checkpoint_seconds", "scratch_dir"),
    *("resume", "check", "xla", "model", "batch_size", "input_keys", "label_keys", "weight_key", "task"),
    *("positive_label", "optimizer", "learning_rate", "keep", "monitor", "decay_steps", "callbacks", "verbose"),
    "augment",
}
_MAY_CHANGE_ON_CONTINUE = {
    *("batch_size", "lr_schedule", "warmup_steps", "decay", "decay_steps", "clip_norm", "weight_decay"),
    *(
        f"{key} of the optimizer"
        for key in ("learning_rate", "weight_decay", "global_clipnorm", "clipnorm", "clipvalue")
    ),
}


class Stage(BaseModel):
    """Where the learning rate's schedule began, and with which settings."""

    step: int = 0
    epoch: int = 0
    settings: Config = {}


class DataIdentity(BaseModel):
    """The part that is known before TensorFlow is imported."""

    settings: Config
    model_settings: Config
    train: str
    validation: str | None

    @classmethod
    def of(cls, settings: Settings, shuffle: str, fingerprints: dict[str, str]) -> "DataIdentity":
        values = settings.model_dump(mode="json") | {"shuffle": shuffle}
        return cls(
            settings={name: values[name] for name in TABLE if name not in _NOT_COMPARED},
            model_settings={
                MODEL_PREFIX + name: value for name, value in settings.model_dump(mode="json")["params"].items()
            },
            train=fingerprints["train"],
            validation=fingerprints.get("validation"),
        )

    def compared_with(self, other: "DataIdentity") -> Iterator[Comparison]:
        for name, value in other.settings.items():
            # A setting that an earlier release lacked had its default there.
            yield name, self.settings.get(name, TABLE[name].default), value
        yield "the model's settings", self.model_settings, other.model_settings
        yield "the train data", self.train, other.train
        yield "the validation data", self.validation, other.validation


class HeadIdentity(BaseModel):
    task: str
    loss: str
    weight: float
    classes: list[Label]


class ModelIdentity(BaseModel):
    batch_size: int
    monitor: str | None
    keep: str
    decay_steps: int
    metrics: list[str]
    layers: list[str]
    weights: list[list[int | bool]]  # Each one's shape, and whether it is trainable.
    file: str | None  # The checksum of the .keras file that the run started from.
    heads: dict[str, HeadIdentity]
    optimizer: Config
    loss_configs: dict[str, Config]
    layer_configs: list[Config]
    behaviour: dict[str, list[float]] = {}  # See behaviour.py.
    coarse: bool = False  # Whether that was computed on a GPU, or in 16 bits.
    began_in_version_1: bool = False
    outputs_with_saved_weights: list[float] = []  # What format version 1 has instead.

    def compared_with(self, other: "ModelIdentity") -> Iterator[Comparison]:
        for name in ("batch_size", "monitor", "keep", "decay_steps"):
            yield name, getattr(self, name), getattr(other, name)
        yield "the metrics", self.metrics, other.metrics
        yield "the model's layers", self.layers, other.layers
        yield "the model's weights", self.weights, other.weights
        if self.file and other.file:
            yield "the model's file", self.file, other.file
        for name, head in other.heads.items():
            yield f"the head {name}", self.heads.get(name, head), head
            yield from _configs(f"the loss of {name}", self.loss_configs.get(name, {}), other.loss_configs[name])
        yield from _configs("the optimizer", self.optimizer, other.optimizer)
        for index, (kind, *configs) in enumerate(
            zip(other.layers, self.layer_configs, other.layer_configs, strict=False)
        ):
            yield from _configs(f"layer {index} ({kind})", *configs)


def _configs(owner: str, ours: Config, theirs: Config) -> Iterator[Comparison]:
    """These keys are Keras's own, and another release of Keras may have others."""
    return ((f"{key} of {owner}", ours[key], theirs[key]) for key in theirs if key in ours)


def differences(comparisons: Iterable[Comparison], continuing: bool) -> str:
    """The first few, in words."""
    found = [
        f"{name} was {was!s:.200} and is {now!s:.200}"
        for name, was, now in comparisons
        if _differ(was, now) and not (continuing and name in _MAY_CHANGE_ON_CONTINUE)
    ]
    return "; ".join(found[:4])


def check_same_run(comparisons: Iterable[Comparison], folder: Path, continuing: bool) -> None:
    comparisons = list(comparisons)
    if found := differences(comparisons, continuing):
        raise another_run(folder, found, can_continue=not differences(comparisons, continuing=True))


def check_same_on_hosts(ours: DataIdentity, settings: Settings, cluster: Cluster) -> None:
    also = {"epochs": settings.epochs, "batch_size": settings.batch_size}
    everyone = cluster.gather([ours.model_dump(), also])
    (first, first_also), addresses = everyone[0], cluster.hosts.addresses
    for address, (theirs, their_also) in zip(addresses, everyone, strict=True):
        comparisons = DataIdentity(**first).compared_with(DataIdentity(**theirs))
        for name, one, other in (*comparisons, *((name, first_also[name], their_also[name]) for name in also)):
            if one != other:
                raise InputError(
                    f"The hosts differ in {name}: {addresses[0]} has {one}, but {address} has {other}. "
                    "Every host needs the same settings and all of the same data."
                )


def _differ(*values: Any) -> bool:
    """As JSON, where a tuple is a list."""
    first, second = json.loads(json.dumps(values, default=dict))
    return first != second


def another_run(folder: Path, difference: str, can_continue: bool = False) -> InputError:
    advice = "Set resume=continue to go on from it with these settings. " if can_continue else ""
    return InputError(
        f"{folder} holds a checkpoint of another run: {difference}. {advice}"
        "Set resume=never to move that run aside and start afresh, or choose another output."
    )
