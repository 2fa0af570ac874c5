"""No score counts an example that the model could know: by its id, as a copy, or from an earlier run."""

import json
from functools import partialmethod

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from support import command, fit, prepared, save, started, table
from tapetrain import InputError, evaluate
from tapetrain.data.holdout.trained import Trained
from tapetrain.data.per_row import mixed


def noise(count, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(count, 3)).round(4), columns=list("abc"))
    return frame.assign(label=random.integers(0, 2, count))


def visits(name, values=lambda ids: np.strings.add("P", ids.astype(str))):
    ids = np.random.default_rng(1).permutation(np.repeat(np.arange(60), 8))
    return noise(len(ids)).assign(**{name: values(ids)}, label=ids * 7 % 11 % 2)


def saved(frame, name="train.csv"):
    frame.to_csv(name, index=False)
    return name


def sides(frame, **settings):
    data = prepared(saved(frame), **{"model": "auto"} | settings)
    return data, *(frame.iloc[part.rows(np.arange(len(part)))] for part in (data.train, data.splits["validation"]))


@pytest.mark.parametrize("name", ["patient_id", "Subject", "customerNo", "session_key", "DeviceID"])
@pytest.mark.parametrize("as_numbers", [False, True])
def test_repeating_ids_are_held_out_whole_and_are_no_input(name, as_numbers, capsys):
    data, train, held = sides(visits(name, lambda ids: ids + 1000) if as_numbers else visits(name))
    assert len(held) > 30 and not set(train[name]) & set(held[name])
    assert data.train.input_keys == ["a", "b", "c"]
    assert f"{name!r} holds repeating ids" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("patient_id", {"group_key": "[]"}),
        ("patient_id", {"input_keys": "a,patient_id"}),
        ("patient_id", {"column_types": "patient_id=category"}),
        ("category_id", {}),
        ("city", {}),
    ],
)
def test_ids_that_come_back_in_use_stay_an_input(name, settings):
    data, train, held = sides(visits(name), **settings)
    assert name in data.train.input_keys and set(train[name]) & set(held[name])


def test_of_several_ids_the_one_that_tells_the_label_is_held_out_even_if_it_is_ignored_or_has_gaps():
    frame = visits("order_id").assign(doctor_id=np.arange(480) % 25)
    frame.loc[:5, "order_id"] = None
    _, train, held = sides(frame[["doctor_id", "a", "order_id", "label"]], ignore_keys="order_id", group_key="auto")
    assert not set(train.order_id.dropna()) & set(held.order_id.dropna())


@pytest.mark.parametrize("stamp", ["loaded_at", "record"])
def test_rows_that_differ_only_in_a_stamp_are_copies(stamp):
    frame, random = pd.concat([noise(200)] * 3, ignore_index=True), np.random.default_rng(0)
    numbers = random.permutation(10**6)[:600]
    frame[stamp] = numbers if stamp == "record" else pd.Timestamp("2024-01-01") + pd.to_timedelta(numbers, "min")
    data, train, held = sides(frame)
    assert stamp in data.train.input_keys
    assert len(held) > 40 and not set(train.a) & set(held.a)


def test_one_shop_on_another_day_is_no_copy():
    random = np.random.default_rng(0)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.permutation(900), "D")
    frame = pd.concat([noise(300)] * 3, ignore_index=True).assign(day=days, label=(random.random(900) < 0.1) * 1)
    assert len(prepared(saved(frame[:700]), saved(frame[700:], "val.csv")).splits["validation"]) == 200


