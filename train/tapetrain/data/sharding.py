"""Hosts that each have their own files tell each other the headers.

Then every host sees one data set, of which it can read a part. Its keys, splits and held-out rows are found as on one
host, so they are the same everywhere.
"""

import dataclasses
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from tapetrain.base.channels import Channel
from tapetrain.base.errors import InputError
from tapetrain.base.names import natural_order
from tapetrain.base.peers import Peers
from tapetrain.data import samples
from tapetrain.data.archives import Archive, archive_of, find_archives
from tapetrain.data.examples import Examples
from tapetrain.data.shards import Shards
from tapetrain.formats.held import Group, Held, read_groups
from tapetrain.formats.members import Array, Member, MemberElsewhere
from tapetrain.formats.pieces import Piece, pieces_of
from tapetrain.storage.file import Unreadable

_PLAIN_FIELDS = [field.name for field in dataclasses.fields(Member) if field.name not in ("file", "shape", "dtype")]


def archives_of_all(channel: Channel, peers: Peers) -> list[Archive]:
    """In the order of their names. An archive that several hosts have counts once, as the first one's."""
    own = {archive.name: archive for archive in find_archives(channel, may_be_empty=True)}
    holders: dict[Any, dict[int, dict[str, Any]]] = defaultdict(dict)
    for host, described in enumerate(peers.gather(list(map(_described, own.values())))):
        for it in described:
            content = tuple((member["key"], member["its_fingerprint"]) for member in it["members"])
            holders[tuple(it["name"]), content][host] = it
    if not holders:
        raise InputError(f"No host has an .npz or .npy file in {channel}.")
    if all(len(hosts) == peers.count for hosts in holders.values()):
        return list(own.values())
    archives = []
    for (name, _), hosts in holders.items():
        host = min(hosts)
        archives.append(replace(own[name] if host == peers.index else _elsewhere(hosts[host], host), host=host))
    return sorted(archives, key=lambda archive: [natural_order(part) for part in archive.name])


def _described(archive: Archive) -> dict[str, Any]:
    members = [
        {name: getattr(member, name) for name in _PLAIN_FIELDS}
        | {"file": str(member.file.path), "shape": member.shape, "dtype": member.dtype.str}
        | {"its_fingerprint": member.fingerprint()}
        for array in archive.arrays.values()
        if not array.numbers
        for member in array.members
    ]
    return {"path": str(archive.path), "name": archive.name, "members": members}


def _elsewhere(described: dict[str, Any], host: int) -> Archive:
    def member(file: str, shape: list[int], dtype: str, **plain: Any) -> Member:
        place = Unreadable(f"{file} on host {host}")
        return MemberElsewhere(place, shape=tuple(shape), dtype=np.dtype(dtype), **plain)

    members = [member(**it) for it in described["members"]]
    return archive_of(f"{described['path']} on host {host}", tuple(described["name"]), members)


def pieces_on_any_host(peers: Peers, array: Array) -> list[Piece]:
    """No header tells what an object array holds, so the host that has it does."""
    first = array.members[0]
    if array.numbers or not first.dtype.hasobject:
        return pieces_of(array)
    own = None if isinstance(first, MemberElsewhere) else pieces_of(array)
    told = peers.gather(own and [(it.rows, it.shape, it.dtype.str, it.first_row) for it in own])
    theirs = next(it for it in told if it is not None)
    return own or [Piece(first, rows, tuple(shape), np.dtype(dtype), row) for rows, shape, dtype, row in theirs]


def with_shards(examples: Examples, peers: Peers) -> Examples:
    owners = [file.host for file in examples.files if file.host is not None]
    if not owners:
        return examples
    borders = examples.count_before(np.cumsum([0, *(file.rows for file in examples.files)]))
    return replace(examples, shards=Shards.of(peers.index, peers.count, owners, borders))


def with_samples(examples: Examples, peers: Peers, trains: bool) -> Examples:
    """Every host gets the examples that a job is set up with, so that all decide alike."""
    if not examples.shards:
        return examples
    rows = np.unique(np.concatenate([samples.first(examples), *([samples.at_random(examples)] if trains else ())]))
    held = {}
    for column in examples.columns:
        own = read_groups(column, rows[column.is_here(rows)], column.dtype)
        arrays = peers.gather_arrays(
            {
                f"{peers.index} {number} {field}": it
                for number, group in enumerate(own)
                for field, it in group._asdict().items()
            }
        )
        names = [name.removesuffix("rows") for name in arrays if name.endswith("rows")]
        held[column] = Held([Group(arrays[f"{name}rows"], arrays[f"{name}values"]) for name in names])
    return replace(examples, held=held)
