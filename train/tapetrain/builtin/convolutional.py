"""What the tcn and the resnet share: an input with positions, and with or without an axis of channels."""

from typing import Any, ClassVar

from tapetrain.builtin.family import Family, InputFacts, layers, ops

MOST_BASELINE_INPUTS = 800  # Beyond these, neighbouring positions are averaged.


class Convolutional(Family):
    axes: ClassVar[int]  # Of positions.

    def __init__(self, facts: InputFacts, params: dict[str, Any]) -> None:
        super().__init__(facts, params)
        self.channels_first = facts.kind.endswith("_channels_first")
        position_axes = slice(self.channels_first, self.channels_first + self.axes)
        self.positions = self.shape[position_axes]
        self.size = max([1, *facts.largest_shape[position_axes]])
        channels = self.shape[:1] if self.channels_first else self.shape[self.axes :]
        self.has_channels = bool(channels)
        fits = len(self.positions) == self.axes and len(self.shape) <= self.axes + 1 and None not in channels
        if not fits or (channels and "tokens" in facts.kind):
            raise self.unfit(f"examples that can be read as {facts.kind}")

    def channels_last(self, x: Any) -> Any:
        if self.channels_first:
            return ops.moveaxis(x, 1, -1)
        return x if self.has_channels else ops.expand_dims(x, -1)

    def standardised_channels(self, x: Any) -> Any:
        return self.standardised(x, per_feature=self.has_channels and not self.channels_first)

    def summary(self, pooled: Any, regression: bool) -> Any:
        """Normalise the pooled features, and add dropout. A regression needs their size, so it is not normalised."""
        return layers.Dropout(self.settings.dropout)(pooled if regression else layers.LayerNormalization()(pooled))
