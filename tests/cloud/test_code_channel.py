"""The files of the settings `model`, `callbacks` and `augment` reach the job."""

import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from cloud.cloud_support import JOB, keys, sent, uris
from support import ROOT, command, fit, save, table
from tapetrain.base.job_files import CLASS_FILES

LAUNCH = ("launch", *JOB, "--no-wait", "--train", "train.npz")


@pytest.fixture(autouse=True)
def project():
    save("train.npz", **table())
    for name, text in {
        "p/a/net.py": "build = make = 1",
        "p/b/calls.py": "import aid\nmake = 1",
        "p/b/aid.py": "",
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("model", "callbacks", "expected", "files"),
    [
        ("mlp", "p/b/calls.py:make", ("mlp", "calls.py:make"), ["aid.py", "calls.py"]),
        ("p/a/net.py:build", "p/a/net.py:make", ("net.py:build", "net.py:make"), ["net.py"]),
        (
            *("p/a/net.py:build", "p/b/calls.py:make", ("a/net.py:build", "b/calls.py:make")),
            ["a/net.py", "b/aid.py", "b/calls.py"],
        ),
        ("mlp", "s3://bucket/code/calls.py:make", ("mlp", "calls.py:make"), [""]),
    ],
)
def test_the_callbacks_file_is_in_the_code_channel(model, callbacks, expected, files, bucket, calls):
    bucket.put_object(Key="code/calls.py", Body="")
    assert command(*LAUNCH, "--model", model, "--callbacks", callbacks) == 0
    (request,) = sent(calls, "CreateTrainingJob")
    assert (request["HyperParameters"]["model"], request["HyperParameters"]["callbacks"]) == expected
    assert keys(bucket, uris(request)["code"].removeprefix("s3://bucket/")) == files


def test_the_augmentations_file_travels_beside_the_models(bucket, calls):
    assert command(*LAUNCH, "--model", "p/a/net.py:build", "--augment", "p/b/calls.py:make") == 0
    (request,) = sent(calls, "CreateTrainingJob")
    assert request["HyperParameters"] == {"model": "a/net.py:build", "augment": "b/calls.py:make"}
    assert keys(bucket, uris(request)["code"].removeprefix("s3://bucket/")) == ["a/net.py", "b/aid.py", "b/calls.py"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--augment", "p/b/calls.py:flip"), "has no function 'flip'. Check --augment"),
        (("--augment", "absent.py:flip", "--code", "s3://bucket/code/"), "augmentation's file absent.py is not under"),
        (("--callbacks", "p/b/calls.py:absent"), "has no function 'absent'. Check --callbacks"),
        (("--callbacks", "absent.py:make"), "The callbacks' file is not at absent.py"),
        (("--callbacks", "p/b/calls.py:make", "--code", "p/a"), "holds the callbacks' file"),
        (("--callbacks", "p/b/calls.py:make", "--model", "s3://bucket/m.keras"), "cannot bring both"),
        (("--callbacks", "absent.py:make", "--code", "s3://bucket/code/"), "absent.py is not under"),
        (("--loss-weights", 0), "loss_weights are all 0"),
    ],
)
def test_what_the_job_would_fail_on_is_refused(flags, message, bucket, calls, capsys):
    bucket.put_object(Key="code/calls.py", Body="")
    assert command(*LAUNCH, *flags) == 2
    assert message in capsys.readouterr().err
    assert not sent(calls, "CreateTrainingJob")


@pytest.mark.parametrize(
    ("model", "setting", "channel"),
    [
        ("s3://bucket/first/output/model.tar.gz", "model.tar.gz", "s3://bucket/first/output/model.tar.gz"),
        ("s3://bucket/first", "./", "s3://bucket/first/"),
    ],
)
def test_an_earlier_jobs_model_is_the_code_channel(model, setting, channel, bucket, calls):
    bucket.put_object(Key="first/output/model.tar.gz", Body="")
    assert command(*LAUNCH, "--model", model) == 0
    (request,) = sent(calls, "CreateTrainingJob")
    assert (request["HyperParameters"]["model"], uris(request)["code"]) == (setting, channel)


def test_a_local_runs_folder_sends_its_model_and_its_classes(bucket, calls):
    shutil.copytree(ROOT / "tests/stored/model-v1", "run/model")
    zipfile.ZipFile("run/model/model.keras", "w").close()
    assert command(*LAUNCH, "--model", "run") == 0
    (request,) = sent(calls, "CreateTrainingJob")
    assert request["HyperParameters"]["model"] == "model.keras"
    assert keys(bucket, uris(request)["code"].removeprefix("s3://bucket/")) == sorted(["model.keras", *CLASS_FILES])


def test_a_local_job_fine_tunes_a_model_in_s3(bucket, capsys):
    first = fit("mlp", output="first")["final"]["loss"]
    with tarfile.open("model.tar.gz", "w:gz") as archive:
        archive.add("first/model", ".")
    bucket.upload_file("model.tar.gz", "first/output/model.tar.gz")
    assert fit("s3://bucket/first")["final"]["loss"] < first
    assert command("train", "--train", "train.npz", "--output", "other", "--model", "s3://bucket/absent") == 2
    assert "There is no model at" in capsys.readouterr().err
