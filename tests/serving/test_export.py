"""The served model against the trained one."""

import json
import os
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.src.backend.tensorflow import rnn
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from support import ROOT, assert_identical, command, fit, metrics_of, save, serve, started, table
from tapetrain import InputError, JobError
from tapetrain.program.network import operations
from tapetrain.serving.export import Exporter
from tapetrain.training import devices

SEQUENCES = {"X": np.random.default_rng(0).normal(size=(12, 4, 3)).astype(np.float32), "y": np.arange(12) % 2}


def exporter(run, folder):
    return Exporter(run.served, {}, folder)


def exported_operations(folder):
    saved = SavedModel.FromString(Path(folder, "000000001/saved_model.pb").read_bytes())
    return operations(saved.meta_graphs[0].graph_def)


def test_the_results_tree_the_log_lines_and_the_served_names(capsys):
    x, y = table().values()
    save("d.npz", **{"my feat_train": (x * 10).astype(np.int16), "1st_train": np.array(["no", "yes"])[y]})
    flags = ["--input-keys", "my feat_train", "--label-keys", "1st_train", "--epochs", 2, "--validation-split", 0.25]
    assert command("train", "--train", "d.npz", "--output", "out", *flags) == 0
    assert sorted(os.listdir("out/model")) == ["000000001", "model.keras"]
    assert json.loads(Path("out/model/000000001/assets.extra/labels.json").read_text()) == {"key_1st": ["no", "yes"]}
    assert serve(my_feat=np.zeros((3, 5), np.int16))["key_1st"].shape == (3, 1)
    metrics, (out, err) = metrics_of(), capsys.readouterr()
    assert (metrics["status"], metrics["steps"], metrics["resumed_from_step"], err) == ("completed", 2, 0, "")
    assert "from the key 'my feat', renamed" in out
    lines = [dict(re.findall(r"(\w+)=(\S+);", line)) for line in out.splitlines() if line.startswith("epoch=")]
    for line, record in zip(lines, metrics["history"], strict=True):
        assert record.pop("examples") == 30
        assert {name: float(line[name]) for name in record} == pytest.approx(record, rel=1e-5)


def recurrent():
    stack = [layers.Bidirectional(layers.LSTM(3, return_sequences=True)), layers.Dropout(0.2), layers.GRU(2)]
    return keras.Sequential([keras.Input((4, 3)), *stack, layers.BatchNormalization(), layers.Dense(1, "sigmoid")])


def test_the_graph_mode_loader_serves_what_was_trained_with_standard_operations():
    model = recurrent()
    fit(model, SEQUENCES)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], "out/model/000000001").signature_def[
            "serving_default"
        ]
        served = session.run(signature.outputs["y"].name, {signature.inputs["X"].name: SEQUENCES["X"]})
    np.testing.assert_allclose(served, model(SEQUENCES["X"]), atol=1e-6)
    assert not any("LSTM" in name for name in exported_operations("out/model"))


def test_with_a_gpu_in_sight_the_export_has_no_cudnn_operation(monkeypatch, tmp_path):
    run = started(recurrent, SEQUENCES)
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    traced = tf.function(run.trainer.model).get_concrete_function(tf.TensorSpec((None, 4, 3)))
    assert "CudnnRNNV3" in operations(traced.graph.as_graph_def())
    exporter(run, tmp_path).export()
    assert not any("Cudnn" in name for name in exported_operations(tmp_path))
    assert run.trainer.model.layers[2].use_cudnn == "auto"


def test_a_lookup_table_is_exported_with_the_model():
    def build():
        lookup = layers.IntegerLookup(vocabulary=[10, 20, 30], output_mode="multi_hot")
        return keras.Sequential([keras.Input((2,), dtype="int64"), lookup, layers.Dense(1, "sigmoid")])

    model, x = build(), np.array([[10, 20], [30, 99], [20, 20], [10, 10]])
    fit(model, {"X": x, "y": [0, 1, 0, 1]})
    np.testing.assert_allclose(serve(X=x)["y"], model(x), atol=1e-6)


