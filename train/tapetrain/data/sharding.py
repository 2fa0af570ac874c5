"""Hosts that each have their own files tell each other the headers.

Then every host sees one data set, of which it can read a part. Its keys, splits and held-out rows are found as on one
host, so they are the same everywhere.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from tapetrain.base.channels import Channel
from tapetrain.base.errors import InputError
from tapetrain.base.names import natural_order
from tapetrain.base.peers import Peers
from tapetrain.data.examples import Examples, Shards
from tapetrain.formats.finding import find_sources
from tapetrain.formats.held import Group, Held, read_groups
from tapetrain.formats.members import MemberElsewhere
from tapetrain.formats.recognising import DATA_FILES
from tapetrain.formats.sources import Source, source_of


def sources_of_all(channel: Channel, peers: Peers) -> list[Source]:
    """List all hosts' sources in name order. One that several hosts have counts once, as the first host's."""
    own = {source.name: source for source in find_sources(channel, may_be_empty=True)}
    holders: dict[Any, dict[int, dict[str, Any]]] = defaultdict(dict)
    for host, descriptions in enumerate(peers.gather(list(map(_described, own.values())))):
        for described in descriptions:
            content = tuple((key, fingerprint) for _, key, *_, fingerprint in described["members"])
            holders[tuple(described["name"]), content][host] = described
    if not holders:
        raise InputError(f"No host has an {DATA_FILES} file in {channel}.")
    if all(len(hosts) == peers.count for hosts in holders.values()):
        return list(own.values())
    sources = []
    for (name, _), hosts in holders.items():
        host = min(hosts)
        sources.append(replace(own[name] if host == peers.index else _elsewhere(hosts[host], host), host=host))
    return sorted(sources, key=lambda source: [natural_order(part) for part in source.name])


def _described(source: Source) -> dict[str, Any]:
    members = [
        (str(member.path), member.key, member.shape, member.dtype.str, member.fault, member.fingerprint())
        for array in source.arrays.values()
        if not array.numbers
        for member in array.members
    ]
    return {"path": str(source.path), "name": source.name, "members": members, "is_table": source.is_table}


def _elsewhere(described: dict[str, Any], host: int) -> Source:
    members = [
        MemberElsewhere(
            f"{path} on host {host}",
            key,
            tuple(shape),
            np.dtype(dtype),
            fault,
            told_fingerprint=told,
            in_table=described["is_table"],
        )
        for path, key, shape, dtype, fault, told in described["members"]
    ]
    return source_of(f"{described['path']} on host {host}", tuple(described["name"]), members)


def with_shards(examples: Examples, peers: Peers) -> Examples:
    owners = [file.host for file in examples.files if file.host is not None]
    if not owners:
        return examples
    borders = examples.count_before(np.cumsum([0, *(file.rows for file in examples.files)]))
    return replace(examples, shards=Shards.of(peers.index, peers.count, owners, borders))


def with_samples(examples: Examples, peers: Peers, trains: bool) -> Examples:
    """Give every host the examples that the set-up looks at, so that all hosts decide alike."""
    if not examples.shards:
        return examples
    rows = np.unique(np.concatenate([examples.first_rows(), *([examples.random_rows()] if trains else ())]))
    held = {}
    for column in examples.columns:
        own = read_groups(column, rows[column.is_here(rows)], column.dtype)
        named = {f"{peers.index} {number}": group for number, group in enumerate(own)}
        all_rows = peers.gather_arrays({name: group.rows for name, group in named.items()})
        all_values = peers.gather_arrays({name: group.values for name, group in named.items()})
        held[column] = Held([Group(all_rows[name], all_values[name]) for name in all_rows])
    return replace(examples, held=held)
