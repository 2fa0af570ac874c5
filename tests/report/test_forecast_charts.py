"""The report's charts of a forecast show what `predict` answers, on the right dates."""

from pathlib import Path

import numpy as np
import pandas as pd

from support import fit
from tapetrain.report import page


def test_named_series_with_their_dates_and_band_and_the_error_by_step(monkeypatch):
    def shops(start, count, seed):
        days, random = pd.date_range(start, periods=count, tz="Europe/Berlin"), np.random.default_rng(seed)
        parts = ({"shop": name, "day": days, "sales": random.normal(size=count).cumsum()} for name in ("<a>", "b"))
        return pd.concat(map(pd.DataFrame, parts))

    seen, charts = [], page._forecasts
    monkeypatch.setattr(page, "_forecasts", lambda *given: seen.append(given) or charts(*given))
    shops("2023-01-01", 200, 0).to_parquet("past.parquet")
    (later := shops("2024-03-01", 60, 1)).to_parquet("later.parquet")
    job = {"label_keys": "sales", "group_key": "shop", "window": 8, "horizon": 3, "quantiles": "0.1,0.9"}
    fit(None, "past.parquet", test="later.parquet", **job)
    ((scorecard, traces),) = seen
    truth = later.assign(day=later.day.dt.strftime("%F")).set_index(["shop", "day"]).sales
    assert sorted(trace.name for trace in traces) == ["shop <a>", "shop b"]
    for name, times, lines in traces:
        np.testing.assert_allclose(lines["truth"], truth[name.removeprefix("shop ")][times], atol=1e-5)
        assert times[-1] == "2024-04-29" and (lines["low"] < lines["high"]).all()
    series = later.sales.to_numpy().reshape(2, 60)
    expected = [np.sqrt(np.mean((series[:, 8 + step : 58 + step] - series[:, 7:57]) ** 2)) for step in range(3)]
    np.testing.assert_allclose(scorecard.by_step["last_value"], expected, rtol=1e-4)
    report = Path("out/output/data/report.html").read_text()
    assert all(text in report for text in ("shop &lt;a&gt;", 'class="band"', ">2024-04-", "The error by step ahead"))
