"""Several devices and several hosts against one, in real processes on loopback or in network namespaces."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import worker
from parity.programs import PROGRAMS
from support import ROOT, TAPETRAIN, assert_all_close, assert_identical, metrics_of, save, table, trained, weights_of

pytestmark = pytest.mark.processes

# 49 examples: the last batch of each epoch is one example, fewer than there are devices.
JOB = {
    **{"batch_size": 16, "micro_batch_size": 3, "epochs": 3, "lr": 0.02, "keep": "last"},
    **{"class_weight": {"0": 3}, "clip_norm": 0.3, "metrics": "accuracy,sparse_categorical_crossentropy"},
}
FILES = {"train": "train.npz", "validation": "validation.npz"}


@pytest.fixture
def alone():
    return trained(worker.build, table(49, classes=3), validation=table(11, classes=3, seed=1), **JOB)


def free_addresses(count):
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
    return tuple(f"127.0.0.1:{port}" for port in ports)


def finish(processes):
    try:
        logs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    print(*logs, sep="\n" + "-" * 40 + "\n")
    return [process.returncode for process in processes], logs


def start(command, **environment):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"} | environment
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def work(output, *jobs, **environment):
    jobs = [FILES | JOB | job for job in jobs]
    return start([sys.executable, ROOT / "tests/worker.py", output, json.dumps(jobs)], **environment)


def on_hosts(count, job=None, environments=None, jobs=None):
    addresses = free_addresses(count)
    configs = [{"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}} for index in range(count)]
    return finish(
        [
            work(
                f"host{index}",
                (jobs or {}).get(index, job or {}),
                TF_CONFIG=json.dumps(config),
                **(environments or {}).get(index, {}),
            )
            for index, config in enumerate(configs)
        ]
    )


def assert_equals_one_device(name, alone):
    result = json.loads(Path(f"{name}.json").read_text())
    for replica in range(len(result["weights"][0])):
        assert_all_close([copies[replica] for copies in result["weights"]], weights_of(alone))
    assert result["steps"] == alone.trainer.state.steps
    for ours, theirs in zip(result["history"], alone.trainer.state.history, strict=True):
        assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0}, abs=1e-5)
    return result


def test_two_logical_devices(alone):
    save("ones.npz", X=np.ones((6, 5)), y=np.arange(6) % 3)
    noisy = {"train": "ones.npz", "model_noisy": True, "batch_size": 2, "epochs": 1, "batch_norm": "micro"}
    codes, (log,) = finish([work("out", {}, {"xla": True}, noisy, LOGICAL_DEVICES="2")])
    assert len(assert_equals_one_device("out", alone)["weights"][0]) == 2
    assert_equals_one_device("out1", alone)
    assert "x 2 devices" in log
    statistics = json.loads(Path("out2.json").read_text())["weights"][2]
    assert_identical(statistics[:1], statistics[1:])
    # Each replica's mean is 0 or 2 per feature, by its dropout mask; only different masks can average to 1.
    assert np.any(np.array(statistics[0]) * 4 % 1)
    assert codes == [0]


def test_batch_normalization_on_two_devices_and_on_two_hosts_equals_whole_batches():
    job = {"model_normalised": True, "optimizer": "sgd", "lr": 0.1, "epochs": 2}
    data = {"data": table(49, classes=3), "validation": table(11, classes=3, seed=1)}
    whole = trained(worker.build, **data, **JOB | job | {"micro_batch_size": 16})
    devices = work("out", job, job | {"loss_scope": "batch"}, LOGICAL_DEVICES="2")
    assert (on_hosts(2, job)[0], finish([devices])[0]) == ([0, 0], [0])
    for name in ("out", "out1", "host0", "host1"):
        assert_equals_one_device(name, whole)


def test_a_gpus_plan_on_two_devices_and_on_two_hosts_equals_whole_batches():
    job = {"model_normalised": True, "model_stock": True, "optimizer": "sgd", "lr": 0.1, "epochs": 2}
    data = {"data": table(51, classes=3), "validation": table(11, classes=3, seed=1)}
    whole = trained(worker.build, **data, **JOB | job | {"micro_batch_size": 16})
    in_passes, in_one_pass = job | {"gpu_plan": True}, job | {"gpu_plan": True, "micro_batch_size": 8}
    codes, (log,) = finish([work("out", in_passes, in_one_pass, LOGICAL_DEVICES="2")])
    assert (on_hosts(2, in_one_pass)[0], codes) == ([0, 0], [0])
    first, second = log.split("Plan")[1:]
    assert "with XLA" in first and "in one pass" not in first and "in one pass" in second
    assert "XLA cannot compile" not in log
    for name in ("out", "out1", "host0", "host1"):
        assert_equals_one_device(name, whole)


def test_a_compiled_step_in_which_one_device_has_fewer_micro_batches():
    job = {"batch_size": 5, "micro_batch_size": 2, "drop_remainder": True, "epochs": 1}
    data = {"data": table(50, classes=3), "validation": table(10, classes=3, seed=1)}
    whole = trained(worker.build, **data, **JOB | job)
    codes, (log,) = finish([work("out", job | {"gpu_plan": True}, LOGICAL_DEVICES="2")])
    assert codes == [0] and "with XLA" in log and "XLA cannot compile" not in log
    assert_equals_one_device("out", whole)


def test_losses_over_the_batch_and_own_steps_on_two_devices_and_two_hosts_with_callbacks():
    Path("hooks.py").write_text("""
