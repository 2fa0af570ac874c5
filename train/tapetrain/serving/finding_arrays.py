"""Find, from headers alone, the arrays that a model is to read and the labels that it can be scored on."""

from dataclasses import replace
from typing import NamedTuple

from tapetrain.base import console
from tapetrain.base.channels import Channel
from tapetrain.base.errors import InputError
from tapetrain.base.inputs import Input
from tapetrain.base.names import INPUT_NAMES
from tapetrain.base.slices import split_key
from tapetrain.data.examples import Examples
from tapetrain.data.keys import USUAL_INPUTS, USUAL_LABELS, Keys, counterpart, find_key
from tapetrain.data.opening import open_examples
from tapetrain.data.splits import SplitFiles, part_for, parts_by_split
from tapetrain.data.windows import Windows
from tapetrain.formats import staging
from tapetrain.formats.columns import Column, overlap
from tapetrain.formats.finding import find_sources
from tapetrain.formats.sources import Source
from tapetrain.serving.manifest import Manifest, keys_by_name
from tapetrain.settings import Settings


class FoundData(NamedTuple):
    examples: Examples  # Under the model's names, with labels for the heads that have them.
    ids: Column | None  # One row per example.


def find_data(
    path: Channel,
    manifest: Manifest,
    split: str | None,
    settings: Settings,
    *,
    id_key: str | None = None,
    group_key: str | None = None,
    needs_labels: bool = False,
    last_windows: bool = False,
) -> FoundData:
    """With `last_windows`, a series gives only the window at its end. `group_key` is read if the data has it."""
    wanted = keys_by_name(manifest.inputs, manifest.keys, settings.input_keys, "--input-keys")
    archives = _part(path, [*wanted.values(), *manifest.inputs, *_other_usual_names(wanted)], split)
    if archives[0].is_table:
        from tapetrain.serving.finding_columns import open_table  # Late, since it imports pyarrow.

        found = FoundData(*open_table(archives, manifest, settings, id_key, group_key, needs_labels, last_windows))
    elif any(described.read_from for described in manifest.inputs.values()):
        raise InputError(
            f"The model was trained on a table, but {path} holds arrays. Give a table, or a folder of pictures."
        )
    else:
        found = _open_arrays(archives, wanted, manifest, settings.label_keys, id_key, group_key, needs_labels)
    return _as_examples(found, manifest, settings.label_keys, needs_labels, last_windows)


def _open_arrays(
    archives: list[Source],
    wanted: dict[str, str],
    manifest: Manifest,
    label_keys: tuple[str, ...] | None,
    id_key: str | None,
    group_key: str | None,
    needs_labels: bool,
) -> FoundData:
    inputs = _input_keys(archives[0], wanted)
    labels = _label_keys(archives[0], manifest, label_keys)
    if needs_labels:
        _check_labelled(archives[0], manifest, labels)
    ids = None if id_key is None else _id_key(archives[0], id_key)
    series_keys = _series_keys(archives[0], manifest.windows, group_key)
    try:
        found = _open(archives, inputs, labels, ids, series_keys, manifest)
    except InputError as error:
        if not labels or label_keys or needs_labels:
            raise
        # If the inputs or the ids are at fault, this says so.
        found = _open(archives, inputs, {}, ids, series_keys, manifest)
        console.warn(f"The labels are not used. {error}")
    return found


def _as_examples(
    found: FoundData, manifest: Manifest, label_keys: tuple[str, ...] | None, needs_labels: bool, last_windows: bool
) -> FoundData:
    """Cut series into the model's windows, and check the shapes."""
    windows = manifest.windows if _is_a_series(found.examples, manifest) else None
    if last_windows and not windows:
        found = found._replace(examples=replace(found.examples, labels={}))
    elif not (label_keys or last_windows):
        absent = _absent_labels(found.examples, manifest, windows)
        found = found._replace(examples=_without_labels(found.examples, absent, needs_labels))
    if windows:
        rows = replace(found.examples, takes_nan=any(described.missing for described in manifest.inputs.values()))
        found = _in_windows(
            found, windows.cut_last(rows) if last_windows else windows.cut(rows, needs_labels=needs_labels)
        )
    for name, column in found.examples.inputs.items():
        _check_shapes(name, column, manifest.inputs[name])
    if found.ids and (found.ids.ragged or len(found.ids.shape) > 1):
        raise InputError(f"{found.ids.origin} has rows of {found.ids.shape}, but an id is one value or a row of them.")
    return found


def _series_keys(source: Source, windows: Windows | None, group_key: str | None) -> tuple[str | None, ...]:
    """The keys of the groups and the times. Without the groups, the rows are one series."""
    keys = (windows.group_key, windows.time_key) if windows else (group_key, None)
    return tuple(key and counterpart(source, key) for key in keys)


def _in_windows(found: FoundData, examples: Examples) -> FoundData:
    assert examples.cut
    ids = found.ids and examples.cut.at_the_end(found.ids)
    if examples.cut.runs.order is not None:  # The rows are then read at random.
        others = (column.stored for column in (ids, examples.groups, examples.times) if column)
        columns = list(dict.fromkeys([*examples.stored, *others]))
        staged = staging.stage(staging.Plan.of(columns, read_by_row=columns))
        return FoundData(examples.staged(staged), ids and ids.staged(staged))
    return FoundData(examples, ids)


def _other_usual_names(wanted: dict[str, str]) -> tuple[str, ...]:
    return INPUT_NAMES if [name.lower() in INPUT_NAMES for name in wanted] == [True] else ()


