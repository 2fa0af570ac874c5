"""Windows that are cut while reading, against the same windows cut by a plain loop and saved."""

from pathlib import Path

import numpy as np
import pytest

import tapetrain
from epochs import assert_resumes_exactly, assert_same_epochs, loader_of, read_epoch
from support import command, fit, objects, prepared, save, serve, started
from tapetrain import InputError


def series(rows, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 3)).astype(np.float32)
    return {"X": x, "y": random.integers(0, 3, rows), "weights": random.random(rows)}


def cut(files, window, stride=1, horizon=0):
    examples = []
    for arrays in files:
        for start in range(0, len(arrays["X"]) - window - horizon + 1, stride):
            end = start + window
            label = arrays["y"][end - 1] if horizon == 0 else arrays["y"][end : end + horizon]
            weight = arrays["weights"][end - (horizon == 0)]
            examples.append((arrays["X"][start:end], label[0] if horizon == 1 else label, weight))
    return dict(zip(("X", "y", "weights"), map(np.array, zip(*examples, strict=True)), strict=True))


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("shuffle", ["rows", "blocks"])
@pytest.mark.parametrize(("window", "stride", "horizon"), [(4, 1, 0), (4, 3, 1), (2, 5, 3), (1, 1, 1)])
def test_the_examples_and_the_statistics_equal_those_of_ready_cut_windows(
    small_blocks, either_way, write, shuffle, window, stride, horizon
):
    files = [series(rows, seed=rows) for rows in (41, 1, 5, 23)]
    Path("series").mkdir()
    for index, arrays in enumerate(files):
        write(f"series/{index}.npz", **arrays | {"X": np.asarray(arrays["X"], order="CF"[index == 3])})
    ready = prepared(save("ready.npz", **cut(files, window, stride, horizon)), shuffle=shuffle)
    data = prepared("series", window=window, stride=stride, horizon=horizon, shuffle=shuffle)
    assert_same_epochs(data, ready)
    ours, theirs = (side.statistics["train"] for side in (data, ready))
    assert (ours.inputs, ours.labels) == (theirs.inputs, theirs.labels)


@pytest.mark.parametrize(("stride", "horizon"), [(1, 1), (3, 2), (9, 1)])
def test_validation_is_the_end_of_each_series_and_shares_no_row_with_training(stride, horizon):
    for index, rows in enumerate((np.arange(200.0), 1000 + np.arange(120.0))):
        save(f"series/{index}.npz", X=rows)
    data = prepared("series", window=5, stride=stride, horizon=horizon, label_keys="X", validation_split=0.25)
    train = loader_of(data)
    seen, held = (read_epoch(loader) for loader in (train, train.for_evaluation(data.splits["validation"])))
    seen_rows, held_rows = (np.union1d(epoch["X"], epoch["label X"]) for epoch in (seen, held))
    for low, rows in ((0, 200), (1000, 120)):
        ours, theirs = (values[(values >= low) & (values < low + rows)] for values in (seen_rows, held_rows))
        assert ours.max() < theirs.min() <= ours.max() + stride
        assert theirs.max() >= low + rows - stride
    assert len(held["X"]) == pytest.approx(0.25 * 310 / stride, abs=2)
    np.testing.assert_allclose(data.statistics["train"].inputs["X"].mean, seen["X"].mean(axis=0), rtol=1e-6)


@pytest.mark.usefixtures("equal_bits")
def test_a_killed_job_on_a_series_ends_as_an_unbroken_one_on_the_ready_cut_windows(from_disk, monkeypatch):
    arrays = series(70)
    ready = {"data": cut([arrays], 6, 2, 1), "window": None, "stride": None, "horizon": None}
    assert_resumes_exactly(save("series.npz", **arrays), monkeypatch, ready, window=6, stride=2, horizon=1)


def test_predict_and_evaluate_cut_a_series_as_the_job_did(capsys):
    x = np.cumsum(np.random.default_rng(0).normal(size=(60, 2)), axis=0)
    path = save("series.npz", X=x, day=np.arange(60) + 100)
    final = fit("mlp", {"X": -x}, test=path, window=5, horizon=3, label_keys="X[:, 1]", model_units=2)["final"]
    windows = np.array([x[start : start + 5] for start in range(56)], np.float32)
    (expected,) = serve(X=windows).values()
    assert command("predict", "out", path, "--output", "p.npz", "--id-key", "day") == 0
    np.testing.assert_allclose(np.load("p.npz")["X_1"], expected[:53], atol=1e-5)
    assert np.load("p.npz")["day"].tolist() == list(range(104, 157))
    assert command("predict", "out", path, "--output", "p.npz", "--label-keys", "[]") == 0  # Up to the last row.
    np.testing.assert_allclose(np.load("p.npz")["X_1"], expected, atol=1e-5)
    assert command("predict", "out", save("ready.npz", X=windows), "--output", "p.npz", "--label-keys", "[]") == 0
    np.testing.assert_allclose(np.load("p.npz")["X_1"], expected, atol=1e-5)
    assert command("predict", "out", save("latest.npz", X=x[-5:]), "--output", "p.npz") == 0
    np.testing.assert_allclose(np.load("p.npz")["X_1"], expected[-1:], atol=1e-5)
    capsys.readouterr()
    for file, reason in (("latest.npz", "past the end of the series"), ("ready.npz", "'X[:, 1]' is no label")):
        assert command("evaluate", "out", file) == 2
        assert reason in capsys.readouterr().err
    assert command("evaluate", "out", path, "--json") == 0
    assert f'"mae": {final["test_mae"]:.3f}'[:-1] in capsys.readouterr().out


