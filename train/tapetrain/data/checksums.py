"""Checksums of large .npy files. They carry none of their own, and their fingerprint only samples them."""

import hashlib
import json
from collections.abc import Callable
from functools import cache

from isal import isal_zlib
from pydantic import BaseModel

from tapetrain.base import console
from tapetrain.base.peers import Peers
from tapetrain.data.examples import Splits
from tapetrain.formats import npy
from tapetrain.formats.columns import Column


class Checksum(BaseModel):
    content: str
    versions: str  # The files' times or ETags. While they stay the same, the files are not read again.


Checksums = dict[str, Checksum]  # By a column's description, such as "'y' in the train data".


def checksums_of(splits: Splits, quick: bool, peers: Peers, earlier: Checksums) -> Checksums:
    """Cover the columns that the checking pass reads whole, of the splits that a resume must not change."""
    found, crc = {}, cache(_crc)
    with console.progress("Reading the checksums"):
        for split, examples in splits.items():
            if split == "test":
                continue
            columns = ({} if quick else examples.inputs) | examples.labels
            columns |= {examples.weights.key: examples.weights} if examples.weights else {}
            for name, column in columns.items():
                key = f"{name!r} in the {split} data"
                if not (versions := _digest(column, lambda member: member.file.version, peers)):
                    continue
                unchanged = key in earlier and earlier[key].versions == versions
                content = earlier[key].content if unchanged else _digest(column, crc, peers)
                found[key] = Checksum(content=content, versions=versions)
    return found


def _digest(column: Column, describe: Callable[[npy.NpyMember], object], peers: Peers) -> str:
    """Join what `describe` gives for the column's sampled files, on all hosts. Empty if there are none."""
    members = enumerate(piece.member for piece in column.stored.pieces)
    own = [(n, describe(member)) for n, member in members if isinstance(member, npy.NpyMember) and member.is_sampled]
    by_piece = {number: value for of_host in reversed(peers.gather(own)) for number, value in of_host}
    return hashlib.sha256(json.dumps(sorted(by_piece.items())).encode()).hexdigest()[:16] if by_piece else ""


def _crc(member: npy.NpyMember) -> int:
    crc = 0
    for chunk in npy.read_bytes(member):
        crc = isal_zlib.crc32(chunk, crc)
    return crc
