"""`deterministic=true`. On a CPU it changes nothing, so only a GPU puts it to the test."""

import keras
import numpy as np
import pytest
from keras import layers

from support import assert_identical, fit, table
from tapetrain import keras_compat


def mixed():
    """Each of these branches adds up in no fixed order on a GPU by default."""
    tokens = keras.Input((24,), dtype="int32")
    x = layers.Embedding(2**15, 8)(tokens)
    image = layers.MaxPooling2D(3, 2)(layers.Conv2D(16, 3)(layers.Reshape((12, 8, 2))(x)))
    features = [layers.Flatten()(layers.BatchNormalization()(image)), layers.LSTM(8)(layers.Dropout(0.1)(x))]
    return keras.Model(tokens, layers.Dense(3, "softmax")(layers.Concatenate()(features)))


@pytest.mark.gpu
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit():
    data = {"X": np.random.default_rng(0).integers(0, 30, (1000, 24), np.int32), "y": np.arange(1000) % 3}
    for output, epochs in (("resumed", 1), ("resumed", 2), ("unbroken", 2)):
        fit(mixed, data, output=output, epochs=epochs, batch_size=128, deterministic=True)
    models = (keras.saving.load_model(f"{output}/model/model.keras") for output in ("resumed", "unbroken"))
    assert_identical(*(model.get_weights() for model in models))


def test_it_holds_for_the_job_alone_and_may_change_on_a_resume():
    seen = []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(keras_compat.is_deterministic()))
    fit("mlp", table(), deterministic=True, callbacks=[watch])
    assert fit("mlp", table(), epochs=2, callbacks=[watch])["resumed_from_step"] == 1
    assert seen == [True, False]
