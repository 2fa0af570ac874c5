"""Split text in any script into terms: words with pairs of words, and runs of characters.

Keras's own layers fold only A to Z. So each character gets a random code, the same in every case, and a term is a hash
of codes. That takes only whole numbers, and the same lines run in NumPy and, with `keras.ops`, inside a model.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from tapetrain.base.schema import UNSPACED
from tapetrain.data.order import scramble

LONGEST = 2**14  # Characters. With this, no hash overflows 64 bits.
_LONGEST_RUN, _MOST_CHARACTERS = 4, 8192
_PLAIN_QUOTES = dict.fromkeys("\u2018\u2019\u201a\u2039\u203a", "'") | dict.fromkeys("“”„«»", '"')
_UNSPACED = re.compile(f"[{UNSPACED}]")


def alphabet_of(cells: Iterable[bytes]) -> np.ndarray:
    """Two rows: the code points of the cells' common characters in all their forms, in rising order, and their codes.

    A code is odd if its character joins its neighbours into a word. All other characters are read as spaces.
    """
    counts = Counter[str]()
    for cell in cells:
        counts.update(set(cell.decode(errors="replace")))
    visible = [character for character in counts if unicodedata.category(character)[0] not in "CZ"]
    common = sorted(visible, key=lambda character: (-counts[character], character))[:_MOST_CHARACTERS]
    known = {_folded(character) for character in [*common, "."]}
    forms = {character: _folded(character) for character in sorted({*common, *map(chr, range(2**16))})}
    forms = {character: folded for character, folded in forms.items() if folded in known}
    joins = [unicodedata.category(folded)[0] in "LMN" and not _UNSPACED.match(folded) for folded in forms.values()]
    hashes = scramble(np.array(list(map(ord, forms.values()))), 1) >> 3
    return np.array([list(map(ord, forms)), 2 * hashes + joins])


def _folded(character: str) -> str:
    """The one character that stands for this one in any letter case and width."""
    if len(plain := unicodedata.normalize("NFKC", character)) == 1:
        character = plain
    if unicodedata.name(character, "").startswith("GREEK"):  # Greek in capitals is written with no accents.
        character = unicodedata.normalize("NFD", character)[0]
    return _PLAIN_QUOTES.get(character, character).upper().casefold()[0]


def codes_of(cells: np.ndarray, alphabet: np.ndarray) -> np.ndarray:
    """The codes of each cell's characters, with 0 for a space and for padding."""
    texts = np.array([cell.decode(errors="replace") for cell in cells.tolist()], str)
    points = texts.view(np.uint32).reshape(len(cells), -1)
    places = np.searchsorted(alphabet[0], points) % alphabet.shape[1]
    return np.where(alphabet[0, places] == points, alphabet[1, places], 0)


def words(codes: Any, ops: Any = np, most: int = LONGEST) -> Any:
    """A hash for each of the last `most` words and for each pair of them, with 0 for padding.

    A punctuation mark, an emoji, and a character of a script that has no spaces each count as a word.
    """
    codes = ops.pad(codes, [(0, 0), (2, 1)])
    joins = ops.bitwise_and(codes, 1)
    goes_on = joins[:, :-1] * joins[:, 1:]
    # A word's hash is a sum over its pairs of letters, so it is the difference of the running sum at two words' ends.
    sums = ops.cumsum(codes[:, :-1] * (1 + goes_on * ops.right_shift(codes[:, 1:], 14)), axis=1)
    ends = ops.sort(sums * (ops.sign(codes[:, :-1]) - goes_on), axis=1)[:, -min(most + 2, sums.shape[1]) :]
    single = ends[:, 1:] - ends[:, :-1]
    return ops.concatenate([single, single[:, :-1] + 3 * single[:, 1:]], axis=1)


def runs(codes: Any, ops: Any = np) -> Any:
    """A hash for each run of two to four characters, spaces included, with 0 for padding."""
    codes = ops.pad(codes, [(0, 0), (1, _LONGEST_RUN - 1)])
    hashes, found = codes, []
    for size in range(2, _LONGEST_RUN + 1):
        hashes = 131 * hashes[:, :-1] + codes[:, size - 1 :]
        found.append(size * hashes)  # The factor tells a run from the same one after a space.
    return ops.concatenate(found, axis=1)
