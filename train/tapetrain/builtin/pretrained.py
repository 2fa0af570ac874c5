"""What model=auto builds for picture files: a pretrained backbone, under a linear model that training corrects."""

from typing import Any

import numpy as np
from pydantic import BaseModel

from tapetrain.builtin.convolutional import Convolutional
from tapetrain.builtin.family import BaselineInputs, Features, InputFacts, Request, layers, ops
from tapetrain.settings import Fraction


class Pretrained(Convolutional):
    name, axes, suits = "pretrained", 2, ("pretrained", "pretrained_channels_first")

    class Settings(BaseModel):
        dropout: Fraction = 0.1

    def __init__(self, facts: InputFacts, params: dict[str, Any]) -> None:
        super().__init__(facts, params)
        self.positions = ()  # Its features are of the whole picture.

    def features(self, x: Any, request: Request) -> Features:
        assert self.facts.backbone
        (features, size, trainable), x = self.facts.backbone, self._as_pixels(self.channels_last(x))
        if x.shape[1:3] != size:
            x = layers.Resizing(*size, dtype="float32")(x)
        if trainable:
            x = _augmented(x, size)
        values = ops.cast(features(x, trainable=trainable), "float32")
        return Features(
            layers.Dropout(self.settings.dropout)(values), baseline_inputs=BaselineInputs(values, "corrected")
        )

    def _as_pixels(self, x: Any) -> Any:
        """Three channels of 0 to 255. An array may also be grey, or hold values of 0 to 1."""
        least, greatest = 0.0, 255.0
        if self.facts.dtype != "uint8":
            values = np.concatenate([example.ravel() for example in self.facts.sample])
            least, greatest = np.nanmin(values), np.nanmax(values)
        if x.shape[-1] not in (1, 3) or least < 0 or greatest > 255:
            raise self.unfit("pictures in grey or RGB, with values of 0 to 255 or of 0 to 1")
        x = layers.Rescaling(255, dtype="float32")(x) if greatest <= 1 else x
        return ops.repeat(x, 3, axis=-1) if x.shape[-1] == 1 else x


def _augmented(x: Any, size: tuple[int, int]) -> Any:
    """Shift some pictures and vary their light. There is no flip, since that would change letters and signs."""
    options = {"dtype": "float32"}

    def for_half(varied: Any, x: Any) -> Any:
        """Keras's random layers also act in a plain call of the model, and Dropout only in training."""
        is_chosen = ops.greater(layers.Dropout(0.5, **options)(ops.ones_like(x[:, :1, :1, :1])), 1)
        return ops.where(is_chosen, varied, x)

    # RandomCrop and RandomTranslation would keep the whole step off XLA.
    for axis, length in enumerate(size, 1):
        for shift in (length // 16, -length // 24):
            x = for_half(ops.roll(x, shift, axis), x)
    return for_half(layers.RandomContrast(0.15, **options)(layers.RandomBrightness(0.1, **options)(x)), x)
