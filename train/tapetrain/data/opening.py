"""From the chosen archives to each split's examples, with all that their headers can show to be wrong."""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tapetrain.base import slices
from tapetrain.base.console import some, warn
from tapetrain.base.errors import InputError
from tapetrain.base.inputs import Input
from tapetrain.base.names import serving_name
from tapetrain.data.examples import Examples, FileRows
from tapetrain.data.keys import find_array
from tapetrain.data.order import Holdout
from tapetrain.data.splits import FoundFiles, SplitFiles
from tapetrain.data.windows import Windows
from tapetrain.formats.columns import Column, StoredColumn
from tapetrain.formats.members import Array
from tapetrain.formats.pieces import Piece, pieces_of, with_columns
from tapetrain.settings import Settings

MAX_EXAMPLES = 2**31 - 1
PiecesOf = Callable[[Array], list[Piece]]


def open_splits(sources: FoundFiles, settings: Settings, pieces_of: PiecesOf = pieces_of) -> dict[str, Examples]:
    """Give every split's examples, under the training data's names. Nothing is staged yet."""
    rows = {split: open_examples(source, pieces_of) for split, source in sources.by_split.items()}
    train, windows = rows.pop("train"), Windows.of(settings)
    sources.warnings.extend(_labels_in_inputs(train, settings))
    sources.warnings.extend(windows.doubts_about(train) if windows else ())
    if fraction := settings.validation_split:
        parts = windows.cut_in_two(train, fraction) if windows else _with_holdout(train, fraction, settings.seed)
        splits = dict(zip(("train", "validation"), parts, strict=True))
    else:
        splits = {"train": windows.cut(train) if windows else train}
    for split, examples in rows.items():
        named = _named_like(train, examples)
        splits[split] = windows.cut(named) if windows else named
        if examples.fingerprint == train.fingerprint:
            sources.warnings.append(
                f"The {split} data in {sources.by_split[split].archives[0].path} is the training data, so its metrics "
                "say nothing about new examples. validation_split holds some out."
            )
    if (most := max(len(examples.columns[0]) for examples in splits.values())) > MAX_EXAMPLES:
        raise InputError(f"There are {most:,} examples; the limit is {MAX_EXAMPLES:,}.")
    return splits


def _with_holdout(examples: Examples, fraction: float, seed: int) -> tuple[Examples, Examples]:
    held = round(len(examples) * fraction)
    if not 0 < held < len(examples):
        raise InputError(f"validation_split={fraction} of {len(examples):,} examples leaves one side empty.")
    kept = replace(examples, holdout=Holdout(len(examples), held, seed))
    return kept, replace(kept, held_out=True)


def _labels_in_inputs(rows: Examples, settings: Settings) -> list[str]:
    """Warnings. Labels of the input's own shape get none: an autoencoder's, or each step's next one."""
    cure = "Set horizon=1 to predict the next row." if settings.window else "Leave those columns out of input_keys."
    return [
        f"The input {column.key!r} holds the labels {label.key!r}, so the model can copy its answers. {cure}"
        for label in rows.labels.values()
        for column in rows.inputs.values()
        if not settings.horizon and (settings.window or column.shape != label.shape) and overlap(column, label)
    ]


def overlap(one: Column, other: Column) -> bool:
    """Whether some stored values belong to both."""
    first, second = (column.stored.pieces[0] for column in (one, other))
    if first.member != second.member or not (first.columns and second.columns):
        return first.member == second.member
    used = np.zeros((1, *first.whole_shape), bool)
    used[first.columns] = True
    return bool(used[second.columns].any())


def open_examples(source: SplitFiles, pieces_of: PiecesOf = pieces_of) -> Examples:
    """One for each row."""
    keys, files, digest = source.keys, [], hashlib.sha256()
    pieces: dict[str, list[Piece]] = {key: [] for key in keys.all}
    for archive in source.archives:
        lengths = {}
        for key in pieces:
            array = find_array(archive, key)
            found = [with_columns(piece, key) for piece in pieces_of(array)]
            pieces[key] += found
            numbered = f" (the numbered members {some((it.key for it in array.members), 3)})" if array.numbers else ""
            lengths[f"{array.key!r}{numbered}"] = rows = sum(piece.rows for piece in found)
            fingerprint = " ".join(member.fingerprint() for member in array.members)
            digest.update(f"{fingerprint}{slices.index_of(key) or ''};".encode())
        files += [FileRows(archive.path, rows, archive.host)] if rows else []
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{key} has {count:,}" for key, count in lengths.items())
            raise InputError(
                f"In {archive.path}, the arrays differ in length: {listed}. Each needs one row per example; "
                "input_keys, label_keys and weight_key choose others, and weight_key=[] none."
            )
    if not pieces[keys.inputs[0]]:
        raise InputError(f"There are no examples in {some(str(a.path) for a in source.archives)}. Save at least one.")
    columns: dict[str, Column] = {key: StoredColumn(key, found) for key, found in pieces.items()}
    inputs, labels = ({serving_name(key): columns[key] for key in group} for group in (keys.inputs, keys.labels))
    return _checked(Examples(inputs, labels, columns.get(keys.weights or ""), digest.hexdigest()[:16], tuple(files)))


