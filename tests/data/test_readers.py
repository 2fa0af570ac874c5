"""Any number of reading threads gives the same packs, and memory is used again only once nothing refers to it."""

import signal
import threading
from contextlib import closing
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tapetrain
from epochs import loader_of, read_epoch
from support import assert_identical, objects, prepared, save, table, trained, weights_of
from table_support import customers
from tapetrain import InputError, JobError
from tapetrain.base import signals
from tapetrain.base.recycling import Recycler
from tapetrain.data import checking, moments
from tapetrain.data.streaming.augmentation import Augmentation
from tapetrain.data.streaming.packs import Packer
from tapetrain.data.streaming.stream import Stream
from tapetrain.formats import staging
from tapetrain.formats.held import Group, Held

X, Y = np.arange(90 * 6, dtype=np.float64).reshape(90, 3, 2), np.arange(90)
_NAMES = count()


class Rows:
    """An array object. Unless it is `thread_safe`, it fails when two threads are inside."""

    shape, dtype = X.shape, X.dtype

    def __init__(self, thread_safe, inside=None):
        self.thread_safe, self._alone, self._inside = thread_safe, threading.Lock(), inside

    def __getitem__(self, row):
        assert self.thread_safe or self._alone.acquire(blocking=False)
        if self._inside:
            self._inside()
        if not self.thread_safe:
            self._alone.release()
        return X[row]


def shards(name):
    for index, rows in enumerate(np.array_split(Y, 4)):
        save(f"{name}/{index}.npz", X=X[rows], y=Y[rows])
    return name


def written(write, name):
    write(name)
    return name


SOURCES = {
    "stored": lambda name: save(f"{name}.npz", X=X.astype(np.float32), y=Y, weights=Y / 9 + 1),
    "big-endian, in Fortran order": lambda name: save(f"{name}.npz", X=np.asfortranarray(X.astype(">f8")), y=Y),
    "deflated": lambda name: written(lambda path: np.savez_compressed(path, X=X, y=Y), f"{name}.npz"),
    "shards": shards,
    "array object": lambda _: {"X": Rows(thread_safe=False), "y": Y},
    "many lengths": lambda name: save(f"{name}.npz", X=objects([X[row, : 1 + row % 3] for row in Y]), y=Y),
    "windows": lambda name: save(f"{name}.npz", X=X.reshape(-1, 6), y=Y),
    "table": lambda name: written(customers(90).rename(columns={"churn": "y"}).to_parquet, f"{name}.parquet"),
}


def shifted(example, rng):
    return example | {"X": example["X"] + rng.random()}


def to_the_epochs_end(stream):
    for packs in stream:
        yield packs
        if packs.ends_epoch:
            return


