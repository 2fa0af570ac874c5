"""A series' times, however they are written and spread over files, against pandas."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import prepared, save
from tapetrain import InputError
from tapetrain.base import zones
from tapetrain.base.peers import ALONE
from tapetrain.baselines.following import find_followed
from tapetrain.data.series import zone_of
from tapetrain.serving.forecasting import spelt
from threaded_hosts import on_hosts

JOB = {"label_keys": "y", "window": 4, "horizon": 2, "validation_split": 0}


def series(times, name="time"):
    return pd.DataFrame({name: times, "y": np.arange(len(times)) + 0.5})


def saved(*parts, suffix="csv"):
    Path("data").mkdir()
    for number, part in enumerate(parts):
        getattr(part, f"to_{suffix}")(f"data/part-{number}.{suffix}", index=False)
    return "data"


def assert_is_one_series(train, rows):
    windows = train.inputs["numbers"].take(np.arange(len(train)))[..., -1]
    np.testing.assert_array_equal(windows, np.arange(rows - 5)[:, None] + np.arange(4) + 0.5)


def coming(train, count):
    found = train.cut.series
    return spelt(found.calendar.after(found.times[-1:], count), found.calendar, zone_of(train.times))[0]


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe", "Asia/Kolkata", "-03:30"])
def test_clocks_show_what_pandas_says(zone):
    moments = pd.date_range("2019-01-01", "2026-01-01", freq="30min", tz="UTC", unit="s")
    local = moments.tz_convert(zone).tz_localize(None)
    np.testing.assert_array_equal(zones.to_local(moments.asi8, zone), local.asi8)
    first = ~local.duplicated()
    np.testing.assert_array_equal(zones.from_local(local.asi8[first], zone), moments.asi8[first])


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize(
    ("zone", "spacing", "end"),
    [
        ("Europe/Berlin", "D", "2024-10-25"),
        ("Europe/Berlin", "h", "2024-10-27"),
        ("America/New_York", "30min", "2024-03-10"),
        ("America/New_York", "B", "2024-03-06"),
        ("America/New_York", "bh", "2024-03-08 14:00"),
        ("Australia/Sydney", "ME", "2024-01-31"),
        ("Asia/Tokyo", "MS", "2024-01-01"),
    ],
)
def test_times_go_on_in_their_zone_across_a_change_of_the_clocks(zone, spacing, end, suffix):
    past = pd.date_range(end=end, start=pd.Timestamp(end) - pd.Timedelta(days=700), freq=spacing, tz=zone)
    train = prepared(saved(series(past), suffix=suffix), **JOB).train
    assert_is_one_series(train, len(past))
    assert coming(train, 9).tolist() == [it.isoformat() for it in pd.date_range(past[-1], periods=10, freq=spacing)[1:]]


@pytest.mark.parametrize(
    ("name", "spacing", "spell"),
    [
        ("when", "D", lambda times: times.strftime("%Y%m%d").astype(int)),
        ("Monat", "MS", lambda times: times.strftime("%Y%m").astype(int)),
        ("stamp", "h", lambda times: times.strftime("%Y%m%d%H").astype(int)),
        ("ts", "h", lambda times: times.as_unit("s").asi8),
        ("created", "D", lambda times: times.as_unit("ms").asi8),
    ],
)
def test_whole_numbers_that_are_dates_run_forwards_from_a_file_that_is_newest_first(name, spacing, spell):
    times = pd.date_range(end="2024-03-02", periods=63, freq=spacing)
    train = prepared(saved(series(spell(times[:60]), name)[::-1]), **JOB).train
    assert_is_one_series(train, 60)
    assert pd.to_datetime(coming(train, 3)).tolist() == times[60:].tolist()


def test_years_are_the_time_but_days_that_start_again_are_not():
    train = prepared(saved(series(np.arange(1980, 2020), "Year")[::-1]), **JOB).train
    assert_is_one_series(train, 40)
    assert coming(train, 2).tolist() == [2020, 2021]
    series(np.roll(np.arange(1, 366), 100), "day_of_year").to_csv("days.csv", index=False)
    assert_is_one_series(prepared("days.csv", **JOB).train, 365)


def test_an_archives_compact_dates_have_no_gap_at_a_months_end():
    days = pd.date_range(end="2024-03-31", periods=70).strftime("%Y%m%d").astype(int)
    train = prepared({"X": np.arange(70.0), "day": days}, time_key="day", **JOB | {"label_keys": "X"}).train
    assert (len(train), str(coming(train, 1)[0])) == (65, "2024-04-01")


DAYS = series(pd.date_range("2024-01-01", periods=60))


@pytest.mark.parametrize(
    "parts",
    [
        [DAYS[40:], DAYS[:20], DAYS[20:40]],
        [DAYS[0::3], DAYS[1::3], DAYS[2::3]],
        [DAYS[:35], DAYS[25:]],
        [pd.concat([DAYS, DAYS[7:9]])],
    ],
    ids=["by date", "in turn", "overlapping", "copies"],
)
def test_parts_of_a_series_are_one_series_and_a_copy_of_a_row_is_no_step(parts, either_way):
    assert_is_one_series(prepared(saved(*parts), **JOB).train, 60)


@pytest.mark.parametrize("shift", ["0h", "5h"])
def test_files_of_different_series_stay_apart(shift):
    other = DAYS.assign(time=DAYS.time + pd.Timedelta(shift), y=-DAYS.y)
    train = prepared(saved(DAYS, other), **JOB).train
    assert train.cut.series.lengths.tolist() == [60, 60]


def test_parts_of_several_series_need_their_group():
    parts = [DAYS[first::2].assign(shop=shop, y=DAYS.y * shop) for shop in (1, 2) for first in (0, 1)]
    with pytest.raises(InputError, match="several series, set group_key"):
        prepared(saved(*parts), **JOB)
    assert prepared("data", group_key="shop", **JOB).train.cut.series.lengths.tolist() == [60, 60]


def test_hosts_with_their_own_files_get_the_calendar_but_cannot_share_a_series():
    def on_two_hosts(*parts):
        for host, part in enumerate(parts):
            Path(f"host{host}").mkdir(exist_ok=True)
            part.to_csv(f"host{host}/part-{host}.csv", index=False)
        return on_hosts(["host0", "host1"], sharded=True, **JOB)

    for data in on_two_hosts(DAYS[:30], DAYS[30:]):
        first = data.train.take(data.train.inputs["calendar"], data.train.first_rows(1))
        assert pd.to_datetime(first.ravel(), unit="s").tolist() == DAYS.time[:6].tolist()
    with pytest.raises(InputError, match="parts of one series"):
        on_two_hosts(DAYS[0::2], DAYS[1::2])


def test_a_time_with_two_different_rows_is_refused():
    with pytest.raises(InputError, match=r"Row 60 of .* has the time of another row.*group_key.*time_key=\[\]"):
        prepared(saved(pd.concat([DAYS, DAYS[7:8].assign(y=0.25)])), **JOB)


def test_the_hour_that_local_clocks_show_twice_is_one_step(capsys):
    hours = pd.date_range("2023-11-04", periods=60, freq="h", tz="America/Chicago").tz_localize(None)
    train = prepared(saved(series(hours)), **JOB).train
    labels = train.labels["y"].take(np.arange(len(train)))[:, 0]
    assert labels.tolist() == series(hours).drop_duplicates("time").y[4:-1].tolist()
    assert "Left out 1 row" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spacing", "shorter"), [("D", "h"), ("B", "12h"), ("bh", "30min"), ("ME", "SME"), ("SMS", "W"), ("QS", "MS")]
)
def test_later_data_may_have_gaps_but_no_shorter_step(spacing, shorter):
    def days(start, spacing, name):
        frame = series(pd.date_range(start, periods=200, freq=spacing, tz="Europe/Berlin"))
        frame.drop([50, 90]).to_parquet(name)
        return name

    train = days("1950-01-01", spacing, "train.parquet")
    assert len(prepared(train, days("2024-02-01", spacing, "same.parquet"), **JOB).splits["validation"]) > 180
    with pytest.raises(InputError, match=r"trained on steps of .* but .*fine.parquet has a series with steps of"):
        prepared(train, days("2024-02-01", shorter, "fine.parquet"), **JOB)


def test_validation_data_with_no_times_is_refused():
    arrays = {"X": np.arange(40.0), "t": np.arange(40)}
    with pytest.raises(InputError, match="has no 't', by which"):
        prepared(arrays, save("val.npz", X=-arrays["X"]), time_key="t", window=4, label_keys="X")


def test_a_target_is_its_own_column_whatever_the_others_hold():
    sales = np.where(np.arange(300) % 97 == 0, 3.5, 0.0)
    table = pd.DataFrame({"a": np.where(np.arange(300) % 120 == 0, np.arange(300), np.nan), "b": sales, "y": sales})
    assert find_followed(prepared(saved(table), **JOB).train, "y", ALONE) == ("numbers", [2])
    named = prepared({"X": table.to_numpy()}, **JOB | {"label_keys": "X[:, 2]"}).train
    assert find_followed(named, "X_2", ALONE) == ("X", [2])
    assert find_followed(prepared({"X": table.to_numpy(), "y": sales}, **JOB).train, "y", ALONE) == ("X", [1])


@pytest.mark.parametrize(
    ("spacing", "format"), [("M", "%m/%Y"), ("M", "%m-%Y"), ("M", "%YM%m"), ("Q", "Q%q %Y"), ("Q", "%Y-Q%q")]
)
def test_months_and_quarters_are_times_in_any_order(spacing, format):
    periods = pd.period_range("2001-01", periods=43, freq=spacing)
    train = prepared(saved(series(periods[:40].strftime(format), "when").sample(frac=1, random_state=0)), **JOB).train
    assert_is_one_series(train, 40)
    assert pd.to_datetime(coming(train, 3)).tolist() == periods[40:].to_timestamp().tolist()


@pytest.mark.parametrize("format", ["%m", "%b"])
def test_years_and_months_must_be_in_order_within_each_series(format):
    months = pd.period_range("2001-07", periods=60, freq="M")
    frame = series(months.strftime(format), "month").assign(calendar_year=months.year)
    assert_is_one_series(prepared(frame, **JOB).train, 60)
    assert_is_one_series(prepared(frame.assign(calendar_year=(months + 6).year), **JOB).train, 60)  # Fiscal years.
    shops = pd.concat([frame.assign(shop=shop) for shop in "ab"])
    assert prepared(shops, group_key="shop", **JOB).train.cut.series.lengths.tolist() == [60, 60]
    with pytest.raises(InputError, match=r"By its column 'calendar_year', .* out of order"):
        prepared(frame.sort_values(["month", "calendar_year"]), **JOB)
    with pytest.raises(InputError, match=r"By its column 'month', .* out of order"):
        prepared(frame.sort_values(["calendar_year", "month"], ascending=[True, False]), **JOB)


@pytest.mark.parametrize("columns", [["period"], ["year", "month"]])
def test_periods_that_are_no_dates_are_refused_if_the_newest_is_first(columns):
    periods = pd.period_range("2001Q1", periods=40, freq="Q")
    frame = pd.DataFrame({"period": periods.strftime("%q. Quartal %Y"), "year": periods.year, "month": periods.month})
    frame = frame.assign(y=np.random.default_rng(0).normal(size=40))[[*columns, "y"]]
    assert len(prepared(frame, window=4).train) == 36
    with pytest.raises(InputError, match=f"By its column {columns[0]!r}, .* has the newest rows first"):
        prepared(frame[::-1], window=4)