def _checked(examples: Examples) -> Examples:
    for column in examples.columns:
        _check_widths(column.key, column.stored.pieces)
    for column in examples.inputs.values():
        if column.dtype.kind in "SU":
            raise InputError(f"{column.origin} holds text, which only labels may. Encode it as numbers.")
        if mixed := column.stored.mixed_types():
            warn(f"{mixed[0]} holds floats, but {mixed[1]} integers. Are they scaled alike?")
        # Tables of different widths are a mistake far more often than they are signals of different lengths.
        if column.shape == (None,) and column.dtype.kind == "f" and not column.stored.ragged_within_files:
            raise _other_shape(column, column)
    for column in examples.labels.values():
        if column.ragged and not any(other.ragged for other in examples.inputs.values()):
            first, other = (f"{shape} in {origin}" for shape, origin in list(column.origin_by_shape().items())[:2])
            raise InputError(
                f"Labels differ in shape, though inputs do not: {first}, and {other}. "
                "For several labels an example, save rows of zeros and ones."
            )
    weights = examples.weights
    if weights and (weights.dtype.kind in "SU" or not _has_a_weight_per_label(weights, examples)):
        raise InputError(
            f"{weights.origin} has rows of {weights.shape} {weights.dtype}, but weights are one number "
            "per example or per position. Set weight_key to another array, or to [] for none."
        )
    return examples


def _check_widths(key: str, pieces: list[Piece]) -> None:
    """In tables of different widths, a key that counts from the end would name different columns."""
    tables = {it.member.shape[1]: it.member for it in pieces if it.dtype.kind == "f" and len(it.member.shape) == 2}
    if len(tables) > 1 and "-" in slices.split_key(key)[1]:
        one, other, *_ = (f"{member} has {width} columns" for width, member in tables.items())
        raise InputError(f"Archives disagree: {one}, but {other}, so {key!r} differs in meaning. Save them alike.")


def _has_a_weight_per_label(weights: Column, examples: Examples) -> bool:
    shape = weights.shape[:-1] if weights.shape[-1:] == (1,) else weights.shape
    return not shape or any(label.shape[: len(shape)] == shape for label in examples.labels.values())


def _other_shape(reference: Column, column: Column) -> InputError:
    expected = next(iter(reference.origin_by_shape()))
    shape, origin = next(found for found in column.origin_by_shape().items() if found[0] != expected)
    return InputError(
        f"Archives disagree: {reference.origin} has examples of shape {expected}, but {origin} has "
        f"{shape}. Save them alike, or move one away."
    )


def _named_like(train: Examples, other: Examples) -> Examples:
    for ours, theirs in zip(
        [*train.inputs.values(), *train.labels.values()], [*other.inputs.values(), *other.labels.values()], strict=True
    ):
        _check_widths(ours.key, [ours.stored.pieces[0], theirs.stored.pieces[0]])
        # Labels may be a column in one split and flat in another.
        flat = {ours.shape, theirs.shape} <= {(), (1,)}
        fractions = ours in train.inputs.values() and theirs.dtype.kind == "f" and ours.dtype.kind != "f"
        if len(ours.shape) != len(theirs.shape) and not flat:
            raise _other_shape(ours, theirs)
        if fractions or (ours.dtype.kind in "SU") != (theirs.dtype.kind in "SU"):
            raise InputError(
                f"Archives disagree: {ours.origin} is {ours.dtype}, but {theirs.origin} is "
                f"{theirs.dtype}. Save both with one type."
            )
    return replace(
        other,
        inputs=dict(zip(train.inputs, other.inputs.values(), strict=True)),
        labels=dict(zip(train.labels, other.labels.values(), strict=True)),
    )


def describe_inputs(splits: dict[str, Examples]) -> dict[str, Input]:
    described = {}
    for name, first in splits["train"].inputs.items():
        columns = [examples.inputs[name] for examples in splits.values()]
        for column in columns:
            # A size that is fixed in training is part of the model; only lengths may still vary elsewhere.
            pairs = list(zip(first.shape, column.shape, strict=False))
            if any(ours not in (None, theirs) for ours, theirs in (pairs[-1:] if first.ragged else pairs)):
                raise _other_shape(first, column)
        shape = tuple(
            sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(c.shape for c in columns), strict=False)
        )
        dtype = (
            np.result_type(*(column.fed_dtype for column in columns)) if first.dtype.kind != "f" else first.fed_dtype
        )
        described[name] = Input(shape, dtype.name)
    return described
