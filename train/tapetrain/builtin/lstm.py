"""model=lstm: stacked LSTM layers over (steps, features)."""

from typing import Any

from pydantic import BaseModel

from tapetrain.base.inputs import PADDING
from tapetrain.builtin.family import Family, Features, Flag, InputFacts, Request, Sizes, layers, ops, regularised
from tapetrain.settings import Count, Fraction


class Lstm(Family):
    name = "lstm"
    takes_padding = True

    class Settings(BaseModel):
        units: Sizes = [32, 32]
        dense_units: Count = 32
        dropout: Fraction = 0.2
        batch_norm: Flag = True

    def __init__(self, facts: InputFacts, params: dict[str, Any]) -> None:
        super().__init__(facts, params)
        self.positions = self.shape[:1]

    def features(self, x: Any, request: Request) -> Features:
        if len(self.shape) not in (1, 2) or self.shape[1:] == (None,):
            raise self.unfit("examples of (steps, features), with one number of features")
        settings, has_features = self.settings, len(self.shape) == 2
        x = x if has_features else ops.expand_dims(x, -1)
        if request.padded and None in self.shape:
            x = layers.Masking(PADDING, dtype="float32")(x)
        x = self.standardised(x, per_feature=has_features)
        for depth, units in enumerate(settings.units, 1):
            layer = layers.LSTM(units, return_sequences=request.per_position or depth < len(settings.units))
            layer.supports_masking = True  # In Keras 3.16 a recurrent layer uses a mask, but does not pass it on.
            x = regularised(layer(x), settings.dropout, settings.batch_norm)
        return Features(regularised(layers.Dense(settings.dense_units, "relu")(x), settings.dropout))
