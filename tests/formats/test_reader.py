"""The reader against np.load."""

import io
import os
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import objects, prepared, real_archive, save, table
from tapetrain import InputError, JobError
from tapetrain.formats import staging
from tapetrain.formats.columns import StoredColumn
from tapetrain.formats.npz import list_members
from tapetrain.formats.pieces import pieces_of
from tapetrain.formats.sources import Array
from tapetrain.storage.local import LocalFile

TYPES = ["?", "i1", "u1", "<i2", ">i2", ">u4", "<i8", ">u8", "<f2", "<f4", ">f4", "<f8", ">f8", "g"]


def everything(data, name="X"):
    column = data.train.inputs[name]
    return column.take(np.arange(len(column)))


@settings(max_examples=120)
@given(
    dtype=st.sampled_from(TYPES),
    shape=st.lists(st.integers(1, 5), max_size=3),
    shards=st.lists(st.tuples(st.integers(0, 30), st.sampled_from("CF"), st.booleans()), min_size=1, max_size=3),
    seed=st.integers(0, 99),
)
def test_any_rows_of_any_archives_equal_np_load(either_way, dtype, shape, shards, seed):
    generator = np.random.default_rng(seed)
    shutil.rmtree("d", ignore_errors=True)
    os.mkdir("d")
    for index, (rows, order, deflated) in enumerate(shards):
        values = generator.uniform(0, 100, (rows + (index == 0), *shape)).round(1) * generator.integers(0, 2, shape)
        (np.savez_compressed if deflated else np.savez)(f"d/{index}.npz", X=np.asarray(values, dtype, order=order))
    expected = np.concatenate([np.load(f"d/{index}.npz")["X"] for index in range(len(shards))])
    data = prepared("d", label_keys=[])
    rows = generator.integers(0, len(expected), 50)
    np.testing.assert_array_equal(data.train.inputs["X"].take(rows), expected[rows])
    np.testing.assert_array_equal(everything(data), expected)
    flat = expected.astype(np.float32).astype(np.float64).reshape(-1, *shape[-1:])
    np.testing.assert_allclose(data.statistics["train"].inputs["X"].mean, flat.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(data.statistics["train"].inputs["X"].variance, flat.var(axis=0), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_damage_is_refused_or_harmless(either_way, write):
    x, y = np.asfortranarray(table(12)["X"]), table(12)["y"]
    write("good.npz", X=x, y=y)
    good, dice, refused = Path("good.npz").read_bytes(), random.Random(0), 0
    flipped = (good[:at] + bytes([good[at] ^ 1 << dice.randrange(8)]) + good[at + 1 :] for at in range(len(good)))
    for content in (*flipped, *(good[:end] for end in range(0, len(good), 7))):
        Path("bad.npz").write_bytes(content)
        try:
            data = prepared("bad.npz")
        except InputError as error:
            assert "bad.npz" in str(error)
            refused += 1
        else:
            np.testing.assert_array_equal(everything(data), x)
            np.testing.assert_array_equal(data.train.labels["y"].take(np.arange(12)), y)
    assert refused > len(good) / 2


def test_rows_past_4_gb_in_a_zip64_archive():
    class Sparse(io.FileIO):
        def write(self, content):
            if len(content) == 2**24 and content is zeros:
                self.seek(len(content), os.SEEK_CUR)
                return len(content)
            return super().write(content)

    rows, zeros, last = 258 * 2**12, bytes(2**24), np.arange(2**22, dtype="<f4")
    with Sparse("big.npz", "w") as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("X.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(
                member, {"descr": "<f4", "fortran_order": False, "shape": (rows, 2**10)}
            )
            for row in [zeros] * 257 + [last.tobytes()]:
                member.write(row)
        with archive.open("y.npy", "w") as member:
            np.save(member, np.arange(rows) % 100)
    data = prepared("big.npz", check="quick")
    np.testing.assert_array_equal(data.train.inputs["X"].take(np.array([rows - 1]))[0], last[-1024:])
    assert data.train.labels["y"].take(np.array([rows - 1])) == [(rows - 1) % 100]


def test_a_python_2_header_and_a_later_format_version(either_way):
    values = np.arange(6, dtype="<i8").reshape(3, 2)
    header = b"{'descr': '<i8', 'fortran_order': False, 'shape': (3L, 2L), }".ljust(69) + b"\n"
    later = io.BytesIO()
    np.lib.format.write_array(later, values, version=(3, 0))
    with zipfile.ZipFile("old.npz", "w") as archive:
        archive.writestr("X.npy", b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header + values.tobytes())
        archive.writestr("Z.npy", later.getvalue())
        archive.writestr("notes.txt", "not an array")
    data = prepared("old.npz", input_keys="X,Z", label_keys=[])
    np.testing.assert_array_equal([everything(data), everything(data, "Z")], [values, values])


def test_every_member_written_by_a_jvm_equals_np_load():
    path = real_archive("jetbrains_example.npz")
    members = list_members(LocalFile(path))
    assert len(members) == 8
    for member in members:
        np.testing.assert_array_equal(member.whole(), np.load(path)[member.key], strict=True)


class InMemoryFile:
    slow = False

    def __init__(self, path):
        self.content = Path(path).read_bytes()
        self.path, self.size, self.version = Path("nowhere.npz"), len(self.content), "1"

    def read_ranges(self, offsets, lengths, out):
        content = b"".join(self.content[offset:][:length] for offset, length in zip(offsets, lengths, strict=True))
        out[...] = np.frombuffer(content, out.dtype).reshape(out.shape)

    def open(self, start=0, prefetch=0):
        stream = io.BytesIO(self.content)
        stream.seek(start)
        return stream


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("by_row", [True, False])
def test_a_column_needs_only_the_file_interface(either_way, by_row, write, order):
    x, rows = np.asarray(table(9, features=5000)["X"], order=order), np.array([7, 2, 3, 0])
    write("d.npz", X=x)
    array = Array("X", tuple(list_members(InMemoryFile("d.npz"))))
    os.unlink("d.npz")
    column = StoredColumn("X", pieces_of(array))
    np.testing.assert_array_equal(np.concatenate(list(column.scan())), x)
    sources = [piece.source for piece in column.pieces]
    staged = column.staged(staging.stage(staging.Plan.of([column], [column] if by_row else [])))
    assert [piece.source for piece in column.pieces] == sources
    for readable in (column, staged):
        np.testing.assert_array_equal(readable.take(rows), x[rows])
        runs = readable.take_runs(rows, 2, 0, None, None)
        np.testing.assert_array_equal(runs, np.stack([x[rows], x[rows + 1]], axis=1))
    assert column.origin == "'X' in nowhere.npz"


def test_a_tree_of_shards_is_read_in_natural_order_and_leaves_no_file_open(from_disk):
    folder = Path("données d'été")
    for index in range(1500):
        save(folder / f"part {index // 100}" / f"shard-{index}.npz", X=np.full((1 + index % 3, 2), index))
    for stray in (".hidden.npz", "._shard-1.npz", "__MACOSX/shard-1.npz", "README.txt", "mean.npy"):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("stray")
    (folder / "loop").symlink_to(folder.resolve())
    before = psutil.Process().num_fds()
    data = prepared(folder, label_keys=[])
    assert everything(data)[:, 0].tolist() == [index for index in range(1500) for _ in range(1 + index % 3)]
    assert psutil.Process().num_fds() <= before


def test_a_folder_of_npy_files_is_one_archive(either_way):
    os.mkdir("d")
    for key, values in table().items():
        np.save(f"d/{key}.npy", np.asfortranarray(values))
    np.testing.assert_array_equal(everything(prepared("d")), table()["X"])


@pytest.mark.parametrize("form", ["objects", "numbered", "positional", "shards"])
def test_examples_of_different_sizes(either_way, form):
    examples = [np.random.default_rng(row).normal(size=(2 + row % 5, 3)) for row in range(12)]
    y = np.arange(12) % 2
    if form == "objects":
        save("d/a.npz", X=objects(examples), y=y)
    elif form == "numbered":
        save("d/a.npz", y=y, **{f"X_{row}": examples[row] for row in reversed(range(12))})
    elif form == "positional":
        os.mkdir("d")
        np.savez_compressed("d/a.npz", *map(np.asfortranarray, examples), labels=y)
    else:
        for row, example in enumerate(examples):
            save(f"d/{row}.npz", X=example[None], y=y[row : row + 1])
    (column,) = prepared("d").train.inputs.values()
    assert column.shape == (None, 3)
    for row, example in enumerate(examples):
        np.testing.assert_array_equal(column.take(np.array([row]))[0], example)
    np.testing.assert_array_equal(column.take(np.array([0, 1]), fill=-1)[0], np.vstack([examples[0], [-1, -1, -1]]))


def test_the_vowel_sequences_equal_np_load():
    path = real_archive("japanese_vowels_train.npz")
    column = prepared(path).train.inputs["X"]
    for row, example in enumerate(np.load(path, allow_pickle=True)["X"]):
        np.testing.assert_array_equal(column.take(np.array([row]))[0], example)


def test_the_statistics_do_not_depend_on_how_the_data_was_saved(from_disk):
    x = np.random.default_rng(0).normal(1e4, 1, (50_000, 7)).astype(np.float32)
    save("one.npz", X=x)
    for index, part in enumerate(np.array_split(x, [7, 20_001])):
        save(f"many/{index}.npz", X=part.astype(">f8"))
    one, many = (prepared(path, label_keys=[]).statistics["train"].inputs["X"] for path in ("one.npz", "many"))
    assert one == many
    np.testing.assert_allclose(one.variance, x.var(axis=0, dtype=np.float64), rtol=1e-4)


def test_scratch_space_has_no_name_so_that_a_kill_leaves_nothing(from_disk):
    np.savez_compressed("train.npz", **table())
    data = prepared(scratch_dir="scratch")
    links = [path for path in Path("/proc/self/fd").iterdir() if str(Path("scratch").resolve()) in str(path.resolve())]
    assert [link.stat().st_size for link in links] == [sum(array.nbytes for array in table().values())]
    np.testing.assert_array_equal(everything(data), table()["X"])
    assert os.listdir("scratch") == []


def test_too_little_scratch_space_is_refused_with_the_bytes_needed(from_disk, monkeypatch):
    np.savez_compressed("train.npz", **table())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 100))
    with pytest.raises(InputError, match="need 1,120 bytes"):
        prepared(shuffle="rows")


def test_scratch_space_is_never_in_a_channel(from_disk):
    save("d/a.npz", X=np.asfortranarray(table()["X"]), y=table()["y"])
    with pytest.raises(InputError, match="inside the channel"):
        prepared("d", scratch_dir="d/tmp")


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        (os.unlink, "any more"),
        (lambda path: os.truncate(path, 200), "changed"),
        (lambda path: os.utime(path, (1, 1)), "changed"),
    ],
)
def test_a_file_that_changes_or_vanishes_is_an_error(from_disk, mishap, message):
    data = prepared(save("train.npz", **table()))
    mishap("train.npz")
    with pytest.raises(JobError, match=message):
        everything(data)
