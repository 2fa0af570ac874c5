"""The recipe of `model=auto` and `model=tcn`: it chooses what the user left unset, from the data's size and shape."""

import math
from typing import Any, NamedTuple

import numpy as np

from tapetrain.backbones.published import DEFAULT, find_weights
from tapetrain.base.errors import InputError
from tapetrain.base.gpus import gpu_of_host
from tapetrain.base.heads import Head
from tapetrain.base.inputs import Shape
from tapetrain.builtin import families, forecaster, input_kinds, lookahead, whole_labels
from tapetrain.data.holdout.holding_out import AUTO_FRACTION
from tapetrain.data.prepared import Data
from tapetrain.data.sample import of_column
from tapetrain.data.tasks import infer_heads
from tapetrain.settings import MODEL_PREFIX, Choices, Settings

Samples = dict[str, list[np.ndarray]]


class Training(NamedTuple):
    batch_size: int
    epochs: int  # With validation data, the bound on the work.
    patience: int
    learning_rate: float
    weight_decay: float
    dropout: float


def tasks(data: Data, settings: Settings) -> Choices:
    """For any built-in model: the tasks of labels that are counts or the ids of tokens."""
    by_distribution = families.reads_by_kind(settings.model)
    task = {name: whole_labels.task_of(name, data, settings, by_distribution) for name in data.train.labels}
    if set(task.values()) <= {"auto"} or "task" in settings.model_fields_set:
        return {}
    return {"task": task if len(task) > 1 else next(iter(task.values()))}


def choose(data: Data, settings: Settings) -> Choices:
    train, choices = data.train, tasks(data, settings)
    choices |= {"validation_split": AUTO_FRACTION} if data.findings.holdout else {}
    if not families.reads_by_kind(settings.model):
        return _unset(choices, settings)
    heads = infer_heads(data.splits, data.statistics, settings.with_choices(choices))[0]
    samples = {name: of_column(train, column) for name, column in train.inputs.items()}
    positions = set() if train.windowed else {head.positions for head in heads.values()} - {()}
    if revealed := [head for head in heads.values() if _is_revealed_by_later_steps(head, data, samples)]:
        choices["model_causal"] = True
        positions |= {head.positions or (head.units,) for head in revealed}
    is_forecast = bool(heads) and len(forecaster.forecasted_heads(data, heads)) == len(heads)
    if is_forecast and settings.model == "auto" and (train.table or len(data.past_inputs) == 1):
        kinds = dict.fromkeys(data.past_inputs, "forecast")
    else:
        is_sequence = settings.model == "tcn"
        kinds = {name: _kind(data, name, samples[name], positions, is_sequence) for name in data.past_inputs}
    has_pictures = any(described.picture for described in data.inputs.values())
    if backbone := backbone_of(settings, has_pictures):
        kinds = {name: kind.replace("image", "pretrained") for name, kind in kinds.items()}
    is_by_input = len(kinds) > 1 and (has_pictures or not train.table)
    choices["model_reads"] = kinds if is_by_input else next(iter(kinds.values()))
    kinds = families.kinds_by_input(settings.params.get("reads", kinds), data.past_inputs)
    families.check_settings(settings, kinds)
    examples, validates = len(train), "validation" in data.splits
    if backbone:
        if not any("pretrained" in kind for kind in kinds.values()):
            raise InputError("A backbone reads pictures, and the data has none. Set backbone=none.")
        is_frozen = (
            settings.freeze_backbone == "true" if settings.freeze_backbone else not (validates and gpu_of_host())
        )
        choices |= {"backbone": backbone, "freeze_backbone": str(is_frozen).lower()}
        training = _for_a_backbone(None if is_frozen else find_weights(backbone).name, examples, validates)
    elif set(kinds.values()) <= {"table", "columns"}:
        training = _for_tables(examples, validates)
    elif is_forecast:
        training = _for_forecasts(examples, validates)
    else:
        training = _for_networks(set(kinds.values()), list(heads.values()), examples)
    return _unset(choices | _as_choices(training, examples, validates, settings), settings)


def backbone_of(settings: Settings, has_pictures: bool) -> str | None:
    """The name or the folder of the backbone that the model is to have."""
    if settings.model != "auto" or settings.backbone == "none":
        return None
    return settings.backbone or (DEFAULT if has_pictures else None)


def choose_for_fine_tuning(data: Data, settings: Settings, family: str, trained_backbone: str | None) -> Choices:
    """The training settings alone, for today's amount of data."""
    examples, validates = len(data.train), "validation" in data.splits
    if "pretrained" in family:
        training = _for_a_backbone(trained_backbone, examples, validates)
    elif family in ("table", "columns"):
        training = _for_tables(examples, validates)
    elif family == "forecaster":
        training = _for_forecasts(examples, validates)
    else:
        samples = {name: of_column(data.train, column) for name, column in data.train.inputs.items()}
        training = _for_networks({_kind(data, name, samples[name], set(), False) for name in samples}, [], examples)
    choices = _as_choices(training, examples, validates, settings)
    del choices["model_dropout"]
    return _unset(choices | ({"validation_split": AUTO_FRACTION} if data.findings.holdout else {}), settings)


def _unset(choices: Choices, settings: Settings) -> Choices:
    given = settings.model_fields_set | {MODEL_PREFIX + name for name in settings.params}
    return {name: value for name, value in choices.items() if name not in given}


