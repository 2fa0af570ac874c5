"""A head's last layers, from a network's features to its output. Their names end as `first_weights` expects."""

import math
from typing import Any

import numpy as np

from tapetrain.base.heads import Head
from tapetrain.base.inputs import Shape
from tapetrain.baselines.fitting import ACTIVATIONS, has_a_linear_baseline
from tapetrain.builtin.column_encoding import joined
from tapetrain.builtin.family import BaselineInputs, Features, layers, ops

Scale = tuple[np.ndarray, np.ndarray] | None  # A regression's mean and spread.
# What follows the head's name in the names of layers.
OUTPUT, NETWORK, BASELINE = "_head", "_values", "_rule"
MEMBERS = "_members"  # Gives what is trained in the output's place: each member's values, one member after another.
_FLOAT32 = {"dtype": "float32"}


def plain(features: Any, head: Head, scale: Scale, ahead: Shape) -> Any:
    """A Dense layer and the head's activation. `ahead` are the head's positions, unless the features have them."""
    if not ahead and not scale:
        return layers.Dense(head.units, ACTIVATIONS[head.task] or None, name=head.name + OUTPUT, **_FLOAT32)(features)
    values = layers.Dense(_size(head, ahead), name=head.name + NETWORK, **_FLOAT32)(features)
    return _activated(values, head, scale, ahead)


def of_steps(features: Any, head: Head, scale: Scale) -> Any:
    """A row of values, each from the features of its own step."""
    values = layers.Dense(1, name=head.name + NETWORK, **_FLOAT32)(features)
    return _activated(layers.Reshape((head.units,), **_FLOAT32)(values), head, scale, ())


def of_a_forecast(forecast: Any, baseline: BaselineInputs | None, head: Head, scale: Scale) -> Any:
    values = ops.add(forecast, _baseline(baseline, head)) if baseline else forecast
    return _activated(values, head, scale, head.positions)


def with_baseline(features: Features, head: Head, scale: Scale) -> tuple[Any, BaselineInputs | None]:
    """The output, and what its baseline reads."""
    baseline = features.baseline_inputs if has_a_linear_baseline(head) else None
    x = features.values if features.has_members else ops.expand_dims(features.values, 1)
    size = _size(head, head.positions)
    start = "zeros" if baseline and baseline.role == "corrected" else "glorot_uniform"
    options = {"kernel_initializer": start, "name": head.name + NETWORK, **_FLOAT32}
    if features.has_members:
        members = layers.EinsumDense("bmf,mfv->bmv", (x.shape[1], size), bias_axes="mv", **options)(x)
    else:
        members = layers.Dense(size, **options)(x)
    if baseline and baseline.role == "corrected":
        members = ops.add(members, ops.expand_dims(_baseline(baseline, head), 1))
    members = ops.reshape(members, (-1, *head.positions, head.units))
    members = layers.Identity(name=head.name + MEMBERS, **_FLOAT32)(members)
    values = _averaged(ops.reshape(members, (-1, x.shape[1], *head.positions, head.units)), head)
    if baseline and baseline.role != "corrected":
        share = 0.5 if baseline.role == "averaged" else 1.0
        values = ops.add(ops.multiply(values, share), ops.reshape(_baseline(baseline, head), (-1, *values.shape[1:])))
    return _activated(values, head, scale, ()), baseline


def _size(head: Head, positions: Shape) -> int:
    return math.prod(size or 1 for size in positions) * head.units


def _baseline(baseline: BaselineInputs, head: Head) -> Any:
    fixed = {"kernel_initializer": "zeros", "trainable": False}
    values = joined([baseline.values, *baseline.text.bags]) if baseline.text else baseline.values
    return layers.Dense(_size(head, head.positions), name=head.name + BASELINE, **fixed, **_FLOAT32)(values)


def _averaged(members: Any, head: Head) -> Any:
    """The members' mean value, or the logits of their mean probabilities."""
    if members.shape[1] == 1 or not head.classifies:
        return ops.mean(members, axis=1)
    if head.task == "multiclass":
        return ops.logsumexp(ops.log_softmax(members), axis=1)
    positive, negative = (ops.logsumexp(ops.log_sigmoid(logits), axis=1) for logits in (members, ops.negative(members)))
    return ops.subtract(positive, negative)


def _activated(values: Any, head: Head, scale: Scale, ahead: Shape) -> Any:
    values = layers.Reshape((*ahead, head.units), **_FLOAT32)(values) if ahead else values
    if not scale:
        return layers.Activation(ACTIVATIONS[head.task] or None, name=head.name + OUTPUT, **_FLOAT32)(values)
    mean, spread = scale
    return layers.Rescaling(spread.tolist(), mean.tolist(), name=head.name + OUTPUT, **_FLOAT32)(values)
