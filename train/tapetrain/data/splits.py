"""Decide which sources, or which of their members, serve training, validation and the test."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePath

from tapetrain.base.channels import Channel, Channels
from tapetrain.base.console import some
from tapetrain.base.errors import InputError
from tapetrain.base.inputs import ColumnFacts
from tapetrain.base.names import INPUT_NAMES, WEIGHT_NAMES, is_a_weak_guess, natural_order, split_of_key
from tapetrain.base.schema import TableLayout
from tapetrain.base.slices import split_key
from tapetrain.data.keys import (
    USUAL_INPUTS,
    USUAL_LABELS,
    Keys,
    MissingKey,
    choose_keys,
    counterpart,
    find_array,
    find_key,
)
from tapetrain.formats.sources import Source
from tapetrain.settings import Settings

Parts = dict[str | None, list[Source]]
# Which part of a channel serves each split, best first. None is the part that is named for no split.
_STAND_INS: dict[str, tuple[str | None, ...]] = {
    "train": ("train", None),
    "validation": ("validation", None, "test", "train"),
    "test": ("test", None, "validation", "train"),
}
_WAY_OUT = "To use them, put train, val or test in their names, or give them as a channel of their own."


@dataclass(frozen=True)
class SplitFiles:
    sources: list[Source]
    keys: Keys
    table: tuple[ColumnFacts, ...] = ()  # If the sources were converted from tables: all columns of those,
    layout: TableLayout | None = None  # and how they are written.


def choose_splits(
    channels: Channels, listed: dict[Channel, list[Source]], settings: Settings, warnings: list[str]
) -> dict[str, SplitFiles]:
    """Choose each split's sources and keys. The training channel also serves the splits that have no channel."""
    parts, sources = _sources_by_split(channels, listed, settings, warnings)
    train = sources["train"]
    keys = choose_keys(train[0], settings)
    _refuse_held_out_keys(train[0], settings.input_keys or ())
    _refuse_leaving_out(parts, train, keys, channels)
    _check_shards(train, keys, settings.weight_key, warnings)
    by_split = {"train": SplitFiles(train, keys)}
    for split in ("validation", "test"):
        beside = parts.get(split)
        if split in sources:
            by_split[split] = SplitFiles(sources[split], _keys_like(keys, sources[split][0], settings))
        elif beside and not any(beside is part for part in sources.values()):
            try:
                by_split[split] = SplitFiles(beside, _keys_like(keys, beside[0], settings))
            except MissingKey as error:
                warnings.append(f"The {split} part is not used. {error}")
    if name := next((name for name in ("ignore_keys", "column_types") if getattr(settings, name)), None):
        raise InputError(f"{name} is for tables, but {train[0].path} holds arrays. input_keys chooses among those.")
    return by_split


def choose_tables(
    channels: Channels, listed: dict[Channel, list[Source]], settings: Settings, warnings: list[str]
) -> dict[str, list[Source]]:
    """Choose each split's sources as `choose_splits` does, where they are tables."""
    parts, sources = _sources_by_split(channels, listed, settings, warnings)
    _refuse_leaving_out(parts, sources["train"], Keys(tuple(sources["train"][0].arrays), ()), channels)
    beside = {split: parts[split] for split in ("validation", "test") if split in parts and split not in sources}
    return sources | {split: part for split, part in beside.items() if part not in sources.values()}


def _sources_by_split(
    channels: Channels, listed: dict[Channel, list[Source]], settings: Settings, warnings: list[str]
) -> tuple[Parts, dict[str, list[Source]]]:
    """Give the parts of the training channel, and the sources of each split that has a channel."""
    given = channels.given()
    found = {channel: parts_by_split(sources, settings.input_keys) for channel, sources in listed.items()}
    found[given["train"]] = _without_weak_guesses(found[given["train"]], "validation" in given, settings)
    sources = {split: part_for(split, path, found[path], warnings) for split, path in given.items()}
    by_kind = {source.is_table: source.path for part in sources.values() for source in part}
    if len(by_kind) > 1:
        raise InputError(f"{by_kind[True]} is a table, but {by_kind[False]} holds arrays. Give all splits one way.")
    return found[given["train"]], sources


def _without_weak_guesses(parts: Parts, has_validation: bool, settings: Settings) -> Parts:
    """Beside cam02.npz, dev01.npz may be a device. It is trained on once the user has settled the validation."""
    unnamed = parts.get(None, [])
    if "train" in parts or not unnamed:
        return parts
    weak = [
        source
        for split, sources in parts.items()
        for source in sources
        if split and not source.split_by_key and is_a_weak_guess(source.name, [other.name for other in unnamed])
    ]
    if weak and settings.validation_split is None and not has_validation:
        raise InputError(
            f"{weak[0].path} may be {weak[0].split} data, by its name, or training data like {unnamed[0].path}. "
            "To train on it, set validation_split, to 0 or to a fraction. Otherwise move it into a folder named "
            f"{weak[0].split}."
        )
    others = {split: [source for source in sources if source not in weak] for split, sources in parts.items()}
    others[None] = sorted([*unnamed, *weak], key=lambda source: [natural_order(part) for part in source.name])
    return {split: sources for split, sources in others.items() if sources}


