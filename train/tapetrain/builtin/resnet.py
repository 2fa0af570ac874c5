"""What model=auto builds for an image: a residual network, or a U-Net for a label per pixel."""

import math
from typing import Any

from pydantic import BaseModel

from tapetrain.builtin.convolutional import MOST_BASELINE_INPUTS, Convolutional
from tapetrain.builtin.family import BaselineInputs, Features, Request, layers
from tapetrain.settings import Fraction


class Resnet(Convolutional):
    name, axes, suits = "resnet", 2, ("image", "image_channels_first")

    class Settings(BaseModel):
        dropout: Fraction = 0.1

    def features(self, x: Any, request: Request) -> Features:
        x, side, dropout = self.standardised_channels(self.channels_last(x)), self.size, self.settings.dropout
        if request.per_position:
            return Features(_u_net(x, side, dropout))
        baseline = _pixels(x)
        stride = 1 if side <= 16 else 2 if side <= 96 else 4  # Full resolution costs more, and is no more accurate.
        x = layers.Conv2D(32, 2 * stride + 1, strides=stride, padding="same", activation="relu")(x)
        for stage in range(min(max(math.ceil(math.log2(side / stride / 4)) + 1, 2), 5)):  # Down to about 4 a side.
            x = layers.MaxPooling2D(2, padding="same")(x) if stage else x
            x = _block(x, min(32 << stage, 128), dropout)
        pooled = layers.GlobalAveragePooling2D()(x)
        return Features(self.summary(pooled, request.regression), baseline_inputs=BaselineInputs(baseline))


def _pixels(x: Any) -> Any:
    if None in x.shape[1:]:
        return layers.GlobalAveragePooling2D(dtype="float32")(x)
    every = math.ceil(math.sqrt(math.prod(x.shape[1:]) / MOST_BASELINE_INPUTS))
    pooled = layers.AveragePooling2D([min(every, size) for size in x.shape[1:3]], dtype="float32")(x)
    return layers.Flatten(dtype="float32")(pooled)


def _u_net(x: Any, side: int, dropout: float) -> Any:
    """Features for each pixel. Stock layers cannot crop to a size that varies, so such images get dilation instead."""
    levels = min(max(math.ceil(math.log2(side / 8)), 2), 4)
    x = layers.Conv2D(16, 3, padding="same", activation="relu")(x)
    if None in x.shape[1:3]:
        for level in [*range(levels + 1), 0]:
            x = _block(x, 24, dropout, dilation=2**level)
        return x
    skips = []
    for level in range(levels):
        skips.append(_block(x, 16 << level, dropout))
        x = layers.MaxPooling2D(2, padding="same")(skips[-1])
    x = _block(x, min(16 << levels, 128), dropout)
    for skip in reversed(skips):
        x = layers.UpSampling2D(2)(layers.Conv2D(skip.shape[-1], 1)(x))
        x = _block(layers.Add()([x[:, : skip.shape[1], : skip.shape[2]], skip]), skip.shape[-1], dropout)
    return x


def _block(x: Any, filters: int, dropout: float, dilation: int = 1) -> Any:
    """A residual block. It starts as its shortcut, or the first steps at the full rate would stall training."""
    options = {"padding": "same", "dilation_rate": dilation}
    inner = layers.SpatialDropout2D(dropout)(layers.Conv2D(filters, 3, activation="relu", **options)(x))
    inner = layers.Conv2D(filters, 3, kernel_initializer="zeros", **options)(inner)
    return layers.ReLU()(layers.Add()([inner, x if x.shape[-1] == filters else layers.Conv2D(filters, 1)(x)]))