def _kind(data: Data, name: str, sample: list[np.ndarray], positions: set[Shape], is_sequence: bool) -> str:
    described = data.inputs[name]
    if described.picture:
        return "image"
    if data.train.windowed and len(described.shape) == 2:
        return "sequence"
    if described.columns:
        return "sequence" if is_sequence else "columns"
    if described.missing:
        medians = np.array([column.median for column in data.column_statistics[name]]).squeeze()
        sample = [np.where(np.isnan(example), medians, example) for example in sample]
    kind = input_kinds.kind_of(described, sample, positions, is_sequence)
    is_of_counts = data.train.windowed and "tokens" in kind and input_kinds.are_counts(np.array(sample))
    return "sequence" if is_of_counts else kind


def _is_revealed_by_later_steps(head: Head, data: Data, samples: Samples) -> bool:
    is_a_row = not head.positions and head.task == "regression" and head.units > 1
    if data.train.windowed or data.train.table or not (is_a_row or len(head.positions) == 1):
        return False
    labels = of_column(data.train, data.train.labels[head.name])
    with_steps = [
        name for name, described in data.inputs.items() if described.shape and None not in described.shape[1:]
    ]
    return any(lookahead.is_revealed(samples[name], labels, head.ignored) for name in with_steps)


def _as_choices(training: Training, examples: int, validates: bool, settings: Settings) -> Choices:
    """The rate is constant, and the weights are averaged over the last steps. So a run can end, or go on, anywhere."""
    given, of_parts = settings.model_fields_set, settings.batch_of_micro_batches
    choices: Choices = {"model_dropout": training.dropout, "epochs": training.epochs}
    if not of_parts:
        choices["batch_size"] = min(training.batch_size, examples)
    if validates and "epochs" not in given:
        choices["patience"] = training.patience
    if settings.optimizer in (None, "adamw"):
        # The decay is multiplied by the rate, so it is lowered for a higher one.
        rate = training.learning_rate
        decay = training.weight_decay * min(rate / (settings.learning_rate or rate), 1)
        choices |= {"optimizer": "adamw", "learning_rate": rate, "weight_decay": float(f"{decay:.3g}")}
        size = examples if settings.batch_size == "full" else settings.batch_size or of_parts or training.batch_size
        per_epoch = math.ceil(examples / min(int(size), examples)) * settings.updates_per_batch
        steps = per_epoch * (settings.epochs if "epochs" in given else training.epochs)
        if (averaged_steps := min(max(3 * per_epoch, 60), steps / 8)) > 2:
            choices["ema_momentum"] = round(1 - 1 / averaged_steps, 5)
    return choices


def _for_tables(examples: int, validates: bool) -> Training:
    batch_size = _between(2 ** round(math.log2(2 * math.sqrt(examples))), 32, 512)
    # With nothing to stop it, a small table would soon be learned by heart.
    epochs = _between(4_000_000 // examples, 8, 200) if validates else _between(round(examples**0.4), 5, 20)
    dropout = 0.3 if examples < 10_000 else 0.15 if examples < 100_000 else 0.05
    return Training(batch_size, epochs, _between(epochs // 8, 2, 12), 0.003, 0.05, dropout)


def _for_a_backbone(trained: str | None, examples: int, validates: bool) -> Training:
    """`trained` names the backbone, unless it is frozen. A high rate would spoil its features."""
    batch_size = _between(2 ** round(math.log2(math.sqrt(examples))), 16, 128)
    epochs = _between(1_000_000 // examples, 3, 20) if validates else 3
    rate = 1e-3 if trained is None else 1e-4 if trained.startswith("resnet") else 1e-5
    return Training(batch_size, epochs, 4, rate, 0.05, 0.1)


def _for_forecasts(examples: int, validates: bool) -> Training:
    batch_size = _between(2 ** round(math.log2(math.sqrt(examples))), 32, 256)
    # With nothing to check the network on, a short series keeps close to the baseline.
    epochs = _between(1_000_000 // examples, 4, 100) if validates else _between(examples // 500, 1, 5)
    return Training(batch_size, epochs, _between(epochs // 8, 2, 10), 0.002, 0.05, 0.1)


def _for_networks(kinds: set[str], heads: list[Head], examples: int) -> Training:
    """Epochs fall from hundreds on 50 examples to a few on a million."""
    root = math.sqrt(examples)
    batch_size = _between(2 ** round(math.log2(root / 2)), 16, 128)
    # Embeddings are learned by heart sooner, and a label at each position teaches more in each batch.
    quick = kinds & {"tokens", "padded_tokens"} or any(head.positions for head in heads)
    for_600_steps = min(math.ceil(600 / math.ceil(examples / batch_size)), 300)
    epochs = max(round((600 if quick else 2000) / root), for_600_steps, 3)
    patience, is_small = max(epochs // 3, 2), examples < 20_000
    if is_small and kinds & {"image", "image_channels_first"} and not quick:
        return Training(batch_size, epochs, patience, 0.003, 0.5, 0.2)
    return Training(batch_size, epochs, patience, 0.002, 0.1 if is_small else 0.02, 0.1)


def _between(value: Any, least: Any, most: Any) -> Any:
    return max(least, min(value, most))