@given(
    source=st.sampled_from(list(SOURCES)),
    shuffle=st.sampled_from(["rows", "blocks", "false"]),
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    start=st.tuples(st.integers(0, 2), st.floats(0, 0.99)),
    options=st.tuples(st.integers(2, 8), st.booleans(), st.sampled_from([None, -1.0]), st.sampled_from([0, 0.25])),
)
@settings(max_examples=120)
def test_the_packs_are_the_same_for_any_number_of_readers(
    source, shuffle, sizes, start, options, small_blocks, many_readers, monkeypatch
):
    readers, augments, padding, share = options
    monkeypatch.setattr(staging, "MEMORY_SHARE_FOR_SHORT_ROWS", share)
    data = prepared(SOURCES[source](str(next(_NAMES))), shuffle=shuffle, window=5 if source == "windows" else None)
    augmentation = Augmentation(shifted, 0) if augments and source != "table" else None
    loader = loader_of(data, sizes[0], micro_batch_size=sizes[1], augmentation=augmentation, padding=padding)
    epoch, step = start[0], int(start[1] * loader.batching.steps_per_epoch)
    packer = Packer(replace(loader, cores=readers), pack_bytes=2000)
    done = loader.batching.examples_before(step)
    order = loader.rows(epoch, np.arange(done, len(data.train)))
    alone = replace(packer, loader=replace(loader, cores=1))
    packs, expected = (list(to_the_epochs_end(it.packs(epoch, step))) for it in (packer, alone))
    for ours, theirs in zip(tf.nest.flatten(packs), tf.nest.flatten(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    if source not in ("many lengths", "windows", "table") and not augments:  # And they are the right ones.
        runs = [(pack.micro_batches.inputs["X"], row) for (pack,), *_ in packs for row in pack.schedule]
        np.testing.assert_array_equal(np.concatenate([x[row[-1], : row[0]] for x, row in runs]), X[order])


def test_an_object_that_is_safe_for_threads_is_read_by_several_at_once(many_readers, from_disk):
    rows = Rows(thread_safe=True)
    loader = replace(loader_of(prepared({"X": rows, "y": Y}), batch_size=3), cores=3)
    rows._inside = threading.Barrier(3, timeout=20).wait
    reader = loader.reader()
    reads = [reader.deferred(0, np.array([position])) for position in (0, 2, 4)]
    found = [batch.inputs["X"][0] for batch in reader.run_ahead(reads, 1)]
    np.testing.assert_array_equal(found, X[loader.rows(0, np.array([0, 2, 4]))])


def test_memory_comes_back_only_when_its_last_view_and_tensor_are_gone():
    recycler = Recycler()

    def address():
        return recycler.empty((100, 300), np.dtype("float32"))

    array = address()
    first, view = array.ctypes.data, array[1:].reshape(-1)
    del array
    other = address()
    assert other.ctypes.data != first
    del view
    assert address().ctypes.data == first


def test_packs_that_are_kept_are_never_overwritten():
    x = np.random.default_rng(0).random((600, 512), np.float32)
    loader = loader_of(prepared({"X": x, "y": np.arange(600)}, shuffle=False), batch_size=40)
    packer = Packer(replace(loader, format=replace(loader.format, heads={})), pack_bytes=1)
    with closing(Stream(packer)) as stream:
        kept = [pack for epoch in range(3) for (pack,), _ in stream.of_epoch(epoch)]
    assert_identical([np.concatenate([pack.micro_batches.inputs["X"][0] for pack in kept])], [np.tile(x, (3, 1))])


@pytest.mark.parametrize(("width", "memory", "held"), [(5, 10**6, True), (5, 3000, False), (2**13, 10**9, False)])
def test_short_rows_are_held_if_they_fit_in_a_quarter_of_the_memory(width, memory, held, from_disk, monkeypatch):
    monkeypatch.setattr(staging, "MEMORY_SHARE_FOR_SHORT_ROWS", 0.25)
    monkeypatch.setattr(staging, "host_memory_bytes", lambda: memory)
    assert prepared(save("train.npz", **table(40, width))).train.inputs["X"].in_memory == held


def test_float16_travels_as_it_is_and_trains_as_float32(equal_bits):
    x, y = table().values()
    half, single = (trained("mlp", {"X": x.astype(np.float16).astype(it), "y": y}) for it in (np.float16, np.float32))
    assert tf.float16 in [tensor.dtype for tensor in half.trainer.runner.training.loop.graph.inputs]
    assert_identical(weights_of(half), weights_of(single))
    assert next(iter(tapetrain.dataset({"X": x.astype(np.float16), "y": y})))[0].dtype == tf.float32


def test_a_scan_on_threads_finds_damage_and_a_file_that_shrinks_is_named(from_disk, many_readers):
    path = save("train.npz", X=X, y=Y)
    loader, content = replace(loader_of(prepared(path), batch_size=30), cores=4), bytearray(path.read_bytes())
    path.write_bytes(content[:2000])
    with pytest.raises(JobError, match="changed while the job was reading it"):
        read_epoch(loader)
    content[3000] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="its checksum does not match"):
        prepared(path)


@pytest.mark.parametrize("shape", [(9000, 3), (700, 5, 8), (150, 300)])
def test_the_checking_pass_finds_the_same_on_any_number_of_cores(shape, from_disk, monkeypatch):
    monkeypatch.setattr(moments, "_CHUNK_VALUES", 1)
    monkeypatch.setattr(moments, "_TASK_VALUES", 20_000)
    monkeypatch.setattr("tapetrain.formats.members.CHUNK_BYTES", 1000)
    x = np.random.default_rng(0).normal(1000, 3, shape).astype(np.float32)
    path, found = save("train.npz", X=x, y=np.arange(len(x)) % 3), []
    for cores in (1, 6):
        for module in (checking, moments):
            monkeypatch.setattr(module, "host_cores", lambda cores=cores: cores)
        found.append(prepared(path).statistics["train"])
    assert found[0] == found[1]
    exact = x.reshape(-1, shape[-1]).astype(np.float64)
    np.testing.assert_allclose(found[0].inputs["X"].mean, exact.mean(axis=0), rtol=1e-8)
    np.testing.assert_allclose(found[0].inputs["X"].variance, exact.var(axis=0), rtol=1e-5)


def test_the_checking_pass_names_the_first_bad_row_on_any_number_of_cores(from_disk, monkeypatch):
    monkeypatch.setattr(checking, "host_cores", lambda: 6)
    x = np.ones((400, 8), np.float32)
    x[123:] = np.inf
    with pytest.raises(InputError, match="Row 123 of"):
        prepared(save("train.npz", X=x, y=np.arange(400) % 2))


def test_a_dataset_reads_on_into_its_next_epoch_and_an_abandoned_one_counts(many_readers, from_disk, monkeypatch):
    monkeypatch.setattr("tapetrain.data.streaming.packs.PACK_BYTES", 300)
    path = save("train.npz", X=X, y=Y % 2)
    dataset, loader = tapetrain.dataset(path, 7), loader_of(prepared(path))
    for epoch in range(5):
        expected = X[loader.rows(epoch, Y)]
        if epoch == 2:
            np.testing.assert_array_equal(next(iter(dataset))[0], expected[:7])
        else:
            np.testing.assert_array_equal(np.concatenate([x for x, _ in dataset]), expected)


def test_values_of_another_type_are_cast_in_parts(either_way, monkeypatch):
    monkeypatch.setattr("tapetrain.data.examples._CAST_BYTES", 200)
    loader = loader_of(prepared(save("train.npz", X=X / 7, y=Y)), batch_size=37)
    assert_identical([read_epoch(loader)["X"]], [(X / 7).astype(np.float32)[loader.rows(0, Y)]])


def test_a_signal_ends_the_wait_for_a_read_that_hangs(from_disk):
    rows, release = Rows(thread_safe=True), threading.Event()
    loader = loader_of(prepared({"X": rows, "y": Y}))
    rows._inside = lambda: release.wait(60)
    with signals.handled(), signals.deferred(), closing(Stream(Packer(loader))) as stream:
        signals.relay(signal.SIGTERM)
        try:
            with pytest.raises(signals.Stopped):
                next(stream.of_epoch(0))
        finally:
            release.set()


@pytest.mark.parametrize("stored", ["float32", "int16"])
@pytest.mark.parametrize("rows", [[4, 0, 2, 5, 1], [5, 0, 3, 2], [3, 1]])
def test_rows_of_two_buffers_come_in_the_order_asked_for(rows, stored):
    values = np.arange(18).reshape(6, 3).astype(stored)
    held = Held([Group(some, values[some]) for some in (np.array([0, 2, 4]), np.array([1, 3, 5]))])
    out = np.full((len(rows), 3), -1, np.float32)
    found = held.take(np.array(rows), 0, out.dtype, out)
    np.testing.assert_array_equal(found, values[rows].astype(np.float32), strict=True)
    assert (found is out) == (rows != [5, 0, 3, 2])
