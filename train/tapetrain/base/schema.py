"""How a table is written. A job infers this once, from its training data, and every later row is read by it."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from tapetrain.base.console import some

MISSING = frozenset({"", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "<NA>", "#N/A", "NaT", "\\N"})
CODE = r"^0*([0-9]+)(?:\.0*)?$"  # A whole number, however it is padded. Python and TensorFlow both take this syntax.
WHOLE_WITH_A_POINT = r"^(-?[0-9]+)\.0$"  # pandas writes the code 7 as 7.0 if its column has a gap.
# What stands for a label that a row lacks, where it has others. float32 and int32 both hold the number exactly.
NO_CLASS, NO_VALUE = "<NA>", -(2**31)
# The scripts that put no spaces between words. The last ranges are Thai, Lao, Tibetan, Burmese and Khmer.
HAN_AND_KANA = "\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
UNSPACED = HAN_AND_KANA + "\u0e00-\u109f\u1780-\u17ff"
PictureShape = tuple[int | None, int | None, int]  # The height, the width and the channels. None leaves a size open.


@dataclass(frozen=True)
class TableColumn:
    """How one column of a table is read, and what the training data held in it."""

    name: str
    type: Literal[
        "number", "category", "date", "text", "id", "image"
    ]  # An id is copied exactly, and is never an input.
    dtype: str  # float32, float64 or string. A date is its seconds since 1970.
    date_format: str | None = None  # As strptime takes it, where the spelling alone could be read in two ways.
    # These two settle what 1.250 and 1,250 are. There is no mark if training had only whole numbers.
    decimal_mark: str | None = field(default=None, compare=False)
    groups_thousands: bool = field(default=False, compare=False)
    is_percent: bool = field(default=False, compare=False)  # Whether training had cells such as 12%.
    span: tuple[float, float] | None = field(default=None, compare=False)  # The least and the greatest value.
    vocabulary: tuple[str, ...] = field(default=(), compare=False)  # The categories that occurred more than once.
    missing: float | None = field(default=None, compare=False)  # The share of missing values.
    rare: float | None = field(default=None, compare=False)  # The share of values outside the vocabulary.
    zone: str | None = None  # Of a series' time. A cell that names no zone is read in this one.
    is_known_ahead: bool = False  # If so, a forecast reads it over its horizon too.

    pixels: PictureShape | None = field(default=None, compare=False)  # What an image's paths are decoded to.

    @cached_property
    def codes(self) -> dict[str, str]:
        """Map a number such as 1234 to training's spelling, such as 01234, unless training had several."""
        numbers = {word: match[1] for word in self.vocabulary if (match := re.match(CODE, word))}
        counts = Counter(numbers.values())
        return {number: word for word, number in numbers.items() if counts[number] == 1}


@dataclass(frozen=True)
class TableLayout:
    """The training file's columns in their order, by which rows with no header are read."""

    columns: tuple[str, ...]
    inputs: tuple[str, ...]  # Those that every table must have.
    labels: tuple[TableColumn, ...] = ()
    separator: str = ","
    has_header: bool = True
    pictures: tuple[str, ...] = ()  # The inputs that are paths of pictures.
    texts: tuple[str, ...] = ()  # Only for rows that need no labels: the inputs that are text,
    classes: tuple[str, ...] = ()  # and the classes of all heads, in lower case.

    def advice(self) -> str:
        """What to do about rows that have no header, and none of the widths."""
        if not self.columns:
            return f"Add a header with the columns {some(self.inputs, 30)}."
        widths, columns = (
            " or ".join(f"{width:,}" for width in sorted(self.by_width)),
            self.by_width[max(self.by_width)],
        )
        return f"Add a header, or give {widths} columns in the order of the training data: {some(columns, 30)}."

    @cached_property
    def by_width(self) -> dict[int, list[str]]:
        """The columns that such a row may hold: all of them, all but the labels, or only the inputs."""
        # The index that pandas saves in a Parquet file is no column to its user.
        columns = [name for name in self.columns if name in self.inputs or not name.startswith("__index_level_")]
        only_inputs = [name for name in columns if name in self.inputs]
        labels = {column.name for column in self.labels}.difference(self.inputs)
        without_labels = [name for name in columns if name not in labels]
        return {len(names): names for names in (only_inputs, without_labels, columns) if names}
