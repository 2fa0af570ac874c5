"""model=tcn, and model=auto for a sequence: residual, dilated convolutions. No layer mixes a batch's examples.

`real` is None, or tells for (examples, steps, 1) which steps are no padding. Padding changes no result.
"""

import math
from typing import Any

import numpy as np
from pydantic import BaseModel

from tapetrain.base.inputs import PADDING
from tapetrain.builtin import random_kernels
from tapetrain.builtin.column_encoding import MOST_FLAGS, joined, occurring
from tapetrain.builtin.convolutional import MOST_BASELINE_INPUTS, Convolutional
from tapetrain.builtin.family import BaselineInputs, Features, Flag, InputFacts, Request, layers, ops
from tapetrain.settings import Fraction

_WIDTH, _MOST_STEPS = 64, 128
_MOST_FOR_RANDOM_KERNELS, _LONGEST_FOR_THEM = 1000, 2048  # Examples, and steps.


class Tcn(Convolutional):
    name, axes = "tcn", 1
    suits = ("sequence", "sequence_channels_first", "tokens", "padded_tokens")

    class Settings(BaseModel):
        dropout: Fraction = 0.1
        causal: Flag = False  # With a label per step, no step sees a later one.

    def __init__(self, facts: InputFacts, params: dict[str, Any]) -> None:
        super().__init__(facts, params)
        self.takes_padding = facts.kind in ("sequence", "tokens")

    def features(self, x: Any, request: Request) -> Features:
        tokens, padded = "tokens" in self.facts.kind, request.padded and None in self.shape
        given = x
        x, real = self._embedded(x, padded) if tokens else self._measurements(x, padded)
        x = _blanked(x, real)
        if request.per_position:
            stages, _ = _stages(x, real, self.size, self.settings.dropout, stride=1, causal=self.settings.causal)
            return Features(stages[-1], real)
        baseline = self._bag_of_tokens(given) if tokens else self._baseline_inputs(x, real, request.regression)
        return Features(self._per_example(x, real, request.regression, tokens), baseline_inputs=baseline)

    def _bag_of_tokens(self, ids: Any) -> BaselineInputs | None:
        if not self.facts.sample:
            return None
        found, counts = np.unique(np.concatenate(self.facts.sample), return_counts=True)
        return BaselineInputs(occurring(ops.maximum(ids, -1.0), found[np.argsort(-counts, kind="stable")[:MOST_FLAGS]]))

    def _baseline_inputs(self, x: Any, real: Any, regression: bool) -> BaselineInputs:
        if None in x.shape[1:]:
            plain = joined([_average(x, real), _average(ops.square(x), real), _last(x, real, 1)])
        else:
            every = math.ceil(math.prod(x.shape[1:]) / MOST_BASELINE_INPUTS)
            pooled = layers.AveragePooling1D(min(every, x.shape[1]), dtype="float32")(x) if every > 1 else x
            plain = layers.Flatten(dtype="float32")(pooled)
        if regression or self.facts.examples > _MOST_FOR_RANDOM_KERNELS or not 9 <= self.size <= _LONGEST_FOR_THEM:
            return BaselineInputs(plain)
        fired = random_kernels.fired(joined([x, _changes(x, real)]), self.size, self.facts.name)
        shares = joined([_average(_blanked(values, real), real) for values in fired])
        count, plain_count = shares.shape[-1], plain.shape[-1]
        emphasis = np.repeat([1, math.sqrt(0.1 * count / plain_count)], [count, plain_count])
        return BaselineInputs(joined([shares, plain]), "averaged", emphasis)

    def _embedded(self, ids: Any, padded: bool) -> tuple[Any, Any]:
        real = ops.expand_dims(ops.not_equal(ids, PADDING), -1) if padded else None
        real = _before_trailing_zeros(ids) if self.facts.kind == "padded_tokens" else real
        spare = self.facts.greatest_value + 1  # Ids above those of the training data share this row.
        ids = ops.cast(ops.minimum(ops.where(ops.equal(ids, PADDING), 0, ids) if padded else ids, spare), "int32")
        return layers.Dropout(self.settings.dropout)(layers.Embedding(spare + 1, 32)(ids)), real

    def _measurements(self, x: Any, padded: bool) -> tuple[Any, Any]:
        x, real = self.channels_last(x), None
        if padded:
            real = ops.any(ops.not_equal(x, PADDING), axis=-1, keepdims=True)
            x = ops.where(real, x, 0.0)
        return self.standardised_channels(x), real

    def _per_example(self, inputs: Any, real: Any, regression: bool, tokens: bool) -> Any:
        x = inputs if tokens or regression else layers.Concatenate()([inputs, _changes(inputs, real)])
        stride = 1 if tokens else math.ceil(self.size / _MOST_STEPS)
        stages, kept = _stages(x, real, self.size, self.settings.dropout, stride, causal=False)
        # Every block is averaged, so that local patterns count too. A maximum, or the last step's features, would
        # let a small data set be learned by heart, so they are used only where they are needed.
        features = [_average(stage, kept) for stage in stages]
        if tokens:
            features.append(ops.max(stages[-1], axis=1))  # One word can decide. After ReLU, padding's zeros never win.
        if regression:
            features.append(0.1 * _last(stages[-1], kept, 1))  # Scaled down, so that it is used only where it helps.
        pooled = self.summary(layers.Concatenate()(features), regression)
        # A linear path from the last inputs: a forecast's autoregression, or a class that the end decides.
        recent = min(max(256 // inputs.shape[-1], 1), 32) if regression else 4
        if tokens and inputs.shape[1] is not None and self.size <= 32:
            recent = self.size  # A short row of whole numbers may be a table after all, where each position matters.
        return layers.Concatenate()([pooled, _last(inputs, real, min(recent, self.size))])


def _before_trailing_zeros(ids: Any) -> Any:
    above = ops.cast(ids > 0, "int32")
    return ops.expand_dims(ops.cumsum(above, axis=1) - above < ops.sum(above, axis=1, keepdims=True), -1)


def _stages(x: Any, real: Any, length: int, dropout: float, stride: int, causal: bool) -> tuple[list[Any], Any]:
    # Padded by hand: with a stride, "same" would shift the windows by the batch's padded length.
    x = layers.ZeroPadding1D((2 * stride, 0) if causal else stride)(x)
    x = layers.Conv1D(_WIDTH, 2 * stride + 1, strides=stride, activation="relu")(x)
    real = real if real is None or stride == 1 else real[:, ::stride]
    x, stages = _blanked(x, real), []
    # n blocks see 4 * 2**n steps: from half of the sequence to all of it.
    for block in range(min(max(math.ceil(math.log2(length / stride / 8)), 3), 8)):
        options = {"dilation_rate": 2**block, "padding": "causal" if causal else "same"}
        inner = _blanked(layers.Conv1D(_WIDTH, 3, activation="relu", **options)(x), real)
        # A block starts as its shortcut, or the first steps at the full rate would stall training for epochs.
        inner = layers.Conv1D(_WIDTH, 3, kernel_initializer="zeros", **options)(layers.SpatialDropout1D(dropout)(inner))
        x = _blanked(layers.ReLU()(layers.Add()([x, inner])), real)
        stages.append(x)
    return stages, real


def _blanked(x: Any, real: Any) -> Any:
    """Zero the padded steps, which is just what a convolution sees past the end of an unpadded sequence."""
    return x if real is None else ops.where(real, x, ops.zeros_like(x))


def _average(x: Any, real: Any) -> Any:
    if real is None:
        return ops.mean(x, axis=1)
    return ops.sum(x, axis=1) / ops.maximum(ops.sum(ops.cast(real, x.dtype), axis=1), 1.0)


def _changes(x: Any, real: Any) -> Any:
    """Step-to-step changes at unit size. In a smooth series they are tiny beside the level, and hard to learn."""
    change = _blanked(ops.pad(x[:, 1:] - x[:, :-1], [[0, 0], [1, 0], [0, 0]]), real)
    return change * ops.expand_dims(ops.rsqrt(_average(ops.square(change), real) + 1e-6), 1)


def _last(x: Any, real: Any, count: int) -> Any:
    """The last `count` real steps, flattened, with zeros before the start of a shorter sequence."""
    padded = layers.ZeroPadding1D((count, 0))(x)
    if real is None:
        return layers.Reshape((count * x.shape[-1],))(padded[:, -count:])
    lengths = ops.sum(ops.cast(real, "int32"), axis=1, keepdims=True)
    positions = ops.concatenate([lengths + step for step in range(count)], axis=1)
    return layers.Flatten()(ops.take_along_axis(padded, positions, axis=1))
