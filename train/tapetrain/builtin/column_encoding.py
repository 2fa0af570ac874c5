"""How a built-in model reads a table's columns. These are standard layers, so the export does all of the encoding.

`encode` gives what a network of tables needs, and has no weights. `as_one_array` is for the families of arrays.
Every tensor may have an axis of time before its axis of columns.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapetrain.base.heads import Head
from tapetrain.base.inputs import Input, InputStatistics
from tapetrain.baselines import terms, tfidf
from tapetrain.builtin.family import Text, initializers, layers, ops
from tapetrain.data.column_statistics import BINS, ColumnStatistics
from tapetrain.data.prepared import Data

MOST_FLAGS = 400  # For the commonest categories or tokens.
CATEGORY_WIDTH, TEXT_WIDTH = 8, 16
CHARACTERS = "characters_of_text_"  # With the column's place, the name of the layer that splits its cells.
_EXAMPLES_FOR_FULL_PACE = 40_000
_CLIP = 4.0
_DAY = 86_400.0
_PERIODS = (_DAY, 7 * _DAY, 365.2425 * _DAY)
_UNKNOWN = " "  # Cells are trimmed, so none is spelt so, unlike Keras's own [UNK].
_FLOAT32 = {"dtype": "float32"}


class Indices(NamedTuple):
    values: Any
    size: int  # They run from 0 to below this.
    common: np.ndarray  # Those that get a flag of their own. A second row has each one's column.


class Encoded(NamedTuple):
    """A table's columns as tensors. A part that the table has no column for is None.

    The first four have an entry for each number and for each date, as its trend. A missing value counts as the median.
    """

    standardised: Any  # (examples, n), clipped to 4 spreads.
    tails: Any  # (examples, n): what that clipping took off, in columns that have far more extreme values in training.
    bins: Any  # (examples, n, BINS): how far the value fills each bin between the training quantiles, from 0 to 1.
    missing: Any  # (examples, n). Always 0 for a column that had no gap in training: nothing is learned about that.
    cycles: Any  # (examples, 6 for each date): sine and cosine of the time of day, of the week and of the year.
    categories: Indices | None  # (examples, c). Each column has its own indices, with one for missing and one for rare.
    text: Text | None


class Columns(NamedTuple):
    """One input of a table's model."""

    tensor: Any
    described: Input
    statistics: Sequence[ColumnStatistics]
    weighting: tfidf.TfIdf | None = None

    @property
    def type(self) -> str:
        return self.described.columns[0].type


def columns_of(data: Data, tensors: Mapping[str, Any], heads: Mapping[str, Head]) -> list[Columns]:
    found, outputs = [], max(head.units for head in heads.values())
    for name, described in data.past_inputs.items():
        if described.picture:
            continue
        is_text = described.columns[0].type == "text"
        text = tfidf.fit(data, outputs, steps=math.prod(described.shape[:-1])) if is_text else None  # type: ignore[arg-type]
        found.append(Columns(tensors[name], described, data.column_statistics[name], text))
    return found


def encode(inputs: Sequence[Columns]) -> Encoded:
    numeric = [columns for columns in inputs if columns.described.dtype != "string"]
    if not numeric:
        return Encoded(None, None, None, None, *_not_numbers(inputs))
    values, missing = map(joined, zip(*map(_standardised, numeric), strict=True))
    statistics = [column for columns in numeric for column in columns.statistics]
    return Encoded(*_of_numbers(values, missing, statistics), *_not_numbers(inputs))


def encode_array(x: Any, statistics: Sequence[ColumnStatistics]) -> Encoded:
    """As `encode`, for a row of numbers."""
    columns = Columns(x, Input(x.shape[1:], "float32"), statistics)
    return Encoded(*_of_numbers(*_standardised(columns), statistics), None, None, None)


def _of_numbers(values: Any, missing: Any, statistics: Sequence[ColumnStatistics]) -> tuple[Any, Any, Any, Any]:
    edges = np.array([(np.array(column.quantiles) - column.mean) / _spread(column) for column in statistics])
    widths = np.diff(edges)
    # Equal quantiles give a bin of no width, which stays empty.
    slopes = np.divide(1, widths, out=np.zeros_like(widths), where=widths > 1e-6)
    above = ops.subtract(ops.expand_dims(values, -1), edges[:, :BINS].astype(np.float32))
    bins = ops.clip(ops.multiply(above, slopes.astype(np.float32)), 0.0, 1.0)
    clipped, ends = ops.clip(values, -_CLIP, _CLIP), edges[:, [0, -1]].T.astype(np.float32)
    least, greatest = np.where(np.abs(ends) > 1.5 * _CLIP, ends, np.array([[-_CLIP], [_CLIP]], np.float32))
    tails = ops.subtract(ops.minimum(ops.maximum(values, least), greatest), clipped)
    has_gaps = np.array([column.missing > 0 for column in statistics], np.float32)
    return clipped, tails, bins, ops.multiply(missing, has_gaps)


