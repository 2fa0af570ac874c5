"""What the models of the GPU benchmark get on hardware that this machine need not have."""

from dataclasses import replace
from functools import cache

import keras
import numpy as np
import pytest
from keras import layers

import gpu_keras
from described import CPU, H100, T4, planning_for
from gpu_cases import CASES
from support import plan, started
from tapetrain.data.streaming.batching import Batching
from tapetrain.settings import parse_settings
from tapetrain.training import execution, model_facts
from tapetrain.training.execution import Workload, micro_batch_limits, plan_execution

MB = 2**20


class Measured(BaseException):
    """Ends a job's set-up once its model has been measured."""


def measured(model, data, **settings):
    def stop(*arguments):
        raise Measured(model_facts.facts_of(*arguments))

    with pytest.MonkeyPatch.context() as patch, planning_for(H100), pytest.raises(Measured) as caught:
        patch.setattr("tapetrain.assembly.facts_of", stop)
        started(model, data, **settings)
    return caught.value.args[0]


@cache
def facts_of(name):
    case, random = CASES[name], np.random.default_rng(0)
    x, y = random.random((4, *case.shape), np.float32), np.arange(4) % 2
    if case.model == "auto":
        rows = [",".join(map(str, [*random.random(20), "ab"[row % 2], row // 2 % 2])) for row in range(30)]
        with open("table.csv", "w") as file:
            file.write("\n".join([",".join([*(f"x{index}" for index in range(20)), "kind", "label"]), *rows]))
        return measured("auto", "table.csv", ignore_keys=None if case.tokens else "kind")
    if case.classes > 2:
        y = np.eye(case.classes, dtype=np.float32)[:4]
    return measured(getattr(gpu_keras, case.model), {"X": (x * 9).astype(np.int32) if case.tokens else x, "y": y})


def planned(name, hardware, epochs=30, **settings):
    case = CASES[name]
    batching = Batching(case.examples, case.batch_size, case.batch_size)
    work = Workload(batching, 4 * int(np.prod(case.shape)) + 4, epochs)
    return plan_execution(hardware, facts_of(name), work, parse_settings(settings))


# What a pack takes in MB on an H100 and on a T4, the kernel of its recurrent layers, and whether bfloat16 is advised.
EXPECTED = {
    "lstm": (64, 64, "a written-out loop", False),
    "lstm_256": (64, 64, "a written-out loop", False),
    "mlp": (64, 64, None, False),
    "embedding": (64, 64, None, False),
    "cnn": (64, 64, None, True),
    "transformer": (64, 64, None, True),
    "resnet": (294, 112, None, True),
    "numbers": (64, 64, None, False),
    "categories": (64, 64, None, False),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_long_job_is_compiled_on_an_h100_and_on_a_t4(name):
    *pack_sizes, kernel, is_advised = EXPECTED[name]
    batching = Batching(CASES[name].examples, *[CASES[name].batch_size] * 2)
    for hardware, pack_size in zip((H100, T4), pack_sizes, strict=True):
        found = planned(name, hardware)
        assert (found.xla, found.pack_bytes // MB, found.bfloat16) == ("usual", pack_size, False)
        assert {kernel for _, kernel in found.recurrent} == ({kernel} if kernel else set())
        advised = execution.would_gain_from_bfloat16(hardware, facts_of(name), batching)
        assert advised == (is_advised and hardware is H100)


@pytest.mark.parametrize(
    ("hardware", "options", "kernel"),
    [
        (H100, {"epochs": 1}, "cuDNN"),
        (H100, {"deterministic": True}, "cuDNN"),
        (T4, {"xla": False}, "cuDNN"),
        (CPU, {}, "the native kernel"),
    ],
)
def test_what_keeps_the_lstm_uncompiled(hardware, options, kernel):
    found = planned("lstm", hardware, **options)
    assert found.xla == "none" and {kernel for _, kernel in found.recurrent} == {kernel}


def test_only_a_built_in_models_convolutions_get_bfloat16_and_only_where_the_card_has_it():
    facts = replace(facts_of("cnn"), may_lower_precision=True)
    work = Workload(Batching(1000, 64, 64), 12_288, 10)
    cases = [(H100, {}), (T4, {}), (CPU, {}), (H100, {"precision": "float32"})]
    found = [plan_execution(hardware, facts, work, parse_settings(given)).bfloat16 for hardware, given in cases]
    assert found == [True, False, False, False]
    assert not plan_execution(H100, facts, replace(work, training=False), parse_settings({})).bfloat16


def test_resnets_first_micro_batch_follows_the_cards_memory():
    """Training keeps about 90 MB for each example."""
    facts = facts_of("resnet")
    products = [it for it in gpu_keras.resnet().layers if isinstance(it, layers.Conv2D | layers.Dense)]
    assert facts.activations.values == sum(np.prod(layer.output.shape[1:]) for layer in products)
    for hardware in (H100, T4):
        usual, largest = micro_batch_limits(hardware, facts, 602_116)
        assert 0.4 < usual * 90e6 / hardware.gpu.memory_bytes < 0.8 and usual < largest


def wide_convolution():
    pooled = [layers.GlobalAveragePooling2D(), layers.Dense(1, "sigmoid")]
    return keras.Sequential([keras.Input((256, 256, 1)), layers.Conv2D(128, 3, padding="same"), *pooled])


def test_no_tensor_of_an_automatic_micro_batch_passes_two_to_the_31():
    data = {"X": np.zeros((1024, 256, 256, 1), np.uint8), "y": np.arange(1024) % 2}
    data["X"][:, 0, :4, 0] = np.arange(1024, dtype=np.int32)[:, None].view(np.uint8)
    with planning_for(H100):
        run = started(wide_convolution, data, batch_size=1024)
    assert run.trainer.runner.batching.largest_micro_batch == 205  # 256 examples would make exactly 2^31 values.
    assert "precision=mixed_bfloat16" in plan(run)["precision"]


@pytest.mark.parametrize(
    ("batching", "on_one_host", "expected"),
    [
        (Batching(1000, 64, 16, 4), True, True),
        (Batching(1000, 64, 8, 4), True, False),
        (Batching(1000, 64, 16, 4), False, False),
        (Batching(1026, 64, 16, 4), True, False),  # Two devices would get nothing of the last batch.
    ],
)
def test_when_devices_add_up_batch_norms_statistics(batching, on_one_host, expected):
    assert execution.syncs_batch_norm(H100, batching, on_one_host, "auto") == expected
