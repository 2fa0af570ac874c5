"""What a model's function is told about the data."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tapetrain.backbones.published import Weights
from tapetrain.base.errors import InputError
from tapetrain.base.heads import Head
from tapetrain.base.inputs import Input, Shape, served_names
from tapetrain.data.column_statistics import ColumnStatistics


class Params(Mapping[str, Any]):
    """The model_* settings. It notes which were read, so that a misspelt one gets a warning."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self.unread = set(values)

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True, kw_only=True)
class ColumnSpec(ColumnStatistics):
    """A column of a table that is an input, with its statistics in the training data."""

    name: str  # As the table spells it.
    type: str  # number, category, date or text.
    shape: Shape  # Of one example: no axis, or one for a window.
    dtype: str
    input: str  # The entry of `spec.inputs` that holds it,
    index: int  # and its place on that one's last axis.


class Spec:
    def __init__(
        self,
        inputs: dict[str, Input],
        heads: Callable[[], dict[str, Head]],
        params: dict[str, Any],
        statistics: Mapping[str, list[ColumnStatistics]],
        weights: Callable[[str | None], Weights],
    ) -> None:
        self.inputs, self.params = inputs, Params(params)
        self._heads, self._statistics = heads, statistics
        self._weights, self._backbones = weights, dict[tuple, Any]()

    def backbone(self, pixels: Any, name: str | None = None, trainable: bool = False) -> Any:
        """Give a pretrained network's features for a Keras tensor of pixels from 0 to 255.

        `name` defaults to the setting backbone. Pictures of one size share the network.
        """
        from tapetrain.backbones import networks

        _, *size, channels = pixels.shape
        if len(size) != 2 or None in size or channels != 3:
            raise InputError(f"A backbone takes pictures of a fixed (height, width, 3), but not {pixels.shape[1:]}.")
        if (key := (name, trainable, *size)) not in self._backbones:
            self._backbones[key] = networks.build(self._weights(name), (size[0], size[1]), trainable)
        return self._backbones[key](pixels)

    @cached_property
    def columns(self) -> dict[str, ColumnSpec]:
        """A table's input columns, by their names in the export."""
        served = served_names(self.inputs)
        return {
            served[column.name]: ColumnSpec(
                **vars(self._statistics[key][index]),
                name=column.name,
                type=column.type,
                shape=described.shape[:-1],
                dtype=described.dtype,
                input=key,
                index=index,
            )
            for key, described in self.inputs.items()
            for index, column in enumerate(described.columns)
        }

    @property
    def heads(self) -> dict[str, Head]:
        # Inferred on demand: a model that never asks may itself settle a task that the labels leave open.
        return self._heads()
