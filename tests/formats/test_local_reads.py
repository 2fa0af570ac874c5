"""Many ranges of many local files are read in few system calls, and give the files' bytes on any system."""

import errno
import os
import resource
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import prepared, save
from tapetrain import JobError
from tapetrain.storage import batched_reads, local
from tapetrain.storage.batched_reads import Wanted
from tapetrain.storage.local import LocalFile, read_files

RANDOM, _NAMES = np.random.default_rng(0), count()
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs io_submit")


@pytest.fixture(params=["cached", "partly cached", "cannot tell", "no io_submit"])
def system(request, monkeypatch):
    read = batched_reads.read_at_once

    def with_some_cached(opened, out, only_cached=False):
        if not only_cached:
            return read(opened, out)
        if request.param == "cannot tell":
            return opened
        assert not len(read(opened.part(slice(0, None, 2)), out).files)
        return opened.part(slice(1, None, 2))

    if request.param == "no io_submit":
        monkeypatch.setattr(batched_reads, "_take_queue", lambda: None)
    elif request.param != "cached":
        monkeypatch.setattr(local, "read_at_once", with_some_cached)


def files_of(count, size):
    contents = [RANDOM.bytes(size) for _ in range(count)]
    for number, content in enumerate(contents):
        Path(str(number)).write_bytes(content)
    return [LocalFile(Path(str(number))) for number in range(count)], contents


def ranges(files, count, length):
    offsets = RANDOM.integers(0, files[0].size - length, count)
    return Wanted(np.arange(count) % len(files), offsets, np.full(count, length), RANDOM.permutation(count) * length)


def expected(contents, wanted):
    in_order = wanted.part(np.argsort(wanted.places))
    return b"".join(contents[file][offset:][:length] for file, offset, length, _ in in_order.each())


def read(files, wanted):
    read_files(files, wanted, out := np.zeros(wanted.lengths.sum(), np.uint8))
    return out.tobytes()


@pytest.mark.parametrize(("files", "count", "length"), [(1, 1, 7), (1, 1500, 10), (70, 900, 5000), (2, 7, 300_000)])
def test_each_range_comes_to_its_place(system, files, count, length):
    files, contents = files_of(files, 4 * length + 5000)
    wanted = ranges(files, count, length)
    assert read(files, wanted) == expected(contents, wanted)


@on_linux
@pytest.mark.parametrize("length", [3000, 300_000])
def test_a_file_whose_second_half_has_left_the_page_cache(length):
    files, contents = files_of(1, 2**23)
    with files[0].descriptor() as descriptor:
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 2**22, 0, os.POSIX_FADV_DONTNEED)
    wanted = ranges(files, 40, length)
    wanted.offsets[0] = 2**22 - 1000  # It is cached in part.
    assert read(files, wanted) == expected(contents, wanted)


@on_linux
@pytest.mark.parametrize(("rows", "bound"), [(5000, 30), (20_000, 100)])
def test_short_rows_do_not_cost_a_system_call_each(rows, bound, monkeypatch):
    files, contents = files_of(3, 10**5)
    wanted, calls, call = ranges(files, rows, 16), [], batched_reads._call
    monkeypatch.setattr(batched_reads, "_call", lambda *arguments: calls.append(1) or call(*arguments))
    monkeypatch.delattr(os, "preadv")
    assert read(files, wanted) == expected(contents, wanted)
    assert len(calls) < bound


def test_more_files_than_a_process_may_open():
    files, contents = files_of(300, 50)
    wanted, limits = ranges(files, 600, 8), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        found = read(files, wanted)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert found == expected(contents, wanted)


@pytest.mark.parametrize("change", ["shrinks", "is rewritten", "is deleted"])
def test_the_file_that_changes_is_named(change):
    files, _ = files_of(5, 9000)
    if change == "is deleted":
        Path("2").unlink()
    else:
        Path("2").write_bytes(bytes(10 if change == "shrinks" else 9000))
        os.utime("2", (0, 0))
    with pytest.raises(JobError, match=r"^(2 changed while the job was reading it|Cannot read 2 any more)"):
        read(files, ranges(files, 50, 100))


def test_the_file_that_fails_is_named(monkeypatch):
    files, _ = files_of(5, 9000)
    real_open = os.open  # A folder opens, but cannot be read.
    monkeypatch.setattr(os, "open", lambda path, flags: real_open("." if path == Path("2") else path, flags))
    with pytest.raises(JobError, match=f"Cannot read 2 any more: {os.strerror(errno.EISDIR)}"):
        read(files, ranges(files, 50, 100))


def test_a_range_past_the_end_is_never_left_unfilled(system):
    files, _ = files_of(1, 1000)
    with pytest.raises(JobError, match="A read gave 150 of 200 bytes"):
        files[0].read_ranges([0, 950], [100, 100], np.empty(200, np.uint8))


@pytest.mark.parametrize("kind", "SU")
def test_text_of_shards_comes_whole_into_memory_that_held_other_text(kind, from_disk):
    words = np.array(["catfish", "cat", "ox", "dog", "herring", "a"], kind)
    for number in range(2):
        save(f"data/{number}.npz", X=RANDOM.random((3, 2)), y=words[3 * number :][:3])
    column, rows = prepared("data").train.labels["y"], np.array([4, 0, 1, 2, 5])
    for old in ("", "ab"):
        np.testing.assert_array_equal(column.take(rows, out=np.full(5, old, words.dtype)), words[rows])


@given(
    shards=st.lists(st.tuples(st.integers(1, 6), st.integers(1, 3)), min_size=2, max_size=5),
    types=st.sampled_from([("<f4",), (">f8",), ("u1",), ("<f4", ">f4"), ("i2", "i8")]),
    picks=st.lists(st.integers(0, 40), min_size=1, max_size=30),
    is_ragged=st.booleans(),
    in_order=st.booleans(),
)
@settings(max_examples=80)
def test_rows_of_shards_equal_those_of_np_load(shards, types, picks, is_ragged, in_order, from_disk):
    folder, examples = str(next(_NAMES)), []
    for number, (rows, steps) in enumerate(shards):
        x = RANDOM.integers(0, 99, (rows, steps if is_ragged else 2, 3)).astype(types[number % len(types)])
        examples += list(np.load(save(f"{folder}/{number}.npz", X=x))["X"])
    rows = np.unique(np.array(picks) % len(examples)) if in_order else np.array(picks) % len(examples)
    found = prepared(folder, label_keys=[]).train.inputs["X"].take(rows, -1, np.dtype("float32"))
    assert found.dtype == np.float32
    for row, example in zip(rows, found, strict=True):
        np.testing.assert_array_equal(example[: len(examples[row])], examples[row])
        assert (example[len(examples[row]) :] == -1).all()