def embedded(cycles: Any, categories: Indices | None, text: Text | None, examples: float = math.inf) -> list[Any]:
    """Features for the dates, the categories and the text: an embedding for each category, and a sum of its words'.

    Adam moves a rare word's weights as fast as a common one's, so a network would soon know each row by its words.
    Given the number of `examples`, each word is therefore scaled down by the root of how few have it.
    """
    parts = [] if cycles is None else [cycles]
    if categories:
        vectors = layers.Embedding(categories.size, CATEGORY_WIDTH, **_FLOAT32)(categories.values)
        parts.append(layers.Reshape((*vectors.shape[1:-2], math.prod(vectors.shape[-2:])), **_FLOAT32)(vectors))
    if not text:
        return parts
    for place, words in enumerate(text.words):
        idf = text.weighting.bags(place)[0].idf
        paces = np.sqrt(np.minimum(examples * np.exp(1 - idf) / _EXAMPLES_FOR_FULL_PACE, 1))
        weights = ops.normalize(ops.take(idf, words), epsilon=1e-6) * ops.take(paces, words)
        vectors = layers.Embedding(len(idf), TEXT_WIDTH, initializers.RandomUniform(-0.01, 0.01), **_FLOAT32)(words)
        parts.append(ops.squeeze(ops.matmul(ops.expand_dims(weights, -2), vectors), -2))
    return parts


def flags_for_common(categories: Indices | None) -> list[Any]:
    """A 0 or a 1 for each common category, as a list of one tensor or of none."""
    if not categories:
        return []
    indices, columns = categories.common
    return [ops.cast(ops.equal(ops.take(categories.values, columns, axis=-1), indices), "float32")]


def occurring(ids: Any, wanted: np.ndarray) -> Any:
    """For each of the `wanted` ids, whether a row has it."""
    matches = ops.equal(ops.expand_dims(ops.cast(ids, "int32"), -1), wanted.astype(np.int32))
    return ops.cast(ops.any(matches, axis=-2), "float32")


def as_one_array(inputs: Sequence[Columns]) -> tuple[Any, InputStatistics]:
    """Join the columns into one float32 array, and give its statistics. Its first entries are the float32 numbers."""
    parts, flags, means, variances = [], [], [], []
    for columns in sorted(inputs, key=lambda columns: columns.described.dtype):
        if columns.described.dtype == "float32":
            values, missing = filled(columns.tensor, columns.statistics)
            means += [column.mean for column in columns.statistics]
            variances += [column.spread**2 for column in columns.statistics]
        elif columns.described.dtype == "float64":
            values, missing = _standardised(columns)
        else:
            continue
        parts.append(values)
        flags += flags_of(missing, columns.statistics)
    array = joined([*parts, *flags, *embedded(*_not_numbers(inputs))])
    others = array.shape[-1] - len(means)
    return array, InputStatistics(mean=means + [0.0] * others, variance=variances + [1.0] * others)


def filled(x: Any, statistics: Sequence[ColumnStatistics]) -> tuple[Any, Any]:
    """Put the median in place of each NaN. Give the values, and where they were missing."""
    is_missing, medians = ops.isnan(x), np.array([column.median for column in statistics], np.float32)
    return ops.where(is_missing, medians if len(medians) > 1 else float(medians[0]), x), ops.cast(is_missing, "float32")


def flags_of(missing: Any, statistics: Sequence[ColumnStatistics]) -> list[Any]:
    """The flags of the columns that had gaps in training, as a list of one tensor or of none."""
    places = np.flatnonzero([column.missing > 0 for column in statistics]).astype(np.int32)
    return [ops.take(missing, places, axis=-1)] if len(places) else []


