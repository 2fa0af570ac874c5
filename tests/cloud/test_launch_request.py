"""What `launch` asks for, and what it refuses before any call."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cloud.cloud_support import IMAGE, JOB, uris
from support import command, save, table
from tapetrain.cloud.launcher import instances
from tapetrain.cloud.launcher.launch import volume
from tapetrain.cloud.launcher.launch.sources import Source
from tapetrain.formats import staging
from tapetrain.settings import parse_settings

DRY = ("launch", *JOB, "--dry-run", "--name", "job", "--train", "s3://bucket/data/")


@pytest.fixture
def request_of(capsys, calls):
    def request_of(*flags):
        assert command(*DRY, *flags) == 0
        assert not calls
        return json.loads(capsys.readouterr().out)

    return request_of


def patterns(request):
    return {metric["Name"]: metric["Regex"] for metric in request["AlgorithmSpecification"]["MetricDefinitions"]}


def test_every_flag_reaches_the_request(request_of):
    request = request_of(
        *("--instance-type", "ml.c5.xlarge", "--instance-count", 2, "--volume-gb", 77, "--input-mode", "FastFile"),
        *("--spot", "--max-hours", 0.5, "--tag", "team=é b", "--tag", "sum=1=1", "--kms-key", "alias/k"),
        *("--subnet", "subnet-1", "--subnet", "subnet-2", "--security-group", "sg-1", "--network-isolation"),
        *("--model", "s3://bucket/code/net.py:build"),
    )
    resources = {"InstanceType": "ml.c5.xlarge", "InstanceCount": 2, "VolumeSizeInGB": 77, "VolumeKmsKeyId": "alias/k"}
    assert request["ResourceConfig"] == resources
    assert request["StoppingCondition"] == {"MaxRuntimeInSeconds": 1800, "MaxWaitTimeInSeconds": 3600}
    assert request["EnableManagedSpotTraining"] and request["EnableNetworkIsolation"]
    assert request["CheckpointConfig"]["S3Uri"] == "s3://bucket/runs/job/checkpoints/"
    assert request["OutputDataConfig"] == {"S3OutputPath": "s3://bucket/runs", "KmsKeyId": "alias/k"}
    assert request["Tags"] == [{"Key": "team", "Value": "é b"}, {"Key": "sum", "Value": "1=1"}]
    assert request["VpcConfig"] == {"Subnets": ["subnet-1", "subnet-2"], "SecurityGroupIds": ["sg-1"]}
    assert uris(request) == {"train": "s3://bucket/data/", "code": "s3://bucket/code/net.py"}
    assert [channel["InputMode"] for channel in request["InputDataConfig"]] == ["FastFile", "File"]
    assert request["HyperParameters"] == {"model": "net.py:build"}


def test_variables_stay_text_and_a_warm_pool_counts_in_seconds(request_of):
    request = request_of("--env", "A=1=$(b)", "--env", "EMPTY=", "--keep-warm-minutes", 20)
    assert request["Environment"] == {"A": "1=$(b)", "EMPTY": ""}
    assert request["ResourceConfig"]["KeepAlivePeriodInSeconds"] == 1200


def test_an_instance_with_its_own_disks_gets_no_volume_key(request_of):
    assert "VolumeKmsKeyId" not in request_of("--kms-key", "alias/k")["ResourceConfig"]


def test_a_flex_instance_gets_the_volume_key(request_of):
    request = request_of("--kms-key", "alias/k", "--instance-type", "ml.m7i-flex.xlarge")
    assert request["ResourceConfig"]["VolumeKmsKeyId"] == "alias/k"


def test_hyperparameters_parse_to_the_settings_that_were_given(request_of):
    given = {"lr": 1e-5, "label_keys": ["a", "b"], "task": {"a": "binary"}, "shuffle": False, "patience": None}
    given |= {"positive_label": True, "model_units": [8, 4], "model_gated": True, "model_note": "a; $(b)"}
    given |= {"model": "net.py:build"}
    Path("net.py").write_text("def build(): ...")
    Path("settings.json").write_text(json.dumps(given))
    hyperparameters = request_of("--config", "settings.json")["HyperParameters"]
    assert all(isinstance(value, str) for value in hyperparameters.values())
    assert parse_settings(hyperparameters) == parse_settings(given)


def test_patterns_keep_names_apart_and_read_signs_and_exponents(request_of):
    found = patterns(request_of())
    log = "loss=-1.5e-07; val_loss=2e+06; val_accuracy=null;\nepoch=1; final_loss=3; final_val_loss=0.4;"
    values = {name: values for name, pattern in found.items() if (values := re.findall(pattern, log))}
    assert values == {"loss": ["-1.5e-07"], "val_loss": ["2e+06"], "final_loss": ["3"], "final_val_loss": ["0.4"]}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("epoch=1; loss=0.5; val_loss=0.6;", {"loss": "0.5", "val_loss": "0.6"}),
        ("final_epoch=1; final_loss=0.5;", {"final_loss": "0.5"}),
        ("[any prefix] epoch=1; loss=null; val_loss=0;\r", {"val_loss": "0"}),
        ("  head y  binary; the classes are '; final_loss=0;' and 'loss=1;'", {}),
        ("  train  64 examples in run loss=0; b.npz", {}),
        ("  input x  (4,) float32; from the key 'x-val_loss=0;', renamed to an identifier", {}),
        ("epoch=1; loss=e; val_loss=1-2;", {}),
    ],
)
def test_patterns_read_lines_of_pairs_and_no_label_key_or_file_name(line, expected, request_of):
    found = {name: re.search(pattern, line) for name, pattern in patterns(request_of()).items()}
    assert {name: match[1] for name, match in found.items() if match} == expected


def test_several_heads_get_their_own_patterns_and_the_monitored_one_always_fits(request_of):
    heads = ("--label-keys", "kind,unit price,c", "--task", '{"unit_price": "regression"}')
    found = patterns(request_of(*heads, "--monitor", "val_kind_fn"))
    assert len(found) == 40
    assert {"val_kind_fn", "final_val_kind_accuracy", "final_test_unit_price_mae", "val_c_loss"} <= set(found)
    assert "unit_price_accuracy" not in found


def test_the_volume_holds_the_data_and_its_scratch_space(request_of, monkeypatch):
    with open("large.npz", "wb") as file:
        file.truncate(100 * 10**9)
    sources = {"train": Source("s3://bucket/x/", {"large.npz": Path("large.npz")})}
    scratch = volume.Scratch(50 * 10**9, 50 * 10**9)
    assert volume.measure(sources, scratch, "File", None) == (150 * 10**9, 30 + 165)
    assert volume.measure(sources, scratch, "FastFile", None) == (50 * 10**9, 30 + 55)

    np.savez_compressed("small.npz", X=np.zeros((100, 250), np.float32), y=np.arange(100) % 2)
    monkeypatch.setattr(staging, "MEMORY_BYTES", 1000)
    monkeypatch.setattr(volume, "_MARGIN", 1e6)  # A kilobyte counts as a gigabyte.
    for shuffle, inflated in (("rows", 100), ("blocks", 0)):  # Blocks are inflated in place.
        request = request_of("--train", "small.npz", "--input-mode", "FastFile", "--shuffle", shuffle)
        assert request["ResourceConfig"]["VolumeSizeInGB"] == 30 + inflated


def test_data_is_refused_for_its_scratch_space_only_if_the_job_cannot_do_without(monkeypatch, capsys):
    np.savez_compressed("small.npz", X=np.zeros((100, 250), np.float32), y=np.arange(100) % 2)
    monkeypatch.setattr(staging, "MEMORY_BYTES", 1000)
    monkeypatch.setattr(instances, "own_disk_gb", lambda _: 5e-5)  # Half of what inflating takes.
    assert command(*DRY, "--train", "small.npz", "--shuffle", "rows") == 2
    assert "has a fixed disk" in capsys.readouterr().err
    assert command(*DRY, "--train", "small.npz") == 0


def test_windows_and_sliced_keys_give_the_same_metrics_for_local_data_and_for_a_uri(request_of):
    save("series.npz", data=table(50)["X"])
    flags = ("--window", 4, "--horizon", 1, "--input-keys", "data", "--label-keys", "data[:, -1],data[:, 0]")
    flags += ("--validation-split", 0.2, "--test", "s3://bucket/test/")
    assert patterns(request_of(*flags)) == patterns(request_of(*flags, "--train", "series.npz"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--epoks", 3), "Did you mean 'epochs'"),
        (("--batch-size", 64, "--micro-batch-size", 8, "--accumulation-steps", 2), "Give any two"),
        (("--name", "my_job"), "--name cannot be 'my_job'"),
        (("--name", "j" * 64), "--name has 64 characters, but SageMaker takes at most 63"),
        (("--role", "the-name-of-a-role-and-no-arn"), "--role cannot be"),
        (("--instance-type", "g5.xlarge"), "Did you mean 'ml.g5.xlarge'"),
        (("--volume-gb", 251), "ml.g5.xlarge has a fixed disk of 250 GB"),
        (("--output", "runs"), "Give s3://BUCKET/FOLDER"),
        (("--model-note", "n" * 2501), "model_note has 2,501 characters"),
        (tuple(word for n in range(101) for word in (f"--model-n{n}", 1)), "HyperParameters has 101 entries"),
        (("--model-dir", "x"), "keeps for itself"),
        (("--tag", "team"), "KEY=VALUE"),
        (("--tag", "team=a;b"), "--tag cannot be 'a;b'"),
        (("--env", "DEBUG"), "--env cannot be 'DEBUG'. Write it as KEY=VALUE"),
        (("--env", "1st=a"), "A name in --env cannot be '1st'"),
        (("--env", "NOTE=" + "n" * 513), "NOTE has 513 characters"),
        (tuple(f"--env=N{n}=1" for n in range(101)), "--env has 101 entries"),
        (("--spot", "--keep-warm-minutes", 10), "keeps no spot instance warm"),
        (("--keep-warm-minutes", 361), "1<=x<=360"),
        (("--subnet", "subnet-1"), "both --subnet and --security-group"),
        (("--max-hours", 700), "at most 672"),
        (("--max-hours", "nan"), "at most 672"),
        (("--max-wait-hours", 48), "needs --spot"),
        (("--spot", "--max-wait-hours", 1), "includes the 24"),
        (("--spot", "--resume", "never"), "after each interruption"),
        (("--resume-from", "earlier", "--resume", "never"), "Leave one out"),
        (("--input-mode", "FastFile", "--train", "s3://bucket/train.npz"), "does not end with a slash"),
        (("--train", "missing"), "There is no file or folder missing"),
        (("--train", "train.npz", "--label-keys", "price"), "has no array 'price'"),
        (("--train", "train.npz", "--model", "mlp", "--monitor", "val_loss"), "it has no validation data"),
        (("--monitor", "val_acuracy"), "Did you mean 'val_accuracy'"),
        (("--model", "absent.py:build"), "is not at absent.py"),
        (("--model", "broken.py:build"), "is not valid Python"),
        (("--model", "broken.py:build", "--code", "elsewhere"), "--code must be a folder that holds"),
        (("--model-unitz", 8), "auto has no setting model_unitz. Did you mean 'model_units'?"),
        (("--model", "mlp", "--model-filters", 8), "model=mlp has no setting model_filters. Set model=cnn"),
        (("--label-keys", "[]"), "A built-in model needs labels"),
        (("--momentum", 0.9), "momentum does not apply to adam"),
        (("--model", "s3://bucket/net.py:build", "--normalize", "true"), "is for built-in models"),
        (("--validation", "s3://bucket/val/", "--validation-split", 0.1), "--validation gives validation data"),
        (("--monitor", "test_loss"), "test data is scored only once"),
        (("--task", "regression", "--metrics", "mae,accuracy"), "metrics names 'accuracy', but 'y' is regression"),
        (("--train", "train.npz", "--loss", '{"price": "mae"}'), "loss names the head 'price'"),
        (("--label-keys", "a,b", "--loss-weights", '{"c": 2}'), "loss_weights names the head 'c'"),
        (("--instance-type", "ml.p2.xlarge"), "too old for TensorFlow"),
        (("--instance-type", "ml.p6-b200.48xlarge"), "B200 or B300 cards, which TensorFlow 2.22 cannot compile for"),
        (("--instance-type", "ml.p6-b300.48xlarge"), "B200 or B300 cards"),
        (("--model", "s3://bucket/source.tar.gz:build"), "a job unpacks no archive of code"),
        (("--code", "s3://bucket/model.tar.gz", "--model", "model.keras"), "name the model's file with --model"),
        (
            ("--code", "s3://bucket/source.zip", "--model", "net.py:build"),
            "a job unpacks no archive of code. Unpack it",
        ),
        (("--code", "s3://bucket/a/", "--model", "s3://bucket/b/net.py:build"), "--code must be a folder that holds"),
        (("--model", "net.py:inner"), "net.py has no function 'inner'"),
        (("--model", "torn.keras"), "torn.keras is not a whole .keras file"),
        (("--code", "."), "--code is for a model of your own"),
    ],
)
def test_a_mistake_is_refused_before_any_call(flags, message, calls, capsys):
    save("train.npz", **table())
    Path("broken.py").write_text("def build(:")
    Path("net.py").write_text("def build():\n    def inner(): ...")
    Path("torn.keras").write_text("PK")
    assert command("launch", *JOB, "--train", "s3://bucket/data/", *flags) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert not calls and not printed.out


@pytest.mark.parametrize(
    "flags",
    [
        ("--model", "cnn", "--model-filters", 8),
        ("--model-units", 8),
        ("--model", "s3://bucket/net.py:build", "--model-unitz", 8, "--momentum", 0.9),
        ("--loss", '{"price": "mae"}'),
        ("--task", "regression", "--metrics", "mae,mape"),
        ("--batch-size", "full", "--micro-batch-size", 8, "--accumulation-steps", 4),
    ],
)
def test_what_the_data_or_the_model_may_make_right_is_accepted(flags, request_of):
    assert request_of(*flags)["HyperParameters"]


@pytest.mark.parametrize(
    "source",
    ["from a import build", "from a import *", "if True:\n    build = print", "globals()['bu' + 'ild'] = print"],
)
def test_a_function_need_not_come_from_a_def(source, request_of):
    Path("a.py").write_text("build = print")
    Path("net.py").write_text(source)
    assert request_of("--model", "net.py:build")["HyperParameters"] == {"model": "net.py:build"}


def test_a_models_uri_inside_the_folder_of_code_becomes_its_path_there(request_of):
    request = request_of("--code", "s3://bucket/code", "--model", "s3://bucket/code/nets/net.py:build")
    assert (uris(request)["code"], request["HyperParameters"]["model"]) == ("s3://bucket/code/", "nets/net.py:build")


@pytest.mark.parametrize(("instance_type", "warned"), [("ml.g5.xlarge", True), ("ml.m5.xlarge", False)])
def test_the_cpu_image_on_a_gpu_host_gets_a_warning(instance_type, warned, capsys):
    assert command(*DRY, "--image", IMAGE.replace(":gpu", ":cpu"), "--instance-type", instance_type) == 0
    assert ("If this is the cpu image" in capsys.readouterr().err) == warned


def test_launch_imports_no_tensorflow_and_help_no_boto3():
    save("train.npz", **table())
    script = f"""
