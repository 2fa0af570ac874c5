"""Fit each head's baselines on a bounded sample of the training examples."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from tapetrain.base.heads import Head
from tapetrain.base.inputs import Batch, InputStatistics
from tapetrain.base.peers import Peers
from tapetrain.baselines import features, forecasts, linear, text_linear, tfidf
from tapetrain.baselines.following import Followed, find_followed
from tapetrain.baselines.kinds import (
    Baseline,
    Baselines,
    Constant,
    Forecast,
    ForecastWithEffects,
    Linear,
    LinearWithText,
)
from tapetrain.baselines.targets import Targets
from tapetrain.data import sample
from tapetrain.data.examples import Examples
from tapetrain.data.prepared import Data
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.token_ids import are_tokens

MOST_EXAMPLES, MOST_VALUES = 50_000, 2**23  # In the sample: its examples, and those times their features.
_MOST_CLASSES, _MOST_TARGETS = 200, 2048  # For a linear baseline.
ACTIVATIONS = {"binary": "sigmoid", "multilabel": "sigmoid", "multiclass": "softmax", "regression": ""}


def fit_baselines(
    data: Data, heads: Mapping[str, Head], class_weights: Mapping[str, object], peers: Peers
) -> Baselines:
    """Fit each head's baselines. Under class weights, the linear one leans towards the same classes as the model."""
    baselines: Baselines = {}
    for name, head in heads.items():
        if head.task == "other":
            continue
        baselines[name] = {"class_shares" if head.classifies else "mean": constant(data, head)}
        followed = find_followed(data.train, name, peers) if head.task == "regression" else None
        if followed and head.ignored is None:
            baselines[name] |= fit_forecasts(data, head, followed)
        # The forecast's linear baseline reads only the targets' own past, and what is known in advance.
        channels = math.prod(data.train.inputs[followed.input].largest[1:]) if followed else 0
        has_more = not followed or len(data.past_inputs) > 1 or channels > len(followed.channels)
        if has_more and has_a_linear_baseline(head):
            baseline = _linear(data, head, class_weights.get(name), peers)
            if baseline and "linear" in baselines[name]:
                baselines[name]["linear_of_all_inputs"] = replace(baseline, title="a linear model of all inputs")
            elif baseline:
                baselines[name]["linear"] = baseline
    return baselines


def format_of(data: Data, head: Head) -> BatchFormat:
    return BatchFormat(data.inputs, {head.name: head})


def has_a_linear_baseline(head: Head) -> bool:
    if head.classifies:
        return not head.positions and head.units <= _MOST_CLASSES
    fixed = None not in head.positions and head.ignored is None
    return fixed and math.prod(head.positions) * head.units <= _MOST_TARGETS  # type: ignore[arg-type]