import os, keras
def make():
    def halve(epoch, logs):
        model = hook.model
        model.set_weights([weight / 2 for weight in model.get_weights()])
        model.stop_training = epoch == 1
        open(f"written by {os.environ.get('NAME')}", "w").close()
    return [hook := keras.callbacks.LambdaCallback(on_epoch_end=halve)]
""")
    common = {"batch_size": 12, "micro_batch_size": 2, "epochs": 3, "shuffle": False, "callbacks": "hooks.py:make"}
    names = ["dice over the batch", "masked tags", "compute_loss over the batch with no labels", "a gan"]
    jobs, expected = [], []
    for index, program in enumerate(map(PROGRAMS.get, names)):
        arrays = {"X": program.x} | ({} if program.y is None else {"y": program.y})
        path = save(f"{index}.npz", **{key: values[5:] for key, values in arrays.items()})
        validation = {key: values[:5] for key, values in arrays.items()} if program.validates else None
        files = {"train": str(path), "validation": validation and str(save(f"{index}-val.npz", **validation))}
        jobs.append(common | files | {"program": names[index]})
        expected.append(trained(program.build, path, validation=validation, **common | {"micro_batch_size": 12}))
    addresses, worker_py = free_addresses(2), ROOT / "tests/worker.py"
    config = [{"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}} for index in range(2)]
    processes = [start([sys.executable, worker_py, "two", json.dumps(jobs)], LOGICAL_DEVICES="2", NAME="two")]
    processes += [
        start(
            [sys.executable, worker_py, f"host{index}", json.dumps(jobs[:1])],
            TF_CONFIG=json.dumps(host_config),
            NAME=f"host{index}",
        )
        for index, host_config in enumerate(config)
    ]
    codes, _ = finish(processes)
    assert codes == [0, 0, 0]
    for name, run in zip(("host0", "host1", "two", "two1", "two2", "two3"), [expected[0]] * 2 + expected, strict=True):
        assert_equals_one_device(name, run)
    assert len(expected[0].trainer.state.history) == 2
    assert Path("written by host0").exists() and not Path("written by host1").exists()


def test_sparse_gradients_on_two_devices_and_two_hosts():
    x = np.random.default_rng(0).integers(0, 40, (49, 6))
    job = {"validation": None, "model_words": True, "optimizer": "adagrad", "lr": 0.3}
    job |= {"class_weight": None, "clip_norm": 0.05, "batch_size": 16, "micro_batch_size": 3}
    alone = trained(worker.build, save("words.npz", X=x, y=x % 3), **JOB | job)
    job["train"] = "words.npz"
    assert on_hosts(2, job)[0] == [0, 0]
    # With 13 examples, one device has a micro-batch more than the other.
    uneven = job | {"batch_size": 13}
    assert finish([work("two", job, uneven, LOGICAL_DEVICES="2")])[0] == [0]
    for name in ("host0", "host1", "two"):
        assert_equals_one_device(name, alone)
    assert_equals_one_device("two1", trained(worker.build, uneven.pop("train"), **JOB | uneven))


def test_two_devices_run_many_steps_in_a_call_and_outlive_one_of_them_running_out_of_memory():
    Path("job.py").write_text("""
