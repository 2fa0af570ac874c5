"""How built-in models encode columns, against NumPy; and users' models on tables."""

import numpy as np
import pandas as pd
import pytest

from support import assert_identical, prepared, started, table, trained
from table_support import customers, model_columns, written
from tapetrain.base.runtime import keras, tf
from tapetrain.builtin import column_encoding


def test_the_encoding_is_what_numpy_gives():
    frame = customers(200)
    data = prepared(frame, label_keys="churn", input_keys="fee,meter,since,plan,vip,note", column_types="vip=category")
    columns = model_columns(data)
    encoded = column_encoding.encode(columns)
    outputs = [*encoded[:5], encoded.categories.values, encoded.text.words[0]]
    model = keras.Model([some.tensor for some in columns], outputs)
    model = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(model))
    day = pd.Timestamp("2023-03-02").timestamp()
    request = [
        tf.constant([[20], [np.nan], [1e9], [20]], tf.float32),
        tf.constant([[1e12 + 0.25], [np.nan], [1e12], [1e12]], tf.float64),
        tf.constant([[day], [np.nan], [day + 7 * 86400], [day + 86400]], tf.float64),
        tf.constant([["pro", "True"], ["", "pro"], ["unseen", "[UNK]"], ["other", ""]]),
        tf.constant([["Good, bad!"], [""], ["bad unseen"], ["good"]]),
    ]
    standardised, tails, bins, missing, cycles, categories, words = (output.numpy() for output in model(request))

    fee, meter = frame.fee.dropna(), frame.meter - 1e12
    np.testing.assert_allclose(standardised[:2, 0], (np.array([20, fee.median()]) - fee.mean()) / fee.std(ddof=0), 1e-4)
    assert standardised[2, 0] == 4 and not tails.any()
    assert standardised[0, 1] == pytest.approx((0.25 - meter.mean()) / meter.std(ddof=0), abs=1e-3)
    assert bins[0, 1].sum() == pytest.approx(
        np.interp(0.25, meter.quantile(np.linspace(0, 1, 17)), range(17)), abs=0.01
    )
    assert missing[1].tolist() == [1, 0, 0] and not missing[0].any()  # Only the fee had gaps in training.
    assert not cycles[1].any() and not cycles[:, :2].any()  # The training dates have no time of day.
    np.testing.assert_allclose(cycles[0, 2:4], cycles[2, 2:4], atol=1e-5)
    assert np.abs(cycles[0, 2:4] - cycles[3, 2:4]).max() > 0.5
    # What is unseen in a column shares one index, even if another column knows it. All else has its own.
    assert (categories[2, 0], categories[1, 1]) == (categories[3, 0], categories[2, 1])
    assert len(np.unique(categories)) == 6 and categories.max() < encoded.categories.size
    both, empty, bad, good = (set(row.tolist()) - {0} for row in words)
    assert not empty and good < both and len(bad & both) == 1 and not bad & good


@pytest.mark.usefixtures("equal_bits")
def test_a_resume_from_parquet_continues_the_csvs_run():
    frame, settings = customers(40), {"label_keys": "churn", "model_units": 4, "batch_size": 16}
    frame.iloc[:, ::-1].to_parquet("t.parquet")
    whole = trained(data=written(frame.to_csv()), epochs=2, checkpoints="whole", decay=0.1, **settings)
    trained(data="table.csv", checkpoints="parts", decay=0.1, **settings)
    resumed = trained(data="t.parquet", epochs=2, checkpoints="parts", decay=0.1, **settings)
    assert resumed.resumed_from_step == 3
    assert_identical(resumed.trainer.model.get_weights(), whole.trainer.model.get_weights())


@pytest.mark.parametrize("settings", [{"model": "mlp"}, {"window": 3, "time_key": "[]", "model": "lstm"}])
def test_the_families_of_arrays_read_every_type_of_column(settings):
    run = started(data=written(customers(20).to_csv()), label_keys="churn", **settings)
    network = run.served.network
    assert len(network.inputs) == 5 and np.isfinite(network.predict(network.sample)["churn"]).all()


def test_nan_in_an_array_is_a_missing_value():
    data = table(40, 3)
    data["X"][data["y"] == 1, 2] = np.nan
    run = started(data=data)
    assert run.data.inputs["X"].missing
    assert run.data.statistics["train"].inputs["X"].mean == pytest.approx(np.nanmean(data["X"], axis=0), abs=1e-6)
    median = np.nanmedian(data["X"][:, 2])
    gap, filled = run.trainer.model(np.float32([[0, 0, np.nan], [0, 0, median]])).numpy()
    assert np.isfinite(gap) and gap != filled


def by_columns(spec):
    assert (spec.columns["plan"].type, spec.columns["minutes"].dtype) == ("category", "float32")
    plan, minutes = keras.Input((1,), dtype="string", name="plan"), keras.Input((1,), name="minutes")
    coded = keras.layers.StringLookup(vocabulary=["pro"], output_mode="multi_hot")(plan)
    return keras.Model([plan, minutes], coded[:, 1:] * minutes * keras.layers.Dense(1, None, False, "ones")(coded))


def by_types(spec):
    inputs = {name: keras.Input(one.shape, dtype=one.dtype, name=name) for name, one in spec.inputs.items()}
    coded = keras.layers.StringLookup(vocabulary=["pro"], output_mode="multi_hot")(inputs["categories"])
    return keras.Model(inputs, coded[:, 1:] * inputs["numbers"] * keras.layers.Dense(1, None, False, "ones")(coded))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1, None, False, "ones")

    def call(self, x):
        return self.dense((tf.cast(x["plan"] == "pro", "float32") * x["minutes"])[:, None])


@pytest.mark.parametrize("build", [by_columns, by_types, Subclassed])
def test_a_users_model_takes_columns_by_name_or_by_type(build):
    frame = customers(8, seed=1)
    model = (lambda: Subclassed()) if build is Subclassed else build
    network = started(model, written(frame.to_csv()), label_keys="meter", input_keys="minutes,plan").served.network
    expected = np.where(frame.plan == "pro", frame.minutes, 0)
    assert expected.any()
    np.testing.assert_allclose(network.predict(network.sample)["meter"][:, 0], expected, 1e-6)


@pytest.mark.parametrize(("plans", "is_alike"), [(["basic", "Plus", "PLUS", ""], True), (["m", "M", "Plus"], False)])
def test_letter_case_counts_only_where_it_tells_single_letters_apart(plans, is_alike):
    rows = {"plan": plans * 12, "y": np.arange(12 * len(plans)) % len(plans) == 0}
    pd.DataFrame(rows).to_csv("train.csv", index=False)
    model = trained("mlp", "train.csv").trainer.model
    asked = ["Plus", "pLuS", "unseen", "", *plans[:2]]
    plus, odd, unseen, missing, first, second = np.ravel(model(tf.constant(asked)[:, None])).round(7)
    assert odd == (plus if is_alike else unseen)
    assert len({plus, unseen, missing, first}) == 4 and first != second
