"""The built-in models of checkpoint formats 1 and 2, which stored no Keras config. Never change what this builds.

Initializers are left out, since the checkpoint has the weights.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from tapetrain.base.heads import Head
from tapetrain.base.inputs import PADDING, Shape
from tapetrain.base.runtime import keras
from tapetrain.data.prepared import Data
from tapetrain.settings import Settings

layers, ops = keras.layers, keras.ops
_FLOAT32 = {"dtype": "float32"}
_ACTIVATIONS = {"binary": "sigmoid", "multilabel": "sigmoid", "multiclass": "softmax"}


def build(data: Data, heads: dict[str, Head], settings: Settings, scales_targets: bool) -> tuple[Any, bool]:
    """Return the model, and whether it takes padded examples."""
    branches = [_Branch(name, data, heads, settings) for name in data.inputs]
    varying = [branch for branch in branches if None in branch.shape]
    padded = bool(varying) and all(branch.kind in ("lstm", "sequence", "tokens") for branch in varying)

    @cache
    def features(per_position: bool) -> Any:
        values, real = zip(*(branch.features(per_position, padded) for branch in branches), strict=True)
        x = layers.Concatenate()(list(values)) if len(values) > 1 else values[0]
        if real[0] is None:
            return x
        return layers.Masking(PADDING, **_FLOAT32)(ops.where(real[0], ops.cast(x, "float32"), PADDING))

    outputs = {}
    for name, head in heads.items():
        labels = data.statistics["train"].labels[name].moments if scales_targets and head.task == "regression" else None
        follows = set() if data.train.windowed else {branch.positions for branch in branches}
        is_a_row = head.task == "regression" and not head.positions and head.units > 1 and follows == {(head.units,)}
        is_a_row = is_a_row and settings.params.get("causal", False)
        per_position = is_a_row or (bool(head.positions) and follows == {head.positions})
        shape = (
            (head.units,) if is_a_row else () if per_position or not head.positions else (*head.positions, head.units)
        )
        activation, last = _ACTIVATIONS.get(head.task), {"name": f"{name}_head", **_FLOAT32}
        if not (shape or labels):
            outputs[name] = layers.Dense(head.units, activation, **last)(features(per_position))
            continue
        units = 1 if is_a_row else math.prod(filter(None, shape or (head.units,)))
        x = layers.Dense(units, name=f"{name}_values", **_FLOAT32)(features(per_position))
        x = layers.Reshape(shape, **_FLOAT32)(x) if shape else x
        if labels:
            mean, variance = labels.per_entry() if len(labels.mean) == head.units else labels.pooled()
            spread = np.where(variance > 0, np.sqrt(variance), np.where(mean != 0, np.abs(mean), 1.0))
            outputs[name] = layers.Rescaling(spread.tolist(), mean.tolist(), **last)(x)
        else:
            outputs[name] = layers.Activation(activation, **last)(x)
    inputs = {branch.input.name: branch.input for branch in branches}
    ends = (next(iter(tensors.values())) if len(tensors) == 1 else tensors for tensors in (inputs, outputs))
    title = "_".join(dict.fromkeys(branch.family.replace("table", "mlp") for branch in branches))
    return keras.Model(*ends, name=title), padded


class _Branch:
    """The layers that read one input. Its `kind` is the setting model_reads, or else its family."""

    def __init__(self, name: str, data: Data, heads: dict[str, Head], settings: Settings) -> None:
        self.shape, self._dtype, found = data.inputs[name].shape, data.inputs[name].dtype, data.statistics["train"]
        self.input = layers.Input(self.shape, name=name, **_FLOAT32)
        self._params, self._examples = settings.params, len(data.train)
        self._statistics = None if settings.normalize == "false" else found.inputs.get(name)
        self._greatest_id = found.ranges.get(name, (0, 0))[1]
        self._regression = any(head.task == "regression" for head in heads.values())
        if reads := self._params.get("reads"):
            self.kind = reads[name] if isinstance(reads, dict) else reads
            self.family = "table" if self.kind == "table" else "resnet" if "image" in self.kind else "tcn"
        else:
            self.kind = self.family = self._family_by_rank() if settings.model == "auto" else settings.model
        self._dropout = self._params.get("dropout", {"mlp": 0, "cnn": 0, "lstm": 0.2}.get(self.family, 0.1))
        self._channels_first = self.kind.endswith("_channels_first")
        self._axes = {"lstm": 1, "tcn": 1, "resnet": 2}.get(self.family, 0)
        axes = slice(self._channels_first, self._channels_first + self._axes)
        self.positions: Shape = self.shape[axes]
        self._size = max([1, *data.train.inputs[name].largest[axes]])

    def features(self, per_position: bool, padded: bool) -> tuple[Any, Any]:
        """Also return which steps are no padding, or None."""
        padded = padded and None in self.shape
        if self.family == "tcn":
            return self._tcn(per_position, padded)
        if self.family == "lstm":
            return self._lstm(per_position, padded), None
        if self.family == "resnet":
            return self._u_net() if per_position else self._resnet(), None
        return {"mlp": self._mlp, "table": self._table, "cnn": self._cnn}[self.family](), None

    def _family_by_rank(self) -> str:
        if len(self.shape) <= 1:
            return "lstm" if None in self.shape else "mlp"
        return "lstm" if len(self.shape) == 2 and self._dtype != "uint8" else "cnn"

    def _sizes(self, setting: str, default: list[int]) -> list[int]:
        return np.array(self._params.get(setting, default), float).astype(int).reshape(-1).tolist()

    def _standardised(self, x: Any, per_feature: bool) -> Any:
        if not self._statistics:
            return x
        mean, variance = self._statistics.per_entry() if per_feature else self._statistics.pooled()
        variance = np.where(variance > 0, np.clip(variance, 1e-14, np.finfo(np.float32).max), 1.0)
        return layers.Normalization(-1 if per_feature else None, mean.tolist(), variance.tolist(), **_FLOAT32)(x)

    def _regularised(self, x: Any, batch_norm: bool = False) -> Any:
        x = layers.Dropout(self._dropout)(x) if self._dropout else x
        return layers.BatchNormalization()(x) if batch_norm else x

    def _mlp(self) -> Any:
        x = layers.Flatten()(self._standardised(self.input, bool(self.shape)))
        for units in self._sizes("units", [64, 64]):
            x = self._regularised(layers.Dense(units, "relu")(x), self._params.get("batch_norm", False))
        return x

    def _table(self) -> Any:
        hidden = x = layers.Flatten()(self._standardised(self.input, bool(self.shape)))
        for units in self._sizes("units", [128, 128] if self._examples < 50_000 else [256, 256, 256]):
            hidden = layers.Dropout(self._dropout)(layers.Dense(units, "gelu")(hidden))
        return layers.Concatenate()([x, hidden])

    def _lstm(self, per_position: bool, padded: bool) -> Any:
        x = self.input if len(self.shape) == 2 else ops.expand_dims(self.input, -1)
        x = self._standardised(layers.Masking(PADDING, **_FLOAT32)(x) if padded else x, len(self.shape) == 2)
        sizes = self._sizes("units", [32, 32])
        for depth, units in enumerate(sizes, 1):
            layer = layers.LSTM(units, return_sequences=per_position or depth < len(sizes))
            layer.supports_masking = True
            x = self._regularised(layer(x), self._params.get("batch_norm", True))
        return self._regularised(layers.Dense(*self._sizes("dense_units", [32]), "relu")(x))

    def _cnn(self) -> Any:
        shape, rank = self.shape, len(self.shape)
        is_an_image = rank == 3 or (rank == 2 and (self._dtype == "uint8" or shape[1] in (shape[0], None)))
        axes = {"image": 2, "sequence": 1}.get(self._params.get("layout", ""), 1 + is_an_image)
        x = self._standardised(self.input if rank > axes else ops.expand_dims(self.input, -1), rank > axes)
        sides = list(filter(None, shape[:axes]))
        stages = max(math.ceil(math.log2(max(sides) / 7)), 2) if len(sides) == axes else 3
        for filters in self._sizes("filters", [min(32 << stage, 128) for stage in range(stages)]):
            x = getattr(layers, f"Conv{axes}D")(filters, 3, padding="same")(x)
            x = layers.ReLU()(layers.GroupNormalization(math.gcd(filters, 8))(x))
            x = getattr(layers, f"MaxPooling{axes}D")(2, padding="same")(x)
        if len(sides) == axes:
            x = layers.Flatten()(x)
        else:
            x = layers.Concatenate()([getattr(layers, f"Global{how}Pooling{axes}D")()(x) for how in ("Average", "Max")])
        return self._regularised(layers.Dense(*self._sizes("dense_units", [128]), "relu")(x))

    def _channels(self, padded: bool = False) -> tuple[Any, Any]:
        has_channels, real = len(self.shape) > self._axes, None
        x = self.input if has_channels else ops.expand_dims(self.input, -1)
        x = ops.moveaxis(x, 1, -1) if self._channels_first else x
        if padded:
            real = ops.any(ops.not_equal(x, PADDING), axis=-1, keepdims=True)
            x = ops.where(real, x, 0.0)
        return self._standardised(x, has_channels and not self._channels_first), real

    def _summary(self, x: Any) -> Any:
        return layers.Dropout(self._dropout)(x if self._regression else layers.LayerNormalization()(x))

    def _resnet(self) -> Any:
        stride = 1 if self._size <= 16 else 2 if self._size <= 96 else 4
        x = layers.Conv2D(32, 2 * stride + 1, strides=stride, padding="same", activation="relu")(self._channels()[0])
        for stage in range(min(max(math.ceil(math.log2(self._size / stride / 4)) + 1, 2), 5)):
            x = self._block(layers.MaxPooling2D(2, padding="same")(x) if stage else x, min(32 << stage, 128))
        return self._summary(layers.GlobalAveragePooling2D()(x))

    def _u_net(self) -> Any:
        levels = min(max(math.ceil(math.log2(self._size / 8)), 2), 4)
        x = layers.Conv2D(16, 3, padding="same", activation="relu")(self._channels()[0])
        if None in self.positions:
            for level in [*range(levels + 1), 0]:
                x = self._block(x, 24, dilation=2**level)
            return x
        skips = []
        for level in range(levels):
            skips.append(self._block(x, 16 << level))
            x = layers.MaxPooling2D(2, padding="same")(skips[-1])
        x = self._block(x, min(16 << levels, 128))
        for skip in reversed(skips):
            x = layers.UpSampling2D(2)(layers.Conv2D(skip.shape[-1], 1)(x))
            x = self._block(layers.Add()([x[:, : skip.shape[1], : skip.shape[2]], skip]), skip.shape[-1])
        return x

    def _block(self, x: Any, filters: int, dilation: int = 1) -> Any:
        options = {"padding": "same", "dilation_rate": dilation}
        inner = layers.SpatialDropout2D(self._dropout)(layers.Conv2D(filters, 3, activation="relu", **options)(x))
        inner = layers.Conv2D(filters, 3, **options)(inner)
        return layers.ReLU()(layers.Add()([inner, x if x.shape[-1] == filters else layers.Conv2D(filters, 1)(x)]))

    def _tcn(self, per_position: bool, padded: bool) -> tuple[Any, Any]:
        tokens = "tokens" in self.kind
        inputs, real = self._embedded(padded) if tokens else self._channels(padded)
        x = inputs = _blanked(inputs, real)
        if per_position:
            return self._stages(x, real, 1, self._params.get("causal", False))[0][-1], real
        if not (tokens or self._regression):
            change = _blanked(ops.pad(x[:, 1:] - x[:, :-1], [[0, 0], [1, 0], [0, 0]]), real)
            scale = ops.expand_dims(ops.rsqrt(_average(ops.square(change), real) + 1e-6), 1)
            x = layers.Concatenate()([x, change * scale])
        stages, kept = self._stages(x, real, 1 if tokens else math.ceil(self._size / 128), causal=False)
        pooled = [_average(stage, kept) for stage in stages]
        pooled += [ops.max(stages[-1], axis=1)] if tokens else []
        pooled += [0.1 * _last(stages[-1], kept, 1)] if self._regression else []
        summary = self._summary(layers.Concatenate()(pooled))
        recent = min(max(256 // inputs.shape[-1], 1), 32) if self._regression else 4
        if tokens and inputs.shape[1] is not None and self._size <= 32:
            recent = self._size
        return layers.Concatenate()([summary, _last(inputs, real, min(recent, self._size))]), None

    def _embedded(self, padded: bool) -> tuple[Any, Any]:
        ids, spare = self.input, self._greatest_id + 1
        real = ops.expand_dims(ops.not_equal(ids, PADDING), -1) if padded else None
        if self.kind == "padded_tokens":
            above = ops.cast(ids > 0, "int32")
            real = ops.expand_dims(ops.cumsum(above, axis=1) - above < ops.sum(above, axis=1, keepdims=True), -1)
        ids = ops.cast(ops.minimum(ops.where(ops.equal(ids, PADDING), 0, ids) if padded else ids, spare), "int32")
        return layers.Dropout(self._dropout)(layers.Embedding(spare + 1, 32)(ids)), real

    def _stages(self, x: Any, real: Any, stride: int, causal: bool) -> tuple[list[Any], Any]:
        x = layers.ZeroPadding1D((2 * stride, 0) if causal else stride)(x)
        x = layers.Conv1D(64, 2 * stride + 1, strides=stride, activation="relu")(x)
        real = real if real is None or stride == 1 else real[:, ::stride]
        x, stages = _blanked(x, real), []
        for block in range(min(max(math.ceil(math.log2(self._size / stride / 8)), 3), 8)):
            options = {"dilation_rate": 2**block, "padding": "causal" if causal else "same"}
            inner = _blanked(layers.Conv1D(64, 3, activation="relu", **options)(x), real)
            inner = layers.Conv1D(64, 3, **options)(layers.SpatialDropout1D(self._dropout)(inner))
            x = _blanked(layers.ReLU()(layers.Add()([x, inner])), real)
            stages.append(x)
        return stages, real


def _blanked(x: Any, real: Any) -> Any:
    return x if real is None else ops.where(real, x, ops.zeros_like(x))


def _average(x: Any, real: Any) -> Any:
    if real is None:
        return ops.mean(x, axis=1)
    return ops.sum(x, axis=1) / ops.maximum(ops.sum(ops.cast(real, x.dtype), axis=1), 1.0)


def _last(x: Any, real: Any, count: int) -> Any:
    padded = layers.ZeroPadding1D((count, 0))(x)
    if real is None:
        return layers.Reshape((count * x.shape[-1],))(padded[:, -count:])
    lengths = ops.sum(ops.cast(real, "int32"), axis=1, keepdims=True)
    positions = ops.concatenate([lengths + step for step in range(count)], axis=1)
    return layers.Flatten()(ops.take_along_axis(padded, positions, axis=1))