import numpy as np
from tapetrain.base.runtime import keras, tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from hungry import Hungry
from support import assert_identical, started, table, trained, weights_of, without_times
from tapetrain.training import inner_loop
from tapetrain.training.hooks import Hook

def build():
    stack = [Hungry(2), keras.layers.Dropout(0.2), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((5,)), *stack])

class Calls(Hook):
    count = 0
    def on_steps(self, state):
        self.count += 1

inner_loop.CALL_SECONDS = 100
run, calls = started(build, table(101, classes=None), batch_size=5), Calls()
run.train([calls])
assert run.trainer.state.steps == 21 and calls.count <= 4 and run.trainer.runner.batching.micro_batch_size == 2
inner_loop.CALL_SECONDS = 0
fitting = trained(build, table(101, classes=None), batch_size=5, micro_batch_size=2)
assert_identical(weights_of(run), weights_of(fitting))
assert without_times(run.trainer.state.history) == without_times(fitting.trainer.state.history)
assert_identical(*(list(each.trainer.state.last_sums.arrays().values()) for each in (run, fitting)))
""")
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    assert finish([start([sys.executable, "job.py"], PYTHONPATH=paths)])[0] == [0]


def test_three_hosts_one_of_which_runs_out_of_memory(alone):
    codes, logs = on_hosts(3, {"micro_batch_size": "auto"}, {2: {"MISHAP": "memory"}})
    assert codes == [0, 0, 0]
    assert all("Out of memory: going on with batch_size 16 <= micro_batch_size 2" in log for log in logs)
    for index in range(3):
        assert_equals_one_device(f"host{index}", alone)
    assert Path("host0/model/000000001").exists()
    assert not Path("host1").exists() and not Path("host2").exists()


def test_a_kill_then_a_stop_on_one_host_then_a_resume_on_another_number(alone):
    # In the first step of the second epoch, long before a checkpoint is due.
    codes, logs = on_hosts(2, {}, {1: {"MISHAP": "SIGKILL", "MISHAP_AT": "12"}})
    assert codes == [1, -9]
    assert "is gone: its process was killed" in Path("host0/output/failure").read_text()

    job = {"checkpoint_seconds": 0}
    codes, logs = on_hosts(2, job, {1: {"MISHAP": "SIGTERM", "MISHAP_AT": "11"}})
    assert codes == [143, 143]
    stopped = metrics_of("host0")
    assert (stopped["status"], stopped["resumed_from_step"]) == ("stopped", 4)
    assert not Path("host0/output/failure").exists()

    shutil.copytree("host0/checkpoints", "copy")
    on_one = trained(
        worker.build, Path("train.npz"), validation=table(11, classes=3, seed=1), checkpoints="copy", **JOB
    )
    assert on_one.resumed_from_step == stopped["steps"]
    assert_all_close(weights_of(on_one), weights_of(alone))

    codes, logs = on_hosts(2, job)
    assert codes == [0, 0]
    assert f"Resuming from step {stopped['steps']}" in logs[0]
    assert_equals_one_device("host1", alone)


def test_unequal_and_empty_shards_equal_one_host_and_resume_only_on_the_same_shards():
    arrays = table(49, classes=3)
    by_class = np.argsort(arrays["y"])  # So that no host sees every class.
    for name, rows in {"shard2/a.npz": by_class[:30], "shard0/b.npz": by_class[30:]}.items():
        save(name, **{key: array[rows] for key, array in arrays.items()})
    Path("shard1").mkdir()
    job = {"batch_size": "full", "micro_batch_size": 7, "validation": None, "validation_split": 0.2}
    alone = trained(worker.build, {key: array[by_class] for key, array in arrays.items()}, **JOB | job)

    def on_shards(order):
        return {index: job | {"sharded": True, "train": f"shard{shard}"} for index, shard in enumerate(order)}

    codes, logs = on_hosts(3, environments={2: {"MISHAP": "SIGKILL", "MISHAP_AT": "6"}}, jobs=on_shards("012"))
    assert codes == [1, 1, -9]
    codes, logs = on_hosts(3, jobs=on_shards("210"))
    assert (codes, "resumes only on the same shards" in logs[0]) == ([2, 2, 2], True)
    codes, logs = on_hosts(3, jobs=on_shards("012"))
    assert (codes, "Resuming from step 1" in logs[0]) == ([0, 0, 0], True)
    assert_equals_one_device("host1", alone)


def test_a_non_finite_step_on_one_host_is_skipped_by_all_and_all_stop_early(alone):
    job = {"patience": 1, "monitor": "val_accuracy", "lr": 0, "epochs": 9}
    assert on_hosts(2, job, {1: {"MISHAP": "nan", "MISHAP_AT": "2"}})[0] == [0, 0]
    for name in ("host0", "host1"):
        result = json.loads(Path(f"{name}.json").read_text())
        assert (result["steps"], result["skipped_steps"], len(result["history"])) == (7, 1, 2)


def command_on_hosts(trains):
    addresses = free_addresses(len(trains))
    return finish(
        [
            start(
                [*TAPETRAIN, "train", "--train", train, "--output", f"host{index}"],
                TF_CONFIG=json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}),
            )
            for index, train in enumerate(trains)
        ]
    )


def test_hosts_that_see_different_data_are_an_error():
    codes, logs = command_on_hosts([save("a.npz", **table()), save("b.npz", **table(seed=1))])
    assert codes == [2, 2]
    assert all("The hosts differ in the train data" in log for log in logs)


def test_bad_data_on_one_host_fails_the_others_with_the_cause():
    content = bytearray(save("a.npz", **table()).read_bytes())
    content[400] ^= 1
    Path("b.npz").write_bytes(content)
    codes, logs = command_on_hosts(["a.npz", "a.npz", "b.npz"])
    assert codes == [2, 2, 2]
    assert all("'X' in b.npz is damaged: its checksum does not match" in log for log in logs)


@pytest.fixture
def namespaces():
    """Two hosts of their own, joined by a virtual cable and reaching nothing else."""
    names = [f"tapetrain-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces")
    try:
        lines = [f"netns add {names[1]}", f"link add eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}"]
        for index, name in enumerate(names, 1):
            lines += [
                f"-n {name} {command}"
                for command in (f"addr add 10.77.0.{index}/24 dev eth0", "link set eth0 up", "link set lo up")
            ]
        for line in lines:
            subprocess.run(["ip", *line.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_sagemakers_resourceconfig_with_hosts_of_their_own(namespaces):
    import keras

    job = {"model_dropout": 0, "batch_size": 16, "micro_batch_size": 3, "epochs": 2, "optimizer": "sgd", "lr": 0.1}
    alone, processes = trained("mlp", table(49, classes=3), **job), []
    Path("hosts").write_text("127.0.0.1 localhost\n10.77.0.1 algo-1\n10.77.0.2 algo-2\n")
    for index, name in enumerate(namespaces, 1):
        base = Path(f"algo-{index}").resolve()
        save(base / "input/data/train/data.npz", **table(49, classes=3))
        (base / "input/config").mkdir()
        for file, content in {
            "hyperparameters": {"model": "mlp"} | {key: str(value) for key, value in job.items()},
            "inputdataconfig": {"train": {"TrainingInputMode": "File", "S3DistributionType": "FullyReplicated"}},
            "resourceconfig": {"current_host": f"algo-{index}", "hosts": ["algo-1", "algo-2"]},
        }.items():
            (base / f"input/config/{file}.json").write_text(json.dumps(content))
        # `ip netns exec` gives the process mounts of its own, so this changes no file of the machine.
        script = 'mount --bind hosts /etc/hosts && exec "$@" train'
        command = ["ip", "netns", "exec", name, "sh", "-c", script, "sh", *TAPETRAIN]
        processes.append(start(command, SAGEMAKER_BASE_DIR=str(base)))
    codes, logs = finish(processes)
    assert codes == [0, 0]
    assert "on each of 2 hosts" in logs[0]
    assert_all_close(keras.saving.load_model("algo-1/model/model.keras").get_weights(), weights_of(alone))
    assert not list(Path("algo-2").glob("model/*"))


@pytest.mark.gpu
def test_all_gpus_equal_the_cpu(alone):
    assert finish(
        [
            work("cpu", {}),
            work(
                "gpu",
                {},
                CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7"),
                NVIDIA_TF32_OVERRIDE="0",
            ),
        ]
    )[0] == [0, 0]
    on_cpu, on_gpu = (json.loads(Path(f"{name}.json").read_text())["weights"] for name in ("cpu", "gpu"))
    assert_all_close([copies[-1] for copies in on_gpu], [copies[0] for copies in on_cpu], 1e-4)
