"""The container's job, as the SageMaker service and its SDKs set it up."""

import json
import pickle
import signal
import sys
from pathlib import Path

import pytest

from cloud.cloud_support import lay_out, packed, run_container, start_container
from support import save, table
from tapetrain.base.channels import Channels
from tapetrain.base.folders import Output
from tapetrain.cloud.container import entry
from tapetrain.data.needs import DataNeeds
from tapetrain.data.prepared import open_data
from tapetrain.settings import parse_settings

TRAIN = {"train": {}}
SHARDED = {"S3DistributionType": "ShardedByS3Key"}
TWO_HOSTS = ("algo-1", "algo-2")
# The real entrypoint up to where training starts. test_managed_job.py goes on from there.
RECORDING_THE_JOB = """
import pathlib, pickle
from tapetrain import __main__
from tapetrain import job
job.run = lambda *arguments, **_: pathlib.Path("job.pickle").write_bytes(pickle.dumps(arguments))
__main__.main()
"""


def failure():
    return Path("ml/output/failure").read_text()


def test_sdk_spellings_channel_aliases_fastfile_and_the_checkpoint_folder():
    spellings = {"model": '"mlp"', "epochs": '"2"', "batch_size": "16.0", "xla": "False", "normalize": "true"}
    spellings |= {"metrics": "['accuracy', 'recall']", "class_weight": "{0: 1, 1: 2}", "patience": "None"}
    spellings |= {"clip_norm": "null", "input_keys": '["X"]', "lr": "1e-2"}
    added = {"sagemaker_job_name": '"job"', "sagemaker_container_log_level": "20", "model_dir": '"s3://bucket/m"'}
    added |= {"sagemaker_estimator_module": '"sagemaker.estimator"', "_tuning_objective_metric": "final_val_loss"}
    channels = {"training": {"TrainingInputMode": "FastFile"}, "valid": {}, "extra": {}}
    lay_out(spellings | added, channels, checkpointconfig={"LocalPath": str(Path("synced").absolute())})
    save("ml/input/data/training/0.npz", **table(48))
    save("ml/input/data/valid/0.npz", **table(seed=1))

    code, log = run_container([sys.executable, "-c", RECORDING_THE_JOB])

    assert code == 0, log
    settings, channels, output = pickle.loads(Path("job.pickle").read_bytes())
    assert settings.model_dump(exclude_defaults=True) == {
        **{"model": "mlp", "epochs": 2, "batch_size": 16, "xla": "false", "normalize": "true", "learning_rate": 0.01},
        **{"metrics": ("accuracy", "recall"), "class_weight": {"0": 1, "1": 2}, "input_keys": ("X",)},
    }
    folder = Path("ml/input/data").absolute()
    assert channels == Channels(folder / "training", folder / "valid", slow=True)
    assert channels.prefers_large_reads
    assert output == Output.under(Path("ml").absolute(), checkpoints=Path("synced").absolute())
    assert "The channel 'extra' is not read" in log


@pytest.mark.parametrize(("kind", "shuffle"), [("nfs4", "blocks"), ("lustre", "blocks"), ("ext4", "rows")])
def test_efs_and_fsx_are_read_in_blocks_and_checked_in_full(kind, shuffle, monkeypatch):
    folder = save("data/train/0.npz", **table()).parent.absolute()
    Path("mounts").write_text(f"server:/ {Path.cwd()} nfs rw 0 0\nserver:/ {folder} {kind} rw 0 0\n")
    monkeypatch.setattr(entry, "MOUNTS", Path("mounts"))
    channels, settings = entry._channels(TRAIN, {"train": str(folder)}, []), parse_settings({})
    resolved = open_data(channels, settings, DataNeeds()).settings
    assert (resolved.shuffle, resolved.check) == (shuffle, "full")


