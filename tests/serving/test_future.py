"""Forecasts with inputs that are known in advance, through `predict`, `evaluate`, the server and TensorFlow alone."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import command, fit, metrics_of, prepared, save, serve, started
from tapetrain import InputError
from tapetrain.base.runtime import keras
from tapetrain.baselines import known
from tapetrain.builtin import known_ahead
from tapetrain.serving.manifest import Manifest, find_version
from tapetrain.serving.served import Served
from tapetrain.serving.server.messages import JSON, Invocation
from tapetrain.serving.server.responder import Responder

DAYS = pd.date_range(end="2024-04-02", periods=305, tz="Europe/Berlin")  # The clocks change on 31 March.
JOB = {"label_keys": "sales", "group_key": "shop", "window": 10, "horizon": 5, "future_keys": "holiday,price"}


def shop(name, level):
    """A holiday takes 60% of a shop's level. The noise is 1."""
    random = np.random.default_rng(level)
    holiday, price = np.where(np.arange(305) % 23 == 2, "Feast", ""), random.uniform(4, 6, 305).round(2)
    sales = level * (1 - 0.6 * (holiday != "")) - 8 * (price - 5) + 10 * (DAYS.day_of_week > 4)
    columns = {"shop": name, "day": DAYS, "holiday": holiday, "price": price}
    return pd.DataFrame(columns | {"sales": sales + random.normal(size=305), "truth": sales})


SHOPS = pd.concat([shop("a", 60), shop("b", 100), shop("c", 200)], ignore_index=True)
IS_FUTURE = SHOPS.day > DAYS[-6]
PLAN = SHOPS.assign(sales=SHOPS.sales.mask(IS_FUTURE)).drop(columns="truth")
HOURLY = PLAN[:305].assign(day=pd.date_range("2024-01-01", periods=305, freq="h"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("future")
    PLAN.to_parquet(folder / "plan.parquet")
    fit(None, folder / "plan.parquet", output=folder, quantiles="0.1,0.9", **JOB)
    return folder


def predicted(run, table, *flags):
    table.to_csv("new.csv", index=False)
    code = command("predict", run, "new.csv", "--output", "forecast.parquet", *flags)
    return pd.read_parquet("forecast.parquet").sort_values(["shop", "day"], ignore_index=True) if code == 0 else code


def server(run):
    manifest = Manifest.read(version := find_version(Path(run)))
    responder = Responder(Served(version, manifest.inputs), manifest, {}, None)

    def ask(*instances):
        (reply,) = responder([Invocation(json.dumps({"instances": instances}).encode(), JSON, JSON, False)])
        body = json.loads(reply.body)
        return body["predictions"] if reply.status == 200 else body["error"]

    return ask


def rows_of(table):
    return json.loads(table.to_json(orient="records", date_format="iso"))


def test_the_future_rows_are_forecast_from_their_plan_and_their_calendar(run):
    found, expected = predicted(run, PLAN.sample(frac=1, random_state=0)), SHOPS[IS_FUTURE]
    assert found.day.tolist() == expected.day.tolist() and str(found.day.dt.tz) == "Europe/Berlin"
    assert (expected.holiday != "").any()
    np.testing.assert_allclose(found.sales, expected.truth, atol=4)
    assert (found["sales_quantiles_0.1"] < found["sales_quantiles_0.9"]).all()


def test_only_the_times_that_have_a_row_are_forecast(run, capsys):
    whole = predicted(run, PLAN)
    some = predicted(run, PLAN[~PLAN.day.isin(DAYS[[-5, -1]])])
    np.testing.assert_allclose(some.sales, whole.sales[whole.step.isin([2, 3, 4])], rtol=1e-5)
    earlier = predicted(run, PLAN.assign(sales=PLAN.sales.mask(PLAN.day > DAYS[-8])))
    assert earlier.day[:5].tolist() == DAYS[-7:-2].tolist()
    assert "Left out 6 rows" in capsys.readouterr().err


def test_times_with_no_zone_are_in_the_models(run):
    pd.testing.assert_frame_equal(predicted(run, PLAN.assign(day=PLAN.day.dt.date)), predicted(run, PLAN))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (PLAN[~IS_FUTURE], "reads 'holiday', 'price' over its horizon"),
        (PLAN.assign(price=PLAN.price.mask(PLAN.day == DAYS[-1])), "'price' is in future_keys"),
        (PLAN.rename(columns={"day": "date"}), "has no 'day'"),
        (PLAN.drop(columns="shop"), "has the time of another row"),
        (HOURLY, "steps of 1 day, 0:00:00, but new.csv has a series with steps of 1:00:00"),
    ],
    ids=["no future", "no price", "no time", "no group", "hourly"],
)
def test_what_predict_refuses(run, table, message, capsys):
    assert predicted(run, table) == 2
    assert message in capsys.readouterr().err


