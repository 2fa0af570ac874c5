"""Choose which arrays are the inputs, the labels and the weights."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from tapetrain.base.console import some
from tapetrain.base.errors import InputError
from tapetrain.base.names import INPUT_NAMES, LABEL_NAMES, WEIGHT_NAMES, serving_name, split_of_key
from tapetrain.base.slices import split_key
from tapetrain.formats.sources import Array, Source
from tapetrain.settings import NO_KEY, Settings

USUAL_INPUTS, USUAL_LABELS = (*INPUT_NAMES, "arr_0"), (*LABEL_NAMES, "arr_1")


class MissingKey(InputError):
    pass


class NoLabels(MissingKey):
    """No key has a usual name for labels."""


@dataclass(frozen=True)
class Keys:
    inputs: tuple[str, ...]
    labels: tuple[str, ...]
    weights: str | None = None
    group: str | None = None
    time: str | None = None
    future: tuple[str, ...] = ()  # Those of the inputs that are known in advance.

    @property
    def all(self) -> tuple[str, ...]:
        return (*self.inputs, *self.labels, *filter(None, (self.weights, self.group, self.time)))


def choose_keys(source: Source, settings: Settings) -> Keys:
    _refuse_saved_dict(source)
    members = {key for key, array in source.arrays.items() if not array.numbers}
    positional = members == {"arr_0", "arr_1"}
    inputs, labels = settings.input_keys, settings.label_keys
    if inputs is None:
        inputs = ("arr_0",) if positional else (_input_beside(source, labels or (), bool(settings.window)),)
    if labels is None:
        taken = {key.lower() for key in inputs}
        usual = [name for name in LABEL_NAMES if name not in taken]
        labels = ("arr_1",) if positional and "arr_1" not in taken else (_usual_labels(source, usual, settings.window),)
    future = tuple(find_key(source, key) for key in settings.future_keys or ())
    inputs = tuple(find_key(source, key) for key in inputs)
    group_key, time_key = (
        None if key in (None, NO_KEY) else find_key(source, key) for key in (settings.group_key, settings.time_key)
    )
    keys = Keys(
        (*inputs, *(key for key in future if key not in inputs)),
        tuple(find_key(source, key) for key in labels),
        _weight_key(source, settings.weight_key, (*inputs, *labels)),
        group_key,
        time_key,
        future,
    )
    for group in (keys.inputs, keys.labels):
        if len({serving_name(key) for key in group}) < len(group):
            raise InputError(f"Two of the keys {some(group)} would be served under one name. Rename or drop one.")
    return keys


def find_key(source: Source, key: str) -> str:
    """Give the source's own spelling of a key, which may differ in case or by the name of a split."""
    array, columns = split_key(key)
    if columns and key not in source.arrays:
        return find_key(source, array) + columns
    for wanted in (key, split_of_key(key)[1]):
        if wanted in source.arrays:
            return wanted
        alike = [name for name in source.arrays if name.lower() == wanted.lower()]
        if len(alike) == 1:
            return alike[0]
    advice = "Every archive needs the arrays of input_keys and label_keys."
    if key.partition("[")[0] in source.arrays:
        advice = "A key can choose columns, as in data[:, -1], but not rows."
    raise MissingKey(f"{source.path} has no array {key!r}. It holds {source.listing()}. {advice}")


def counterpart(source: Source, key: str, usual: Collection[str] = ()) -> str | None:
    """Find a training key in other data. One of the `usual` names, such as X, also matches the others."""
    others = usual if split_of_key(key)[1].lower() in usual else ()
    for wanted in (key, serving_name(key), *others):
        with suppress(MissingKey):
            return find_key(source, wanted)
    return None


def find_array(source: Source, key: str) -> Array:
    return source.arrays[split_key(find_key(source, key))[0]]


def _input_beside(source: Source, labels: tuple[str, ...], windowed: bool) -> str:
    taken = {key.lower() for key in labels}
    found = [key for key in source.arrays if key.lower() in INPUT_NAMES and not _names_columns(source, key)]
    if len(found) > 1:
        found = [key for key in found if source.arrays[key].members[0].dtype.kind not in "SU"] or found
    if not found and any(key.lower() in LABEL_NAMES for key in source.arrays):  # Numbered members can only be examples.
        found = [key for key, array in source.arrays.items() if array.numbers and key.lower() not in LABEL_NAMES]
    if not found and labels and len(source.arrays) == 1:
        found = list(source.arrays)
    # An autoencoder or a forecast has its labels in the input.
    key = _the_one(source, [key for key in found if key.lower() not in taken] or found, "inputs")
    for label in labels if not windowed else ():
        if split_key(label)[1] and find_array(source, label) is source.arrays[key]:
            raise InputError(
                f"The labels {label!r} are columns of {key!r}, so all of it cannot be the input. "
                f"Set input_keys to the other columns, such as {key}[:, :-1] for all but the last."
            )
    return key


def _names_columns(source: Source, key: str) -> bool:
    """Whether an array holds text, or objects as from pandas, with one entry for each column of another array."""
    names = source.arrays[key].members[0]
    others = [array.members[0].shape for array in source.arrays.values()]
    return names.dtype.kind in "SUO" and any(names.shape == shape[-1:] != shape[:1] for shape in others)


def _usual_labels(source: Source, names: list[str], window: int | None) -> str:
    found = [key for key in source.arrays if key.lower() in names]
    tables = [key for key, array in source.arrays.items() if len(array.members[0].shape) == 2]
    advice = ""
    if window and tables:
        advice = f" To forecast a series, name it or a column of it, as in {tables[0]}[:, 0], and set horizon."
    elif window:
        advice = " To forecast a series, name the series itself, and set horizon."
    elif len(tables) == 1:
        advice = f" For a last column, set input_keys='{tables[0]}[:, :-1]' and label_keys='{tables[0]}[:, -1]'."
    return _the_one(source, found, "labels", advice)


def _the_one(source: Source, found: list[str], role: str, advice: str = "") -> str:
    if len(found) == 1:
        return found[0]
    problem = f"{some(found)} could each be the {role}" if found else f"no key has a usual name for {role}"
    error = NoLabels if role == "labels" and not found else MissingKey
    setting = role.removesuffix("s") + "_keys"
    raise error(f"In {source.path}, {problem}. It holds {source.listing()}. Set {setting}.{'' if found else advice}")


def _weight_key(source: Source, given: str | None, taken: tuple[str, ...]) -> str | None:
    if given:
        return None if given == NO_KEY else find_key(source, given)
    found = [key for key in source.arrays if key.lower() in WEIGHT_NAMES and key not in taken]
    if len(found) > 1:
        raise InputError(f"In {source.path}, {some(found)} could each be the weights. Set weight_key.")
    return found[0] if found else None


def _refuse_saved_dict(source: Source) -> None:
    members = [array.members[0] for array in source.arrays.values()]
    if members and all(member.dtype.hasobject and member.shape == () for member in members):
        raise InputError(
            f"{members[0]} is one pickled object, as when a dict is saved whole. "
            "Save its arrays by name: np.savez(path, **the_dict)."
        )
