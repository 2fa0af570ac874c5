"""A GPU's plan, run on whatever this machine has, against the CPU's plan."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from described import CPU, H100, long_job_on_a_gpu, planning_for
from support import (
    assert_all_close,
    assert_identical,
    fit,
    objects,
    plan,
    serve,
    started,
    table,
    trained,
    weights_of,
    without_times,
)
from table_support import customers
from tapetrain import InputError
from tapetrain.kernels import recurrent_loop
from tapetrain.program.network import operations
from tapetrain.training.counting import Counter
from tapetrain.training.graph_loop import GraphLoop
from tapetrain.training.inner_loop import InnerLoop

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

JOB = {"epochs": 2, "batch_size": 12, "optimizer": "sgd", "lr": 0.05, "keep": "last"}
WHOLE_AND_SPLIT = pytest.mark.parametrize("micro_batch_size", [12, 5])
RANDOM = np.random.default_rng(0)


@pytest.fixture
def graphs(monkeypatch):
    """Lists, for each pack that runs, whether XLA compiled its graph and the shapes of its inputs."""
    seen, run = [], InnerLoop._run_pack

    def noted(loop, feed):
        seen.append((feed.compiled, [tuple(it.shape) for it in feed.packs[0].micro_batches.inputs.values()]))
        return run(loop, feed)

    monkeypatch.setattr(InnerLoop, "_run_pack", noted)
    monkeypatch.setattr(recurrent_loop, "UNROLLED_STEPS", 2)
    return seen


def same_on_both(model, data, tolerance=1e-4, compiles=True, **settings):
    with planning_for(CPU):
        expected = trained(model, data, **JOB | settings | {"micro_batch_size": 12})
    with long_job_on_a_gpu():
        run = trained(model, data, **JOB | settings)
    assert run.trainer.runner.training.xla == compiles
    assert_all_close(weights_of(run), weights_of(expected), tolerance)
    for ours, theirs in zip(*(without_times(it.trainer.state.history) for it in (run, expected)), strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance)
    return run


def sequences(lengths):
    x = [RANDOM.normal(size=(length, 3)).astype(np.float32) for length in lengths]
    return {"X": objects(x), "y": np.arange(len(x)) % 2}


@WHOLE_AND_SPLIT
def test_the_demos_lstm_with_exact_batch_norm(micro_batch_size, graphs):
    data, validation = ({"X": RANDOM.normal(size=(count, 4, 3)), "y": np.arange(count) % 2} for count in (29, 14))
    model = {"model_units": 3, "model_dropout": 0, "metrics": "accuracy"}
    run = same_on_both("lstm", data, validation=validation, micro_batch_size=micro_batch_size, **model)
    assert plan(run)["recurrent"] == "a written-out loop" and plan(run)["device"].endswith("with XLA")
    assert {compiled for compiled, _ in graphs} == {True, False}  # The last batch is short.


@pytest.mark.parametrize(("model", "per_step"), [("lstm", False), ("lstm", True), ("tcn", False)])
def test_sequences_of_many_lengths_compile_one_shape(model, per_step, graphs, monkeypatch):
    monkeypatch.setattr("tapetrain.data.streaming.loader._SHARE_OF_USUAL_LENGTH", 0.5)
    data = sequences([*RANDOM.integers(2, 8, 59), 15])
    if per_step:
        data["y"] = objects([(steps[:, 0] > 0).astype(int) for steps in data["X"]])
    options = {"model_units": 3} if model == "lstm" else {"validation_split": 0, "precision": "float32"}
    same_on_both(model, data, model_dropout=0, metrics="accuracy", **options)
    assert {shapes[0][1:] for compiled, shapes in graphs if compiled} == {(12, 7, 3)}
    assert graphs[-1][0] or graphs[-1][1][0][2] == 15  # Only the batch with the one long row runs without XLA.


@WHOLE_AND_SPLIT
def test_a_table_with_categories_and_text(micro_batch_size):
    customers(65).to_csv("table.csv", index=False)
    settings = {"label_keys": "churn", "model_dropout": 0, "validation_split": 0.2, "metrics": "accuracy"}
    run = same_on_both("auto", "table.csv", micro_batch_size=micro_batch_size, **settings)
    assert not any(spec.dtype == tf.string for spec in run.trainer.runner.training.loop.graph.inputs)


class Routes(keras.Model):
    """Looks two columns up in one layer."""

    def __init__(self, also_reads_text=False):
        super().__init__()
        self.lookup, self.embed = layers.StringLookup(vocabulary=["a", "b", "c"]), layers.Embedding(4, 2)
        self.top, self.also_reads_text = layers.Dense(1), also_reads_text

    def call(self, x):
        start, end = (self.embed(self.lookup(x[:, column])) for column in (0, 1))
        length = tf.cast(tf.strings.length(x[:, :1]), tf.float32) if self.also_reads_text else 0
        return self.top(start - 3 * end) + length


ROUTES = {"X": RANDOM.choice(["a", "b", "c", "other"], (24, 2)), "y": RANDOM.normal(size=24)}


def test_a_users_model_that_calls_one_lookup_twice():
    same_on_both(Routes, ROUTES)


def test_text_that_more_than_lookups_read_runs_without_xla(capsys):
    same_on_both(lambda: Routes(also_reads_text=True), ROUTES, compiles=False)
    assert capsys.readouterr().out.count("XLA cannot compile") == 1


def test_a_lookup_of_what_the_weights_give_is_left_in_the_step():
    def build():
        x = keras.Input((5,))
        hidden = layers.Dense(2)(x)
        ids = layers.IntegerLookup(vocabulary=[0, 1])(keras.ops.cast(hidden * 2, "int32"))
        return keras.Model(x, layers.Dense(1)(hidden + layers.Flatten()(layers.Embedding(3, 1)(ids))))

    same_on_both(build, table(24, classes=None), compiles=False)


def tokens(inside=lambda embed: embed):
    def build():
        x = keras.Input((2,), dtype="int32")
        embedded = inside(layers.Embedding(2**16, 2, name="words"))(x + 1)
        return keras.Model(x, layers.Dense(1)(layers.Flatten()(embedded)))

    return build


class InOwnFunction(layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        inner.build(None)

    @tf.function
    def call(self, x):
        return self.inner(x)


TOKENS = {"X": RANDOM.integers(0, 50, (29, 2), np.int32), "y": RANDOM.normal(size=29)}


@WHOLE_AND_SPLIT
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_large_embedding(optimizer, micro_batch_size):
    same_on_both(tokens(), TOKENS, optimizer=optimizer, lr=0.01, micro_batch_size=micro_batch_size)


@pytest.mark.parametrize(("row", "build"), [(13, tokens()), (28, tokens()), (13, tokens(InOwnFunction))])
def test_a_token_out_of_range_is_named(row, build, capsys):
    """In a full batch, in the last and shorter one, and where XLA would drop the check."""
    data = TOKENS | {"X": np.where(np.arange(29)[:, None] == row, 2**16 + 4, TOKENS["X"]).astype(np.int32)}
    with long_job_on_a_gpu(), pytest.raises(InputError, match=r"65541\W+is not in \[0, 65536\)"):
        trained(build, data, shuffle=False, **JOB)
    assert "XLA cannot" not in capsys.readouterr().out


IMAGES = {"X": RANDOM.normal(size=(24, 8, 8, 1)).astype(np.float32), "y": np.arange(24) % 3}


def types_of_convolutions(graph):
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(node for function in definition.library.function for node in function.node_def)]
    return {tf.as_dtype(node.attr["T"].type).name for node in nodes if node.op.startswith("Conv2D")}


def test_the_steps_around_an_unknown_token_are_not_saved():
    def build():
        tokens = keras.Input((3,), dtype="int32")
        return keras.Model(tokens, layers.Dense(1)(layers.Flatten()(layers.Embedding(10, 4)(tokens + 1))))

    data = {"X": RANDOM.integers(0, 9, (640, 3)), "y": RANDOM.normal(size=640)}
    data["X"][300] = 9
    job = {"batch_size": 4, "shuffle": False, "checkpoints": "c"}
    with long_job_on_a_gpu():
        with pytest.raises(InputError, match="the token 10"):
            trained(build, data, **job)
        resumed = started(build, data, **job)
    assert resumed.trainer.state.steps == resumed.trainer.learner.update.optimizer.iterations.numpy() <= 75


def test_what_lookups_give_counts_towards_the_size_of_a_pack(monkeypatch):
    def build():
        code = keras.Input((1,), dtype="int64")
        one_hot = layers.IntegerLookup(vocabulary=list(range(1, 4000)), output_mode="one_hot")(code)
        return keras.Model(code, layers.Dense(1)(one_hot))

    sizes, run = [], InnerLoop._run_pack

    def noted(loop, feed):
        sizes.append(sum(np.asarray(it).nbytes for it in feed.packs[0].micro_batches.inputs.values()))
        return run(loop, feed)

    monkeypatch.setattr(InnerLoop, "_run_pack", noted)
    with long_job_on_a_gpu():
        trained(build, {"X": RANDOM.integers(0, 4000, (8192, 1)), "y": RANDOM.normal(size=8192)}, epochs=1)
    assert 2**25 < max(sizes) <= 2**26


def test_a_compiled_step_holds_no_int32_variable():
    """TensorFlow keeps those on the host, where a step that XLA compiles for a GPU cannot reach them."""

    def build():
        pooled = [layers.Embedding(2**15, 4), layers.GlobalAveragePooling1D(), layers.Dropout(0.1), layers.Dense(1)]
        return keras.Sequential([keras.Input((3,), dtype="int32"), *pooled])

    with long_job_on_a_gpu():
        run = started(build, {"X": RANDOM.integers(0, 9, (48, 3)), "y": np.arange(48.0)}, **JOB, micro_batch_size=4)
    assert run.trainer.runner.training.xla
    assert tf.int32 not in {variable.dtype for variable in run.trainer.runner.training.loop.graph.variables}


def test_built_in_convolutions_train_in_bfloat16_and_are_exported_in_float32():
    run = same_on_both("cnn", IMAGES, tolerance=0.03, model_dropout=0, metrics="brier")
    assert types_of_convolutions(run.trainer.runner.training.loop.graph) == {"bfloat16"}
    assert "bfloat16" in plan(run)["precision"]
    with planning_for(H100):
        fit("cnn", IMAGES)
        asked = started("cnn", IMAGES, precision="float32")
    assert types_of_convolutions(asked.trainer.runner.training.loop.graph) == {"float32"}
    model = keras.saving.load_model("out/model/model.keras")
    assert {layer.compute_dtype for layer in model.layers} == {"float32"}
    assert_all_close([serve(X=IMAGES["X"])["y"]], [model(IMAGES["X"])])
    with planning_for(CPU):  # The precision is no part of the run's identity.
        assert fit("cnn", IMAGES, epochs=2)["resumed_from_step"] == 1


def test_results_are_counted_in_the_background_to_the_same_bits(monkeypatch, equal_bits):
    threads, add = set(), Counter._add
    monkeypatch.setattr(Counter, "_add", lambda *given: threads.add(threading.current_thread().name) or add(*given))
    monkeypatch.setattr("tapetrain.data.streaming.packs.LONGEST_SCHEDULE", 4)
    job = JOB | {"micro_batch_size": 4, "validation": table(20, seed=1), "checkpoint_seconds": 0, "xla": False}
    with planning_for(H100):
        behind = trained("mlp", table(100), model_dropout=0, **job)
    assert {name.partition("_")[0] for name in threads} == {"count"}
    assert not any(thread.name.startswith("count") for thread in threading.enumerate())
    with planning_for(CPU):
        inline = trained("mlp", table(100), model_dropout=0, **job)
    assert without_times(behind.trainer.state.history) == without_times(inline.trainer.state.history)


def test_a_backup_on_the_device_is_what_running_out_of_memory_goes_back_to(monkeypatch, equal_bits):
    with planning_for(H100):
        expected = trained("mlp", table(48), model_dropout=0, **JOB | {"epochs": 1}, checkpoints="c")
        expected = trained("mlp", table(48), model_dropout=0, **JOB, micro_batch_size=6, checkpoints="c")
    calls, call = [], GraphLoop.call

    def failing_after_its_work(loop, feed, start, stop):
        results = call(loop, feed, start, stop)
        calls.extend(feed.schedules[0][start:stop, 3].tolist())
        if calls.count(5) == 1 and feed.schedules[0][0, 0] == 12:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")
        return results

    monkeypatch.setattr(GraphLoop, "call", failing_after_its_work)
    monkeypatch.setattr("tapetrain.training.checkpointing._TIME_FOR_BACKUPS", 1e-12)
    with planning_for(H100):
        run = trained("mlp", table(48), model_dropout=0, **JOB)
    assert run.trainer.copies_stay_on_device and run.trainer.runner.batching.micro_batch_size == 6
    assert_identical(weights_of(run), weights_of(expected))


def test_a_layer_that_cannot_be_compiled_is_not_tried(capsys):
    def build():
        return keras.Sequential([keras.Input((8, 8, 1)), layers.RandomRotation(0.1), layers.Flatten(), layers.Dense(3)])

    with long_job_on_a_gpu():
        run = trained(build, IMAGES, **JOB)
    assert not run.trainer.runner.training.xla and "XLA" not in capsys.readouterr().out


def test_a_recurrent_layer_that_only_keras_can_run_is_compiled_on_its_loop():
    def build():
        return keras.Sequential([keras.Input((4, 3)), layers.GRU(2, activation="relu", name="odd"), layers.Dense(1)])

    run = same_on_both(build, {"X": RANDOM.normal(size=(24, 4, 3)), "y": RANDOM.normal(size=24)})
    assert plan(run)["recurrent"] == "'odd' on standard operations, for its activation"
    assert "CudnnRNNV3" not in operations(run.trainer.runner.training.loop.graph.as_graph_def())
