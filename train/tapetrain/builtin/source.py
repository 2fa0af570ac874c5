"""A built-in model as the source of a job's model. This is all that the job knows of the families."""

from __future__ import annotations

import json
import zipfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tapetrain.backbones.published import BACKBONES, LAYER_PREFIX, find_weights
from tapetrain.base.errors import InputError
from tapetrain.base.model_places import BUILT_IN_MODELS
from tapetrain.builtin import families, recipe
from tapetrain.builtin import model as builtin
from tapetrain.builtin.family import Backbone, saving
from tapetrain.checkpoints import migrations
from tapetrain.checkpoints.checkpoint import Checkpoint
from tapetrain.data.needs import DataNeeds
from tapetrain.data.prepared import Data
from tapetrain.program.model_source import BuiltModel, Handling, ModelSource, Solver
from tapetrain.settings import Choices, Settings

if TYPE_CHECKING:
    from tapetrain.program.spec import Spec

_BACKBONE_SIDE = 224
# Also for a built-in model that is fine-tuned.
HANDLING = Handling(
    has_known_code=True,
    may_lower_precision=True,
    skips_weightless_examples=True,
    validates_as_exported=True,
    target_scale=builtin.target_scale,
)


class BuiltInModel(ModelSource):
    may_declare_a_picture_size = False

    def __init__(self, settings: Settings, checkpoint: Checkpoint | None) -> None:
        self.name, self._checkpoint = settings.model, checkpoint
        self.needs = DataNeeds(
            needs_labels=True,
            takes_nan=True,
            takes_arrays_of_text=False,
            may_read_its_labels=False,
            sorts_columns=True,
            fills_short_gaps=True,
            reads_the_calendar=True,
            measures_inputs=settings.normalize != "false",
            is_built_from_statistics=True,
            holds_out_by_default=families.reads_by_kind(settings.model),
            picture_side=_BACKBONE_SIDE if recipe.backbone_of(settings, has_pictures=True) else 64,
        )

    def check_settings(self, settings: Settings, resumes: bool) -> None:
        if not resumes:  # A checkpoint brings its model, and its settings are compared with these.
            families.check_settings(settings)
        if settings.label_keys == ():
            raise InputError("A built-in model needs labels. To train without them, pass model=FILE.py:FUNCTION.")
        if settings.backbone not in (None, "none") and settings.model != "auto":
            raise InputError(f"model={settings.model} has no backbone. Leave out one of the two settings.")
        if settings.momentum and settings.optimizer is None:
            raise InputError("momentum does not apply to adam, the default. Use optimizer=sgd or rmsprop.")

    def backbone(self, settings: Settings, has_pictures: bool) -> str | None:
        return recipe.backbone_of(settings, has_pictures)

    def choose_tasks(self, data: Data, settings: Settings) -> Choices:
        return recipe.tasks(data, settings)

    def choose_settings(self, data: Data, settings: Settings) -> Choices:
        return recipe.choose(data, settings)

    def build(self, spec: Spec, data: Data, settings: Settings) -> BuiltModel:
        from tapetrain.builtin.first_weights import FirstWeights
        from tapetrain.builtin.members import MembersObjective, has_members
        from tapetrain.program.model_card import ModelCard

        if self._checkpoint:  # From the Keras config, so that a resume does not depend on today's families.
            stored = migrations.architecture_of(self._checkpoint.run, data, spec.heads, settings)
            model, padded, baselines = builtin.BuiltIn(saving.deserialize_keras_object(stored.config), stored.padded)
        else:
            height, width, _ = settings.picture_shape(_BACKBONE_SIDE)
            size = (height or _BACKBONE_SIDE, width or _BACKBONE_SIDE)
            backbone = Backbone(spec.backbone, size, trainable=settings.freeze_backbone == "false")
            model, padded, baselines = builtin.build(data, spec.heads, settings, backbone)
        spec.params.unread.clear()  # They have been checked against the families' settings.
        objective = MembersObjective if has_members(model) else None
        return BuiltModel(
            model,
            ModelCard(built_in=True, padded=padded),
            HANDLING._replace(was_built_for_the_labels=True, objective=objective),
            saving.serialize_keras_object(model),
            partial(FirstWeights, model, baselines, data),
        )


class FineTunedModel(ModelSource):
    """A built-in model that an earlier job saved. If model=auto chose it, it keeps that recipe and its holdout."""

    def __init__(self, saved: ModelSource, keras_file: Path) -> None:
        self._saved = saved
        with zipfile.ZipFile(keras_file) as archive:
            config = json.loads(archive.read("config.json"))["config"]
        self._family, self.may_declare_a_picture_size = config["name"], False
        trainable = {layer["config"].get("name"): layer["config"].get("trainable") for layer in config["layers"]}
        self._backbone = next((name for name in BACKBONES if LAYER_PREFIX + name in trainable), None)
        self._was_frozen = not trainable.get(f"{LAYER_PREFIX}{self._backbone}")
        self._has_recipe = self._family not in BUILT_IN_MODELS or families.reads_by_kind(self._family)
        self.needs = saved.needs._replace(fills_short_gaps=True, holds_out_by_default=self._has_recipe)

    def check_settings(self, settings: Settings, resumes: bool) -> None:
        super().check_settings(settings, resumes)
        kept = self._backbone or "none"
        if (name := settings.backbone) and (name if name == "none" else find_weights(name, False).name) != kept:
            raise InputError(f"A fine-tuned model keeps its backbone, which is {kept}. Leave that setting out.")

    def backbone(self, settings: Settings, has_pictures: bool) -> None:
        return None

    def choose_settings(self, data: Data, settings: Settings) -> Choices:
        trained = None if self._is_frozen(settings) else self._backbone
        return recipe.choose_for_fine_tuning(data, settings, self._family, trained) if self._has_recipe else {}

    def _is_frozen(self, settings: Settings) -> bool:
        return settings.freeze_backbone == "true" if settings.freeze_backbone else self._was_frozen

    def build(self, spec: Spec, data: Data, settings: Settings) -> BuiltModel:
        from tapetrain.backbones import networks, remembering
        from tapetrain.builtin.members import MembersObjective, adds_a_baseline, has_members

        built = self._saved.build(spec, data, settings)
        for backbone in remembering.backbones_in(built.model):
            networks.set_trainable(backbone, not self._is_frozen(settings))
        trains_members = has_members(built.model) and not adds_a_baseline(built.model)
        handling = built.handling._replace(objective=MembersObjective if trains_members else None)
        return built._replace(handling=handling, solver=lambda heads: _StartingWeights(built.model))


class _StartingWeights(Solver):
    """They compete with the epochs for the export."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def solve(self, settings: Settings) -> list[np.ndarray]:
        return [weight.numpy() for weight in self._model.weights]