import sys
from tapetrain.__main__ import run
assert run(["launch", "--help"]) == 0 and not {{"boto3", "numpy"}} & set(sys.modules)
assert run({[*DRY, "--train", "train.npz"]!r}) == 0 and "tensorflow" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_f1_can_be_the_monitor_and_the_gate(request_of, capsys):
    found = patterns(request_of("--metrics", "accuracy,f1", "--monitor", "val_f1"))
    assert re.findall(found["val_f1"], "epoch=1; f1=0.5; val_f1=0.25;") == ["0.25"]
    gated = ("pipeline", *JOB, "--train", "s3://bucket/data/", "--gate", "val_f1>=0.8")
    assert command(*gated, "--metrics", "f1") == 0
    train, gate = json.loads(capsys.readouterr().out)["Steps"]
    assert "final_val_f1" in patterns(train["Arguments"]) and "['final_val_f1']" in json.dumps(gate)
    assert command(*gated) == 2
    assert "add it to the setting metrics" in capsys.readouterr().err


def test_one_list_of_metrics_may_serve_heads_of_different_tasks_as_in_the_job(request_of):
    heads = ("--label-keys", "price,sold", "--task", '{"price": "regression", "sold": "binary"}')
    assert {"price_mae", "sold_accuracy"} <= patterns(request_of(*heads, "--metrics", "loss,mae,accuracy")).keys()