def test_the_model_and_its_linear_baseline_come_near_the_noise(run, capsys):
    fresh = SHOPS.assign(sales=SHOPS.truth + np.random.default_rng(1).normal(size=len(SHOPS)))
    fresh[SHOPS.day > DAYS[-45]].to_parquet("recent.parquet")
    assert command("evaluate", run, "recent.parquet", "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["rmse"] < 2 and scores["baselines"]["sales"]["scores"]["linear"]["rmse"] < 2
    assert metrics_of(run)["final"]["val_rmse"] < 2


def test_the_server_and_the_saved_model_answer_as_predict_does(run):
    expected, ask = predicted(run, PLAN)[:5], server(run)
    history = PLAN[PLAN.shop == "a"]
    by_column = pd.DataFrame(rows_of(history[-15:])).to_dict("list")
    by_column["sales"] = by_column["sales"][:10]
    for answer in ask(rows_of(history[-40:][::-1]), rows_of(history[-15:]), by_column):
        assert answer["day"] == [day.isoformat() for day in expected.day]
        np.testing.assert_allclose(answer["sales"], expected.sales, rtol=1e-5)
    last = history[-15:]
    inputs = {
        "sales": np.float32([last.sales[:10]]),
        "price": np.float32([last.price]),
        "holiday": [list(last.holiday)],
    }
    answer = serve(run, day=np.array([[day.timestamp() for day in last.day]]), **inputs)
    np.testing.assert_allclose(answer["sales"][0], expected.sales, rtol=1e-5)


def test_what_the_server_refuses(run):
    ask, history = server(run), PLAN[PLAN.shop == "a"]
    assert "lacks the column 'day'" in ask(rows_of(history.drop(columns="day")))
    assert "needs a row for each of the 5 steps" in ask(rows_of(history[:-1]))
    assert "has 9 steps up to its last label" in ask(rows_of(history[-14:]))
    assert "two rows for one time" in ask(rows_of(PLAN))
    assert "lacks too many times" in ask(rows_of(pd.concat([history[:-12], history[-8:]])))
    assert "a series with steps of 1:00:00" in ask(rows_of(history), rows_of(HOURLY))
    mixed = pd.concat([history[:-9], PLAN[PLAN.shop == "b"][-9:]])
    assert "Example 1 has several values of 'shop'" in ask(rows_of(history), rows_of(mixed))
    named_once = pd.DataFrame(rows_of(history)).to_dict("list") | {"shop": "north"}
    assert ask(named_once) == ask(rows_of(history.drop(columns="shop"))) == ask(rows_of(history))


def test_the_layers_give_the_baselines_features():
    hours = pd.date_range("2024-03-01", periods=1000, freq="h", tz="Europe/Berlin")
    random = np.random.default_rng(0)
    columns = {"kind": random.choice(["A", "a b", ""], 1000), "rate": random.choice([1.5, 7, np.nan], 1000)}
    pd.DataFrame({"hour": hours, "y": random.normal(size=1000), **columns}).to_parquet("hours.parquet")
    data = prepared("hours.parquet", label_keys="y", window=6, horizon=2, future_keys="kind,rate")
    readings, rows = known.readings_of(data), np.arange(len(data.train))
    given = {name: data.train.inputs[name].take(rows) for name in data.train.known_ahead}
    inputs = {name: keras.Input(data.inputs[name].shape, dtype=data.inputs[name].dtype, name=name) for name in given}
    model = keras.Model(inputs, known_ahead.encode(readings, inputs).all)
    found = known.features(readings, given)
    tensors = {name: keras.ops.convert_to_tensor(values, data.inputs[name].dtype) for name, values in given.items()}
    np.testing.assert_allclose(model(tensors), np.concatenate(found, axis=-1), atol=1e-5)
    np.testing.assert_allclose(found[2][:, 0, 0], np.sin(2 * np.pi * hours.hour[: len(rows)] / 24), atol=1e-5)


def test_your_own_model_gets_the_horizon_of_the_columns_that_are_named():
    def build(spec):
        assert {name: it.shape for name, it in spec.columns.items()} == {"price": (15,), "sales": (10,), "day": (15,)}
        inputs = {name: keras.Input(it.shape, dtype=it.dtype, name=name) for name, it in spec.columns.items()}
        day = keras.ops.cast(keras.ops.divide(inputs["day"][:, 10:], np.array([86_400.0 * 365])), "float32")
        values = inputs["price"][:, 10:] + inputs["sales"][:, -1:] + day
        return keras.Model(inputs, values + keras.layers.Dense(5, kernel_initializer="zeros")(values))

    plan = PLAN.drop(columns="holiday")
    plan[~IS_FUTURE].to_parquet("past.parquet")
    fit(build, "past.parquet", learning_rate=1e-12, **JOB | {"future_keys": "price,day"})
    last, ahead = plan.sales[plan.day == DAYS[-6]].repeat(5).to_numpy(), plan[IS_FUTURE]
    expected = last + ahead.price + np.array([day.timestamp() for day in ahead.day]) / (86_400 * 365)
    np.testing.assert_allclose(predicted("out", plan).sales, expected, rtol=1e-5)
    np.testing.assert_allclose(server("out")(rows_of(plan[plan.shop == "a"]))[0]["sales"], expected[:5], rtol=1e-5)


def test_an_archive_has_inputs_that_are_known_in_advance_too():
    random = np.random.default_rng(0)
    offer = random.integers(0, 2, 203)
    truth = 20.0 + 10 * offer
    x = np.where(np.arange(203) < 200, truth + 0.1 * random.normal(size=203), np.nan)
    fit(None, save("all.npz", X=x, offer=offer), window=6, horizon=3, label_keys="X", future_keys="offer")
    assert command("predict", "out", "all.npz", "--output", "ahead.npz", "--future") == 0
    np.testing.assert_allclose(np.load("ahead.npz")["X"], truth[200:], atol=0.3)
    (answer,) = server("out")({"X": x[-20:-3].tolist(), "offer": offer[-20:].tolist()})
    np.testing.assert_allclose(answer, truth[200:], atol=0.3)


@pytest.mark.parametrize(("model", "label"), [("lstm", "sales"), ("mlp", "sales"), (None, "busy")])
def test_every_built_in_model_reads_the_horizon(model, label):
    SHOPS.assign(busy=np.where(SHOPS.price < 5, "yes", "no")).drop(columns="truth").to_parquet("shops.parquet")
    run = started(model, "shops.parquet", **JOB | {"label_keys": label, "horizon": 1})
    inputs = run.trainer.runner.loader.format.sample(run.data.train, 1).inputs
    other = inputs | {"future_numbers": inputs["future_numbers"] + (np.arange(11) == 10)[:, None].astype(np.float32)}
    network = run.served.network
    assert not np.allclose(network.predict(inputs)[label], network.predict(other)[label])


@pytest.mark.parametrize("horizon", [0, 2])
def test_the_server_takes_the_window_that_predict_does_where_the_label_is_no_input(horizon):
    months = pd.date_range("2015-01-31", periods=62, freq="ME")
    table = pd.DataFrame({"month": months, "x": np.random.default_rng(0).normal(size=62), "y": np.arange(62) + 0.5})
    table[:60].to_csv("months.csv", index=False)
    fit("mlp", "months.csv", input_keys="x", window=4, horizon=horizon, model_units=2)
    table = table.assign(y=table.y[:60])[: 60 + horizon]
    table.to_csv("new.csv", index=False)
    assert command("predict", "out", "new.csv", "--output", "answers.csv") == 0
    expected = pd.read_csv("answers.csv")[-max(horizon, 1) :]
    (answer,) = server("out")(rows_of(table[-20:].sample(frac=1, random_state=0)))
    np.testing.assert_allclose(answer["y"] if horizon else answer, expected.y, rtol=1e-5)
    if horizon:
        assert answer["month"] == expected.month.tolist() == ["2020-01-31", "2020-02-29"]


def test_a_label_is_not_known_in_advance():
    PLAN.to_parquet("plan.parquet")
    with pytest.raises(InputError, match="future_keys holds the label 'sales'"):
        prepared("plan.parquet", **JOB | {"future_keys": "sales"})
