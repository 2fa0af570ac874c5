"""The forecast of a built-in model: a linear baseline on each target's past, and a network that corrects it.

The network sees each window without its level and its scale, so a series that drifts or grows is nothing new to it.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from tapetrain.base.heads import Head
from tapetrain.baselines.fitting import mean_and_spread
from tapetrain.baselines.following import Followed, find_followed
from tapetrain.baselines.forecasts import MOST_STEPS
from tapetrain.builtin.column_encoding import joined
from tapetrain.builtin.family import BaselineInputs, Family, Features, Flag, Request, layers, ops
from tapetrain.data.prepared import Data
from tapetrain.settings import Fraction

BASELINE, EFFECTS, LAST_LAYER = "forecast_rule", "forecast_effects", "forecast_correction"  # The names of layers.
MOST_OWN_KERNELS = 16  # More targets than this share one.
_WIDTH, _WIDTH_OF_EFFECTS, _MOST_RECENT_VALUES = 128, 32, 256


class Forecasted(NamedTuple):
    """A head whose targets continue an input."""

    followed: Followed
    steps: int  # Of the window's end that the baseline reads.
    ahead: int
    mean: np.ndarray  # For each target.
    spread: np.ndarray


def forecasted_heads(data: Data, heads: Mapping[str, Head]) -> dict[str, Forecasted]:
    """Find the heads that are forecasts. Only those with the window and the horizon of the first one are kept."""
    found: dict[str, Forecasted] = {}
    for name, head in heads.items():
        moments = data.statistics["train"].labels[name].moments
        if head.task != "regression" or head.ignored is not None or not moments:
            continue
        if not (followed := find_followed(data.train, name, data.peers)):
            continue
        shape, targets = data.train.inputs[followed.input].largest, len(followed.channels)
        ahead = math.prod(data.train.labels[name].largest) // targets
        if ahead == shape[0] and not data.train.windowed:  # These are labels at each step.
            continue
        mean, spread = (np.resize(part, targets) for part in mean_and_spread(moments, targets))
        found[name] = Forecasted(followed, min(shape[0], MOST_STEPS), ahead, mean, spread)
    sizes = [(part.steps, part.ahead) for part in found.values()]
    return {name: part for name, part in found.items() if (part.steps, part.ahead) == sizes[0]}


class Forecaster(Family):
    """Gives the forecast what else there is to know: the last steps of all channels."""

    name, suits = "forecaster", ("forecast",)

    class Settings(BaseModel):
        dropout: Fraction = 0.1
        causal: Flag = True  # A forecast never sees what it predicts.

    def features(self, x: Any, request: Request) -> Features:
        if None in self.shape or not self.shape:
            raise self.unfit("windows of one length")
        x = self.standardised(x, per_feature=len(self.shape) > 1)
        x = ops.reshape(x, (-1, self.shape[0], math.prod(x.shape[2:])))
        recent = x[:, -max(_MOST_RECENT_VALUES // x.shape[-1], 2) :]
        changes = layers.Flatten(dtype="float32")(ops.subtract(recent, x[:, -1:]))
        values = joined([changes, x[:, -1]])
        return Features(values, baseline_inputs=BaselineInputs(values, "corrected"))


def forecasts(
    inputs: Mapping[str, Any], heads: Mapping[str, Forecasted], context: Any, known: Any, dropout: float
) -> dict[str, Any]:
    """Each head's standardised forecast, as (examples, steps ahead x targets).

    `known` has features for each step of the window and the horizon. It may be None, and so may `context`.
    """
    past = joined([_past(inputs[part.followed.input], part) for part in heads.values()])
    ahead, targets = next(iter(heads.values())).ahead, past.shape[-1]
    equation = "bst,tsh->bht" if targets <= MOST_OWN_KERNELS else "bst,sh->bht"
    fixed = {"kernel_initializer": "zeros", "trainable": False, "dtype": "float32"}
    if known is not None:
        effects = _effects(known[:, -(past.shape[1] + ahead) :], ops.mean(past, axis=1, keepdims=True))
        past = ops.subtract(past, effects[:, :-ahead])
    baseline = layers.EinsumDense(equation, (ahead, targets), bias_axes="ht", name=BASELINE, **fixed)(past)
    values = ops.add(baseline, _correction(past, ahead, context, dropout))
    if known is not None:
        values = ops.add(values, effects[:, -ahead:])
    borders = np.cumsum([0, *(len(part.mean) for part in heads.values())]).tolist()
    return {
        name: layers.Flatten(dtype="float32")(values[..., start:stop])
        for name, start, stop in zip(heads, borders, borders[1:], strict=False)
    }


def _past(x: Any, part: Forecasted) -> Any:
    """The targets' last steps, standardised. As in the baseline, a missing value becomes its window's mean."""
    x = ops.reshape(x, (-1, x.shape[1], math.prod(x.shape[2:])))[:, -part.steps :]
    x = ops.take(x, np.array(part.followed.channels, np.int32), axis=-1)
    x = ops.cast(ops.divide(ops.subtract(x, part.mean.astype(x.dtype)), part.spread.astype(x.dtype)), "float32")
    is_missing = ops.isnan(x)
    known = ops.sum(ops.cast(ops.logical_not(is_missing), "float32"), axis=1, keepdims=True)
    total = ops.sum(ops.where(is_missing, 0.0, x), axis=1, keepdims=True)
    return ops.where(is_missing, ops.divide(total, ops.maximum(known, 1.0)), x)


def _effects(known: Any, level: Any) -> Any:
    """As baselines/effects.py has them, with a small network for what is not linear. That starts at 0."""
    targets, zeros = level.shape[-1], {"kernel_initializer": "zeros", "use_bias": False, "dtype": "float32"}
    linear = layers.Dense(2 * targets, trainable=False, name=EFFECTS, **zeros)(known)
    both = ops.add(linear, layers.Dense(2 * targets, **zeros)(layers.Dense(_WIDTH_OF_EFFECTS, "relu")(known)))
    return ops.add(both[..., :targets], ops.multiply(both[..., targets:], level))


def _correction(past: Any, ahead: int, context: Any, dropout: float) -> Any:
    """One MLP serves all targets. It starts at 0."""
    past = ops.swapaxes(past, 1, 2)
    centred = ops.subtract(past, ops.mean(past, axis=-1, keepdims=True))
    scale = ops.sqrt(ops.add(ops.mean(ops.square(centred), axis=-1, keepdims=True), 1e-8))
    hidden = layers.Dense(_WIDTH)(ops.divide(centred, scale))
    if context is not None:
        parts = past.shape[1] if past.shape[1] <= MOST_OWN_KERNELS else 1
        hidden = layers.Add()([hidden, layers.Reshape((parts, _WIDTH))(layers.Dense(parts * _WIDTH)(context))])
    hidden = layers.Dropout(dropout)(layers.Activation("gelu")(hidden))
    hidden = layers.Dropout(dropout)(layers.Dense(_WIDTH, "gelu")(hidden))
    values = layers.Dense(ahead, kernel_initializer="zeros", dtype="float32", name=LAST_LAYER)(hidden)
    return ops.swapaxes(ops.multiply(values, scale), 1, 2)
