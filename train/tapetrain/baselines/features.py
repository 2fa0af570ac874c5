"""A bounded number of features for the linear baseline, from inputs of any kind."""

from collections.abc import Mapping

import numpy as np

from tapetrain.base.inputs import Input
from tapetrain.data.per_row import hashes_of_ids, mixed

MOST_NUMBERS, MOST_SYMBOLS = 800, 400
OF_TEXT = ("texts", "joined text")  # The readings that `tfidf` takes. Exports before 0.4 have "words" instead.
_MOST_WORDS = 128  # Of one example.
_COLUMNS_AT_ONCE = 64


def reading_of(described: Input, are_tokens: bool) -> str:
    if described.dtype == "string":
        if not described.columns:
            return "joined text"
        return "categories in any case" if described.columns[0].type == "category" else "texts"
    if None in described.shape and not are_tokens:
        return "summary" if described.shape[-1] is None else "summary by channel"
    return "tokens" if are_tokens else "numbers"


def of(inputs: dict[str, np.ndarray], readings: dict[str, str]) -> tuple[np.ndarray, np.ndarray]:
    """Give each example's numbers, and the hashes of its categories, tokens and words. 0 pads those."""
    count = len(next(iter(inputs.values())))
    numbers, symbols = [np.empty((count, 0))], [np.empty((count, 0), np.uint64)]
    for key, (name, reading) in enumerate(sorted(readings.items())):
        values = inputs[name]
        if reading == "numbers":
            numbers.append(_pooled(values, MOST_NUMBERS // list(readings.values()).count("numbers")))
        elif reading.startswith("summary"):
            steps = values.reshape(count, -1, 1 if reading == "summary" else values.shape[-1])[..., :100]
            numbers += [steps.mean(axis=1), steps.std(axis=1), steps[:, 0], steps[:, -1]]
        elif reading.startswith("categories"):
            for place, cells in enumerate(map(_text, _last_rows(values).T)):
                ids = np.strings.lower(cells) if reading.endswith("in any case") else cells
                symbols.append(mixed(hashes_of_ids(ids), place)[:, None])
        elif reading not in OF_TEXT:
            symbols.append(_bag(values, reading == "tokens", key))
    return np.hstack(numbers), np.hstack(symbols)


def texts(inputs: Mapping[str, np.ndarray], readings: Mapping[str, str]) -> np.ndarray:
    """(examples, columns) of UTF-8. An input that is no table's is one column, of all its strings."""
    columns = []
    for name, reading in sorted(readings.items()):
        if reading == "texts":
            columns += [_text(column) for column in _last_rows(inputs[name]).T]
        else:
            columns.append(np.array([b" ".join(_text(np.ravel(strings))) for strings in inputs[name]], bytes))
    return np.stack(columns, axis=1)


def common_symbols(symbols: np.ndarray) -> np.ndarray:
    found, counts = np.unique(symbols[symbols > 0], return_counts=True)
    order = np.argsort(-counts, kind="stable")[:MOST_SYMBOLS]
    return np.sort(found[order[counts[order] > 1]])


def table_of(numbers: np.ndarray, symbols: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The numbers, and then a flag for each known symbol."""
    if not len(known):
        return numbers
    table = np.pad(numbers, [(0, 0), (0, len(known))])
    places = np.searchsorted(known, symbols) % len(known)
    rows, columns = np.nonzero(known[places] == symbols)
    table[rows, numbers.shape[1] + places[rows, columns]] = 1
    return table


def scales(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and spread, without missing values. Flags keep their size, so a rare one counts little."""
    if table.shape[1] > _COLUMNS_AT_ONCE:  # The steps below make several copies.
        means, spreads = zip(*map(scales, np.array_split(table, 2, axis=1)), strict=True)
        return np.concatenate(means), np.concatenate(spreads)
    known = np.maximum((~np.isnan(table)).sum(axis=0), 1)
    mean = np.nansum(table, axis=0) / known
    spread = np.sqrt(np.nansum(np.square(table - mean), axis=0) / known)
    is_flag = ((table == 0) | (table == 1)).all(axis=0)
    return mean, np.where(is_flag, 0.5, np.where(spread > 1e-12 * np.abs(mean), spread, np.inf))


def standardised(table: np.ndarray, mean: np.ndarray, spread: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    values = np.subtract(table, mean, out=out)
    values /= spread
    return np.nan_to_num(values, copy=False)


def _last_rows(values: np.ndarray) -> np.ndarray:
    """A table's cells. Of a window, its last row."""
    return values.reshape(len(values), -1, values.shape[-1])[:, -1]


def _pooled(values: np.ndarray, most: int) -> np.ndarray:
    """Flatten each example. Where that gives too many values, average neighbouring steps or pixels."""
    while values[0].size > most:
        axis = 1 + int(np.argmax(values.shape[1:]))
        starts = np.arange(0, values.shape[axis], 2)
        values = np.add.reduceat(values, starts, axis, dtype=np.float64) / 2
    return values.reshape(len(values), -1).astype(np.float64)


def _bag(values: np.ndarray, are_tokens: bool, key: int) -> np.ndarray:
    bags = np.zeros((len(values), _MOST_WORDS), np.uint64)
    rows = values.reshape(len(values), -1)
    if are_tokens:
        bags[:, : rows.shape[1]] = mixed(rows[:, :_MOST_WORDS].astype(np.int64), key)
        return bags
    for bag, cells in zip(bags, rows, strict=True):
        if words := b" ".join(_text(cells)).lower().split()[:_MOST_WORDS]:
            bag[: len(words)] = mixed(hashes_of_ids(np.array(words)), key)
    return bags


def _text(cells: np.ndarray) -> np.ndarray:
    return np.array([cell if isinstance(cell, bytes) else str(cell).encode() for cell in cells.tolist()], bytes)
