"""The rows of many pieces in local files, read together. Piece by piece, Python would take longer than the reading."""

import numpy as np

from tapetrain.formats.members import StoredRows, first_of_each_run
from tapetrain.formats.pieces import Piece
from tapetrain.storage.batched_reads import Wanted
from tapetrain.storage.local import LocalFile, read_files


class LocalRows:
    def __init__(self, files: list[LocalFile], starts: list[int], row_bytes: list[int]) -> None:
        """Each list has an entry for each piece. That of another host's piece is never used."""
        numbers = {file: number for number, file in enumerate(dict.fromkeys(files))}
        self._files = list(numbers)
        self._file_numbers = np.array([numbers[file] for file in files])
        self._starts, self._row_bytes = np.array(starts), np.array(row_bytes)

    @classmethod
    def of(cls, pieces: list[Piece]) -> "LocalRows | None":
        """None unless the bytes of every example can go straight into a batch, where they may be followed by a fill."""
        own = [piece for piece in pieces if piece.is_here]
        if not own or len({(piece.dtype, piece.shape[1:]) for piece in pieces}) != 1:
            return None
        files, starts = [], []
        for piece in [piece if piece.is_here else own[0] for piece in pieces]:
            is_cut = piece.columns and not piece.copied
            if is_cut or not isinstance(piece.source, StoredRows) or not isinstance(piece.source.file, LocalFile):
                return None
            files.append(piece.source.file)
            starts.append(piece.source.start)
        return cls(files, starts, [piece.row_bytes for piece in pieces])

    def read(self, pieces: np.ndarray, rows: np.ndarray, run: int, out: np.ndarray) -> None:
        """Read `run` rows, from each of these rows of these pieces on, to the start of each row of `out`."""
        row_bytes, stride = self._row_bytes[pieces], out[:1].nbytes
        lengths = row_bytes * run
        goes_on = (np.diff(pieces) == 0) & (np.diff(rows) == run) & (lengths[1:] == stride)
        firsts = first_of_each_run(goes_on, stride)
        offsets = self._starts[pieces] + rows * row_bytes
        files = self._file_numbers[pieces[firsts]]
        read_files(self._files, Wanted(files, offsets[firsts], np.add.reduceat(lengths, firsts), firsts * stride), out)
