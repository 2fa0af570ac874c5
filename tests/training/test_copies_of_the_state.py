"""A job keeps no copy of the state that it does not need, and those that it shares memory with stay as they were."""

import weakref

import keras
import pytest
import tensorflow as tf

from support import started, table
from tapetrain.base import variables

CHANGES = {
    "in place": lambda variable: variable.assign_add(tf.ones(variable.shape)),
    "by rows": lambda variable: variable.scatter_add(tf.IndexedSlices(tf.ones((1, 64)), [3])),
}


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_value_that_was_read_never_changes(change, xla):
    variable = tf.Variable(tf.zeros((64, 64)))
    step = tf.function(lambda: [CHANGES[change](variable), None][1], jit_compile=xla, autograph=False)
    for count in range(3):
        value = variables.value_of(variable)
        step()
        assert (value[3, 0], variable[3, 0]) == (count, count + 1)


@pytest.mark.parametrize(("micro_batch_size", "copies"), [(8, 0), (4, 1)])
def test_only_a_split_batch_has_an_accumulator(micro_batch_size, copies):
    def build():
        return keras.Sequential([keras.Input((5,)), keras.layers.Dense(7), keras.layers.Dense(1)])

    run = started(build, table(), batch_size=8, micro_batch_size=micro_batch_size, optimizer="sgd")
    of_the_kernels_shape = [
        variable for variable in run.trainer.runner.training.loop.graph.variables if variable.numpy().shape == (5, 7)
    ]
    assert len(of_the_kernels_shape) == 1 + copies


@pytest.mark.usefixtures("cpu_plan")
def test_the_copy_in_memory_is_gone_before_the_next_is_made(monkeypatch):
    made, left_over, detach = [], [], variables.detach

    def watched(groups):
        left_over.extend(reference for reference in made if reference() is not None)
        detach(groups)
        made.extend(weakref.ref(values) for group in groups for values in group)
        assert all(values.flags.owndata for group in groups for values in group)

    monkeypatch.setattr(variables, "detach", watched)
    started(None, table(), epochs=3, batch_size=20).train()
    assert made and not left_over
