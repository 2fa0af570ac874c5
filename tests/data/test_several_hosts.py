"""Hosts that divide the checking pass, or that each have their own files, against one host. They are threads here."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epochs import loader_of, micro_batches, read_epoch
from picture_support import photos
from support import objects, prepared, save, table
from tapetrain import InputError
from tapetrain.data import checking
from tapetrain.data.streaming.batching import Batching
from tapetrain.storage.local import LocalFile
from threaded_hosts import on_hosts


def spread(files):
    """Each of (host, name, arrays) goes to that host's folder, and to all/."""
    for host in range(3):
        Path(f"host{host}").mkdir()
    for host, name, arrays in files:
        Path("all").mkdir(exist_ok=True)
        Path("all", name).hardlink_to(save(f"host{host}/{name}", **arrays))
    return [f"host{host}" for host in range(3)]


def numbered(first, count):
    """The first feature is the example's number."""
    x = np.column_stack([np.arange(first, first + count), table(count, seed=first)["X"] + first])
    return {"X": x, "y": np.array(["ant", "bee", "cat"], object)[np.arange(first, first + count) // 25]}


def assert_same_statistics(found, expected):
    assert found.keys() == expected.keys()
    for ours, theirs in zip(found.values(), expected.values(), strict=True):
        assert (ours.fingerprint, ours.ranges, ours.inputs.keys()) == (
            theirs.fingerprint,
            theirs.ranges,
            theirs.inputs.keys(),
        )
        for one, other in zip(ours.inputs.values(), theirs.inputs.values(), strict=True):
            np.testing.assert_allclose(one.per_entry(), other.per_entry(), rtol=1e-5, atol=1e-6)
        for one, other in zip(ours.labels.values(), theirs.labels.values(), strict=True):
            assert one.model_dump(exclude={"moments"}) == other.model_dump(exclude={"moments"})


@given(st.lists(st.integers(0, 60), min_size=2, max_size=5).filter(any), st.integers(1, 70), st.integers(1, 3))
def test_batches_are_full_and_take_each_hosts_examples_once(shards, batch_size, devices):
    total, replicas = sum(shards), len(shards) * devices
    batching = Batching(total, min(batch_size, total), 4, replicas, shards=tuple(shards))
    seen = [[] for _ in shards]
    for step in range(batching.steps_per_epoch):
        done = 0
        for replica in range(replicas):
            offset, positions = batching.part_of(step, replica)
            assert offset == done and len(positions) <= batching.largest_part
            seen[replica // devices] += positions
            done += len(positions)
        assert done == len(batching.batch(step))
    assert seen == [list(range(count)) for count in shards]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"shuffle": "blocks", "validation_split": 0.3},
        {"check": "quick"},
        {"window": 3, "horizon": 1, "validation_split": 0.3},
    ],
)
def test_unequal_and_empty_shards_give_the_examples_and_the_statistics_of_one_host(small_blocks, either_way, settings):
    folders = spread([(2, "1.npz", numbered(0, 30)), (0, "2.npz", numbered(30, 9)), (2, "10.npz", numbered(39, 31))])
    alone, hosts = prepared("all", **settings), on_hosts(folders, sharded=True, **settings)
    for data in hosts:
        assert_same_statistics(data.statistics, alone.statistics)
        rows = alone.train.random_rows()
        ours, theirs = (side.train.take(side.train.inputs["X"], rows) for side in (data, alone))
        np.testing.assert_array_equal(ours, theirs)

    def examples(data, split, replicas, replica):
        loader = loader_of(data, replicas=replicas)
        loader = loader if split == "train" else loader.for_evaluation(data.splits[split])
        batches = micro_batches(loader, 1, replica)
        return [(x.tolist(), y) for batch in batches for x, y in zip(batch.inputs["X"], batch.labels["y"], strict=True)]

    for split in alone.splits:
        by_host = [examples(data, split, 3, index) for index, data in enumerate(hosts)]
        assert by_host[0] and not by_host[1]
        assert sorted(by_host[0] + by_host[2]) == sorted(examples(alone, split, 1, 0))


def test_a_host_with_nearly_all_examples_still_shares_some_batches():
    folders = spread([(0, "a.npz", numbered(0, 70)), (1, "b.npz", numbered(70, 2))])
    loader = loader_of(on_hosts(folders, sharded=True)[0], batch_size=8, replicas=3)
    assert {len(loader.batching.part_of(step, 0)[1]) for step in range(9)} == {7, 8}
    assert loader.splits_batches  # Or a loss over the whole batch would see one host's part.


