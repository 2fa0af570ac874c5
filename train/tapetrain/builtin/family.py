"""What a family of built-in models is. Each family is one file here, and one line of `model_places.FAMILIES`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from tapetrain.base.errors import InputError
from tapetrain.base.inputs import InputStatistics, Shape
from tapetrain.baselines.tfidf import TfIdf
from tapetrain.settings import Count


class _LateImport:
    """Stands for a module of Keras until it is used, so that checking a family's settings needs no TensorFlow."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        from tapetrain.base.runtime import keras

        return getattr(getattr(keras, self._module), name)


initializers, layers, models, ops, saving = map(_LateImport, ("initializers", "layers", "models", "ops", "saving"))
_LEAST_VARIANCE, _MOST_VARIANCE = 1e-14, float(np.finfo(np.float32).max)  # That Keras's Normalization can undo.

# The types of model_* settings. A title ends the sentence "It must be ...".
Flag = Annotated[bool, Field(title="true or false")]
Sizes = Annotated[
    list[Count],
    Field(min_length=1, title="one size for each layer, such as 64,32"),
    BeforeValidator(lambda sizes: sizes if isinstance(sizes, list | tuple) else [sizes]),
]


class Backbone(NamedTuple):
    features: Callable[..., Any]  # As `spec.backbone`.
    size: tuple[int, int]
    trainable: bool


@dataclass(frozen=True)
class InputFacts:
    """What a family is told about its input."""

    name: str
    shape: Shape
    dtype: str
    kind: str  # Such as table or tokens. Empty for a family that model=auto never picks.
    examples: int
    largest_shape: tuple[int, ...]
    greatest_value: int  # Of an input that may be tokens.
    statistics: InputStatistics | None  # None if the input is not standardised.
    sample: Sequence[np.ndarray] = ()  # Some training examples, as they were saved.
    validates: bool = False  # Whether the job has validation data.
    backbone: Backbone | None = None


class Request(NamedTuple):
    """What the heads need of a family."""

    per_position: bool
    regression: bool
    padded: bool  # Whether examples of different lengths come padded with PADDING.
    outputs: int = 1  # How many values all heads give for an example.


class Text(NamedTuple):
    """A table's columns of text."""

    weighting: TfIdf
    is_empty: Any  # (examples, columns)
    words: list[Any]  # For a network: each column's words and pairs of words, as places in their bag. 0 pads them.
    bags: list[Any]  # For a baseline: the features of every bag, side by side as in `TfIdf.matrix`.


class BaselineInputs(NamedTuple):
    """What the linear baseline inside a model reads, and what becomes of that baseline in training."""

    values: Any  # (examples, features)
    # The network learns to correct the baseline, or the two are averaged, or the network takes over.
    role: Literal["corrected", "averaged", "replaced"] = "replaced"
    emphasis: np.ndarray | float = 1.0  # For each feature. The ridge shrinks those with less of it more.
    text: Text | None = None  # Its features follow the values.


class Features(NamedTuple):
    values: Any
    real_steps: Any = None  # Which steps are no padding, unless the values carry a Keras mask.
    has_members: bool = False  # Whether the second axis is for the members of an ensemble.
    baseline_inputs: BaselineInputs | None = None


class Family(ABC):
    """A kind of network. An instance is one input's branch of a model."""

    name: ClassVar[str]
    Settings: ClassVar[type[BaseModel]]  # Its model_* settings, without the prefix.
    suits: ClassVar[tuple[str, ...]] = ()  # The kinds of input for which model=auto picks it.
    positions: Shape = ()  # The steps or pixels for each of which it can give features.
    takes_padding = False  # Whether examples of different lengths may come padded with PADDING.

    def __init__(self, facts: InputFacts, params: dict[str, Any]) -> None:
        self.facts, self.shape = facts, facts.shape
        self.settings: Any = self.Settings.model_validate(params)

    @abstractmethod
    def features(self, x: Any, request: Request) -> Features:
        """Add the layers. They must be standard ones, so that model.keras opens anywhere."""

    def standardised(self, x: Any, per_feature: bool) -> Any:
        statistics = self.facts.statistics
        if statistics is None:
            return x
        mean, variance = statistics.per_entry() if per_feature else statistics.pooled()
        # A constant feature is only centred: dividing by its zero spread would blow up any other value.
        variance, axis = np.where(variance > 0, variance, 1.0), -1 if per_feature else None
        if variance.min() < _LEAST_VARIANCE or variance.max() > _MOST_VARIANCE:
            scale = variance**-0.5
            return layers.Rescaling(scale.tolist(), (-mean * scale).tolist(), dtype="float32")(x)
        return layers.Normalization(axis, mean.tolist(), variance.tolist(), dtype="float32")(x)

    def unfit(self, expected: str) -> InputError:
        return InputError(
            f"The built-in {self.name} expects {expected}, but {self.facts.name!r} has examples of shape {self.shape}. "
            "Set model to another, or to FILE.py:FUNCTION."
        )


def regularised(x: Any, dropout: float, batch_norm: bool = False) -> Any:
    x = layers.Dropout(dropout)(x) if dropout else x
    return layers.BatchNormalization()(x) if batch_norm else x
