"""Fit the baselines inside a new built-in model, so that it starts as the best baseline."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tapetrain.backbones.remembering import backbones_in
from tapetrain.base import console
from tapetrain.base.heads import Head
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import keras, tf
from tapetrain.baselines import features, fitting
from tapetrain.baselines.targets import Targets
from tapetrain.builtin import blending, column_encoding, forecaster, last_layers, random_kernels
from tapetrain.builtin.family import BaselineInputs
from tapetrain.data import sample
from tapetrain.data.examples import Examples
from tapetrain.data.prepared import Data
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.program.model_source import Solver
from tapetrain.settings import Settings

_MOST_SOLVED = 1200  # The cost of a linear model grows with the cube of its examples or its features, if fewer.
_EXAMPLES_FOR_THRESHOLDS = 32
_BATCH_BYTES, _BATCH_BYTES_OF_KERNELS = 2**20, 2**15  # Of inputs. The random kernels take thousands of times as much.
_BYTES_FOR_A_BACKBONE = 2**24, 2**34  # In a batch, and in all.
_SHARE_IN_TRAINING = {"corrected": 1.0, "averaged": 0.5, "replaced": 0.0}


@dataclass
class FirstWeights(Solver):
    model: keras.Model
    baselines: Mapping[str, BaselineInputs | None]  # By head. A resumed model has none to fit.
    data: Data
    heads: dict[str, Head]

    def __post_init__(self) -> None:
        self.is_a_forecast = self._layer(forecaster.BASELINE) is not None
        self.refits = self.is_a_forecast and self.data.findings.holdout is not None
        if self.is_a_forecast and (validation := self.data.splits.get("validation")):
            # On few windows, a small gain over the baseline may be luck.
            parts = list(self._forecasted.values())
            targets = sum(len(part.mean) for part in parts)
            self.least_gain = min(0.7 / math.sqrt(len(validation) * math.sqrt(targets / parts[0].ahead)), 0.5)
        elif self._layer(f"{column_encoding.CHARACTERS}0") and (validation := self.data.splits.get("validation")):
            self.least_gain = 0.5 / math.sqrt(len(validation))  # The baseline of text is as hard to beat.

    def solve(self, settings: Settings) -> list[np.ndarray] | None:
        """Give the model the weights to train from, and return those with which it is the baseline alone."""
        if not self.baselines:
            return None
        with console.progress("Fitting the baselines"):
            self._set_random_kernels(np.random.default_rng(settings.seed))
            if self.is_a_forecast:
                self._set_forecast(*self._of_training, self._shares)
            class_weights = settings.per_head("class_weight", self.heads)
            for name, baseline in self.baselines.items():
                if baseline and (baseline.role != "replaced" or "validation" in self.data.splits):
                    self._set_linear(self.heads[name], baseline, class_weights[name])
        self._broadcast_frozen_weights()
        return self._baselines_alone()

    def refit(self) -> None:
        """Fit a forecast's baseline again, on the held-out rows too, since they are the latest."""
        if not self.refits:
            return
        candidates, effects = self._fitted(replace(self.data.train, subset=None, held={}))
        # A naive forecast may have won on the one held-out stretch by luck, and the new fit has weighed it on all
        # stretches. Its share stays only where other layers have learned to correct that very blend.
        others = (self._layer(name + last_layers.BASELINE) for name in self._forecasted)
        is_corrected = any(np.any(it.kernel.numpy()) for it in (self._layer(forecaster.LAST_LAYER), *others) if it)
        self._set_forecast(
            candidates, effects, self._shares if is_corrected else candidates.without_naive(self._shares)
        )
        self._broadcast_frozen_weights()

    @cached_property
    def _forecasted(self) -> dict[str, forecaster.Forecasted]:
        return forecaster.forecasted_heads(self.data, self.heads)

    @cached_property
    def _targets(self) -> Targets:
        mean, spread = np.hstack([[part.mean, part.spread] for part in self._forecasted.values()])
        followed = {name: part.followed for name, part in self._forecasted.items()}
        return Targets(self.data, self.heads, followed, mean, spread)

    def _fitted(self, examples: Examples) -> tuple[blending.Candidates, np.ndarray | None]:
        """The linear forecasts to blend, and the effects that are taken out of the series first."""
        targets = self._targets
        effects = targets.fit_effects(examples) if self._layer(forecaster.EFFECTS) else None
        windows, zero = targets.windows(examples, effects), -targets.mean / targets.spread
        return blending.Candidates.fit(windows, zero, forecaster.MOST_OWN_KERNELS), effects

    @cached_property
    def _of_training(self) -> tuple[blending.Candidates, np.ndarray | None]:
        return self._fitted(self.data.train)

    @cached_property
    def _shares(self) -> np.ndarray:
        validation, (candidates, effects) = self.data.splits.get("validation"), self._of_training
        return candidates.shares(self._targets.windows(validation, effects) if validation else None)

    def _set_forecast(self, candidates: blending.Candidates, effects: np.ndarray | None, shares: np.ndarray) -> None:
        layer, (kernels, bias) = self._layer(forecaster.BASELINE), candidates.blended(shares)
        layer.set_weights([kernels.reshape(layer.kernel.shape), bias])
        if effects is not None:
            self._layer(forecaster.EFFECTS).set_weights([effects])

    def _set_linear(self, head: Head, baseline: BaselineInputs, class_weight: object) -> None:
        """Fit a head's linear baseline. In a forecast, it is fitted to the errors of the forecast's own baseline."""
        is_forecast = self.is_a_forecast and head.name in self._forecasted
        output = self._layer(head.name + last_layers.OUTPUT)
        text = baseline.text.weighting if baseline.text else None
        read = self._reader([baseline.values, output.input] if is_forecast else [baseline.values])

        def keep(batch: Batch[np.ndarray]) -> sample.Arrays:
            values, *forecast = read(batch.inputs)
            targets = batch.targets[head.name]
            if isinstance(output, keras.layers.Rescaling):
                targets = (targets.astype(np.float64) - output.offset) / output.scale - sum(forecast)
            return {"values": values, "targets": targets}

        def gathered(examples: Examples) -> sample.Arrays:
            width = baseline.values.shape[-1] + math.prod(examples.labels[head.name].largest)
            most = min(len(examples) if width <= _MOST_SOLVED else _MOST_SOLVED, fitting.MOST_VALUES // width)
            at_once = _BATCH_BYTES_OF_KERNELS if self._random_kernels else _BATCH_BYTES
            if backbones_in(self.model):  # This fit may be all that the model learns, so it reads far more.
                return fitting.gathered(examples, self.data, head, most, keep, text, *_BYTES_FOR_A_BACKBONE)
            return fitting.gathered(examples, self.data, head, most, keep, text, at_once)

        found = gathered(self.data.train)
        table = found["values"].astype(np.float64)
        if len(table) < 4:
            return
        mean, spread = features.scales(table)
        if backbones_in(self.model):  # A feature that hardly ever fires here may fire strongly on a new picture.
            spread = np.maximum(spread, np.median(np.nan_to_num(spread, posinf=0)) / 2)
        spread = np.where(spread > 1e-6, spread, np.inf) / baseline.emphasis  # A smaller one is float32's rounding.
        x, in_order = features.standardised(table, mean, spread), self.data.train.windowed or is_forecast
        kernel, bias = fitting.fit_head(head, x, found, text, class_weight, in_order)
        kernel[: len(mean)] /= spread[:, None]  # Any further rows are for the text.
        bias, share = bias - mean @ kernel[: len(mean)], 1.0
        if is_forecast and (validation := self.data.splits.get("validation")):
            found = gathered(validation)
            added = (found["values"] @ kernel + bias).ravel()
            share = np.clip(np.nan_to_num(added @ found["targets"].ravel() / max(added @ added, 1e-300)), 0, 1)
        self._layer(head.name + last_layers.BASELINE).set_weights([kernel * share, bias * share])

    @property
    def _random_kernels(self) -> list[keras.Layer]:
        return [layer for layer in self.model.layers if layer.name.startswith(random_kernels.NAME)]

    def _set_random_kernels(self, random: np.random.Generator) -> None:
        if not (fixed := self._random_kernels):
            return
        for layer in fixed:
            layer.kernel.assign(random_kernels.kernel(layer.kernel.shape, random))
        read, train = self._reader([layer.output for layer in fixed]), self.data.train
        rows = train.random_rows(_EXAMPLES_FOR_THRESHOLDS)
        batches = [BatchFormat(self.data.inputs, {}).take(train, row) for row in rows[:, None]]
        outputs = [read(batch.inputs) for batch in [batch for batch in batches if batch.weights.any()] or batches]
        for layer, of_layer in zip(fixed, zip(*outputs, strict=True), strict=True):
            layer.bias.assign(random_kernels.bias([values[0] for values in of_layer], random))

    def _baselines_alone(self) -> list[np.ndarray]:
        """Return the weights with every network silenced, and scale each baseline to its share in training."""
        alone = {id(weight): weight.numpy() for weight in self.model.weights}
        for name, baseline in self.baselines.items():
            if self.is_a_forecast and name in self._forecasted:
                continue
            network = self._layer(name + last_layers.NETWORK) or self._layer(name + last_layers.OUTPUT)
            alone[id(network.kernel)] = np.zeros_like(alone[id(network.kernel)])
            if baseline:
                for weight in self._layer(name + last_layers.BASELINE).weights:
                    weight.assign(weight * _SHARE_IN_TRAINING[baseline.role])
            elif self.heads[name].classifies:
                shares = np.clip(fitting.constant(self.data, self.heads[name]).values, 1e-6, 1 - 1e-6)
                logits = np.log(shares) - np.log1p(-shares) * (self.heads[name].task != "multiclass")
                alone[id(network.bias)] = np.resize(logits, network.bias.shape).astype(np.float32)
        return list(alone.values())

    def _broadcast_frozen_weights(self) -> None:
        """Give all hosts the first one's fitted weights, since other processors may round a fit differently."""
        peers, fixed = self.data.peers, self.model.non_trainable_weights
        if peers.count > 1:
            own = {str(number): weight.numpy() for number, weight in enumerate(fixed) if peers.index == 0}
            for number, values in peers.gather_arrays(own).items():
                fixed[int(number)].assign(values)

    def _reader(self, tensors: list[Any]) -> Callable[[dict[str, np.ndarray]], list[np.ndarray]]:
        """A function that gives these tensors of the model for a batch's inputs."""
        inputs = {x.name: x for x in self.model.inputs}
        inner = keras.Model(inputs, tensors)
        signature = {name: tf.TensorSpec((None, *spec.shape), spec.dtype) for name, spec in self.data.inputs.items()}
        read = tf.function(lambda given: inner(given, training=False), autograph=False).get_concrete_function(signature)
        return lambda given: [values.numpy() for values in keras.tree.flatten(read(given))]

    def _layer(self, name: str) -> Any:
        return next((layer for layer in self.model.layers if layer.name == name), None)
