"""The kinds of baseline, once they are fitted. An export holds them for `evaluate`, so this is a stored format."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tapetrain.baselines import effects, features, known
from tapetrain.baselines.linear import activated
from tapetrain.baselines.tfidf import TfIdf

FILE = "assets.extra/baselines.npz"
Inputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Constant:
    title: str
    values: np.ndarray  # One for each unit of the head.

    def predict(self, inputs: Inputs, labels: int) -> np.ndarray:
        """Each baseline gives (examples x `labels`, units). An example has several labels if its head has positions."""
        return np.broadcast_to(self.values, (len(next(iter(inputs.values()))) * labels, len(self.values)))


@dataclass(frozen=True)
class Linear:
    title: str
    readings: dict[str, str]  # How each input becomes features.
    symbols: np.ndarray  # The categories and tokens that have a feature.
    mean: np.ndarray
    spread: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    activation: str

    def predict(self, inputs: Inputs, labels: int) -> np.ndarray:
        logits = self._logits(inputs)
        return activated(logits, self.activation).reshape(len(logits) * labels, -1)

    def _logits(self, inputs: Inputs) -> np.ndarray:
        found = features.table_of(*features.of(inputs, self.readings), self.symbols)
        return features.standardised(found, self.mean, self.spread) @ self.kernel[: len(self.mean)] + self.bias


@dataclass(frozen=True)
class LinearWithText(TfIdf, Linear):
    """The kernel's last rows are for the text."""

    def _logits(self, inputs: Inputs) -> np.ndarray:
        return super()._logits(inputs) + self.matrix(self.cells(inputs)) @ self.kernel[len(self.mean) :]


@dataclass(frozen=True)
class Forecast:
    """Each target's future is the same weighted sum of its own past."""

    title: str
    input: str
    channels: list[int]  # For each target, its place on the input's last axis.
    kernel: np.ndarray  # (last steps, steps ahead)
    bias: np.ndarray  # (steps ahead, targets)
    fill: np.ndarray  # For each target, what stands for a window with no value at all.

    def predict(self, inputs: Inputs, labels: int) -> np.ndarray:
        past = filled(past_of(inputs[self.input], self.channels)[:, -len(self.kernel) :], self.fill)
        return self._after(past, inputs).reshape(len(past) * labels, -1)

    def _after(self, past: np.ndarray, inputs: Inputs) -> np.ndarray:
        return self.kernel.T @ past + self.bias


@dataclass(frozen=True)
class ForecastWithEffects(Forecast):
    """As `Forecast`, for what is left of each target without the effects of the inputs that are known in advance."""

    readings: list[known.Reading]
    effects: np.ndarray  # In the targets' own units, for a level that is counted from `fill`.

    def _after(self, past: np.ndarray, inputs: Inputs) -> np.ndarray:
        readings = [known.Reading(*reading) for reading in self.readings]  # They are stored as lists.
        found = np.concatenate(known.features(readings, inputs), axis=-1)[:, -sum(self.kernel.shape) :]
        added = effects.of(found, past.mean(axis=1, keepdims=True) - self.fill, self.effects)
        before, ahead = np.split(added, [len(self.kernel)], axis=1)
        return super()._after(past - before, inputs) + ahead


Baseline = Constant | Linear | Forecast
# By head, and by the baseline's name in metrics.json. The first is the constant.
Baselines = dict[str, dict[str, Baseline]]
_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (Constant, Linear, LinearWithText, Forecast, ForecastWithEffects)
}


def past_of(windows: np.ndarray, channels: list[int]) -> np.ndarray:
    return windows.reshape(*windows.shape[:2], -1)[..., channels].astype(np.float64)


def filled(past: np.ndarray, fill: np.ndarray) -> np.ndarray:
    """Put its window's mean in place of each missing value."""
    known = ~np.isnan(past)
    if known.all():
        return past
    counts = known.sum(axis=1, keepdims=True)
    means = np.where(counts, np.nansum(past, axis=1, keepdims=True) / np.maximum(counts, 1), fill)
    return np.where(known, past, means)


def write(baselines: Baselines, version: Path) -> None:
    arrays: dict[str, Any] = {}
    described: list[list] = []
    for head, by_name in baselines.items():
        for name, baseline in by_name.items():
            fields = asdict(baseline)
            own = {key: value for key, value in fields.items() if isinstance(value, np.ndarray)}
            arrays |= {f"{len(described)}/{key}": value for key, value in own.items()}
            described.append([head, name, type(baseline).__name__, {key: fields[key] for key in fields.keys() - own}])
    np.savez(version / FILE, rules=json.dumps(described, sort_keys=True), **arrays)


def read(version: Path) -> Baselines:
    baselines: Baselines = {}
    if not (version / FILE).is_file():
        return baselines
    with np.load(version / FILE) as stored:
        for number, (head, name, kind, fields) in enumerate(json.loads(stored["rules"].item())):
            arrays = {key.partition("/")[2]: stored[key] for key in stored if key.startswith(f"{number}/")}
            baselines.setdefault(head, {})[name] = _KINDS[kind](**fields, **arrays)
    return baselines
