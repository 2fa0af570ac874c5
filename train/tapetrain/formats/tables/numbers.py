"""Read numbers as people write them. Each cell is read alone, so no other row can change what it means."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapetrain.base.schema import TableColumn
from tapetrain.formats.tables.text import EMPTY, NULL, BadCell, as_floats, with_nulls

_SPACES, _CURRENCIES = " \u00a0\u202f\u2009", "$€£¥₹"
_SIGNS = f"[-+\u2212({_CURRENCIES}{_SPACES}]*"
LIKE_A_NUMBER = (
    f"^{_SIGNS}([0-9]*[.,]?[0-9]+|[0-9]+[.]|[0-9]{{1,3}}([.,'\u2019{_SPACES}][0-9]{{2,3}})*[.,'\u2019{_SPACES}][0-9]{{3}}([.,][0-9]+)?)"
    f"([eE][-+]?[0-9]+)?[-%){_CURRENCIES}{_SPACES}]*$"
)
_PLAIN_NUMBER = r"(?i)^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity)$"
_AMBIGUOUS = "^[-+]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}%?$"  # The mark may be a decimal mark, or may group thousands.
_ORNAMENTS = (
    ("(?i)^true$", "1"),
    ("(?i)^false$", "0"),
    (f"[{_SPACES}]*[{_CURRENCIES}][{_SPACES}]*", ""),
    ("\u2212", "-"),
    (r"^\((.*)\)$", r"-\1"),
    (r"^(.*[0-9])-$", r"-\1"),
    (f"[{_SPACES}]*%$", "%"),
)
_BOOLS = pa.array(["false", "true"])
_NO_NUMBER = (
    "which is no number. Mend it, or leave it empty if the value is missing. "
    "If the column holds categories, train with that in column_types"
)
_CURE = "Save all numbers with a decimal point, and without separators of thousands"
_OTHER_MARK = f"whose decimal mark is not that of its column. {_CURE}"
_TWO_READINGS = f"and its column does not show whether that has a decimal mark or groups thousands. {_CURE}"


def of_text(text: pa.Array, column: TableColumn, file_mark: str | None) -> np.ndarray:
    """`file_mark` is the decimal mark that the file suggests. It counts only until training has settled the column."""
    if column.span is None:
        decimal_mark, groups_thousands = file_mark, file_mark is not None
    else:
        decimal_mark, groups_thousands = column.decimal_mark, column.groups_thousands
    points_are_decimal = decimal_mark == "." or (not groups_thousands and (file_mark == "." or column.span is None))
    if points_are_decimal or not pc.match_substring(text, ".").true_count:
        plain = pc.replace_substring(text, ",", ".") if decimal_mark == "," else text
        # A cast that fails is slow, so the usual gap is looked for first.
        has_gaps = not pc.min(pc.binary_length(plain)).as_py()
        with suppress(pa.ArrowInvalid):
            return as_floats(pc.if_else(pc.equal(plain, EMPTY), NULL, plain) if has_gaps else plain)
        with suppress(pa.ArrowInvalid):
            return as_floats(with_nulls(plain))
    encoded = with_nulls(text).dictionary_encode()
    spellings = encoded.dictionary
    if not pc.is_in(folded := pc.ascii_lower(spellings), _BOOLS).false_count:
        return as_floats(pc.index_in(folded, _BOOLS).take(encoded.indices))
    for pattern, replacement in _ORNAMENTS:
        spellings = pc.replace_substring_regex(spellings, pattern, replacement)
    by_mark = {mark: _with_decimal_mark(spellings, mark) for mark in ".,"}
    values = np.where(np.isnan(by_mark["."]), by_mark[","], by_mark["."])
    _refuse(np.isnan(values), encoded, _NO_NUMBER)
    if column.span is None and file_mark:
        _refuse(np.isnan(by_mark[file_mark]), encoded, _OTHER_MARK)
    for mark, other in (".,", ",."):
        is_ambiguous = pc.match_substring_regex(spellings, _AMBIGUOUS.format(mark=mark)).to_numpy(zero_copy_only=False)
        as_decimal, as_thousands = by_mark[mark], by_mark[other]
        if mark == decimal_mark or (mark == "." and points_are_decimal):
            chosen = as_decimal
        elif groups_thousands:
            chosen = as_thousands
        else:
            chosen = _the_one_near(column.span, as_decimal, as_thousands)
        _refuse(is_ambiguous & np.isnan(chosen), encoded, _TWO_READINGS)
        values = np.where(is_ambiguous, chosen, values)
    return as_floats(pa.array(values).take(encoded.indices))


def _with_decimal_mark(spellings: pa.Array, mark: str) -> np.ndarray:
    """The numbers, if this is their decimal mark. NaN for those that cannot be read so."""
    kinds = ("'\u2019", _SPACES, "," if mark == "." else ".")  # One number groups by only one kind.
    grouping, thousands = "".join(kinds), "|".join(f"([{kind}][0-9]{{2,3}})*[{kind}][0-9]{{3}}" for kind in kinds)
    is_grouped = pc.match_substring_regex(spellings, f"^[-+]?[1-9][0-9]{{0,2}}({thousands})([{mark}][0-9]+)?%?$")
    plain = pc.if_else(is_grouped, pc.replace_substring_regex(spellings, f"[{grouping}]", ""), spellings)
    if mark == ",":
        plain = pc.replace_substring(pc.replace_substring(plain, ".", "?"), ",", ".")
    plain = pc.replace_substring_regex(plain, "%$", "e-2")
    return as_floats(pc.if_else(pc.match_substring_regex(plain, _PLAIN_NUMBER), plain, NULL))


def _the_one_near(span: tuple[float, float] | None, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The reading that is within a factor of ten of the training values. NaN where both are, or neither."""
    low, high = span or (np.nan, np.nan)
    is_one, is_other = ((min(low / 10, low * 10) <= it) & (it <= max(high / 10, high * 10)) for it in (one, other))
    return np.where(is_one == is_other, np.nan, np.where(is_one, one, other))


def _refuse(is_bad: np.ndarray, encoded: pa.DictionaryArray, fault: str) -> None:
    if is_bad.any():
        raise BadCell(pc.index(encoded.indices, int(is_bad.argmax())).as_py(), fault)