def _part(path: Channel, input_keys: list[str], split: str | None) -> list[Source]:
    parts = parts_by_split(find_sources(path), input_keys)
    names = console.some(name for name in parts if name)
    if split and split not in parts:
        raise InputError(f"{path} has no {split} part; it has {names or 'no named parts'}. Change or drop --split.")
    archives = parts[split] if split else part_for("test", path, parts, [])
    if len(parts) > 1 and not split:
        chosen = archives[0].split or "unnamed"
        console.warn(f"{path} holds several splits, and only its {chosen} part is read. --split chooses from {names}.")
    return archives


def _input_keys(archive: Source, wanted: dict[str, str]) -> dict[str, str]:
    if len(wanted) == len(archive.arrays) == 1:  # Nothing to choose, whatever its name.
        ((name, key),), (array,) = wanted.items(), archive.arrays
        return {name: array + split_key(key)[1]}
    found = _counterparts(archive, wanted, USUAL_INPUTS)
    if missing := [key for name, key in wanted.items() if name not in found]:
        raise InputError(
            f"{archive.path} has no array {missing[0]!r} for the model's input. It holds {archive.listing()}. "
            "Name the array with --input-keys."
        )
    return found


def _label_keys(archive: Source, manifest: Manifest, given: tuple[str, ...] | None) -> dict[str, str]:
    wanted = keys_by_name(manifest.heads, manifest.keys, given, "--label-keys")
    if given:
        return {name: find_key(archive, key) for name, key in wanted.items()}
    return _counterparts(archive, wanted, USUAL_LABELS)


def _counterparts(archive: Source, wanted: dict[str, str], usual: tuple[str, ...]) -> dict[str, str]:
    """Among several keys, another usual name would be a guess."""
    found = {name: counterpart(archive, key, usual if len(wanted) == 1 else ()) for name, key in wanted.items()}
    return {name: key for name, key in found.items() if key}


def _check_labelled(archive: Source, manifest: Manifest, labels: dict[str, str]) -> None:
    missing = console.some(manifest.keys[name] for name in manifest.heads if name not in labels)
    if not labels:
        raise InputError(
            f"{archive.path} has no labels to score against: no array {missing}. It holds {archive.listing()}. "
            "Name the labels with --label-keys, or use predict."
        )
    if missing:
        console.warn(f"{archive.path} has no array {missing}, so only the other heads are scored.")


def _id_key(archive: Source, given: str) -> str:
    if (key := counterpart(archive, given)) is None:
        raise InputError(f"{archive.path} has no array {given!r} for --id-key. It holds {archive.listing()}.")
    return key


def _open(
    archives: list[Source],
    inputs: dict[str, str],
    labels: dict[str, str],
    ids: str | None,
    series_keys: tuple[str | None, ...],
    manifest: Manifest,
) -> FoundData:
    beside_inputs = (*labels.values(), *([] if ids is None else [ids]))  # Ids are read as labels are.
    names = [manifest.column_names.get(name) for name in (*inputs, *labels)]
    group, time = series_keys
    keys = Keys(tuple(inputs.values()), beside_inputs, None, group, time)
    opened = open_examples(SplitFiles(archives, keys), names=names)
    by_key = {column.key: column for column in opened.columns}
    examples = replace(
        opened,
        inputs={name: by_key[key] for name, key in inputs.items()},
        labels={name: by_key[key] for name, key in labels.items()},
    )
    return FoundData(examples, None if ids is None else by_key[ids])


def _is_a_series(examples: Examples, manifest: Manifest) -> bool:
    """Whether the data is a series still to be cut. Windows that were saved ready-cut have one more axis."""
    return all(len(column.shape) < len(manifest.inputs[name].shape) for name, column in examples.inputs.items())


def _absent_labels(examples: Examples, manifest: Manifest, windows: Windows | None) -> dict[str, str]:
    """Find the heads whose key matches an array that cannot be their labels, with the reason for each."""
    absent, lengths = {}, [file.rows for file in examples.files]
    longest = sum(lengths) if examples.groups or examples.times else max(lengths)
    for name, label in examples.labels.items():
        inside = {key: column for key, column in examples.inputs.items() if overlap(column, label)}
        if windows and longest < windows.window + windows.horizon:
            absent[name] = f"With {windows}, the labels would lie past the end of the series."
        elif inside and manifest.windows and not windows:
            absent[name] = (
                f"In windows that are saved ready-cut, {label.key!r} is no label. Name one with --label-keys."
            )
        elif not windows and any(
            split_key(manifest.keys[key])[1] and column.shape != label.shape for key, column in inside.items()
        ):
            # The table was saved without its column of labels.
            absent[name] = f"{label.key!r} lies inside the input. If it is the label, name it with --label-keys."
    return absent


def _without_labels(examples: Examples, absent: dict[str, str], needs_labels: bool) -> Examples:
    kept = {name: column for name, column in examples.labels.items() if name not in absent}
    for name, reason in absent.items():
        if needs_labels and not kept:
            raise InputError(f"{examples.files[0].path} has no labels to score against. {reason}")
        console.warn(f"The head {name!r} is not scored. {reason}")
    return replace(examples, labels=kept)


def _check_shapes(name: str, column: Column, expected: Input) -> None:
    if (column.dtype.kind in "SU") != (expected.dtype == "string"):
        raise InputError(
            f"{column.origin} holds {column.dtype}, but the model's input {name!r} takes {expected.dtype}."
        )
    for shape, origin in column.origin_by_shape().items():
        sizes = zip(expected.shape, shape, strict=False)
        if len(shape) != len(expected.shape) or any(size not in (None, found) for size, found in sizes):
            raise InputError(
                f"{origin} has examples of shape {shape}, but the model's input {name!r} takes "
                f"{expected.shape}. Save them as the training data was saved, with one row per example."
            )
