"""What goes to S3 and what comes back, against moto."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from cloud.cloud_support import JOB, keys, packed, sent, uris
from support import ROOT, command, save, table, trained
from tapetrain.base.folders import Output
from tapetrain.cloud.launcher.launch import volume

LAUNCH = ("launch", *JOB, "--no-wait")


def uploaded(bucket, calls, channel):
    return keys(bucket, uris(sent(calls, "CreateTrainingJob")[-1])[channel].removeprefix("s3://bucket/"))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_only_missing_archives_are_uploaded_and_changed_data_gets_a_new_prefix(bucket, calls):
    large = save("data/a.npz", **table(2400, features=1000))
    save("data/more/b.npz", **table(features=1000))
    write({"data/notes.txt": "private"})
    assert command(*LAUNCH, "--train", "data", "--kms-key", "alias/k") == 0
    assert uploaded(bucket, calls, "train") == ["a.npz", "more/b.npz"]
    assert len(sent(calls, "UploadPart")) == 2
    first, second = (bucket.Object(key) for key in keys(bucket))
    assert first.get()["Body"].read() == large.read_bytes()
    assert first.ssekms_key_id == second.ssekms_key_id == "alias/k"

    second.delete()
    calls.clear()
    assert command(*LAUNCH, "--train", "data") == 0
    assert [call["Key"] for call in sent(calls, "PutObject")] == [second.key]
    assert not sent(calls, "UploadPart")

    save("data/more/b.npz", **table(features=1000, seed=1))  # The same size.
    assert command(*LAUNCH, "--train", "data") == 0
    assert len(keys(bucket)) == 4


def test_a_model_travels_with_its_imports_or_with_the_folder_of_code(bucket, calls):
    write(
        {
            "src/net.py": "import os, parts.dense\ndef build(): ...",
            "src/parts/dense.py": "from sizes import N",
            "src/sizes.py": "N=1",
        }
    )
    write({"src/other.py": "", "src/weights.h5": "", "src/.env": "", "src/.git/config": ""})
    data = ("--train", save("train.npz", **table()))
    assert command(*LAUNCH, *data, "--model", "src/net.py:build") == 0
    assert uploaded(bucket, calls, "code") == ["net.py", "parts/dense.py", "sizes.py"]
    assert command(*LAUNCH, *data, "--model", "net.py:build", "--code", "src") == 0
    assert uploaded(bucket, calls, "code") == ["net.py", "other.py", "parts/dense.py", "sizes.py", "weights.h5"]
    assert [request["HyperParameters"]["model"] for request in sent(calls, "CreateTrainingJob")] == ["net.py:build"] * 2


def test_data_in_s3_is_measured_with_what_inflating_it_needs(bucket, calls, monkeypatch):
    np.savez_compressed("shard.npz", X=np.zeros((100, 2500), np.float32))
    for name in ("data/0.npz", "data/1.npz"):
        bucket.upload_file("shard.npz", name)
    monkeypatch.setattr(volume, "_MARGIN", 1e4)  # 100 kB count as a gigabyte.
    assert command(*LAUNCH, "--train", "s3://bucket/data/") == 0
    assert sent(calls, "CreateTrainingJob")[0]["ResourceConfig"]["VolumeSizeInGB"] == 30 + 20
    assert command(*LAUNCH, "--train", "s3://bucket/data/", "--shuffle", "blocks") == 0  # Inflated in place.
    assert sent(calls, "CreateTrainingJob")[1]["ResourceConfig"]["VolumeSizeInGB"] == 30


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ("--train", "s3://bucket/typo/"),
            "There is no .npz, .npy, .csv, .tsv, .jsonl or .parquet file under s3://bucket/typo/",
        ),
        (("--train", "s3://bucket/torn/"), "s3://bucket/torn/0.npz is not a whole .npz"),
        (("--test", "s3://bucket/torn/", "--shuffle", "blocks"), "s3://bucket/torn/0.npz is not a whole .npz"),
        (("--train", "s3://other/data/"), "There is no bucket other"),
        (("--resume-from", "s3://bucket/torn/"), "has no checkpoint to resume from"),
        (("--code", "s3://bucket/torn", "--model", "net.py:build"), "net.py is not under s3://bucket/torn/, which has"),
        (
            ("--model", "s3://bucket/old.keras"),
            "old.keras is not under s3://bucket/old.keras, which has 'old.keras.gz'",
        ),
        (("--resume-from", "s3://bucket/runs/used/checkpoints/"), "has no checkpoint to resume from"),
        (("--name", "used"), "holds checkpoints already"),
    ],
)
def test_what_s3_shows_to_be_wrong_starts_no_job(flags, message, bucket, calls, capsys):
    bucket.put_object(Key="torn/0.npz", Body=b"PK")
    bucket.put_object(Key="old.keras.gz", Body=b"")
    bucket.put_object(Key="runs/used/checkpoints/checkpoint-00000001.npz", Body=b"")
    assert command(*LAUNCH, "--train", save("train.npz", **table()), *flags) == 2
    assert message in capsys.readouterr().err
    assert not sent(calls, "CreateTrainingJob")


def test_resuming_copies_the_earlier_jobs_checkpoints(bucket, capsys):
    data = ("--train", save("train.npz", **table()))
    assert command(*LAUNCH, *data, "--name", "run-1", "--json") == 0
    assert json.loads(capsys.readouterr().out)["checkpoints"] == "s3://bucket/runs/run-1/checkpoints/"
    pair = ["checkpoint-00000002.json", "checkpoint-00000002.npz"]
    for name in (*pair, f"{pair[1]}.sagemaker-uploaded", "earlier-1/checkpoints/checkpoint-00000009.npz"):
        bucket.put_object(Key=f"runs/run-1/checkpoints/{name}", Body=name)
    assert command(*LAUNCH, *data, "--name", "run-2", "--resume-from", "run-1") == 0
    assert keys(bucket, "runs/run-2/checkpoints/") == pair
    assert len(keys(bucket, "runs/run-1/checkpoints/")) == 4


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (("--epochs", 9, "--micro-batch-size", 3), None),
        (("--seed", 1), "seed was 0 and is 1"),
        (("--model-units", 8), "the model's settings was {'model_units': 4,"),
    ],
)
def test_resuming_with_other_settings_is_refused_before_any_copy(flags, difference, bucket, capsys):
    stored = ROOT / "tests/stored/checkpoint-v1"
    for file in stored.glob("checkpoint-*"):
        bucket.upload_file(str(file), f"earlier/{file.name}")
    same = ("--train", stored / "train.npz", "--config", stored / "settings.json", "--model", "mlp")
    assert command(*LAUNCH, *same, *flags, "--resume-from", "s3://bucket/earlier") == (2 if difference else 0)
    if difference:
        assert difference in capsys.readouterr().err and not keys(bucket, "runs/")


@pytest.mark.parametrize(
    ("name", "kind"),
    [("../../../outside", tarfile.REGTYPE), ("{here}/outside", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)],
)
def test_download_refuses_what_could_lead_outside(name, kind, bucket, capsys):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("fine"))
        member = tarfile.TarInfo(name.format(here=Path.cwd()))
        member.type, member.linkname = kind, ".."
        archive.addfile(member)
    bucket.put_object(Key="model.tar.gz", Body=content.getvalue())
    assert command("download", "s3://bucket/model.tar.gz", "--output", "out") == 2
    assert "no plain file inside it" in capsys.readouterr().err
    assert list(Path().rglob("*")) == [Path("out")]


def test_download_refuses_a_torn_archive_and_overwrites_nothing(bucket, capsys):
    write({"made/1/saved_model.pb": "new", "out/model/mine": "old"})
    bucket.put_object(Key="whole.tar.gz", Body=packed("made"))
    bucket.put_object(Key="torn.tar.gz", Body=packed("made")[:-4])
    for name, output, message in (
        ("torn", "new", "not a whole"),
        ("whole", "out", "not empty"),
        ("no", "new", "no obj"),
    ):
        assert command("download", f"s3://bucket/{name}.tar.gz", "--output", output) == 2
        assert message in capsys.readouterr().err
    assert not any(Path("new").iterdir())
    assert list(Path("out/model").iterdir()) == [Path("out/model/mine")]


def test_a_checkpoint_of_todays_format_is_compared_too(bucket, capsys):
    trained(None, table(), checkpoints="c", model_units=2)
    for file in Path("c").iterdir():
        bucket.upload_file(str(file), f"earlier/{file.name}")
    resuming = (*LAUNCH, "--train", "train.npz", "--model-units", 2, "--resume-from", "s3://bucket/earlier/")
    assert command(*resuming, "--seed", 1) == 2
    assert "other settings: seed was 0 and is 1. " in capsys.readouterr().err
    assert command(*resuming, "--epochs", 7) == 0


def test_a_download_stays_out_of_a_running_jobs_output(bucket, capsys):
    write({"made/1/saved_model.pb": "new"})
    bucket.put_object(Key="model.tar.gz", Body=packed("made"))
    with Output.under(Path("out")).claimed():
        assert command("download", "s3://bucket/model.tar.gz", "--output", "out") == 2
    assert "Another job is running" in capsys.readouterr().err
    assert not any(Path("out/model").iterdir())


@pytest.mark.parametrize("end", ["", "/"])
def test_an_uncompressed_artifact_is_downloaded_into_the_same_tree(end, bucket, capsys):
    files = ("model/000000001/saved_model.pb", "model/model.keras", "output/metrics.json")
    for name in (*files, "model/000000001/assets/", "model-old/other"):
        bucket.put_object(Key=f"job/output/{name}", Body=name)
    assert command("download", f"s3://bucket/job/output/model{end}", "--output", "out") == 0
    found = {str(path): path.read_text() for path in Path("out").rglob("*") if path.is_file()}
    assert found == {f"out/{name.replace('output', 'output/data')}": name for name in files}

    bucket.put_object(Key="job/output/model/../../../outside", Body="")
    assert command("download", f"s3://bucket/job/output/model{end}", "--output", "other") == 2
    assert "no plain file inside it" in capsys.readouterr().err and not any(Path("other").iterdir())
