"""Gaps in a series, and the dates that follow its end, against pandas."""

import numpy as np
import pandas as pd
import pytest

from support import command, fit, prepared, save, serve
from tapetrain import InputError
from tapetrain.data.calendar import Calendar

JOB = {"window": 8, "horizon": 2, "label_keys": "X"}


def windows(data):
    rows = np.arange(len(data.train))
    return data.train.inputs["X"].take(rows), data.train.labels["X"].take(rows)


def seconds(dates):
    return np.asarray(dates, "M8[s]").astype(np.float64)


def test_a_missing_label_drops_the_windows_that_it_touches_and_says_how_many(either_way, capsys):
    series = np.where(np.isin(np.arange(60), (20, 21, 40)), np.nan, np.arange(60))
    x, y = windows(prepared({"X": series}, **JOB))
    assert y[:, 0].tolist() == [row for row in range(8, 59) if row not in (19, 20, 21, 39, 40)]
    assert "Left out 5 of 51 windows" in capsys.readouterr().err and np.isnan(x).any()
    x, y = windows(prepared({"X": series}, model="net.py:build", **JOB))
    assert (np.hstack([x, y]) == x[:, :1] + np.arange(10)).all() and len(x) == 11 + 9 + 10


@pytest.mark.parametrize("model", ["auto", "net.py:build"])
def test_no_window_splices_the_stretches_around_missing_times(either_way, model):
    time = np.setdiff1d(np.arange(100), [30, *range(60, 70)])
    x, y = windows(prepared({"X": time * 1.0, "t": time * 5}, time_key="t", model=model, **JOB))
    expected = y[:, :1] + np.arange(-8, 2)
    assert (np.hstack([x, y]) == np.where(expected == 30, 29, expected)).all() and 30 not in y
    assert not np.isin(expected, range(60, 70)).any()
    assert len(x) == 51 + 21 - (2 if model == "auto" else 10)


def test_a_series_that_is_all_gaps_is_refused_with_the_way_out():
    time = np.flatnonzero(np.arange(200) % 10 < 6)
    with pytest.raises(InputError, match=r"every window .* time_key=\[\]"):
        prepared({"X": time * 1.0, "t": time}, time_key="t", **JOB)


@pytest.mark.parametrize(
    "spacing", ["15min", "D", "B", "W", "MS", "ME", "QS", "YE", "bh", "BME", "BMS", "SMS", "SME", "30D", "13W"]
)
def test_a_calendar_has_no_gap_at_a_weekend_or_a_short_month_and_goes_on_as_pandas_does(spacing):
    times = seconds(pd.date_range("2001-01-01", periods=212, freq=spacing))
    calendar = Calendar.of(times[:200], np.array([0]), of_dates=True)
    assert not calendar.missing_after(times).any()
    assert calendar.missing_after(np.delete(times, [50, 51]))[49] == 2
    np.testing.assert_array_equal(calendar.after(times[199:200], 12)[0], times[200:])


def test_events_at_any_times_are_consecutive_steps():
    times = np.random.default_rng(0).exponential(size=300).cumsum()
    assert not Calendar.of(times, np.array([0]), of_dates=False).missing_after(times).any()


def test_predict_gives_each_series_dated_future_whatever_the_stride():
    days, random = pd.bdate_range("2024-01-01", periods=83), np.random.default_rng(0)
    shops = [
        pd.DataFrame({"shop": shop, "day": days[:end], "y": random.normal(end, 3, end)})
        for shop, end in [("a", 80), ("b", 75)]
    ]
    pd.concat(shops).sample(frac=1, random_state=0).to_csv("sales.csv", index=False)
    fit(None, "sales.csv", window=10, stride=4, horizon=3, group_key="shop", quantiles="0.1,0.9")
    assert command("predict", "out", "sales.csv", "--output", "p.csv") == 0
    found = pd.read_csv("p.csv", parse_dates=["day"]).sort_values(["shop", "step"])
    assert list(found) == ["shop", "day", "step", "y", "y_quantiles_0.1", "y_quantiles_0.9"]
    assert found.day.tolist() == [*days[80:83], *days[75:78]]
    calendar = seconds([days[70:83], days[65:78]])
    expected = serve(y=np.float32([shop.y[-10:] for shop in shops]), day=calendar)
    np.testing.assert_allclose(found.y, expected["y"].ravel(), rtol=1e-5)
    np.testing.assert_allclose(found["y_quantiles_0.9"], expected["y_quantiles"][..., 1].ravel(), rtol=1e-5)
    assert command("predict", "out", "sales.csv", "--output", "p.csv", "--every-window") == 0
    assert len(pd.read_csv("p.csv")) == 17 + 16


def test_the_last_window_of_an_archive_ends_at_its_last_row():
    path = save("a.npz", X=np.sin(np.arange(45)), row=np.arange(45))
    fit("mlp", path, stride=8, model_units=2, **JOB)
    assert command("predict", "out", path, "--output", "p.npz", "--id-key", "row", "--label-keys", "[]") == 0
    assert np.load("p.npz")["row"].tolist() == [7, 15, 23, 31, 39, 44]
    assert command("predict", "out", path, "--output", "f.npz", "--future") == 0
    np.testing.assert_allclose(np.load("f.npz")["X"], np.load("p.npz")["X"][-1], rtol=1e-5)