def test_a_host_that_has_only_the_validation_file_does_not_train_on_it():
    folders = spread([(0, "val.npz", numbered(0, 9)), (1, "train.npz", numbered(9, 40))])
    for data in on_hosts(folders, sharded=True):
        assert (data.train.shard_sizes, data.splits["validation"].shard_sizes) == ((0, 40, 0), (9, 0, 0))


def test_a_file_that_several_hosts_have_counts_once():
    folders = spread([(1, "a.npz", numbered(0, 30))])
    save("host2/a.npz", **numbered(0, 30))
    save("host0/a.npz", **numbered(30, 8))  # Only its name is the same.
    for data in on_hosts(folders, save("val.npz", **numbered(40, 5)), sharded=True):
        assert (data.train.shard_sizes, data.splits["validation"].shards) == ((8, 30, 0), None)


def test_hosts_with_different_folders_of_pictures_train_on_both():
    for host, count in enumerate((20, 22)):
        photos(f"host{host}", count, seed=host)
    for data in on_hosts(["host0", "host1"], sharded=True, image_size=8, validation_split=0):
        assert data.train.shard_sizes == (20, 22)


def test_hosts_whose_examples_differ_in_size_agree_on_the_shape():
    arrays = [{"X": objects([np.ones((size, 2)) for size in sizes]), "y": [0, 1]} for sizes in ((3, 3), (4, 6))]
    for data in on_hosts(arrays, sharded=True):
        assert data.inputs["X"].shape == (None, 2)
        found = data.train.take(data.train.inputs["X"], np.arange(4))
        assert found.sum(axis=1)[:, 0].tolist() == [3, 3, 4, 6]


def test_shards_that_disagree_or_are_all_empty_are_refused():
    folders = spread([])
    with pytest.raises(InputError, match="No host has an"):
        on_hosts(folders, sharded=True)
    save("host0/a.npz", **table())
    save("host1/b.npz", **table(features=6))
    with pytest.raises(InputError, match=r"'X' in host1/b\.npz( on host 1)? has \(6,\)"):
        on_hosts(folders, sharded=True)


@pytest.mark.parametrize(
    "settings", [{"validation_split": 0.2}, {"check": "quick"}, {"window": 4}, {"input_keys": "X[:, 1:]"}]
)
def test_hosts_with_the_same_data_check_each_example_once(either_way, settings, monkeypatch):
    save("all/0.npz", **table(50), weights=np.arange(50) > 45)
    np.savez_compressed("all/1.npz", **table(23, seed=1), weights=np.zeros(23, bool))
    checked = []
    monkeypatch.setattr(checking, "check_finite", lambda column, start, chunk, _: checked.append(len(chunk)))
    alone, once = prepared("all", **settings), sum(checked)
    for data in on_hosts(["all"] * 3, **settings):
        assert_same_statistics(data.statistics, alone.statistics)
    assert sum(checked) == 2 * once


def test_a_checksum_is_verified_though_no_host_reads_the_whole_array(from_disk):
    path = save("train.npz", X=np.frombuffer(b"the start" + bytes(300) + b"the end", np.uint8))
    on_hosts([path] * 3, label_keys=[])
    path.write_bytes(path.read_bytes().replace(b"the end", b"The end"))
    with pytest.raises(InputError, match="checksum does not match"):
        on_hosts([path] * 3, label_keys=[])


@pytest.mark.parametrize("batch_size", [5, 100])
def test_under_blocks_a_host_reads_only_its_own_rows(small_blocks, monkeypatch, batch_size):
    path = save("train.npz", X=np.arange(606, dtype=np.float32).reshape(101, 6))
    data, read, real = prepared(path, label_keys=[], shuffle="blocks"), [], LocalFile.read_ranges
    expected = loader_of(prepared(dict(np.load(path)), label_keys=[], shuffle="blocks"), batch_size, replicas=3)
    monkeypatch.setattr(LocalFile, "read_ranges", lambda *call: read.append(call[-1].nbytes) or real(*call))
    for replica in range(3):
        found = read_epoch(loader_of(data, batch_size, replicas=3), 0, replica)["X"]
        np.testing.assert_array_equal(found, read_epoch(expected, 0, replica)["X"])
    assert 606 * 4 <= sum(read) < 1.5 * 606 * 4  # With the start of the next epoch.