def joined(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 else layers.Concatenate(**_FLOAT32)(list(parts))


def _spread(column: ColumnStatistics) -> float:
    return column.spread or abs(column.mean) or 1.0


def _standardised(columns: Columns) -> tuple[Any, Any]:
    """Standardise in the input's own type, so that a large offset is gone before float32 rounds anything."""
    x, dtype, statistics = columns.tensor, columns.described.dtype, columns.statistics
    means, spreads = np.array([column.mean for column in statistics]), np.array(list(map(_spread, statistics)))
    medians = (np.array([column.median for column in statistics]) - means) / spreads
    values = ops.cast(ops.divide(ops.subtract(x, means.astype(dtype)), spreads.astype(dtype)), "float32")
    is_missing = ops.isnan(x)
    return ops.where(is_missing, medians.astype(np.float32), values), ops.cast(is_missing, "float32")


def _not_numbers(inputs: Sequence[Columns]) -> tuple[Any, Indices | None, Text | None]:
    by_type = {columns.type: columns for columns in inputs}
    return (
        _cycles(by_type["date"]) if "date" in by_type else None,
        _categories(by_type["category"]) if "category" in by_type else None,
        _text(by_type["text"]) if "text" in by_type else None,
    )


def _cycles(dates: Columns) -> Any:
    """A cycle stays 0 where the date is missing, and where the training data did not go round it."""
    parts = []
    for period in _PERIODS:
        turns = ops.divide(dates.tensor, np.array([period]))
        angles = ops.multiply(ops.nan_to_num(ops.cast(ops.subtract(turns, ops.floor(turns)), "float32")), 2 * math.pi)
        goes_round = [
            column.quantiles[-1] - column.quantiles[0] >= 0.8 * period and (period > _DAY or column.has_hours)
            for column in dates.statistics
        ]
        counts = ops.where(ops.isnan(dates.tensor), 0.0, np.array(goes_round, np.float32))
        parts += [ops.multiply(wave(angles), counts) for wave in (ops.sin, ops.cos)]
    return joined(parts)


def _categories(categories: Columns) -> Indices:
    """Two lookups serve all columns: one numbers the spellings, and one the pairs of a spelling and a column."""
    width = len(categories.statistics)
    # Letter case counts only where it tells single letters apart, as in a code for units.
    ignores_case = not any(_has_a_letter_in_both_cases(column.vocabulary) for column in categories.statistics)
    vocabularies = [
        ["", *dict.fromkeys(map(_lower, column.vocabulary) if ignores_case else column.vocabulary)]
        for column in categories.statistics
    ]
    lookup, number_of = _numbered([word for words in vocabularies for word in words], ignores_case)
    pairs = [number_of[word] * width + place for place, words in enumerate(vocabularies) for word in words]
    places = np.arange(width, dtype=np.int32)
    numbers = ops.cast(lookup(ops.reshape(categories.tensor, (-1, 1))), "int32")
    numbers = ops.reshape(numbers, (-1, *categories.described.shape))
    found = ops.cast(layers.IntegerLookup(vocabulary=pairs)(ops.add(ops.multiply(numbers, width), places)), "int32")
    columns = np.concatenate([places, np.array(pairs) % width])
    ranks = np.concatenate([np.zeros(width), *(np.arange(len(words)) for words in vocabularies)])
    # A column's rare and missing values come after its two commonest.
    common = np.sort(np.argsort(np.where(ranks, ranks, 2.5), kind="stable")[: max(MOST_FLAGS, 2 * width)])
    indices = ops.where(ops.equal(found, 0), places, ops.add(found, width - 1))
    return Indices(indices, len(columns), np.stack([common, columns[common]]).astype(np.int32))


def _numbered(words: list[str], ignores_case: bool) -> tuple[Any, dict[str, int]]:
    """A layer that numbers these words, and the number that it gives each. The first word is the empty one."""
    spellings = list(dict.fromkeys(words))
    if not ignores_case:
        lookup = layers.StringLookup(vocabulary=spellings, oov_token=_UNKNOWN)
        return lookup, {spelling: number for number, spelling in enumerate(spellings, 1)}
    # This layer gives 0 for an empty cell and 1 for an unknown one.
    lookup = layers.TextVectorization(standardize="lower", split=None, vocabulary=spellings[1:] or [_UNKNOWN])
    return lookup, {"": 0} | {spelling: number for number, spelling in enumerate(spellings[1:], 2)}


def _has_a_letter_in_both_cases(vocabulary: Sequence[str]) -> bool:
    letters = [_lower(word) for word in vocabulary if len(word) == 1]
    return len(set(letters)) < len(letters)


def _lower(word: str) -> str:
    return word.encode().lower().decode()  # As TensorFlow does it: only A to Z.


def _text(texts: Columns) -> Text:
    assert texts.weighting
    points, codes = texts.weighting.alphabet
    options = {"standardize": None, "split": "character", "vocabulary": list(map(chr, points))}
    is_empty, words, bags = [], [], []
    for place, length in enumerate(texts.weighting.lengths):
        cells = ops.reshape(texts.tensor[..., place], (-1, 1))
        numbers = layers.TextVectorization(**options, output_sequence_length=length, name=f"{CHARACTERS}{place}")(cells)
        characters = ops.take(np.append([0, 0], codes), numbers)  # The first two are for padding and for unknown ones.
        is_empty.append(ops.cast(ops.equal(numbers[..., :1], 0), "float32"))
        of_words, of_runs = texts.weighting.bags(place)
        hashes = terms.words(characters, ops, texts.weighting.most_words[place])
        places = ops.cast(_lookup(of_words, "int")(hashes), "int32")
        words.append(ops.reshape(places, (-1, *texts.described.shape[:-1], places.shape[-1])))
        bags += [_weighted(terms.words(characters, ops), of_words), _weighted(terms.runs(characters, ops), of_runs)]
    return Text(texts.weighting, joined(is_empty), words, bags)


def _lookup(bag: tfidf.Bag, output_mode: str) -> Any:
    return layers.IntegerLookup(vocabulary=bag.hashes[1:].tolist(), output_mode=output_mode)


def _weighted(hashes: Any, bag: tfidf.Bag) -> Any:
    counts = ops.cast(_lookup(bag, "count")(hashes), "float32")
    return ops.normalize(ops.multiply(ops.sqrt(counts), bag.idf), epsilon=1e-6)
