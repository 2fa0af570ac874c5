"""What makes a run this run. A checkpoint is continued only if all of it is the same."""

import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from tapetrain.base.console import shortened
from tapetrain.base.errors import InputError
from tapetrain.base.heads import Label
from tapetrain.base.names import SPLITS
from tapetrain.base.user_code import UsersCode
from tapetrain.data.examples import Examples, Splits
from tapetrain.hosts.cluster import Cluster
from tapetrain.settings import AUTO_IS_UNSET, MODEL_PREFIX, TABLE, Settings

Config = dict[str, Any]
Comparison = tuple[str, Any, Any]  # What is compared, in words, and its two values.
# These may change on a resume, or are compared by what they lead to, such as the model's layers or the data's content.
_NOT_COMPARED = {
    *("epochs", "patience", "micro_batch_size", "accumulation_steps", "checkpoint_seconds", "scratch_dir"),
    *("resume", "check", "xla", "model", "batch_size", "input_keys", "label_keys", "weight_key", "task"),
    *("positive_label", "optimizer", "learning_rate", "keep", "monitor", "decay_steps", "callbacks", "verbose"),
    *("augment", "gate", "ignore_keys", "allow_nan", "allow_inexact_split", "quantiles", "deterministic"),
    "mlflow_uri",
}
_SHARDS = "what each host holds (a sharded run resumes only on the same shards)"
_CHANGES = {"outputs": "the model gives other outputs", "training": "training gives another loss or other gradients"}
_OF_THE_OPTIMIZER = ("learning_rate", "weight_decay", "global_clipnorm", "clipnorm", "clipvalue")
_MAY_CHANGE_ON_CONTINUE = {
    *("batch_size", "lr_schedule", "warmup_steps", "decay", "decay_steps", "clip_norm", "weight_decay", "augment"),
    "batch_norm",
    *(f"{key} of the optimizer" for key in _OF_THE_OPTIMIZER),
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
    augmented: bool = False
    shards: str | None = None  # Which host has which training files.
    built_in: str = ""  # The name of the model, unless it is a user's.

    @classmethod
    def of(cls, settings: Settings, splits: Splits, code: UsersCode, model: str) -> "DataIdentity":
        validation = splits.get("validation")
        return cls(
            settings=_compared(settings),
            model_settings=_of_the_model(settings),
            train=splits["train"].fingerprint,
            validation=validation.fingerprint if validation and not validation.held_out else None,
            augmented=bool(code.augment or settings.augment),
            built_in=model,
            shards=_layout(splits["train"]),
        )

    def with_settings(self, settings: Settings) -> "DataIdentity":
        """The identity of a run on the same data with these settings."""
        changes = {"settings": _compared(settings), "model_settings": _of_the_model(settings)}
        return self.model_copy(update=changes | {"augmented": bool(settings.augment)})

    @property
    def shuffle(self) -> str:
        return self.settings["shuffle"]

    def compared_with(self, other: "DataIdentity") -> Iterator[Comparison]:
        for name, value in other.settings.items():
            if (name, value) != ("allow_overlap", "true"):  # A run may come to allow it, but not take that back.
                yield name, self.settings.get(name, TABLE[name].default), value
        if "built_in" in self.model_fields_set:  # What a checkpoint does not record is taken to be unchanged.
            yield "model", self.built_in or "your own", other.built_in or "your own"
        yield "the model's settings", self.model_settings, other.model_settings
        yield "the train data", self.train, other.train
        yield "the validation data", self.validation, other.validation
        yield "augment", "on" if self.augmented else "off", "on" if other.augmented else "off"
        yield _SHARDS, self.shards, other.shards


def _compared(settings: Settings) -> Config:
    values = settings.model_dump(mode="json")
    values |= {name: values[name] or 0 for name in AUTO_IS_UNSET}  # Any other value that auto came to is a choice.
    if settings.precision == "auto":  # It builds the same model, whatever a GPU then trains it in.
        values["precision"] = "float32"
    return {name: values[name] for name in TABLE if name not in _NOT_COMPARED}


def _of_the_model(settings: Settings) -> Config:
    return {MODEL_PREFIX + name: value for name, value in settings.model_dump(mode="json")["params"].items()}


def _layout(train: Examples) -> str | None:
    owners = zlib.crc32(json.dumps([file.host for file in train.files]).encode())
    return f"the files {owners:08x}" if train.shards else None


class HeadIdentity(BaseModel):
    task: str
    loss: str
    weight: float
    classes: list[Label]


class AugmentIdentity(BaseModel):
    name: str
    results: list[float]  # Of a few examples. Empty if the function does not repeat itself.

    def compared_with(self, other: "AugmentIdentity") -> Iterator[Comparison]:
        yield "augment", self.name, other.name
        was, now = np.array(self.results), np.array(other.results)
        if was.size and was.shape == now.shape and not np.allclose(was, now, 1e-4, 1e-5 * np.abs(was).max()):
            yield "augment", f"a function {self.name}", "one that gives other examples"


class ModelIdentity(BaseModel):
    batch_size: int
    monitor: str | None
    keep: str
    decay_steps: int
    metrics: list[str] = []
    layers: list[str]
    weights: list[list[int | bool]]  # Each one's shape, and whether it is trainable.
    file: str | None  # The checksum of the .keras file that the run started from.
    heads: dict[str, HeadIdentity]
    optimizer: Config
    loss_configs: dict[str, Config]
    layer_configs: list[Config]
    behaviour: dict[str, list[float]] = {}  # What the model computes with fixed weights: see training/behaviour.py.
    coarse: bool = False  # Whether that was computed on a GPU, or in 16 bits.
    augment: AugmentIdentity | None = None

    def compared_with(self, other: "ModelIdentity") -> Iterator[Comparison]:
        for name in ("batch_size", "monitor", "keep", "decay_steps"):
            yield name, getattr(self, name), getattr(other, name)
        if "metrics" in self.model_fields_set:
            yield "the metrics", self.metrics, other.metrics
        yield "the model's layers", self.layers, other.layers
        yield "the model's weights", self.weights, other.weights
        if self.augment and other.augment:
            yield from self.augment.compared_with(other.augment)
        if self.file and other.file:
            yield "the model's file", self.file, other.file
        for name, head in other.heads.items():
            yield f"the head {name}", self.heads.get(name, head), head
            yield from _configs(f"the loss of {name}", self.loss_configs.get(name, {}), other.loss_configs[name])
        yield from _configs("the optimizer", self.optimizer, other.optimizer)
        layers = zip(other.layers, self.layer_configs, other.layer_configs, strict=False)
        for index, (kind, *configs) in enumerate(layers):
            yield from _configs(f"layer {index} ({kind})", *configs)


def _configs(owner: str, ours: Config, theirs: Config) -> Iterator[Comparison]:
    """Compare the keys that both configs have, since another release of Keras may have others."""
    return ((f"{key} of {owner}", ours[key], theirs[key]) for key in theirs if key in ours)


def differences(comparisons: Iterable[Comparison], continuing: bool) -> str:
    """The first few differences, in words."""
    found = [
        f"{name} was {shortened(str(was), 200)} and is {shortened(str(now), 200)}"
        for name, was, now in comparisons
        if _differ(was, now) and not (continuing and name in _MAY_CHANGE_ON_CONTINUE)
    ]
    return "; ".join(found[:4])


def check_same_run(comparisons: Iterable[Comparison], folder: Path, continuing: bool) -> None:
    comparisons = list(comparisons)
    if found := differences(comparisons, continuing):
        raise _another_run(folder, found, can_continue=not differences(comparisons, continuing=True))


def check_same_model(saved: ModelIdentity, current: ModelIdentity, folder: Path, continuing: bool) -> None:
    check_same_run(saved.compared_with(current), folder, continuing)
    tolerance = 5e-2 if saved.coarse or current.coarse else 1e-3
    for name in saved.behaviour.keys() & current.behaviour.keys():
        was, now = np.array(saved.behaviour[name]), np.array(current.behaviour[name])
        noise = 0.05 * tolerance * np.abs(was).max(initial=0)
        if was.shape != now.shape or not np.allclose(was, now, tolerance, noise):
            raise _another_run(folder, f"with the same weights, {_CHANGES[name]}, so its code has changed")


def check_same_settings(settings: Settings, cluster: Cluster) -> None:
    values = _compared(settings) | {"the model's settings": _of_the_model(settings)}
    values |= {"epochs": settings.epochs, "batch_size": settings.batch_size, "check": settings.check}
    _check_same_on_hosts(values, cluster, "Every host needs the same settings.")


def check_same_data(splits: Splits, cluster: Cluster) -> None:
    values = {f"the {split} data": splits[split].fingerprint if split in splits else None for split in SPLITS}
    _check_same_on_hosts(values, cluster, "Every host needs all of the same data, or the setting sharded=true.")


def _check_same_on_hosts(values: Config, cluster: Cluster, advice: str) -> None:
    everyone, addresses = cluster.gather(json.loads(json.dumps(values))), cluster.hosts.addresses
    for address, theirs in zip(addresses, everyone, strict=True):
        for name, first in everyone[0].items():
            if theirs.get(name) != first:
                raise InputError(
                    f"The hosts differ in {name}: {addresses[0]} has {first}, but {address} has {theirs.get(name)}. "
                    + advice
                )


def _differ(*values: Any) -> bool:
    """Compare as JSON, where a tuple equals a list."""
    first, second = json.loads(json.dumps(values, default=dict))
    return first != second


def _another_run(folder: Path, difference: str, can_continue: bool = False) -> InputError:
    advice = "Set resume=continue to go on from it with these settings. " if can_continue else ""
    return InputError(
        f"{folder} holds a checkpoint of another run: {difference}. {advice}"
        "Set resume=never to move that run aside and start afresh, or choose another output."
    )