def test_the_dataset_gives_windows():
    arrays = series(20)
    ((x, y, _),) = tapetrain.dataset(arrays, window=4, shuffle=False)
    np.testing.assert_array_equal(x, cut([arrays], 4)["X"])
    np.testing.assert_array_equal(y, cut([arrays], 4)["y"])


def test_a_bad_value_is_named_by_its_row_and_one_that_no_example_uses_is_harmless(either_way):
    arrays = series(30) | {"y": np.arange(30.0)}
    arrays["y"][:3] = np.nan  # As a rolling mean leaves them.
    assert len(prepared(save("train.npz", **arrays), window=4).train) == 27
    arrays["X"][17, 2] = np.inf
    with pytest.raises(InputError, match=r"Row 17 of 'X' in train\.npz holds an infinite value"):
        prepared(save("train.npz", **arrays), window=4)


def test_a_damaged_series_is_found_though_no_window_reaches_its_end(from_disk):
    path = save("train.npz", X=np.append(np.zeros(400, "u1"), np.frombuffer(b"the end", "u1")))
    path.write_bytes(path.read_bytes().replace(b"the end", b"The end"))
    with pytest.raises(InputError, match="checksum does not match"):
        prepared(window=2, stride=300, label_keys=[])


@pytest.mark.parametrize(
    ("arrays", "settings", "message"),
    [
        (series(5), {"window": 5, "horizon": 1}, "needs 6 rows, but train.npz has 5"),
        (series(12), {"window": 8, "validation_split": 0.2}, "leaves one split empty"),
        ({"X": objects([np.ones((2, 1)), np.ones((3, 1))]), "y": [0, 1]}, {"window": 2}, "a file of its own"),
        ({"X": np.ones((9, 2))}, {"window": 2}, r"To forecast a series, name it or a column of it, as in X\[:, 0\]"),
        ({"X": np.ones(9)}, {"window": 2}, "name the series itself, and set horizon"),
        ({"X": np.ones(9), "y": np.zeros(9, "M8[D]")}, {"window": 2}, r"Save dates as text, with \.astype\(str\)"),
        (series(5), {"window": 10**9}, "the limit is 1.0 GB"),
    ],
)
def test_mistakes(arrays, settings, message):
    with pytest.raises(InputError, match=message):
        prepared(save("train.npz", **arrays), **settings)


@pytest.mark.parametrize("label", ["X", "X[:, 1]", "copy"])
def test_a_label_among_the_inputs_is_the_next_rows_by_default_and_never_inside_its_own_window(label):
    x = series(40)["X"]
    path = save("train.npz", X=x, copy=x[:, 1].astype(np.float64))
    train = prepared(path, window=3, label_keys=label).train
    (column,) = train.labels.values()
    np.testing.assert_array_equal(column.take(np.arange(len(train))), x[3:] if label == "X" else x[3:, 1])
    with pytest.raises(InputError, match=r"could copy its answers\. Set horizon=1"):
        prepared(path, window=3, label_keys=label, horizon=0)


@pytest.mark.parametrize(
    ("model", "label", "horizon", "shape"),
    [("lstm", "X[:, 0]", 8, (8,)), ("lstm", "X", 8, (8, 8)), ("auto", "X", 1, (8,))],
)
def test_a_forecast_as_long_as_its_window_sees_the_windows_last_row(model, label, horizon, shape):
    x = np.random.default_rng(0).normal(size=(30, 8)).astype(np.float32)
    run = started(model, {"X": x}, window=8, horizon=horizon, label_keys=label)
    one, other = run.trainer.model(np.array([x[:8], [*x[:7], x[20]]])).numpy()
    assert one.shape == shape and (one != other).all()
    assert run.description.recipe.get("model_reads") in (("forecast", "sequence") if model == "auto" else (None,))


def test_weights_for_each_value_are_cut_like_their_labels():
    y = np.arange(18.0).reshape(9, 2)
    data = prepared({"X": np.arange(9.0), "y": y, "weights": y}, window=3, horizon=2)
    rows = np.arange(len(data.train))
    np.testing.assert_array_equal(data.train.take(data.train.weights, rows), [y[row + 3 : row + 5] for row in rows])


def test_series_side_by_side_get_a_warning(capsys):
    prepared({"X": np.ones((9, 20, 2))}, window=4, label_keys=[])
    assert "has the shape (20, 2), and window takes it for one time step" in capsys.readouterr().err