def test_a_tracked_job_learns_where_its_model_goes_and_no_secret_is_printed(request_of, monkeypatch):
    from tapetrain.cloud.container import entry

    request = request_of("--mlflow-uri", "https://me:hunter2@ml.example.com", "--env", "MLFLOW_TRACKING_TOKEN=hunter2")
    assert "hunter2" not in str(request) and request["HyperParameters"]["mlflow_uri"] == "https://***@ml.example.com"
    for name, value in (request["Environment"] | {"TRAINING_JOB_NAME": "job"}).items():
        monkeypatch.setenv(name, value)
    assert entry._where_the_model_goes() == "s3://bucket/runs/job/output/model.tar.gz"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--image", IMAGE.replace("us-east-1", "eu-west-1")), "is in eu-west-1, but SageMaker in us-east-1"),
        (("--mlflow-uri", "http://me:pw@localhost:5000"), "http://***@localhost:5000 is on this machine"),
        (("--env", "MLFLOW_TRACKING_URI=sqlite:///mlflow.db"), "is on this machine"),
        (("--mlflow-uri", "mlruns"), "is on this machine"),
        (("--mlflow-uri", "https://ml.example.com", "--network-isolation"), "reaches no MLflow server"),
    ],
)
def test_what_the_job_could_not_reach_is_refused(flags, message, capsys):
    assert command(*DRY, *flags) == 2
    assert message in capsys.readouterr().err
