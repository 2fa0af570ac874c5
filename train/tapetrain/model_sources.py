"""Resolve the `model` setting, once: to the user's code, to a saved model, or to a built-in family."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from tapetrain.base.model_places import BUILT_IN_MODELS
from tapetrain.base.user_code import UsersCode
from tapetrain.builtin.source import HANDLING, BuiltInModel, FineTunedModel
from tapetrain.checkpoints.starting_point import StartingPoint
from tapetrain.data.needs import DataNeeds
from tapetrain.data.prepared import Data
from tapetrain.program.model_source import BuiltModel, Handling, ModelSource
from tapetrain.settings import Settings

if TYPE_CHECKING:
    from tapetrain.program.spec import Spec


def model_source(settings: Settings, code: UsersCode | None = None, start: StartingPoint | None = None) -> ModelSource:
    """With no `code` and no `start`, the source is only for asking about the data and the settings."""
    code = code or UsersCode()
    if code.model is None and settings.model in BUILT_IN_MODELS:
        return BuiltInModel(settings, start.checkpoint if start else None)
    if not (start and start.keras_file):
        return _UsersModel(code)
    saved = _SavedModel(start.keras_file)
    if saved.is_built_in and start.keeps_the_saved_models_recipe:
        return FineTunedModel(saved, start.keras_file)
    return saved


class _UsersModel(ModelSource):
    def __init__(self, code: UsersCode) -> None:
        self._code = code

    def build(self, spec: Spec, data: Data, settings: Settings) -> BuiltModel:
        from tapetrain.base.runtime import keras
        from tapetrain.program import loading
        from tapetrain.program.model_card import ModelCard

        model = self._code.model
        if not isinstance(model, keras.Model):
            model = loading.call(model or self._code.function(settings.model), spec)
        return BuiltModel(model, ModelCard())


class _SavedModel(ModelSource):
    """A .keras file to fine-tune."""

    def __init__(self, file: Path) -> None:
        from tapetrain.program.model_card import ModelCard

        self._file = file
        card = ModelCard.inside(file) or ModelCard()
        self.is_built_in, self.may_declare_a_picture_size = card.built_in, not card.inputs
        takes_nan = any(described.missing for described in card.inputs.values())
        self.needs = DataNeeds(takes_nan=takes_nan, inputs=card.inputs, layout=card.layout)

    def build(self, spec: Spec, data: Data, settings: Settings) -> BuiltModel:
        from tapetrain.program import loading
        from tapetrain.program.model_card import ModelCard

        model = loading.load(self._file, needs_compile=settings.loss is None or settings.metrics is None)
        card = ModelCard.of(self._file, model)
        return BuiltModel(model, card, HANDLING if card.built_in else Handling())