def constant(data: Data, head: Head) -> Constant:
    title = "the class shares" if head.classifies else "the mean" if head.units == 1 else "each target's mean"
    if data.train.weights and not head.positions and head.ignored is None:
        most = min(MOST_EXAMPLES, MOST_VALUES // head.units)
        found = sample.gathered(data.train, format_of(data, head), most, data.peers, lambda batch: batch.targets)
        targets, weights = found[head.name], found["weights"]
        if len(weights):
            sums = np.bincount(targets, weights, head.units) if head.indexed else weights @ targets
            return Constant(title, sums / weights.sum())
    if head.classifies:
        shares = np.array(head.counts) / max(head.total, 1)
        return Constant(title, shares[1:] if head.task == "binary" else shares)
    moments = data.statistics["train"].labels[head.name].moments
    return Constant(title, np.full(head.units, mean_and_spread(moments, head.units)[0] if moments else 0.0))


def mean_and_spread(moments: InputStatistics, targets: int) -> tuple[np.ndarray, np.ndarray]:
    """What standardises a regression's targets: a value for each if `moments` has that many, or else one for all."""
    mean, variance = moments.per_entry() if len(moments.mean) == targets else moments.pooled()
    return mean, np.where(variance > 0, np.sqrt(variance), np.where(mean != 0, np.abs(mean), 1.0))


def fit_forecasts(data: Data, head: Head, followed: Followed) -> dict[str, Baseline]:
    moments = data.statistics["train"].labels[head.name].moments
    assert moments
    mean, spread = (
        np.resize(part, len(followed.channels)) for part in mean_and_spread(moments, len(followed.channels))
    )
    targets = Targets(data, {head.name: head}, {head.name: followed}, mean, spread)
    past, future = targets.windows(data.train)
    if not len(future):
        return {}

    def baseline(title: str, kernel: np.ndarray, bias: np.ndarray | float = 0.0) -> Forecast:
        in_own_units = bias * spread + (1 - kernel.sum(axis=0))[:, None] * mean
        return Forecast(title, *followed, kernel, in_own_units, mean)

    steps, ahead, season = past.shape[1], future.shape[1], forecasts.find_season(past, future)
    baselines: dict[str, Baseline] = {"last_value": baseline("the last value", forecasts.repeating(steps, ahead, 1))}
    if season:
        title = f"the last season of {season:,} steps"
        baselines["last_season"] = baseline(title, forecasts.repeating(steps, ahead, season))
    if len(past) < forecasts.FEWEST_WINDOWS:
        return baselines
    if (effects := targets.fit_effects(data.train)) is not None:
        past, future = targets.windows(data.train, effects)
        season = forecasts.find_season(past, future)
    fitted = baseline("a linear model", *forecasts.fit(past, future, season, -mean / spread))
    if effects is not None:
        in_own_units = effects * np.append(spread, np.ones_like(spread))
        fitted = ForecastWithEffects(**vars(fitted), readings=targets.readings, effects=in_own_units)
    return baselines | {"linear": fitted}


def _linear(data: Data, head: Head, class_weight: object, peers: Peers) -> Linear | None:
    train = data.train
    readings = {
        name: features.reading_of(described, are_tokens(described, sample.of_column(train, train.inputs[name])))
        for name, described in data.inputs.items()
    }
    labels = math.prod(train.labels[head.name].largest)
    text = tfidf.fit(data, max(labels, head.units))

    def keep(batch: Batch[np.ndarray]) -> sample.Arrays:
        numbers, symbols = features.of(batch.inputs, readings)
        return {"values": numbers, "symbols": symbols, "targets": batch.targets[head.name]}

    numbers, symbols = features.of(format_of(data, head).sample(train, 1).inputs, readings)
    width = numbers.shape[1] + min(20 * symbols.shape[1], features.MOST_SYMBOLS) + max(labels, head.units)
    found = gathered(train, data, head, MOST_VALUES // width, keep, text)
    known = features.common_symbols(found["symbols"])
    table = features.table_of(found.pop("values"), found["symbols"], known)
    if len(table) < 10 or not (table.shape[1] or text):
        return None
    mean, spread = features.scales(table)
    table = features.standardised(table, mean, spread, out=table)
    kernel, bias = fit_head(head, table, found, text, class_weight, train.windowed)
    baseline = Linear("a linear model", readings, known, mean, spread, kernel, bias, ACTIVATIONS[head.task])
    return LinearWithText(**vars(baseline), **vars(text)) if text else baseline


def gathered(
    examples: Examples,
    data: Data,
    head: Head,
    most: int,
    keep: Callable[[Batch[np.ndarray]], sample.Arrays],
    text: tfidf.TfIdf | None,
    at_once: int = sample.BATCH_BYTES,
    most_read: int = sample.MOST_READ_BYTES,
) -> sample.Arrays:
    """The sample that a head is fitted on: what `keep` gives, and the `cells` of any text."""
    format = format_of(data, head)
    if not text:
        return sample.gathered(examples, format, min(most, MOST_EXAMPLES), data.peers, keep, at_once, most_read)

    def with_cells(batch: Batch[np.ndarray]) -> sample.Arrays:
        return keep(batch) | {"cells": text.cells(batch.inputs)}

    most = min(most, text.most_examples)
    return sample.gathered(
        examples, format, most, data.peers, with_cells, at_once, max(most_read, tfidf.MOST_READ_BYTES)
    )


def fit_head(
    head: Head, x: np.ndarray, found: sample.Arrays, text: tfidf.TfIdf | None, class_weight: object, in_order: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a head's values or logits on the features `x` and those of any `text`. Return the kernel and the bias.

    `found` has the examples' targets, weights and cells of text.
    `class_weight` is the head's value of that setting. A regression ignores it, since "balanced" goes to every head.
    """
    if head.classifies and not np.all(counts := head.is_label(found["targets"])):
        x, found = x[counts], {name: values[counts] for name, values in found.items()}
    targets, weights, activation = found["targets"], found["weights"], ACTIVATIONS[head.task]
    y = np.eye(head.units)[targets] if head.indexed else targets.reshape(len(targets), -1).astype(np.float64)
    if text:
        kernel, bias = text_linear.fit(x, text.matrix(found["cells"]), y, weights, activation, in_order)
    else:
        kernel, bias = linear.fit(x, y, weights, activation, in_order)
    class_weights = head.class_weights(class_weight) if head.classifies else None
    if class_weights is None:
        return kernel, bias
    odds = np.log(np.maximum(class_weights, 1e-6))  # Weighting the classes moves only the best bias.
    return kernel, bias + (odds if head.task == "multiclass" else odds[..., 1] - odds[..., 0])