@pytest.mark.parametrize("direction", [1, -1])
def test_a_table_that_is_sorted_by_its_date_is_held_out_from_its_end(direction):
    frame = noise(600).assign(day=pd.date_range("2024-01-01", periods=200).repeat(3))[::direction]
    data, train, held = sides(frame)
    assert (len(held), "day" in data.train.input_keys) == (60, True) and train.day.max() < held.day.min()
    for other, settings in [(frame, {"time_key": "[]"}), (frame.assign(label=np.arange(600) // 300), {})]:
        _, train, held = sides(other, **settings)
        assert train.day.max() > held.day.min() and held.label.nunique() == 2


@pytest.mark.parametrize(("name", "unit", "is_a_time"), [("timestamp", 1, True), ("ts", 1000, True), ("sum", 1, False)])
def test_a_table_that_is_sorted_by_seconds_since_1970_is_held_out_from_its_end(name, unit, is_a_time):
    seconds = 1_700_000_000 + np.sort(np.random.default_rng(0).choice(10**7, 600, replace=False))
    _, _, held = sides(noise(600).assign(**{name: seconds * unit}))
    assert (sorted(held.index) == list(range(540, 600))) == is_a_time


def test_copies_in_given_data_are_left_out_of_every_score_and_counted(capsys):
    train, new = noise(300), noise(70, seed=1)
    given = saved(pd.concat([train[:50], new]).sample(frac=1, random_state=0), "given.csv")
    job = {"validation": given, "test": saved(pd.concat([new, train[:200]]), "test.csv")}
    result = fit("mlp", saved(train), **job)
    assert result["left_out"] == {"validation": 50, "test": 200}
    assert "50 of the 120 examples in given.csv are copies" in capsys.readouterr().err
    assert command("predict", "out", saved(new, "new.csv"), "--output", "answers.csv") == 0
    expected = log_loss(new.label, pd.read_csv("answers.csv").label)
    capsys.readouterr()
    assert command("evaluate", "out", given, "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    assert [result["final"]["val_loss"], result["final"]["test_loss"], scores["loss"]] == pytest.approx(
        [expected] * 3, rel=1e-4
    )
    assert (scores["left_out"], scores["baselines"]["label"]["examples"]) == (50, 70)
    resumed = fit("mlp", "train.csv", epochs=2, **job)
    assert resumed["resumed_from_step"] and resumed["left_out"] == result["left_out"]


def test_evaluate_refuses_the_training_data_unless_overlap_is_allowed(capsys):
    data = {"wide": table(100, 3)["X"], "deep": table(100, 4, seed=1)["X"], "y": np.arange(100) % 2}
    fit("mlp", data, input_keys="wide,deep")
    assert command("evaluate", "out", "train.npz") == 2
    assert "100 of the 100 examples" in capsys.readouterr().err
    assert command("evaluate", "out", "train.npz", "--allow-overlap") == 0
    assert "Scored 100 examples of train.npz (may include training examples)" in capsys.readouterr().out


def test_rows_of_a_named_group_are_left_out_and_those_of_an_unnamed_one_are_told(capsys):
    frame = visits("patient_id")
    is_new = frame.patient_id.isin(frame.patient_id.unique()[:5])
    train, given = saved(frame[~is_new][:400]), saved(pd.concat([frame[~is_new][400:], frame[is_new]]), "val.csv")
    assert len(prepared(train, given, group_key="patient_id").splits["validation"]) == is_new.sum() == 40
    assert len(prepared(train, given).splits["validation"]) == 80
    assert "50% of the examples in val.csv share their 'patient_id'" in capsys.readouterr().err
    with pytest.raises(InputError, match="share their 'patient_id' with training examples, which leaves too few"):
        prepared(train, saved(frame[~is_new][400:], "old.csv"), group_key="patient_id")


@pytest.mark.parametrize("flags", [4, 10, 13])
def test_new_rows_that_equal_training_rows_by_chance_are_scored(flags):
    def rows(count, seed):
        x = np.random.default_rng(seed).integers(0, 2, (count, flags)).astype(np.float32)
        return {"X": x, "y": (x[:, 0] == x[:, 1]) * 1}

    assert len(prepared(save("a.npz", **rows(600, 0)), save("b.npz", **rows(300, 1))).splits["validation"]) == 300


def test_the_record_tells_new_examples_from_trained_ones_after_ten_million():
    count, step = 10**7, 10**6
    first = Trained().extended((mixed(np.arange(at, at + step)) for at in range(0, count, step)), count)
    record = Trained.model_validate_json(first.extended([mixed(np.arange(-9, 9))], 18).model_dump_json())
    assert record.may_have(mixed(np.arange(-9, count, 97))).all()
    assert record.may_have(mixed(np.arange(count, count + step))).mean() < 1e-4


def test_many_short_series_are_held_out_whole():
    random, months = np.random.default_rng(0), pd.date_range("2021-01-01", periods=36, freq="MS")
    frame = pd.concat(pd.DataFrame({"item": n, "month": months, "y": random.normal(size=36)}) for n in range(50))
    data = prepared(saved(frame), model="auto", group_key="item", window=12)
    assert {name: len(part) for name, part in data.splits.items()} == {"train": 45 * 24, "validation": 5 * 24}


def test_fine_tuning_keeps_the_recipe_and_exports_the_starting_weights_if_no_epoch_beats_them():
    frame = noise(900).rename(columns={"label": "late"}).assign(late=lambda it: (it.a + it.late > 0.5) * 1)
    fit(None, saved(frame[:600]), label_keys="late", model_units=8, epochs=5, output="old")
    run = started("old", saved(frame, "grown.csv"), epochs=None)
    assert (run.settings.optimizer, len(run.data.splits["validation"])) == ("adamw", 90) and run.settings.patience
    mislabelled = saved(frame[:700].assign(late=1 - frame.late), "wrong.csv")
    result = fit("old", mislabelled, validation=saved(frame[700:], "right.csv"), epochs=3, lr=0.05, output="new")
    assert result["final"]["epoch"] == 0
    assert any("the one that it started as" in verdict["headline"] for verdict in result["verdicts"])
    for name in ("old", "new"):
        assert command("predict", name, "grown.csv", "--output", f"{name}.csv") == 0
    pd.testing.assert_frame_equal(pd.read_csv("old.csv"), pd.read_csv("new.csv"))


@pytest.mark.parametrize(("stride", "offset"), [(1, 0), (5, 0), (5, 2)])
def test_no_label_of_a_scored_window_was_trained_on_wherever_its_file_begins(stride, offset):
    steps = np.arange(400.0)[:, None]
    job = {"label_keys": "X", "window": 6, "horizon": 3, "stride": stride}
    data = prepared(save("a.npz", X=steps[:199]), save("b.npz", X=steps[100 + offset :]), **job)
    trained, scored = (it.labels["X"].take(it.rows(np.arange(len(it)))) for it in data.splits.values())
    assert trained.max() < scored.min() <= trained.max() + stride


def test_given_rows_with_another_date_are_copies_only_if_their_labels_are_the_same():
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(np.random.default_rng(0).permutation(300), "D")
    train = noise(300).assign(day=days)
    reloaded = pd.concat([train[:100], noise(50, seed=1).assign(day=days[:50])]).assign(day=pd.Timestamp("2025-01-01"))
    later = reloaded.assign(label=noise(150, seed=2).label.to_numpy())
    sizes = [len(prepared(saved(train), saved(it, "val.csv")).splits["validation"]) for it in (reloaded, later)]
    assert sizes == [50, 150]


@pytest.mark.parametrize("zeros", [0, 0.8])
def test_a_measurement_that_repeats_by_itself_makes_no_copies(zeros):
    def rows(count, seed):
        random = np.random.default_rng(seed)
        owed = random.normal(70, 9, count).round(2 if zeros else 1) * (random.random(count) >= zeros)
        return pd.DataFrame({"owed": owed, "plan": random.choice(list("xy"), count), "label": (owed > 75) * 1})

    assert len(prepared(saved(rows(3000, 0)), saved(rows(500, 1), "val.csv")).splits["validation"]) == 500


def test_an_empty_list_turns_a_key_off():
    assert "patient_id" in sides(visits("patient_id"), group_key=[], time_key=[], weight_key=[])[0].train.input_keys


@pytest.mark.parametrize(
    ("cells", "respelt"),
    [
        (["Ulm", "Bonn"], ["ULM", " bonn"]),
        (["007", "012"], ["7", "12.0"]),
        ([f'Он сказал "καλά" {n} ok' for n in range(150)], [f"ОН  СКАЗАЛ «ΚΑΛΑ» {n} ＯＫ" for n in range(150)]),  # noqa: RUF001
    ],
)
def test_rows_that_a_model_reads_alike_are_copies(cells, respelt):
    frame, copies = (noise(150).assign(word=np.resize(it, 150)) for it in (cells, respelt))
    given = pd.concat([copies[:50], noise(70, seed=1).assign(word=cells[0])])
    assert prepared(saved(frame), saved(given, "given.csv")).left_out("validation") == 50
    if cells[0] != "007":  # Within the training data, 007 and 7 are two categories.
        _, train, held = sides(pd.concat([frame, copies]))
        assert len(held) >= 20 and not set(train.index) & set(held.index)


def test_a_record_of_cells_as_they_were_written_still_knows_its_rows_after_fine_tuning(monkeypatch):
    old, new = (noise(100, seed).assign(city=["Ulm", "Bonn"] * 50) for seed in (0, 1))
    with monkeypatch.context() as patch:
        patch.setattr("tapetrain.data.holdout.survey._folded", lambda column, cells: cells)
        patch.setattr(Trained, "model_dump_json", partialmethod(Trained.model_dump_json, exclude={"is_folded"}))
        fit("mlp", saved(old), model_units=2)
    fit("out", saved(new), output="tuned")
    given = saved(pd.concat([old[:30], new[:15], noise(40, seed=2).assign(city="Ulm")]), "given.csv")
    assert [evaluate(run, given)["left_out"] for run in ("out", "tuned")] == [30, 45]


def test_evaluate_leaves_out_the_groups_that_were_named_in_training(capsys):
    frame = noise(100).assign(ward=[f"{row // 4:05}" for row in range(100)])
    fit("mlp", saved(frame), group_key="ward", model_units=2)
    given = noise(60, seed=1).assign(ward=range(60), city="Ulm")
    scores = evaluate("out", saved(given, "given.csv"))
    assert (scores["left_out"], scores["loss"]) == (25, pytest.approx(evaluate("out", given[25:])["loss"]))
    assert "left_out" not in evaluate("out", given.drop(columns="ward"))
    assert "has no 'ward'" in capsys.readouterr().err


def test_evaluate_leaves_out_the_named_groups_of_arrays():
    fit("mlp", save("train.npz", **table(), ward=np.arange(40) // 4), group_key="ward", model_units=2)
    assert evaluate("out", save("given.npz", **table(seed=1), ward=np.arange(40.0)))["left_out"] == 10
