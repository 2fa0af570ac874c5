"""Fit a regression's quantiles to the model's misses, and measure how often the labels fall below each."""

from typing import NamedTuple

import numpy as np

from tapetrain.baselines import comparing, features, linear
from tapetrain.data import sample
from tapetrain.judging.judge import Judge
from tapetrain.program.quantiles import Quantiles

_MOST_EXAMPLES = 20_000
_WORTH_OF_TRAINING = 100  # In held-out examples, for the shape of the misses' distribution.


class Misses(NamedTuple):
    clues: np.ndarray  # A row for each example.
    examples: np.ndarray  # For each label: its example's row,
    positions: np.ndarray  # its position in that,
    values: np.ndarray  # and the label less the prediction, for each unit.


def calibrate(judge: Judge, layer: Quantiles) -> dict[str, float] | None:
    """The training misses show how the scale varies, and the held-out ones how large it is.

    Give the coverage on the validation data, with each half of it calibrated by the other.
    """
    training = _misses(judge, layer, "train")
    _fit_scales(layer, training)
    trained = _in_scales(layer, training)
    if "validation" not in judge.data.splits:
        layer.offsets.assign(np.quantile(trained, layer.shares, axis=0).T)
        return None
    validation = _misses(judge, layer, "validation")
    held = _in_scales(layer, validation)
    layer.offsets.assign(_offsets(layer, trained, held, len(validation.clues)))
    if len(held) < 2:
        return None
    halves = np.array_split(held, 2)
    pairs = zip(halves, halves[::-1], strict=True)
    below = [own[..., None] <= _offsets(layer, trained, other, len(validation.clues) // 2) for own, other in pairs]
    return _by_share(layer, np.concatenate(below))


def coverage(judge: Judge, layer: Quantiles, split: str) -> dict[str, float]:
    return _by_share(layer, _in_scales(layer, _misses(judge, layer, split))[..., None] <= layer.offsets.numpy())


def _by_share(layer: Quantiles, is_below: np.ndarray) -> dict[str, float]:
    return dict(zip(map(str, layer.shares), is_below.mean(axis=(0, 1)).tolist(), strict=True))


def _misses(judge: Judge, layer: Quantiles, split: str) -> Misses:
    head, examples = layer.head, judge.data.splits[split]
    by_example, by_label = [], []
    most = min(comparing.most_examples(examples, {head.name: head}), _MOST_EXAMPLES)
    for numbers, batch, answers in judge.answered(examples, most):
        predictions, counted = answers[head.name]
        predictions = predictions.reshape(len(numbers), -1, head.units)
        targets = batch.targets[head.name].reshape(predictions.shape)
        counted = counted.reshape(predictions.shape[:2]) & head.is_label(targets)
        (rows, positions), counts = np.nonzero(counted), counted.any(axis=1)
        by_example.append({"numbers": numbers[counts], "clues": layer.clues(batch.inputs, predictions).numpy()[counts]})
        by_label.append({"numbers": numbers[rows], "positions": positions, "values": (targets - predictions)[counted]})
    of_examples, of_labels = (sample.joined(parts, examples, judge.peers) for parts in (by_example, by_label))
    rows = np.searchsorted(of_examples["numbers"], of_labels["numbers"])
    return Misses(of_examples["clues"], rows, of_labels["positions"] % layer.usual_miss.shape[0], of_labels["values"])


def _fit_scales(layer: Quantiles, misses: Misses) -> None:
    mean, spread = features.scales(misses.clues.astype(np.float64))
    layer.mean.assign(mean)
    layer.spread.assign(spread)
    usual = _means_by(misses.positions, np.abs(misses.values), layer.usual_miss.shape[0])
    layer.usual_miss.assign(np.maximum(usual, 1e-3 * usual.max(axis=0) + 1e-30))
    x = layer.features(misses.clues).numpy().astype(np.float64)
    # The small constant keeps the logarithm finite, but flattens the fit. Each further round makes up for that.
    for _ in range(3 if len(x) >= 50 else 0):
        sizes = _means_by(misses.examples, np.abs(_in_scales(layer, misses)), len(x))
        sizes = sizes if sizes.shape[1] == layer.bias.shape[0] else sizes.mean(axis=1, keepdims=True)
        logarithms = np.log(sizes + 0.3)
        kernel, bias = linear.fit(x, logarithms - logarithms.mean(axis=0), np.ones(len(x)), "", in_order=True)
        layer.kernel.assign_add(kernel)
        layer.bias.assign_add(bias)


def _means_by(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros((count, values.shape[1]))
    np.add.at(sums, groups, values)
    return sums / np.maximum(np.bincount(groups, minlength=count), 1)[:, None]


def _in_scales(layer: Quantiles, misses: Misses) -> np.ndarray:
    scales = layer.scales(misses.clues).numpy()[misses.examples] * layer.usual_miss.numpy()[misses.positions]
    return misses.values / scales


def _offsets(layer: Quantiles, trained: np.ndarray, held: np.ndarray, held_examples: int) -> np.ndarray:
    """Few held-out examples give noisy quantiles, so the training misses, scaled to their size, steady them."""
    growth = np.abs(held).mean(axis=0) / np.maximum(np.abs(trained).mean(axis=0), 1e-30)
    own, steady = (np.quantile(values, layer.shares, axis=0).T for values in (held, trained * growth))
    return (held_examples * own + _WORTH_OF_TRAINING * steady) / (held_examples + _WORTH_OF_TRAINING)