def test_a_sharded_channel_sets_the_setting_and_may_bring_a_host_no_file():
    lay_out({}, {"train": SHARDED, "validation": {}}, TWO_HOSTS, "algo-2")
    code, log = run_container([sys.executable, "-c", RECORDING_THE_JOB])
    assert code == 0, log
    settings, channels, _ = pickle.loads(Path("job.pickle").read_bytes())
    assert settings.sharded == "true" and list(channels.train.iterdir()) == []

    (channels.train / "X.npy").touch()
    assert run_container()[0] == 2
    assert failure().startswith("The channel 'train' is sharded by file, which would part X.npy")


@pytest.mark.parametrize(
    ("hyperparameters", "channels", "cause"),
    [
        ({"bach_size": "8"}, TRAIN, "There is no setting 'bach_size'. Did you mean 'batch_size'?"),
        ({}, {"train": {"TrainingInputMode": "Pipe"}}, "The channel 'train' uses Pipe mode"),
        ({}, {"train": SHARDED, "code": SHARDED}, "The channel 'code' is ShardedByS3Key"),
        ({}, {"train": {}, "training": {}}, "The channels 'train', 'training' mean the same"),
        ({}, {}, "The job has no channel named train"),
        ({"sagemaker_program": "absent.py"}, TRAIN, "sagemaker_program is 'absent.py', but"),
    ],
)
def test_a_wrong_job_exits_2_with_the_cause_first_in_the_failure_file(hyperparameters, channels, cause):
    lay_out(hyperparameters, channels, TWO_HOSTS)
    code, log = run_container()
    assert code == 2
    assert failure().startswith(cause)
    assert cause in log and "Traceback" not in log


def script(name, text, **hyperparameters):
    Path("ml/input/data/code").mkdir(parents=True)
    Path("ml/input/data/code", name).write_text(text)
    lay_out({"sagemaker_program": name, **hyperparameters}, {"code": {}})


def test_a_script_from_s3_gets_its_arguments_its_cluster_and_its_own_exit_code(bucket):
    Path("source").mkdir()
    Path("source/helper.py").write_text("CODE = 7")
    Path("source/train.py").write_text("""
import json, os, sys
import helper
from tapetrain.hosts.addresses import Hosts
if __name__ == "__main__":
    hosts, interface = Hosts.from_tf_config(), os.environ["NCCL_SOCKET_IFNAME"]
    print(json.dumps([sys.argv[1:], os.environ["SM_CHANNEL_TRAIN"], hosts.addresses, hosts.index, interface]))
    sys.exit(helper.CODE)
""")
    bucket.put_object(Key="sourcedir.tar.gz", Body=packed("source"))
    sdk = {"sagemaker_program": "train.py", "sagemaker_submit_directory": "s3://bucket/sourcedir.tar.gz", "size": 3}
    sdk |= {"sagemaker_region": "us-east-1", "note": "a b; $(c)"}
    lay_out({name: json.dumps(value) for name, value in sdk.items()}, TRAIN, TWO_HOSTS, "algo-2")
    code, log = run_container()
    assert code == 7, log
    assert json.loads(log.splitlines()[-1]) == [
        ["--note", "a b; $(c)", "--size", "3"],
        str(Path("ml/input/data/train").absolute()),
        ["algo-1:8890", "algo-2:8890"],
        1,
        "lo",
    ]


def test_a_script_is_the_containers_process_and_sigterm_reaches_it():
    script(
        "wait.py",
        "import os, time\ntry: print('pid', os.getpid(), flush=True); time.sleep(60)\nfinally: print('saved')",
    )
    with start_container() as process:
        assert next(line for line in process.stdout if line.startswith("pid")) == f"pid {process.pid}\n"
        process.send_signal(signal.SIGTERM)
        assert process.stdout.read() == "saved\n"
    assert process.returncode == 143
    assert not Path("ml/output/failure").exists()


def test_a_scripts_exception_is_the_failure_reason():
    script("fail.py", "raise ValueError('no such column')")
    assert run_container()[0] == 1
    assert failure().startswith("ValueError: no such column\n\nTraceback")


def test_a_shell_script_gets_its_arguments_as_text():
    script("run.sh", 'echo "$2"; exit 5', note="$(echo a); b")
    code, log = run_container()
    assert (code, log.splitlines()[-1]) == (5, "$(echo a); b")
