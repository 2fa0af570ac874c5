"""The plan: what a job is about to do, as the rows that it prints."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from tapetrain.backbones import published
from tapetrain.backbones.remembering import backbones_in
from tapetrain.base import console
from tapetrain.base.console import counted
from tapetrain.base.hardware import Hardware
from tapetrain.base.heads import Head
from tapetrain.base.inputs import ColumnFacts
from tapetrain.base.runtime import keras
from tapetrain.data.examples import Examples
from tapetrain.data.streaming.loader import Loader
from tapetrain.data.windows import Windows
from tapetrain.kernels import library
from tapetrain.run import Run
from tapetrain.training.execution import FAST_KERNELS, ExecutionPlan, would_gain_from_bfloat16
from tapetrain.training.runner import Runner

Rows = dict[str, str | None]
_MOST_COLUMNS = 60


def plan_of(run: Run) -> dict[str, str]:
    trainer = run.trainer
    rows = _data_rows(run, trainer.runner.loader, trainer.scorer.heads) | _training_rows(run)
    return {title: text for title, text in rows.items() if text}


def _data_rows(run: Run, loader: Loader, heads: Mapping[str, Head]) -> Rows:
    data, train, augmentation = run.data, run.data.train, loader.augmentation
    rows: Rows = {split: _split(examples) for split, examples in data.splits.items()}
    if holdout := data.findings.holdout:
        rows["validation"] = "; ".join([_split(data.splits["validation"]), *holdout.notes])
    for split, examples in data.splits.items():
        if left_out := data.left_out(split):
            rows[split] = f"{_split(examples)}; {counted(left_out, 'other')} left out, for their overlap with training"
    rows["windows"] = str(Windows.of(train) or "")
    rows["augment"] = f"{augmentation.name}, on each training example" if augmentation else None
    for name, described in data.inputs.items():
        missing = "; NaN is a missing value" if described.missing else ""
        rows[f"input {name}"] = f"{described.shape} {described.dtype}{_origin(name, train.inputs[name].key)}{missing}"
    rows |= _column_rows(train.table)
    for name, head in heads.items():
        notes = "; ".join([head.describe(), *_head_notes(run, name)])
        rows[f"head {name}"] = notes + _origin(name, train.labels[name].key)
    if train.weights:
        each = "position" if loader.format.weights_shape else "example"
        rows["weights"] = f"one per {each}, from the key {train.weights.key!r}"
    return rows


def _training_rows(run: Run) -> Rows:
    trainer, model = run.trainer, run.served.model
    runner, learner = trainer.runner, trainer.learner
    chosen = {name: value for name, value in run.description.recipe.items() if run.settings.value_of(name) == value}
    steps = counted(runner.batching.steps_per_epoch, "step")
    return {
        "model": _model(model, learner.update.optimizers, run.description.model.optimizer),
        "backbone": _backbones(model, run.settings.backbone),
        "chosen": " ".join(f"{name}={_spelt(value)}" for name, value in chosen.items()),
        "step": runner.describe_step(),
        "split": runner.split_note,
        "export": run.served.describe(),
        "monitor": trainer.best.describe(),
        "device": runner.describe_devices(),
        "recurrent": _recurrent_note(runner.training.plan),
        "precision": _precision_note(runner, learner.devices.hardware),
        "batch": str(runner.batching),
        "length": f"{counted(trainer.epochs, 'epoch')} of {steps}, shuffle={run.settings.shuffle}",
    }


def _model(model: keras.Model, optimizers: Sequence[keras.Optimizer], optimizer_config: Mapping[str, Any]) -> str:
    rate = optimizer_config.get("learning_rate")
    total, trainable = (sum(math.prod(it.shape) for it in some) for some in (model.weights, model.trainable_weights))
    names = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
    at_rate = f" at learning_rate {rate:.4g}" if isinstance(rate, float) else ""
    return f"{model.name}, {total:,} parameters ({trainable:,} trainable), {names or 'no optimizer'}{at_rate}"


def _backbones(model: keras.Model, setting: str | None) -> str:
    return "; ".join(
        published.describe(backbone.name.removeprefix(published.LAYER_PREFIX), setting)
        + (", fine-tuned" if backbone.trainable_weights else ", frozen")
        for backbone in backbones_in(model)
    )


def _recurrent_note(plan: ExecutionPlan) -> str | None:
    """What the LSTM and GRU layers run on. They are named only where they have to do without the fastest kernel."""
    notes = [kernel if kernel in FAST_KERNELS else f"{name!r} on {kernel}" for name, kernel in plan.recurrent]
    if notes and plan.native_kernels and plan.xla == "none":
        if not (loaded := library.load()):
            return (
                "standard operations, which are slower: the native kernel is not built. "
                "Install tapetrain again, on Linux with a C compiler"
            )
        notes = [f"{note}, with {loaded.instructions}" if note in FAST_KERNELS else note for note in notes]
    return "; ".join(dict.fromkeys(notes)) or None


def _precision_note(runner: Runner, hardware: Hardware) -> str | None:
    if runner.training.plan.bfloat16:
        return "convolutions train in bfloat16; the weights, validation and the export are float32"
    if would_gain_from_bfloat16(hardware, runner.facts, runner.batching):
        return "float32; precision=mixed_bfloat16 would train this model faster, with coarser rounding"
    return None


def _head_notes(run: Run, name: str) -> list[str]:
    head, output_of = run.description.model.heads[name], run.served.network.output_of
    notes = ["the model's own loss" if head.loss == "the model's own" else head.loss]
    if output := run.served.heads.get(name):
        notes += [output.describe(), f"output {output_of[name]!r}" if len(output_of) > 1 else ""]
    by_default = run.settings.task == "auto" or "task" in run.description.recipe
    if head.task == "regression" and run.data.statistics["train"].labels[name].whole and by_default:
        notes.append("these whole numbers are read as quantities, which task=multiclass overrides")
    return [note for note in notes if note]


def _column_rows(table: Sequence[ColumnFacts]) -> dict[str, str]:
    """A row for each column of a table. Of very many, those that are no plain input come first."""
    shown = set(sorted(table, key=lambda column: column.role == "input")[:_MOST_COLUMNS])
    rows = {f"column {column.name}": column.describe() for column in table if column in shown}
    if len(table) > _MOST_COLUMNS:
        rows["columns"] = f"and {len(table) - _MOST_COLUMNS:,} more, which `tapetrain inspect` lists"
    return rows


def _spelt(value: Any) -> str:
    """As a flag would give it."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _split(examples: Examples) -> str:
    if examples.held_out:
        return f"{len(examples):,} examples, held out of the training data"
    files = examples.files
    source = PurePath(files[0].path).name if len(files) == 1 else f"{len(files):,} files"
    size = console.size(sum(column.nbytes for column in examples.stored))
    read = "streamed from S3" if str(files[0].path).startswith("s3://") else "streamed from disk"
    read = "streamed from scratch space" if examples.table else read
    here = f"sharded as {console.some(examples.shard_sizes)}; this host has " if examples.shards else ""
    return f"{len(examples):,} examples in {source}, {here}{size}, {'held in memory' if examples.in_memory else read}"


def _origin(name: str, key: str) -> str:
    return "" if name == key else f"; from the key {key!r}, renamed to an identifier"