def test_a_model_that_cannot_be_served_is_refused_before_the_first_step():
    def build():
        python = layers.Lambda(lambda x: tf.ensure_shape(tf.numpy_function(np.abs, [x], x.dtype), x.shape), (5,))
        return keras.Sequential([keras.Input((5,)), python, layers.Dense(1)])

    with pytest.raises(InputError, match=r"cannot be exported.*PyFunc"):
        fit(build, table())
    assert os.listdir("out/checkpoints") == os.listdir("out/model") == []


def test_a_failed_export_leaves_the_earlier_model_whole():
    fit(None, table())
    before, run = serve(X=table()["X"])["y"], started(None, table())
    run.trainer.model.set_weights([weight * np.nan for weight in run.trainer.model.get_weights()])
    with pytest.raises(JobError, match="not finite"):
        exporter(run, Path("out/model")).export()
    assert sorted(os.listdir("out/model")) == ["000000001", "model.keras"]
    np.testing.assert_array_equal(serve(X=table()["X"])["y"], before)


@pytest.mark.usefixtures("equal_bits")
def test_a_failed_last_check_keeps_the_weights_the_metrics_and_an_earlier_model(monkeypatch):
    def fail(*_):
        raise JobError("The served 'y' differs.")

    def failed_job(epochs):
        model = keras.Sequential([keras.Input((5,)), layers.Dense(1, "sigmoid")])
        monkeypatch.setattr(Exporter, "_compare", lambda *_: None)
        spoil = keras.callbacks.LambdaCallback(on_train_end=lambda _: monkeypatch.setattr(Exporter, "_compare", fail))
        with pytest.raises(JobError, match="The served 'y' differs"):
            fit(model, table(), epochs=epochs, callbacks=[spoil])
        assert (metrics_of()["status"], len(metrics_of()["history"])) == ("failed", epochs)
        assert Path("out/output/failure").read_text() == "The served 'y' differs.\n"
        return model.get_weights()

    weights = {"model.keras": failed_job(1), "unexported-1.keras": failed_job(2)}
    assert sorted(os.listdir("out/model")) == list(weights)
    for name, expected in weights.items():
        assert_identical(keras.saving.load_model(f"out/model/{name}").get_weights(), expected)


def test_weights_that_are_not_finite_are_not_kept(tmp_path):
    run = started(None, table())
    run.trainer.model.set_weights([weight * np.nan for weight in run.trainer.model.get_weights()])
    exporter(run, tmp_path).keep_weights()
    assert not list(tmp_path.glob("*.keras"))


def test_a_model_that_release_0_1_0_exported_still_predicts():
    """Never make these files again: users hold such models."""
    stored = ROOT / "tests/stored/model-v1"
    assert command("predict", stored / "000000001", stored / "data.npz", "--output", "p.npz") == 0
    expected = np.load(stored / "data.npz")["probabilities"]
    np.testing.assert_allclose(np.load("p.npz")["y"], expected, atol=1e-5)
    assert np.load("p.npz")["y_label"].tolist() == ["abc"[column] for column in expected.argmax(axis=1)]


def test_a_gpu_that_tensorflow_cannot_use_fails_the_job(monkeypatch, tmp_path):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'Tesla V100, 450.1'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices.tf.config, "list_physical_devices", lambda _: [])
    with pytest.raises(JobError, match=r"has a GPU \(Tesla V100, driver 450.1\) that TensorFlow cannot use"):
        fit(None, table())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert started(None, table()).trainer.runner.describe_devices() == "1 x CPU"


def test_a_gpu_that_tensorflow_cannot_compile_for_is_named_in_the_failure_file(monkeypatch):
    monkeypatch.setattr("tapetrain.base.gpus.gpu_of_host", lambda: "NVIDIA B200, driver 580.1")
    with pytest.raises(JobError):
        fit(None, table())
    assert "(NVIDIA B200, driver 580.1) which TensorFlow 2.22 cannot compile" in Path("out/output/failure").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "mixed_float16"])
def test_an_lstm_trains_through_cudnn_and_exports_without_it(precision):
    run = started("lstm", SEQUENCES, precision=precision)
    assert "CudnnRNNV3" in operations(run.trainer.runner.training.loop.graph.as_graph_def())
    assert fit("lstm", SEQUENCES, precision=precision, epochs=20, batch_size=6, micro_batch_size=4)["steps"] > 20
    assert not any("Cudnn" in name for name in exported_operations("out/model"))
