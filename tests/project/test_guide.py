"""The README's demo and the guide's jobs give what their pages show. tests/cloud runs the SageMaker job."""

import io
import re

import numpy as np
import pandas as pd
import pytest

from manual import blocks, run
from support import command, metrics_of

pytestmark = pytest.mark.processes
FIGURE = r"\d+\.\d+(?:e-\d+)?"


def shown_in(code_blocks):
    (output,) = [text for language, text in code_blocks if not language]
    return output


def assert_starts_as_shown(found, code_blocks, tolerance):
    shown = pd.read_csv(io.StringIO(shown_in(code_blocks)))
    pd.testing.assert_frame_equal(found[: len(shown)], shown, check_dtype=False, atol=tolerance)


def test_the_readme_shows_what_the_demo_prints(capsys):
    assert command("demo") == 0
    printed = capsys.readouterr().out
    for line in shown_in(blocks("README.md")).splitlines():
        # Another CPU rounds otherwise, so the figures may differ a little, and another epoch may be the best.
        pattern = f"({FIGURE})".join(map(re.escape, re.split(FIGURE, line))).replace(re.escape("..."), ".*")
        pattern = re.sub(r"epoch\\ \d+", lambda _: r"epoch \d+", pattern)
        found = re.search(f"^{pattern}$", printed, re.MULTILINE)
        assert found, line
        for figure, shown in zip(found.groups(), re.findall(FIGURE, line), strict=True):
            assert float(figure) == pytest.approx(float(shown), rel=0.05, abs=0.05), line
    verdicts = metrics_of("runs/demo")["verdicts"]
    assert verdicts[0]["tone"] == "good"
    assert not [verdict for verdict in verdicts if verdict["tone"] == "bad" or "overfits" in verdict["headline"]]


def test_the_table():
    job, scope = blocks("guide.md", "A table"), {}
    run(job, scope)
    scores = pd.read_csv("scores.csv")
    assert_starts_as_shown(scores, job, tolerance=0.2)
    assert np.mean((scores["churn_label"] == "yes") == scope["leaves"][1900:]) > 0.95
    assert metrics_of("runs/churn")["verdicts"][0]["tone"] == "good"


def test_the_forecast():
    job = blocks("guide.md", "A forecast")
    run(job, {})
    forecast = pd.read_csv("forecast.csv")
    assert_starts_as_shown(forecast, job, tolerance=2)
    week = np.array([0, 0, 0, 0, 0, 30, 30])
    np.testing.assert_allclose(forecast["sales"], np.concatenate([80 + week, 120 + week]), atol=4)


def test_your_own_keras_model():
    scope = {}
    run(blocks("guide.md", "Your own Keras model"), scope)
    probabilities = pd.read_csv("answers.csv")["y"]
    assert probabilities.between(0, 1).all()
    assert np.mean((probabilities > 0.5) == scope["inside"][2500:]) > 0.95