def _refuse_leaving_out(parts: Parts, train: list[Source], keys: Keys, channels: Channels) -> None:
    """Refuse files of examples that would be left out only because another file is named for training."""
    used = {str(source.path) for source in train} | set(map(str, channels.given().values()))
    for source in parts.get(None, ()) if train is parts.get("train") else ():
        with suppress(MissingKey):
            if str(source.path) not in used and all(find_key(source, key) for key in (*keys.inputs, *keys.labels)):
                raise InputError(
                    f"{source.path} holds examples, but would be left out, since only {train[0].path} is named for "
                    "training. Put train, val or test in its name, or set train to the training files alone."
                )


def parts_by_split(sources: list[Source], input_keys: Collection[str] | None) -> dict[str | None, list[Source]]:
    """Sort sources and their members by the split that their names give; None where they give none."""
    inputs = {split_of_key(split_key(key)[0])[1].lower() for key in input_keys or INPUT_NAMES}
    parts: dict[str | None, list[Source]] = defaultdict(list)
    for source in sources:
        for part in _parts(source, inputs):
            parts[part.split].append(part)
    return dict(parts)


def _parts(source: Source, inputs: set[str]) -> list[Source]:
    if source.is_table:  # A column such as test_data is no split.
        return [source]
    named = {key: split_of_key(key) for key in source.arrays}
    # A key such as test_id makes no split: only inputs do.
    splits = dict.fromkeys(split for split, bare in named.values() if bare.lower() in inputs)
    if not any(splits):
        return [source]
    parts = []
    for split in splits:
        arrays = {
            bare if split else key: source.arrays[key]
            for key, (key_split, bare) in named.items()
            if key_split == split or (split is None and key_split not in splits)
        }
        # A val.npz whose keys all say X_train was saved by the same line of code as train.npz.
        by_file = split is None or (len(splits) == 1 and source.split in ("validation", "test"))
        parts.append(replace(source, arrays=arrays, split=source.split if by_file else split, split_by_key=not by_file))
    return parts


def part_for(split: str, channel: Channel, parts: Parts, warnings: list[str]) -> list[Source]:
    """Pick the part of a channel that serves a split."""
    for name in _STAND_INS[split]:
        if name in parts:
            if name == split and None in parts:
                keys, files = some(parts[None][0].arrays, 4), some(PurePath(part.path).name for part in parts[None])
                warnings.append(
                    f"{channel} has a part named for {split}, so the keys {keys} in {files} are passed over. {_WAY_OUT}"
                )
            elif name not in (split, None) and len(parts) > 1:
                warnings.append(f"{channel} has no {split} part, so its {name} part stands in.")
            return parts[name]
    (name, sources), *others = parts.items()
    if others or any(source.split_by_key for source in sources):
        raise InputError(
            f"{channel} holds only {' and '.join(map(str, parts))} data, which is never trained on "
            f"({sources[0].path} has {sources[0].listing()}). Point train at the training data."
        )
    warnings.append(f"{sources[0].path} is named like {name} data, but is all there is to train on.")
    return sources


def _check_shards(train: list[Source], keys: Keys, weight_key: str | None, warnings: list[str]) -> None:
    for source in train if keys.weights is None and weight_key is None else ():
        if found := [key for key in source.arrays if key.lower() in WEIGHT_NAMES and key not in keys.all]:
            raise InputError(
                f"Archives disagree: {source.path} has the weights {found[0]!r}, but {train[0].path} has none. "
                "Save them alike, or set weight_key=[]."
            )
    if keys.labels and all(find_array(train[0], key).numbers for key in keys.all):
        warnings.append(
            f"Each numbered member of {train[0].path} is read as one example. If they are shards, save each as an "
            ".npz file of its own."
        )


def _refuse_held_out_keys(source: Source, input_keys: Collection[str]) -> None:
    for key in input_keys:
        split, bare = split_of_key(key)
        if source.split_by_key and split in ("validation", "test"):
            raise InputError(f"input_keys names {key!r}, but {split} data is never trained on. Name {bare!r}.")


def _keys_like(train: Keys, source: Source, settings: Settings) -> Keys:
    """Find the training keys in another split, which may use other usual names and may lack weights."""
    inputs, labels = (
        tuple(counterpart(source, key, usual if len(keys) == 1 else ()) or find_key(source, key) for key in keys)
        for keys, usual in ((train.inputs, USUAL_INPUTS), (train.labels, USUAL_LABELS))
    )
    weights, group, time = (key and counterpart(source, key) for key in (train.weights, train.group, train.time))
    if settings.window and train.group:  # Its series are found as the training data's are.
        group = find_key(source, train.group)
    return Keys(inputs, labels, weights, group, time)
