"""Clean categories and text inside the SavedModel, as formats/tables/cells.py does in Python."""

import re
import unicodedata
from collections.abc import Iterable

from tapetrain.base.runtime import tf
from tapetrain.base.schema import CODE, MISSING, WHOLE_WITH_A_POINT, TableColumn

_SPACES = r"[\s\v\x1c-\x1f\x{85}\p{Z}]+"
_IS_MISSING = "|".join(map(re.escape, sorted(MISSING)))


class Cleaner:
    def __init__(self, columns: Iterable[TableColumn]) -> None:
        # By column: training's spelling of each code, and of each category whose accents come apart from their letters.
        self.tables = {}
        for column in columns:
            apart = {unicodedata.normalize("NFD", word): word for word in column.vocabulary}
            if spellings := {other: word for other, word in apart.items() if other != word} | column.codes:
                pairs = tf.lookup.KeyValueTensorInitializer(list(spellings), list(spellings.values()))
                self.tables[column.name] = tf.lookup.StaticHashTable(pairs, default_value="")

    def __call__(self, column: TableColumn, cells: tf.Tensor) -> tf.Tensor:
        if column.dtype != "string":
            return cells
        cells = tf.strings.regex_replace(cells, f"^{_SPACES}|{_SPACES}$", "")
        cells = tf.strings.regex_replace(cells, r"\x{a0}", " ")
        if column.type == "category":
            cells = tf.strings.regex_replace(cells, WHOLE_WITH_A_POINT, r"\1")
            cells = tf.where(tf.strings.regex_full_match(cells, _IS_MISSING), "", cells)
        if column.name not in self.tables:
            return cells
        trained = self.tables[column.name].lookup(tf.strings.regex_replace(cells, CODE, r"\1"))
        return tf.where(trained == "", cells, trained)
