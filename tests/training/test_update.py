"""The accumulated update against one whole batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import reference
from support import assert_all_close, assert_identical, objects, started, table, trained, weights_of
from tapetrain import InputError
from tapetrain.data.streaming import packs
from tapetrain.training import execution, inner_loop


def penalised():
    hidden = layers.Dense(6, "tanh", kernel_regularizer="l2", activity_regularizer=keras.regularizers.L1(0.01))
    return keras.Sequential([keras.Input((5,)), hidden, layers.Dense(3, "softmax")])


@settings(max_examples=20)
@given(
    count=st.integers(6, 30),
    batch_size=st.integers(1, 16),
    micro_batch_size=st.integers(1, 7),
    optimizer=st.sampled_from(sorted(reference.OPTIMIZERS)),
    clip_norm=st.sampled_from([None, 0.1]),
    class_weights=st.tuples(*[st.sampled_from([0.0, 0.5, 1.0, 7.0])] * 2),
    shuffle=st.booleans(),
)
def test_any_split_equals_the_whole_batch(
    count, batch_size, micro_batch_size, optimizer, clip_norm, class_weights, shuffle
):
    x, y = table(count, classes=3).values()
    weights = np.random.default_rng(count).uniform(0, 2, count).astype(np.float32)
    run = trained(
        penalised,
        {"X": x, "y": y, "sample_weight": weights},
        batch_size=batch_size,
        micro_batch_size=micro_batch_size,
        epochs=2,
        shuffle=shuffle,
        lr=0.01,
        optimizer=optimizer,
        clip_norm=clip_norm,
        weight_decay=0.1,
        class_weight=dict(enumerate(class_weights)),
    )
    model, weights = reference.built(penalised), weights * np.float32([*class_weights, 1])[y]
    batches = [
        run.data.order.examples(epoch, places) for epoch in range(2) for places in reference.batches(count, batch_size)
    ]
    losses = reference.train(
        model,
        reference.OPTIMIZERS[optimizer](0.01, weight_decay=0.1, global_clipnorm=clip_norm),
        batches,
        lambda rows: weights[rows] * reference.cross_entropy(y[rows], model(x[rows])),
    )
    assert_all_close(weights_of(run), model.get_weights())
    assert run.trainer.state.steps == len(batches)
    last = slice(len(batches) // 2, None)
    expected = np.average(losses[last], weights=[len(rows) for rows in batches[last]])
    assert run.trainer.state.history[1]["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("xla", [False, True])
def test_one_micro_batch_equals_keras_fit(xla):
    def build():
        stack = [
            layers.Dense(6, kernel_regularizer="l2", use_bias=False),
            layers.BatchNormalization(),
            layers.Dense(1, "sigmoid"),
        ]
        return keras.Sequential([keras.Input((5,)), *stack])

    x, y = table(45).values()
    run = trained(build, {"X": x, "y": y}, batch_size=8, epochs=2, shuffle=False, class_weight={1: 3}, xla=xla)
    model = reference.built(build)
    model.compile("adam", "binary_crossentropy")
    history = model.fit(x, y, 8, 2, verbose=0, shuffle=False, class_weight={0: 1, 1: 3}).history
    assert run.trainer.runner.training.xla == xla
    assert_all_close(weights_of(run), model.get_weights())
    assert [record["loss"] for record in run.trainer.state.history] == pytest.approx(history["loss"], rel=1e-5)


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.processes
@pytest.mark.usefixtures("equal_bits")
def test_no_bit_depends_on_where_packs_and_calls_end(xla, monkeypatch):
    job = {
        "batch_size": 9,
        "micro_batch_size": 3,
        "epochs": 2,
        "model_dropout": 0.3,
        "model_batch_norm": True,
        "xla": xla,
    }
    whole = trained("mlp", table(classes=None), **job)
    monkeypatch.setattr(inner_loop, "CALL_SECONDS", 0)
    if not xla:
        monkeypatch.setattr(packs, "LONGEST_SCHEDULE", 2)
    pieces = trained("mlp", table(classes=None), **job)
    assert_identical(weights_of(pieces), weights_of(whole))
    for ours, theirs in zip(pieces.trainer.state.history, whole.trainer.state.history, strict=True):
        assert (ours["loss"], ours["rmse"]) == (theirs["loss"], theirs["rmse"])


def test_each_micro_batch_and_step_draws_its_own_dropout_mask():
    def build():
        return keras.Sequential(
            [keras.Input((400,)), layers.Dropout(0.5), layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
        )

    # The output's gradient is constant, so each weight ends as a count of the masks that kept its input.
    run = trained(
        build,
        {"X": np.ones((4, 400))},
        label_keys=[],
        objective="output_0",
        batch_size=2,
        micro_batch_size=1,
        optimizer="sgd",
        lr=1,
    )
    counts = np.bincount(-weights_of(run)[0][:, 0].astype(int), minlength=5)
    np.testing.assert_allclose(counts / 400, np.array([1, 4, 6, 4, 1]) / 16, atol=0.07)


def test_embedding_gradients_and_labels_per_step_with_a_mask():
    def build():
        stack = [layers.Embedding(9, 4, mask_zero=True), layers.Dense(3, "softmax")]
        return keras.Sequential([keras.Input((6,), dtype="int32"), *stack])

    random = np.random.default_rng(0)
    real = np.arange(6) < random.integers(1, 7, (11, 1))
    x, y = random.integers(1, 9, (11, 6)) * real, random.integers(0, 3, (11, 6))
    run = trained(
        build, {"X": x, "y": y}, batch_size=7, micro_batch_size=3, shuffle=False, lr=0.05, class_weight={2: 4}
    )
    model, weights = reference.built(build), np.float32(real * np.array([1, 1, 4])[y] / real.sum(axis=1, keepdims=True))
    reference.train(
        model,
        keras.optimizers.Adam(0.05),
        reference.batches(11, 7),
        lambda rows: tf.reduce_sum(reference.cross_entropy(y[rows], model(x[rows])) * weights[rows], 1),
    )
    assert_all_close(weights_of(run), model.get_weights())
    assert run.trainer.state.last_sums.scores["y"]["actual"].tolist() == np.bincount(y[real]).tolist()


class PartlyUsed(keras.Model):
    def __init__(self, stop_all=False):
        super().__init__()
        self.used, self.spare, self.stop_all = layers.Dense(1, name="used"), layers.Dense(1, name="spare"), stop_all

    def call(self, x):
        self.spare(x)
        return keras.ops.stop_gradient(self.used(x)) if self.stop_all else self.used(x)


def test_variables_with_no_gradient_get_one_warning_and_stay(capsys):
    run = started(PartlyUsed, table(), epochs=2, batch_size=8, weight_decay=0.5)
    before = weights_of(run)
    run.train()
    (warning,) = capsys.readouterr().err.splitlines()
    assert "spare/kernel" in warning and "used/kernel" not in warning
    assert [np.array_equal(*pair) for pair in zip(before, weights_of(run), strict=True)] == [False, False, True, True]


def test_no_gradient_at_all_is_an_error():
    with pytest.raises(InputError, match="every gradient is None"):
        started(lambda: PartlyUsed(stop_all=True), table())


class Counting(layers.Layer):
    def __init__(self):
        super().__init__()
        self.traces = 0

    def call(self, x, training=False):
        self.traces += bool(training) and not tf.executing_eagerly()
        return x


def any_size():
    stack = [
        Counting(),
        layers.Conv2D(3, 2, activation="tanh"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(2, "softmax"),
    ]
    return keras.Sequential([keras.Input((None, None, 1)), *stack])


@pytest.mark.usefixtures("cpu_plan")
def test_100_sizes_in_one_batch_equal_example_by_example_and_trace_once():
    random = np.random.default_rng(0)
    sizes = [(height, width) for height in range(3, 13) for width in range(3, 13)] + [(4, 4)] * 9
    images, y = [random.normal(size=(*size, 1)).astype(np.float32) for size in sizes], np.arange(109) % 2
    run = trained(
        any_size,
        {"X": objects(images), "y": y},
        batch_size="full",
        micro_batch_size=4,
        epochs=2,
        optimizer="sgd",
        lr=0.5,
    )
    model = reference.built(any_size)
    reference.train(
        model,
        keras.optimizers.SGD(0.5),
        reference.batches(109, 109, epochs=2),
        lambda rows: [reference.cross_entropy(y[row], model(images[row][None])[0]) for row in rows],
    )
    assert_all_close(weights_of(run), model.get_weights())
    assert (run.trainer.state.steps, run.trainer.model.layers[0].traces) == (2, 1)


@pytest.mark.parametrize(("micro_batch_size", "resident_bytes"), [(10, 2**28), (4, 2**28), (4, 0)])
def test_updates_per_batch_equal_separate_steps(micro_batch_size, resident_bytes, monkeypatch):
    monkeypatch.setattr(execution, "pack_bytes_for", lambda *_: 2**22 if resident_bytes else 100)
    monkeypatch.setattr(packs, "RESIDENT_BYTES", resident_bytes)
    x, y = table(23, classes=3).values()
    run = trained(
        penalised,
        {"X": x, "y": y},
        batch_size=10,
        micro_batch_size=micro_batch_size,
        updates_per_batch=7,
        shuffle=False,
        lr=0.01,
    )
    model = reference.built(penalised)
    repeated = [rows for rows in reference.batches(23, 10) for _ in range(7)]
    reference.train(
        model, keras.optimizers.Adam(0.01), repeated, lambda rows: reference.cross_entropy(y[rows], model(x[rows]))
    )
    assert_all_close(weights_of(run), model.get_weights())
    assert (run.trainer.state.steps, run.trainer.state.last_sums.scores["y"]["actual"].sum()) == (21, 23)


def test_a_repeated_batch_goes_to_the_device_once():
    run = started(penalised, table(20, classes=3), batch_size=20, micro_batch_size=7, updates_per_batch=50)
    ((feed, _),) = run.trainer.runner.training.stream.of_epoch(0)
    (pack,) = feed.packs
    run.trainer.runner.close()
    assert (pack.micro_batches.inputs["X"].shape, len(pack.schedule)) == ((3, 7, 5), 150)


def test_no_labels_with_several_inputs_and_mapping_outputs():
    def build():
        a, b = keras.Input((5,), name="a"), keras.Input((2,), name="b")
        code = layers.Dense(2, kernel_regularizer="l2")(a)
        return keras.Model([b, a], {"code": code, "error": keras.ops.square(code - b)})

    a, b = table(13)["X"], table(13, 2, seed=1)["X"]
    job = {"input_keys": "a,b", "label_keys": [], "objective": "error", "batch_size": 9, "micro_batch_size": 4}
    run = trained(build, {"a": a, "b": b}, **job, shuffle=False, lr=0.1)
    model = reference.built(build)
    reference.train(
        model, keras.optimizers.Adam(0.1), reference.batches(13, 9), lambda rows: model([b[rows], a[rows]])["error"]
    )
    assert_all_close(weights_of(run), model.get_weights())
    with pytest.raises(InputError, match="nothing to minimise"):
        started(PartlyUsed, {"X": a}, label_keys=[])


def test_heads_of_different_tasks_each_with_its_own_weights():
    def build():
        x = keras.Input((5,))
        shared = layers.Dense(6, "tanh")(x)
        sizes = {"tags": (4, "sigmoid"), "kind": (3, None), "amount": (1, None), "flag": (1, "sigmoid")}
        return keras.Model(x, [layers.Dense(*size, name=name)(shared) for name, size in sizes.items()])

    x, kind = table(17, classes=3).values()
    tags, amount, flag = x[:, :4] > 0, x[:, 0] * 2, (x[:, 1] > 0.5).astype(int)
    run = trained(
        build,
        {"X": x, "amount": amount, "flag": flag, "kind": np.eye(3)[kind], "tags": tags},
        label_keys="amount,flag,kind,tags",
        loss={"amount": "mae"},
        loss_weights={"amount": 0.3, "kind": 2},
        class_weight={"kind": {0: 5}, "flag": {1: 3}, "tags": {2: 4}},
        **{"batch_size": 10, "micro_batch_size": 3, "shuffle": False, "lr": 0.02},
    )
    model = reference.built(build)

    def losses(rows):
        of_tags, of_kind, of_amount, of_flag = model(x[rows])
        per_tag = reference.cross_entropy(tags[rows].astype(int), of_tags[..., None])
        return (
            0.3 * abs(of_amount[:, 0] - amount[rows])
            + reference.cross_entropy(flag[rows], of_flag) * np.float32([1, 3])[flag[rows]]
            + 2 * reference.cross_entropy(kind[rows], tf.nn.softmax(of_kind)) * np.float32([5, 1, 1])[kind[rows]]
            + tf.reduce_mean(per_tag * np.float32(np.where(tags[rows], [1, 1, 4, 1], 1)), 1)
        )

    reference.train(model, keras.optimizers.Adam(0.02), reference.batches(17, 10), losses)
    assert_all_close(weights_of(run), model.get_weights())
    assert {"kind_loss", "amount_mae", "flag_roc_auc", "tags_recall"} <= run.trainer.state.history[0].keys()


@pytest.mark.parametrize(
    ("job", "rate"),
    [
        ({"decay": 0.5}, keras.optimizers.schedules.InverseTimeDecay(0.1, 1, 0.5)),
        ({"lr_schedule": "cosine"}, keras.optimizers.schedules.CosineDecay(0.1, 8)),
        (
            {"lr_schedule": "cosine", "warmup_steps": 2, "decay_steps": 6},
            keras.optimizers.schedules.CosineDecay(0.0, 4, warmup_target=0.1, warmup_steps=2),
        ),
    ],
)
def test_schedules_advance_per_step(job, rate):
    x, y = table(classes=3).values()
    run = trained(
        penalised,
        {"X": x, "y": y},
        **job,
        batch_size=10,
        micro_batch_size=3,
        epochs=2,
        shuffle=False,
        optimizer="sgd",
        momentum=0.9,
        lr=0.1,
    )
    model = reference.built(penalised)
    reference.train(
        model,
        keras.optimizers.SGD(rate, 0.9),
        reference.batches(40, 10, 2),
        lambda rows: reference.cross_entropy(y[rows], model(x[rows])),
    )
    assert_all_close(weights_of(run), model.get_weights())


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_stays_near_float32(precision):
    job = {"batch_size": 20, "micro_batch_size": 3, "optimizer": "sgd", "lr": 0.1, "epochs": 2}
    mixed, full = (trained(penalised, table(classes=3), precision=policy, **job) for policy in (precision, "float32"))
    assert mixed.trainer.model.layers[0].compute_dtype == precision.removeprefix("mixed_")
    assert {running.total().dtype.name for running in mixed.trainer.learner.update.sums} == {"float32"}
    assert_all_close(weights_of(mixed), weights_of(full), 2e-3)
    assert keras.config.dtype_policy().name == "float32"


def test_a_float16_overflow_skips_the_whole_step_and_halves_the_scale():
    def build():
        return keras.Sequential([keras.Input((5,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(1)])

    data = table(classes=None)
    run = trained(
        build, data | {"y": data["y"] * 30}, precision="mixed_float16", batch_size=8, micro_batch_size=4, epochs=4
    )
    skipped = run.trainer.state.skipped
    assert 0 < skipped < 20
    assert (run.trainer.state.steps, float(run.trainer.learner.update.loss_scale.factor)) == (
        20 - skipped,
        2 ** (15 - skipped),
    )
