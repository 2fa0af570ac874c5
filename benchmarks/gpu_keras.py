"""One contender of `make gpu-check` on TensorFlow: python gpu_keras.py job|fit CASE FILE"""

import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import tapetrain
from gpu_cases import CASES, TIMED_SECONDS, Case, report, wait_for_turn

BEGAN = time.perf_counter()
from tapetrain.base.runtime import keras, tf  # noqa: E402
from tapetrain.checkpoints.state import TrainState  # noqa: E402

layers = keras.layers
STEPS_PER_EXECUTION = 20


def lstm(units: int = 32) -> keras.Model:
    x = series = keras.Input((100, 16))
    for sequences in (True, False):
        x = layers.BatchNormalization()(layers.Dropout(0.2)(layers.LSTM(units, return_sequences=sequences)(x)))
    return _classifier(series, layers.Dropout(0.2)(layers.Dense(32, "relu")(x)))


def lstm_256() -> keras.Model:
    return lstm(256)


def mlp() -> keras.Model:
    row = keras.Input((32,))
    return _classifier(row, layers.Dense(256, "relu")(layers.Dense(256, "relu")(row)))


def embedding() -> keras.Model:
    tokens = keras.Input((20,), dtype="int32")
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(10**6, 32)(tokens))
    return _classifier(tokens, layers.Dense(64, "relu")(pooled))


def cnn() -> keras.Model:
    x = image = keras.Input((32, 32, 3))
    for filters in (64, 128, 256):
        for _ in range(2):
            x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(filters, 3, padding="same")(x)))
        x = layers.MaxPooling2D()(x)
    return _classifier(image, layers.GlobalAveragePooling2D()(x), 10)


def transformer() -> keras.Model:
    tokens = keras.Input((256,), dtype="int32")
    x = layers.Embedding(30_000, 512)(tokens)
    for _ in range(6):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(8, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(512)(layers.Dense(2048, "relu")(x)))
    return _classifier(tokens, layers.GlobalAveragePooling1D()(x))


def resnet() -> keras.Model:
    base = keras.applications.ResNet50(include_top=False, weights=None, input_shape=(224, 224, 3), pooling="avg")
    return _classifier(base.input, base.output, 1000)


def glance() -> keras.Model:
    image = keras.Input((224, 224, 3))
    return _classifier(image, layers.GlobalAveragePooling2D()(image), 1000)


def _classifier(inputs: keras.KerasTensor, features: keras.KerasTensor, units: int = 1) -> keras.Model:
    return keras.Model(inputs, layers.Dense(units, "sigmoid" if units == 1 else "softmax", dtype="float32")(features))


def job(case: Case, path: Path, **settings: object) -> None:
    """Time whole epochs of a long job by the wall clock, with all that it does between them."""
    examples = case.examples if case.model == "auto" else len(np.load(path)["y"])
    ends, count_steps = list[float](), TrainState.count_steps

    def note_the_first(state: TrainState, applied: np.ndarray) -> None:
        if not state.steps:
            report("first_step", time.perf_counter() - BEGAN)
        count_steps(state, applied)

    def on_epoch_end(epoch: int, _logs: dict) -> None:
        if epoch == 0:
            wait_for_turn()
        elif epoch > 1:  # The job has read ahead while it waited, so two more epochs are left out.
            ends.append(time.perf_counter())
        if ends and ends[-1] - ends[0] >= TIMED_SECONDS:
            report("job", (len(ends) - 1) * examples / (ends[-1] - ends[0]))
            report("waiting", waited[0])
            os._exit(0)

    waited, start_next_epoch = [0.0], TrainState.start_next_epoch

    def note_the_wait(state: TrainState, empty: object) -> None:
        waited[0] = state.epoch_waited / state.epoch_seconds
        start_next_epoch(state, empty)

    with (
        tempfile.TemporaryDirectory(dir=path.parent) as output,
        mock.patch.multiple(TrainState, count_steps=note_the_first, start_next_epoch=note_the_wait),
    ):
        tapetrain.fit(
            "auto" if case.model == "auto" else globals()[case.model],
            train=path,
            output=output,
            batch_size=case.batch_size,
            epochs=1000,
            validation_split=0,
            precision="mixed_bfloat16" if case.bfloat16 else "auto",
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)],
            **settings,
        )


def fit(case: Case, path: Path) -> None:
    """`fit` as it comes on arrays in memory, and tuned: on a cached tf.data set, with steps_per_execution."""
    with np.load(path) as archive:
        x, y = archive["X"], archive["y"]
    keras.config.set_dtype_policy("mixed_bfloat16" if case.bfloat16 else "float32")
    plain, tuned = globals()[case.model](), globals()[case.model]()
    loss = "binary_crossentropy" if case.classes == 2 else "sparse_categorical_crossentropy"
    plain.compile("adam", loss, metrics=["accuracy"])
    tuned.compile("adam", loss, metrics=["accuracy"], steps_per_execution=STEPS_PER_EXECUTION)
    plain.fit(x[: case.batch_size], y[: case.batch_size], case.batch_size, verbose=0)
    report("first_step_of_fit", time.perf_counter() - BEGAN)
    warm_up = case.batch_size + len(x) % case.batch_size  # With the short last batch, which compiles again.
    plain.fit(x[:warm_up], y[:warm_up], case.batch_size, verbose=0)
    with tf.device("/cpu:0"):
        cached = tf.data.Dataset.from_tensor_slices((x, y)).batch(case.batch_size, drop_remainder=True)
        cached = cached.cache().prefetch(tf.data.AUTOTUNE)
    tuned.fit(cached, verbose=0)
    wait_for_turn()
    _time_fit("fit", plain, len(x), x, y, case.batch_size)
    _time_fit("tuned", tuned, len(x) - len(x) % case.batch_size, cached)


def _time_fit(name: str, model: keras.Model, examples: int, *data: object) -> None:
    """One call of `fit`, from its first epoch on, so that taking in the arrays does not count."""
    times = []

    def note(*_: object) -> None:
        times.append(time.perf_counter())
        model.stop_training = times[-1] - times[0] >= TIMED_SECONDS

    model.fit(*data, epochs=1000, verbose=0, callbacks=[keras.callbacks.LambdaCallback(None, note, note)])
    report(name, (len(times) - 1) * examples / (times[-1] - times[0]))


if __name__ == "__main__":
    {"job": job, "fit": fit}[sys.argv[1]](CASES[sys.argv[2]], Path(sys.argv[3]))
    os._exit(0)
