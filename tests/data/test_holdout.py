"""The holdout, against what each example is known to be made of."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from support import command, fit, objects, prepared, save, started, table
from tapetrain import InputError
from tapetrain.base.channels import Channels, as_channel
from tapetrain.checkpoints import trained_file
from tapetrain.checkpoints.migrations import version_2
from tapetrain.data.needs import DataNeeds
from tapetrain.data.prepared import open_data
from tapetrain.settings import parse_settings
from threaded_hosts import on_hosts


def rows_of(examples):
    return examples.rows(np.arange(len(examples)))


def values_of(examples, name="X"):
    column = examples.inputs.get(name) or examples.labels[name]
    return column.take(rows_of(examples))


def sides(data, name="X"):
    return values_of(data.train, name), values_of(data.splits["validation"], name)


def made_of(shape, random, count):
    """Arrays, their settings, and for each example that the job will find: what it is made of."""
    numbers, settings = np.arange(count), {}
    if shape == "copies":
        numbers = random.integers(0, count // 2, count)
    arrays = {"X": random.normal(size=(count, 4))[numbers], "y": random.integers(0, 3, count)[numbers]}
    parts = [{number} for number in numbers]
    if shape in ("groups", "times"):
        ties = random.integers(0, 25, count)
        key = "group_key" if shape == "groups" else "time_key"
        arrays["tie"], settings[key], parts = (
            ties.astype(str) if shape == "groups" else ties,
            "tie",
            [{t} for t in ties],
        )
    if shape == "ready-cut":
        stride, window = int(random.integers(1, 5)), int(random.integers(6, 12))
        starts = random.permutation(numbers * stride + 50 * (numbers * 3 // count))
        windows = sliding_window_view(random.normal(size=(starts.max() + window, 2)), window, axis=0)[starts]
        arrays["X"] = windows.swapaxes(1, 2) if random.random() < 0.5 else windows
        parts = [set(range(start, start + window)) for start in starts]
    return arrays, settings, parts


def write(arrays, cuts, way):
    """Save shards into all/, and share them out between two hosts."""
    for number, rows in enumerate(np.split(np.arange(len(arrays["X"])), cuts)):
        for folder in ("all", f"host{number % 2}"):
            Path(folder).mkdir(exist_ok=True)
            shard = {key: np.asarray(values[rows], order="CF"[way == "fortran"]) for key, values in arrays.items()}
            (np.savez_compressed if way == "deflated" else np.savez)(f"{folder}/{number}.npz", **shard)


def on_one_host_and_two(sharded, **job):
    data = prepared("all", **job)
    for other in on_hosts(["host0", "host1"] if sharded else ["all"] * 2, sharded=sharded, **job):
        assert other.findings.holdout.model_dump() == data.findings.holdout.model_dump()
    return data


@settings(max_examples=30, phases=[Phase.generate])
@given(
    st.sampled_from(["plain", "copies", "groups", "times", "ready-cut"]),
    st.sampled_from(["stored", "deflated", "fortran"]),
    st.booleans(),
    st.integers(0, 10**6),
)
def test_nothing_is_on_both_sides_and_nothing_is_lost_but_the_gap(tmp_path_factory, shape, way, sharded, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("case"))
        patch.setattr("tapetrain.data.per_row.CHUNK_ROWS", 64)
        patch.setattr("tapetrain.formats.staging.MEMORY_BYTES", seed % 2 * 10**6)
        random = np.random.default_rng(seed)
        arrays, job, parts = made_of(shape, random, int(random.integers(200, 400)))
        write(arrays, np.sort(random.choice(np.arange(1, 200), 2, replace=False)), way)
        data = on_one_host_and_two(sharded, validation_split=0.2, seed=seed, **job)
    kept, held = rows_of(data.train), rows_of(data.splits["validation"])
    assert len(held) == pytest.approx(0.2 * len(parts), rel=0.4)
    held_parts = set().union(*(parts[row] for row in held))
    assert not held_parts & set().union(*(parts[row] for row in kept))
    for row in set(range(len(parts))) - {*kept, *held}:
        assert parts[row] & held_parts
    if shape == "times":
        assert arrays["tie"][kept].max() < arrays["tie"][held].min()


@settings(max_examples=15, phases=[Phase.generate])
@given(st.booleans(), st.booleans(), st.integers(0, 10**6))
def test_a_long_file_is_many_series_in_any_order_of_its_rows(tmp_path_factory, shuffled, by_time, seed):
    random = np.random.default_rng(seed)
    lengths, stride = random.integers(60, 90, 4), int(random.integers(1, 3))
    store, day = np.repeat(np.arange(4), lengths), np.concatenate([np.arange(90 - n, 90) for n in lengths])
    order = (
        random.permutation(len(day)) if shuffled and by_time else np.argsort(day if shuffled else store, stable=True)
    )
    arrays = {
        "X": (1000.0 * store + day)[order],
        "store": store[order],
        "day": np.datetime64("2024-01-01") + day[order],
    }
    job = {"window": 5, "horizon": 2, "stride": stride, "label_keys": "X", "input_keys": "X", "group_key": "store"}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("case"))
        patch.setattr("tapetrain.formats.staging.MEMORY_BYTES", seed % 2 * 10**6)
        write(arrays, [100, 170], "stored")
        data = on_one_host_and_two(False, validation_split=0.2, time_key="day" if by_time else None, **job)
        kept, held = (
            np.hstack([values_of(part), part.labels["X"].take(rows_of(part))]) for part in data.splits.values()
        )
    assert (np.diff(kept) == 1).all() and (np.diff(held) == 1).all()
    for series in range(4):
        ours, theirs = (steps[steps // 1000 == series] for steps in (kept, held))
        assert ours.max() < theirs.min() <= ours.max() + stride and theirs.max() % 1000 >= 90 - stride
    assert not by_time or (kept % 1000).max() < (held % 1000).min() + stride


def test_series_that_are_too_short_go_whole_to_one_side_and_the_plan_counts_them():
    store = np.repeat(np.arange(21), [200] + [9] * 20)
    arrays = {"X": 1000.0 * store + np.arange(len(store)) % 200, "store": store}
    data = prepared(arrays, window=6, label_keys="X", group_key="store", validation_split=0.2)
    kept, held = (set(values[:, 0] // 1000) for values in sides(data))
    assert kept & held == {0} and len(kept | held) == 21 and len(held) == 5
    assert "20 series too short for both splits went whole to one" in data.findings.holdout.notes


def test_series_with_one_label_each_are_held_out_whole():
    patient = np.repeat(np.arange(20), 50)
    arrays = {"X": patient + np.random.default_rng(0).random(1000) / 2, "y": patient % 2, "patient": patient}
    data = prepared(arrays, window=5, group_key="patient", validation_split=0.2)
    kept, held = (set(values[:, 0].astype(int)) for values in sides(data))
    assert not kept & held and sorted(patient % 2 for patient in held) == [0, 0, 1, 1]


def test_a_series_that_runs_through_its_classes_has_each_on_both_sides():
    arrays = {"X": np.arange(1200.0), "y": np.arange(1200) // 300}
    data = prepared(arrays, window=8, validation_split=0.2)
    assert all(set(labels) == {0, 1, 2, 3} for labels in sides(data, "y"))
    assert not len(np.intersect1d(*sides(data)))


@pytest.mark.parametrize("form", ["numbers", "text", "one-hot", "multi-hot"])
def test_a_class_of_10_in_1000_is_on_both_sides_in_its_share(form):
    y = np.repeat([0, 1, 2], [900, 90, 10])
    hot = np.eye(3)[y]
    labels = {"numbers": y, "text": y.astype(str), "one-hot": hot, "multi-hot": hot[:, 1:]}[form]
    for seed in range(3):
        data = prepared({"X": table(1000)["X"], "y": labels}, validation_split=0.1, seed=seed)
        assert np.bincount(y[rows_of(data.splits["validation"])]).tolist() == [90, 9, 1]


def test_inputs_that_repeat_by_chance_are_no_copies():
    x = np.random.default_rng(0).integers(0, 2, (2000, 3))
    data = prepared({"X": x, "y": x.sum(axis=1) % 2}, validation_split=0.2)
    assert [len(np.unique(values, axis=0)) for values in sides(data)] == [8, 8]


@pytest.mark.parametrize("kind", ["table", "bits", "tokens", "sparse", "smooth", "ragged"])
def test_independent_examples_are_not_taken_for_windows(kind):
    random = np.random.default_rng(1)
    x = {
        "table": random.normal(size=(600, 6)).round(1),
        "bits": random.integers(0, 2, (600, 24)),
        "tokens": np.minimum(random.zipf(1.5, (600, 30)), 50) * (np.arange(30) < random.integers(5, 30, (600, 1))),
        "sparse": random.random((600, 12, 12)) < 0.05,
        "smooth": random.normal(size=(600, 40, 1)).cumsum(axis=1).round(),
        "ragged": objects([random.normal(size=(length, 2)) for length in random.integers(2, 9, 600)]),
    }[kind]
    data = prepared({"X": x, "y": np.arange(600) % 2}, validation_split=0.25)
    assert len(data.train) + len(data.splits["validation"]) == 600
    assert "overlap" not in " ".join(data.findings.holdout.notes)


def test_a_copy_in_another_group_is_not_trained_on():
    x = np.tile(table(100)["X"], (2, 1))
    data = prepared({"X": x, "y": np.arange(200) % 2, "g": np.arange(200) // 7}, group_key="g", validation_split=0.2)
    kept, held = sides(data)
    assert len(held) > 25 and not len(np.intersect1d(kept[:, 0], held[:, 0]))


def tuned(arrays, record, **job):
    channels, job = Channels(as_channel(arrays)), parse_settings(job)
    return open_data(channels, job, DataNeeds()).load(trained=record)


@pytest.mark.parametrize("first_split", [0, 0.1, 0.3])
@pytest.mark.parametrize("job", [{}, {"group_key": "tie"}, {"time_key": "tie"}, {"window": 4, "horizon": 2}])
def test_fine_tuning_holds_out_nothing_that_an_earlier_run_trained_on(first_split, job):
    arrays = table(700, classes=None) | {"tie": np.arange(700) // 5}
    days = [
        {key: values[rows] for key, values in arrays.items()} for rows in (slice(0, 500), slice(7, 560), slice(20, 620))
    ]
    record, seen = None, set()
    for day, split in zip(days, (first_split, 0.2, 0.2), strict=True):
        data = tuned(day, record, validation_split=split, seed=len(seen), **job)
        assert not split or not seen & set(values_of(data.splits["validation"])[..., 0].ravel())
        record, seen = data.findings.trained, seen | set(values_of(data.train)[..., 0].ravel())


def test_fine_tuning_on_nothing_new_cannot_validate():
    fit("mlp", table(), model_units=2, output="first")
    assert trained_file.read_from(Path("first/model/model.keras"))
    with pytest.raises(InputError, match="none may be held out that the model has been trained on"):
        started("first", table(), validation_split=0.2)


def test_auto_holds_out_a_tenth_only_for_the_recipe_and_only_if_it_can_be_spared(capsys):
    for count, flags, held in [
        (300, [], 30),
        (150, [], 0),
        (300, ["--model", "mlp"], 0),
        (300, ["--validation-split", 0], 0),
    ]:
        assert command("inspect", save("train.npz", **table(count)), *flags) == 0
        assert (f"{held} examples, held out" if held else f"{count} examples; inputs") in capsys.readouterr().out


@pytest.mark.parametrize(("count", "held_out"), [(499, 0), (500, 50)])
def test_auto_spares_long_series_only_from_500_on(count, held_out):
    x = np.random.default_rng(0).normal(size=(count, 50, 2))
    splits = started(None, {"X": x, "y": np.arange(count) % 2}).data.splits
    assert len(splits.get("validation", ())) == held_out


def test_a_run_that_did_not_store_its_holdout_gets_the_rows_that_its_release_chose():
    holdout = version_2._holdout(prepared(table(100)).train, 0.04, 0)
    assert holdout.held_rows.rows(np.arange(4)).tolist() == [2, 38, 50, 91]


@pytest.mark.parametrize("split", ["validation", "test"])
@pytest.mark.parametrize("how", ["path", "shuffled", "part", "float64", "overlapping"])
def test_scoring_on_the_training_data_is_refused(split, how):
    arrays, order = table(120), np.random.default_rng(0).permutation(120)
    if how == "overlapping":
        arrays["X"] = sliding_window_view(table(127)["X"], 8, axis=0).swapaxes(1, 2)
    rows = {"shuffled": order, "part": order[:30], "overlapping": order[90:]}.get(how, slice(None))
    train = save(
        "a.npz", **{key: values[order[:90] if how == "overlapping" else ...] for key, values in arrays.items()}
    )
    other = save("b.npz", X=arrays["X"][rows].astype(np.float64), y=arrays["y"][rows])
    cause = f"The {split} data in .* training" if how in ("path", "overlapping") else "b.npz are copies of training"
    with pytest.raises(InputError, match=f"{cause} .* allow_overlap=true"):
        prepared(train, **{split: train if how == "path" else other})


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("x", [np.ones((24, 2)), table(24)["X"]])
def test_only_allow_overlap_lets_the_training_data_validate(x, write):
    write(path := "train.npz", X=x, y=np.arange(24) % 2)
    with pytest.raises(InputError, match=r"is the training data.*allow_overlap=true"):
        prepared(path, path)
    assert len(prepared(path, path, allow_overlap=True).splits["validation"]) == 24


def test_a_label_among_the_inputs_is_refused_by_its_key_and_by_its_values():
    x = table(60)["X"]
    for arrays, job, cause in [
        ({"X": x}, {"input_keys": "X", "label_keys": "X[:, 2]"}, "holds the labels"),
        ({"X": x, "y": x[:, 2].astype(np.float64)}, {}, r"equal the input X\[:, 2\]"),
        ({"X": x.reshape(60, 5, 1), "y": x[:, 4]}, {}, r"equal the input X\[:, 4, 0\]"),
    ]:
        with pytest.raises(InputError, match=f"{cause}.*input_keys"):
            prepared(arrays, **job)
    assert len(prepared({"X": x}, label_keys="X").train) == 60


@pytest.mark.parametrize(("plain", "doubtful"), [("cam02", "dev01"), ("xray", "blood_test"), ("run_1", "test_2")])
def test_a_weak_guess_from_a_name_is_refused_until_a_setting_settles_it(plain, doubtful):
    save(f"data/{plain}.npz", **table()), save(f"data/{doubtful}.npz", **table(seed=1))
    with pytest.raises(InputError, match=f"{doubtful}.npz may be .* set validation_split"):
        prepared("data")
    assert {split: len(part) for split, part in prepared("data", validation_split=0).splits.items()} == {"train": 80}


def test_examples_are_not_left_out_because_another_file_is_named_for_training():
    save("data/train_station.npz", **table()), save("data/means.npz", mean=np.zeros(5))
    assert len(prepared("data").train) == 40
    save("data/airport.npz", **table(seed=1))
    with pytest.raises(InputError, match=r"airport\.npz holds examples, but would be left out"):
        prepared("data")


def test_a_huge_set_of_copies_with_a_rare_label_among_them_does_not_empty_that_class():
    x, y = np.random.default_rng(0).normal(size=(3000, 4)), np.arange(3000) % 50 == 0
    x[:1000] = 0
    data = prepared({"X": x, "y": y * 1}, validation_split=0.1)
    held = data.splits["validation"]
    assert y[held.rows(np.arange(len(held)))].sum() == 4  # A tenth of the 40 that are no copies.
