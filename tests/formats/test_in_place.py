"""Deflated archives that are read with no scratch copy, against the stored ones."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epochs import assert_resumes_exactly, assert_same_epochs, loader_of, micro_batches, read_epoch
from support import prepared, ranges_read, save, started, table
from tapetrain import InputError
from tapetrain.formats import inflating
from tapetrain.formats.npz import list_members
from tapetrain.storage.local import LocalFile
from tapetrain.storage.spans import read_in_spans

RANGES = st.lists(st.tuples(st.integers(0, 6000), st.integers(1, 2000)), min_size=1, max_size=8)


@pytest.fixture
def no_scratch(small_blocks, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 0))


def deflated(path, **arrays):
    Path(path).parent.mkdir(exist_ok=True)
    np.savez_compressed(path, **arrays)
    return path


def assert_reads_ranges(read, content, ranges):
    offsets, lengths = map(list, zip(*ranges, strict=True))
    read(offsets, lengths, out := np.empty(sum(lengths), np.uint8))
    assert out.tobytes() == b"".join(content[offset:][:length] for offset, length in ranges)


@given(RANGES, st.integers(0, 500), st.integers(50, 3000))
def test_spans_give_ranges_in_any_order_and_none_is_too_long(ranges, gap, span_bytes):
    content = np.random.default_rng(0).bytes(8000)

    def read_span(start, stop):
        assert stop - start <= 2 * span_bytes
        return content[start:stop]

    assert_reads_ranges(
        lambda *call: read_in_spans(read_span, *call, widest_gap=gap, span_bytes=span_bytes, threads=1), content, ranges
    )


@settings(max_examples=40)
@given(RANGES, st.integers(100, 9000), st.sampled_from([1, 2, 256]))
def test_any_range_of_a_deflated_member(ranges, spacing, different_bytes):
    values = np.random.default_rng(0).integers(0, different_bytes, 8000).astype(np.uint8)
    (member,) = list_members(LocalFile(Path(deflated("d.npz", X=values))))
    inflated = inflating.InflatedMember(member)
    assert sum(inflated.index(spacing)) == member.size
    assert_reads_ranges(inflated.read_ranges, zipfile.Path("d.npz", "X.npy").read_bytes(), ranges)


def test_the_index_is_bounded_and_keeps_none_of_the_file(from_disk, monkeypatch):
    monkeypatch.setattr(inflating, "MOST_STATES", 10)
    monkeypatch.setattr(inflating, "LEAST_SPACING", 1)
    for index in range(2):
        deflated(f"d/{index}.npz", X=table(20_000)["X"])
    pieces = prepared("d", label_keys=[], shuffle="blocks").train.inputs["X"].pieces
    states = [entry.state for piece in pieces for entry in piece.source.file._entries if entry.state]
    assert 8 <= len(states) <= 10
    assert not any(state.unconsumed_tail for state in states)


@pytest.mark.parametrize(
    "options", [{"shuffle": "blocks"}, {"shuffle": "blocks", "validation_split": 0.3}, {"shuffle": False}]
)
def test_the_epochs_equal_those_of_the_stored_archive(no_scratch, options):
    arrays = table(300) | {"weights": np.arange(300.0)}
    for index, part in enumerate((slice(1), slice(1, 130), slice(130, None))):
        deflated(f"d/{index}.npz", **{key: array[part] for key, array in arrays.items()})
    assert_same_epochs(prepared("d", **options), prepared(save("stored.npz", **arrays), **options))


def test_examples_of_different_sizes(no_scratch):
    examples = {f"X_{index}": np.full((1 + index % 4, 2), index) for index in range(40)}
    loader = loader_of(prepared(deflated("d.npz", **examples, y=np.arange(40)), shuffle="blocks"), padding=-1)
    batch = loader.reader().read(0, np.arange(40))
    assert sorted(batch.labels["y"]) == list(range(40))
    for x, y in zip(batch.inputs["X"], batch.labels["y"], strict=True):
        assert x[:, 0].tolist() == [y] * (1 + y % 4) + [-1] * (3 - y % 4)


def test_validation_data_never_needs_scratch_space(no_scratch):
    data = prepared(save("train.npz", **table()), deflated("val.npz", **table(90, seed=1)), shuffle="rows")
    found = read_epoch(loader_of(data).for_evaluation(data.splits["validation"]))
    np.testing.assert_array_equal(found["X"], table(90, seed=1)["X"])


@pytest.mark.usefixtures("equal_bits")
def test_with_too_little_scratch_space_a_job_turns_to_blocks_and_keeps_to_them(no_scratch, monkeypatch, capsys):
    stored = {"data": table(100), "shuffle": "blocks"}
    assert_resumes_exactly(deflated("d.npz", **table(100)), monkeypatch, stored)
    assert "so it is read in place, with shuffle=blocks" in capsys.readouterr().err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 10**12))
    job = {"model_units": 3, "epochs": 2, "batch_size": 8, "lr": 0.05}
    assert started("mlp", "d.npz", checkpoints="kept", **job).data.order.shuffle == "blocks"
    assert prepared("d.npz").order.shuffle == "rows"


def test_a_damaged_member_is_found_even_by_a_quick_check(no_scratch):
    path = Path(deflated("d.npz", X=np.random.default_rng(0).integers(0, 256, (50, 400), np.uint8)))
    content = bytearray(path.read_bytes())
    content[15_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"'X' in d\.npz is damaged"):
        prepared(path, label_keys=[], shuffle="blocks", check="quick")


def test_examples_of_one_shape_from_all_over_a_batch_are_not_read_with_all_their_buffers(small_blocks, monkeypatch):
    examples = {f"X_{row}": np.full((3 + row % 8, 2), row) for row in range(160)}
    data = prepared(save("train.npz", **examples, y=np.arange(160)), shuffle="blocks")
    read = ranges_read(monkeypatch)
    batch = next(micro_batches(loader_of(data, batch_size=160)))
    assert batch.inputs["X"][:, 0, 0].tolist() == batch.labels["y"].tolist()
    assert len(batch.weights) == 20 and sum(read) == batch.inputs["X"].nbytes + batch.labels["y"].nbytes
