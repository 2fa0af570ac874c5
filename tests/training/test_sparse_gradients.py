"""An embedding's sparse gradient against the dense one of a whole batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import reference
from support import assert_all_close, assert_identical, started, trained, weights_of
from tapetrain.base.errors import InputError
from tapetrain.program.network import operations
from tapetrain.training.steps import sparse

WORDS = 30
OPTIMIZERS = {
    "sgd, global_clipnorm": lambda: keras.optimizers.SGD(0.5, global_clipnorm=0.05),
    "sgd, clipvalue, weight decay": lambda: keras.optimizers.SGD(0.5, clipvalue=0.002, weight_decay=0.1),
    "adagrad, clipnorm": lambda: keras.optimizers.Adagrad(0.1, 1e-4, clipnorm=0.02),
    "momentum": lambda: keras.optimizers.SGD(0.5, 0.9),
    "adam": lambda: keras.optimizers.Adam(0.01),
}


@pytest.fixture(autouse=True)
def every_table_is_large(monkeypatch):
    monkeypatch.setattr(sparse, "LEAST_VALUES", WORDS * 4)


def texts(count=21):
    """Words repeat within an example and between examples, and some never occur."""
    x = np.random.default_rng(0).integers(0, WORDS - 5, (count, 6))
    return {"X": x, "y": x[:, 0] % 2}


def bag_of_words(optimizer=None, between=(), **table):
    top = [*between, layers.GlobalAveragePooling1D(), layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((6,), dtype="int32"), layers.Embedding(WORDS, 4, **table), *top])
    model.compile(optimizer or keras.optimizers.SGD(0.5), "binary_crossentropy")
    return model


def dense_reference(build, data, batches):
    model, (x, y) = reference.built(build), data.values()
    reference.train(model, model.optimizer, batches, lambda rows: reference.cross_entropy(y[rows], model(x[rows])))
    return model.get_weights()


@pytest.mark.parametrize(
    ("optimizer", "job"),
    [
        *((name, {"micro_batch_size": 3}) for name in OPTIMIZERS),
        ("adagrad, clipnorm", {}),
        ("sgd, global_clipnorm", {"micro_batch_size": 4, "xla": True}),
        ("sgd, global_clipnorm", {"micro_batch_size": 3, "xla": True}),
        ("adagrad, clipnorm", {"xla": True}),
    ],
)
def test_any_optimizer_gives_the_dense_update(optimizer, job):
    def build():
        return bag_of_words(OPTIMIZERS[optimizer]())

    run = trained(build, texts(), batch_size=8, epochs=2, shuffle=False, **job)
    assert_all_close(weights_of(run), dense_reference(build, texts(), reference.batches(21, 8, epochs=2)))


@pytest.mark.parametrize("optimizer", ["sgd, global_clipnorm", "adam"])
def test_a_long_epoch_is_compiled_but_for_its_short_batch_and_stays_sparse(optimizer, cpu_plan):
    def build():
        return bag_of_words(OPTIMIZERS[optimizer]())

    run = trained(build, texts(207), batch_size=8, micro_batch_size=2, epochs=2, shuffle=False, validation_split=0)
    assert run.trainer.runner.training.xla
    assert "ResourceScatterNdUpdate" in operations(run.trainer.runner.training.loop.graph.as_graph_def())
    assert_all_close(weights_of(run), dense_reference(build, texts(207), reference.batches(207, 8, epochs=2)))


@pytest.mark.parametrize("xla", ["auto", "true"])
def test_a_compiled_step_refuses_a_token_that_the_model_computed(xla):
    def build():
        tokens = keras.Input((6,), dtype="int32")
        pooled = layers.GlobalAveragePooling1D()(layers.Embedding(WORDS, 4, name="words")(tokens + 1))
        return keras.Model(tokens, layers.Dense(1, "sigmoid")(pooled))

    data = texts(200)
    data["X"][150, 2] = WORDS - 1
    with pytest.raises(InputError, match=r"the token 30 is not in \[0, 30\), the range of 'words'"):
        trained(build, data, batch_size=2, shuffle=False, validation_split=0, xla=xla)


def test_a_table_with_a_penalty_has_a_dense_gradient():
    def build():
        return bag_of_words(embeddings_regularizer="l2")

    run = trained(build, texts(), batch_size=8, micro_batch_size=3, shuffle=False)
    assert_all_close(weights_of(run), dense_reference(build, texts(), reference.batches(21, 8)))


def test_no_operation_of_a_step_gives_a_whole_table():
    run = started(lambda: bag_of_words(OPTIMIZERS["sgd, global_clipnorm"]()), texts(), batch_size=8, micro_batch_size=3)
    graph = run.trainer.runner.training.loop.graph.as_graph_def(add_shapes=True)
    assert {"ResourceGather", "ResourceScatterSub"} <= operations(graph)
    for function in graph.library.function:
        used = {name.split(":")[0] for node in function.node_def for name in node.input}
        for node in (node for node in function.node_def if node.name in used):
            shapes = [tf.TensorShape(shape) for shape in node.attr["_output_shapes"].list.shape]
            assert not any(shape.rank == 2 and shape[0] == WORDS for shape in shapes), node.name


def test_a_row_whose_gradient_is_not_finite_skips_the_step_and_leaves_nothing_in_the_sum():
    def build():
        # A root's slope is infinite at zero, though its value is finite.
        model = bag_of_words(between=[layers.Lambda(tf.sqrt)], embeddings_initializer="ones")
        model.layers[0].embeddings.assign(np.ones((WORDS, 4)) * (np.arange(WORDS) != WORDS - 1)[:, None])
        return model

    data = texts(24)
    data["X"][9, 2] = WORDS - 1
    run = trained(build, data, batch_size=8, micro_batch_size=3, shuffle=False)
    assert (run.trainer.state.steps, run.trainer.state.skipped) == (2, 1)
    assert_all_close(weights_of(run), dense_reference(build, data, reference.batches(24, 8)[::2]))


@pytest.mark.usefixtures("equal_bits")
def test_a_resume_is_exact():
    job = {"batch_size": 8, "micro_batch_size": 3}
    trained(bag_of_words, texts(), checkpoints="c", **job)
    resumed, unbroken = (trained(bag_of_words, texts(), checkpoints=folder, epochs=2, **job) for folder in ("c", "d"))
    assert resumed.resumed_from_step == 3
    assert_identical(weights_of(resumed), weights_of(unbroken))
