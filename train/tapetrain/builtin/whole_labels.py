"""Tell what whole numbers as labels are to a built-in model, where the inputs or their distribution show it."""

import re

import numpy as np

from tapetrain.baselines.following import find_followed
from tapetrain.builtin import input_kinds
from tapetrain.data.labels import FEW_VALUES
from tapetrain.data.prepared import Data
from tapetrain.data.sample import of_column
from tapetrain.data.statistics import LabelStatistics
from tapetrain.data.token_ids import are_tokens
from tapetrain.settings import Settings

# Parts of the names of Keras's and the job's own losses and metrics. A built-in model has no others.
_FOR_CLASSES = re.compile(r"crossentropy|categorical|accuracy|precision|recall|f1|\b(ce|acc)\b")


def task_of(name: str, data: Data, settings: Settings, by_distribution: bool) -> str:
    """A task, or auto where the usual reading of labels holds."""
    labels = data.statistics["train"].labels[name]
    if not labels.whole or data.train.labels[name].dtype.kind == "b":
        return "auto"
    is_bump = _has_one_bump(labels)
    if (_continues_counts(name, data) or (is_bump and by_distribution)) and not _needs_classes(name, data, settings):
        return "regression"
    return "multiclass" if not is_bump and _are_ids_of_an_input(labels, data) else "auto"


def _has_one_bump(labels: LabelStatistics) -> bool:
    """Whether the counts rise smoothly to one peak and fall away again, as the sizes of numbered classes do not."""
    counts = np.array([count for _, count in labels.counts or ()], np.float64)
    if len(counts) <= FEW_VALUES:
        return False
    neighbours = np.corrcoef(np.sqrt(counts[:-1]), np.sqrt(counts[1:]))[0, 1] if counts[1:-1].std() else 0.0
    return bool(neighbours > 0.8 and max(counts[0], counts[-1]) < 0.3 * counts.max())


def _continues_counts(name: str, data: Data) -> bool:
    train = data.train
    if not (train.windowed and (followed := find_followed(train, name, data.peers))):
        return False
    windows = np.array(of_column(train, train.inputs[followed.input], 1024))
    windows = windows.reshape(*windows.shape[:2], -1)
    return any(input_kinds.are_counts(windows[..., channel]) for channel in followed.channels[:32])


def _are_ids_of_an_input(labels: LabelStatistics, data: Data) -> bool:
    """Whether they span the range of an input of tokens, and lie in it as its own ids do."""
    if not labels.counts or len(labels.counts) <= FEW_VALUES:
        return False
    values, counts = np.array(labels.counts, np.float64).T
    for name, (_, greatest) in data.statistics["train"].ranges.items():
        if values[0] < 0 or not 0.7 * greatest <= values[-1] <= 1.1 * greatest + 4:
            continue
        sample = of_column(data.train, data.train.inputs[name])
        if are_tokens(data.inputs[name], sample):
            ids = np.concatenate(sample)
            below = counts[(values > 0) & (values <= np.median(ids[ids > 0]))].sum() / counts[values > 0].sum()
            if 0.3 < below < 0.7:
                return True
    return False


def _needs_classes(name: str, data: Data, settings: Settings) -> bool:
    """Whether a setting would be refused if this head were a regression."""
    loss, metrics = (settings.per_head(setting, data.train.labels)[name] for setting in ("loss", "metrics"))
    named = " ".join([loss or "", settings.monitor or "", *(metrics or ())]).lower()
    return bool(settings.class_weight or settings.label_smoothing or _FOR_CLASSES.search(named))
