"""The table of families: their settings, and that nothing else knows them."""

import pytest
from pydantic import BaseModel

from support import assert_identical, started, table, trained, weights_of
from tapetrain.base.errors import InputError
from tapetrain.builtin import families
from tapetrain.builtin.family import Family, Features, layers
from tapetrain.builtin.tabular import TabularEnsemble
from tapetrain.settings import Count, parse_settings


def series():
    return {"X": table(features=24)["X"].reshape(-1, 12, 2), "y": table()["y"]}


def configs(run):
    return [(type(layer).__name__, getattr(layer, "rate", None)) for layer in run.trainer.model.layers]


def test_a_setting_that_the_chosen_family_has_changes_only_that_setting():
    usual, changed = configs(started(None, series())), configs(started(None, series(), model_dropout=0.25))
    assert changed == [(kind, rate and 0.25) for kind, rate in usual] != usual


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model_filters": 8}, "model=auto has no setting model_filters. Set model=cnn"),
        ({"model": "tcn", "model_units": 8}, "no setting model_units. Set model=mlp or model=lstm"),
        ({"model": "mlp", "model_unit": 8}, "Did you mean 'model_units'"),
        ({"model": "lstm", "model_dropout": 2}, "model_dropout cannot be '2'. It must be a number from 0 to below 1"),
        ({"model_reads": "sound"}, "model_reads cannot be 'sound'"),
    ],
)
def test_a_wrong_setting_is_refused_without_the_data(given, message):
    with pytest.raises(InputError, match=message):
        families.check_settings(parse_settings(given))


def test_a_setting_of_a_family_that_the_data_does_not_get_is_refused():
    with pytest.raises(InputError, match=r"which chose the tcn here, has no setting model_units\. Set model=mlp or"):
        started(None, series(), model_units=8)


class Wide(Family):
    name, suits = "wide", ("table",)

    class Settings(BaseModel):
        width: Count = 7
        dropout: float = 0.0

    def features(self, x, request):
        return Features(layers.Dense(self.settings.width)(x))


def test_a_new_family_needs_only_its_place_in_the_table(monkeypatch):
    monkeypatch.setitem(families.BY_KIND, "table", Wide)
    assert trained(None, table(), model_width=3).trainer.model.layers[1].units == 3


@pytest.mark.usefixtures("equal_bits")
def test_a_run_resumes_with_its_own_model_after_the_family_has_changed(monkeypatch):
    job = {"batch_size": 8, "lr_schedule": "constant"}
    expected = weights_of(trained(None, table(), epochs=2, **job))
    trained(None, table(), checkpoints="c", **job)
    monkeypatch.setattr(TabularEnsemble, "features", lambda self, x, request: Features(x))
    assert_identical(weights_of(trained(None, table(), checkpoints="c", epochs=2, **job)), expected)
