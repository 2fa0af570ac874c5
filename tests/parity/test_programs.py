"""Keras programs against `fit`: the weights, the logs and the served outputs, whole and in uneven micro-batches."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import reference
from described import long_job_on_a_gpu
from parity import programs
from parity.programs import PROGRAMS, Gan, Program, Vae
from support import assert_all_close, fit, serve, trained

JOB = {"batch_size": 12, "epochs": 2, "shuffle": False}


def as_job(program):
    arrays = dict(program.x) if isinstance(program.x, dict) else {"X": program.x}
    keys = {"input_keys": list(arrays)} | ({"label_keys": list(program.y)} if isinstance(program.y, dict) else {})
    arrays |= program.y if isinstance(program.y, dict) else {} if program.y is None else {"y": program.y}
    arrays |= {} if program.weights is None else {"sample_weight": program.weights}
    validation = {name: values[:3:-1] for name, values in arrays.items()} if program.validates else None
    return {
        "data": arrays,
        "allow_overlap": True,
        "validation": validation,
        "keep": "last",
        **keys,
        **JOB,
        **program.options,
    }


def under_fit(program):
    model, data = reference.built(program.build), (program.x, program.y, program.weights)
    data = data if program.weights is not None else data[:2] if program.y is not None else data[:1]
    validation = keras.tree.map_structure(lambda values: values[:3:-1], data) if program.validates else None
    options = {"sample_weight": program.weights, "validation_data": validation, **JOB, **program.options}
    return model, model.fit(program.x, program.y, verbose=0, **options).history


def assert_same_run(model, history, expected_model, expected_history):
    assert_all_close(model.get_weights(), expected_model.get_weights(), 1e-4)
    for name, values in expected_history.items():
        assert [record[name] for record in history] == pytest.approx(
            [np.mean(value) for value in values], rel=1e-4, abs=1e-5
        ), name


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.processes
def test_a_program_trains_and_serves_as_under_fit(name):
    program = PROGRAMS[name]
    expected, history = under_fit(program)
    whole = trained(program.build, **as_job(program))
    assert_same_run(whole.trainer.model, whole.trainer.state.history, expected, history)

    model = reference.built(program.build)
    assert_same_run(model, fit(model, **as_job(program), micro_batch_size=5)["history"], expected, history)

    inputs = program.x if isinstance(program.x, dict) else {"X": program.x}
    if isinstance(model, Gan):
        inputs, outputs = {"inputs": programs.X[:, :2]}, expected(programs.X[:, :2])
    else:
        outputs = (expected.encoder if isinstance(model, Vae) else expected)(program.x)
    outputs = [(program.served or np.asarray)(np.asarray(output)) for output in keras.tree.flatten(outputs)]
    assert_all_close(keras.tree.flatten(serve(**inputs)), outputs, 1e-4)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.processes
def test_a_program_trains_as_under_fit_on_a_gpus_plan(name):
    program = PROGRAMS[name]
    expected, history = under_fit(program)
    for micro_batch_size in (12, 5):
        with long_job_on_a_gpu():
            run = trained(program.build, **as_job(program), micro_batch_size=micro_batch_size)
        assert_same_run(run.trainer.model, run.trainer.state.history, expected, history)
        assert run.trainer.runner.training.xla or not run.trainer.runner.training.step.suits_xla


LOSSES = {
    "sparse": (lambda reduction: keras.losses.SparseCategoricalCrossentropy(reduction=reduction), lambda y: y),
    "ignoring": (
        lambda reduction: keras.losses.SparseCategoricalCrossentropy(ignore_class=-1, reduction=reduction),
        lambda y: np.where(programs.TOKENS == 3, -1, y),
    ),
    "one-hot": (
        lambda reduction: keras.losses.CategoricalFocalCrossentropy(reduction=reduction),
        np.eye(3).__getitem__,
    ),
    "squares": (lambda reduction: keras.losses.MeanSquaredError(reduction), lambda y: np.eye(3)[y] * 0.8),
}


@settings(max_examples=12)
@given(
    loss=st.sampled_from(sorted(LOSSES)),
    reduction=st.sampled_from(["sum_over_batch_size", "sum", "mean_with_sample_weight"]),
    weighted=st.booleans(),
    masked=st.booleans(),
    micro_batch_size=st.integers(1, 11),
)
@pytest.mark.processes
def test_losses_label_forms_weights_masks_and_splits_combine(loss, reduction, weighted, masked, micro_batch_size):
    def build():
        model = programs.stack(programs.TOKENS, layers.Embedding(7, 4, mask_zero=masked), layers.Dense(3, "softmax"))
        model.compile(keras.optimizers.SGD(0.05), LOSSES[loss][0](reduction), weighted_metrics=["accuracy"])
        return model

    weights = np.abs(programs.IMAGES.reshape(programs.N, -1)[:, :6]) if weighted else None
    program = Program(build, programs.TOKENS, LOSSES[loss][1](programs.TOKENS % 3), weights, validates=False)
    run = trained(build, **as_job(program), micro_batch_size=micro_batch_size)
    assert_same_run(run.trainer.model, run.trainer.state.history, *under_fit(program))
