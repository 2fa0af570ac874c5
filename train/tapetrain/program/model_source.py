"""Where a job's model comes from. The job asks this object, and never which kind of model it has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tapetrain.base.errors import InputError
from tapetrain.base.heads import Head
from tapetrain.data.needs import DataNeeds
from tapetrain.data.prepared import Data
from tapetrain.settings import Choices, Settings

if TYPE_CHECKING:  # These import TensorFlow, which comes only after the data has been checked.
    from tapetrain.program.model_card import ModelCard
    from tapetrain.program.objective import Objective
    from tapetrain.program.spec import Spec


class Handling(NamedTuple):
    """How a job treats a model. The defaults are for a user's own, which trains as it would under `fit`."""

    has_known_code: bool = False  # Then no trial has to find out what its code does.
    was_built_for_the_labels: bool = False  # Then its outputs tell nothing about their task.
    may_lower_precision: bool = False
    skips_weightless_examples: bool = False
    validates_as_exported: bool = False  # With averaged weights, and fresh statistics for BatchNormalization.
    objective: type[Objective] | None = None  # In place of the usual one.
    target_scale: Callable[[Any, str], np.ndarray | None] = lambda model, output: None


class Solver:
    """Sets the weights that are solved for in closed form. By default a model has none."""

    least_gain = 0.0  # The share of the solved weights' error that an epoch must remove to beat them.
    refits = False  # Whether `refit` learns from the held-out examples.

    def solve(self, settings: Settings) -> list[np.ndarray] | None:
        """Give the model the weights to train from. Return any weights that the epochs must beat."""
        return None

    def refit(self) -> None:
        """Solve again, once the model has been validated."""


class BuiltModel(NamedTuple):
    model: Any
    card: ModelCard
    handling: Handling = Handling()
    config: dict[str, Any] | None = None  # Its Keras config, if a resume is to build it from the checkpoint.
    solver: Callable[[dict[str, Head]], Solver] = lambda heads: Solver()


class ModelSource(ABC):
    name = ""  # What a checkpoint calls the model. A user's own has no name.
    needs = DataNeeds()
    may_declare_a_picture_size = True

    def check_settings(self, settings: Settings, resumes: bool) -> None:
        """Refuse settings that do not apply to the model. This reads no data."""
        if settings.normalize == "true":
            raise InputError("normalize=true is for built-in models: a job changes only the weights of yours.")

    def backbone(self, settings: Settings, has_pictures: bool) -> str | None:
        """The name or the folder of the backbone that the model is to be built with."""
        return None if settings.backbone == "none" else settings.backbone

    def choose_tasks(self, data: Data, settings: Settings) -> Choices:
        """The part of `choose_settings` that `inspect` shows."""
        return {}

    def choose_settings(self, data: Data, settings: Settings) -> Choices:
        """Choose values for settings that the user left unset."""
        return {}

    @abstractmethod
    def build(self, spec: Spec, data: Data, settings: Settings) -> BuiltModel: ...
