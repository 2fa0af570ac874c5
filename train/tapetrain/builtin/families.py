"""Which family each input gets, and the check of the model_* settings that `train` and `launch` share."""

import difflib
import pkgutil
from collections.abc import Collection
from typing import Any

from pydantic import ValidationError

from tapetrain.base.console import some
from tapetrain.base.errors import InputError
from tapetrain.base.model_places import BUILT_IN_MODELS, FAMILIES
from tapetrain.builtin.family import Family
from tapetrain.settings import MODEL_PREFIX, Settings, wrong_value

BY_NAME: dict[str, type[Family]] = {name: pkgutil.resolve_name(place) for name, place, _ in FAMILIES}
BY_KIND = {kind: family for family in BY_NAME.values() for kind in family.suits}


def reads_by_kind(model: str) -> bool:
    """Whether the `model` setting leaves each input's family, and the training settings, to the recipe."""
    return model == "auto" or (model in BUILT_IN_MODELS and bool(BY_NAME[model].suits))


def kinds_by_input(reads: Any, inputs: Collection[str]) -> dict[str, str]:
    """Spread the setting model_reads over the inputs."""
    kinds = reads if isinstance(reads, dict) else dict.fromkeys(inputs, reads)
    if kinds.keys() != set(inputs):
        raise InputError(f"model_reads names {some(kinds)}, but the inputs are {some(inputs)}. Give a kind for each.")
    return kinds


def check_settings(settings: Settings, reads: Any = None) -> None:
    """Refuse a model_* setting that the model lacks. Until `reads` is known, any family that auto picks counts."""
    model, params = settings.model, dict(settings.params)
    if reads_by_kind(model):
        reads = params.pop("reads", reads)
    families = _candidates(model, reads)
    for name, value in params.items():
        takers = [family for family in families if name in family.Settings.model_fields]
        if not takers:
            raise _lacking(model, families, name)
        for family in takers:
            try:
                family.Settings.model_validate({name: value})
            except ValidationError:
                raise wrong_value(MODEL_PREFIX + name, value, family.Settings.model_fields[name]) from None


def _candidates(model: str, reads: Any) -> list[type[Family]]:
    if reads is None:
        return list(dict.fromkeys(BY_KIND.values())) if model == "auto" else [BY_NAME[model]]
    kinds = list(reads.values()) if isinstance(reads, dict) else [reads]
    if any(kind not in list(BY_KIND) for kind in kinds):
        raise InputError(f"model_reads cannot be {reads!r}. It must be one of {', '.join(BY_KIND)}. Per input.")
    return list(dict.fromkeys(BY_KIND[kind] for kind in kinds))


def _lacking(model: str, families: list[type[Family]], name: str) -> InputError:
    known = [*{field: None for family in families for field in family.Settings.model_fields}]
    known += ["reads"] if reads_by_kind(model) else []
    others = [other for other in BUILT_IN_MODELS[1:] if name in BY_NAME[other].Settings.model_fields]
    if others:
        advice = f"Set {' or '.join(f'model={other}' for other in others)}, or leave it out."
    elif nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.7):
        advice = f"Did you mean {MODEL_PREFIX + nearest[0]!r}?"
    else:
        advice = f"It has {some([MODEL_PREFIX + field for field in known])}."
    chosen = f", which chose the {families[0].name} here," if model == "auto" and len(families) == 1 else ""
    return InputError(f"model={model}{chosen} has no setting {MODEL_PREFIX}{name}. {advice}")
