"""Which objects a channel's S3 URI brings to the job."""

import json

import pandas as pd
import pytest

from cloud.cloud_support import JOB, sent, uris
from support import command, prepared, save, table

LAUNCH = ("launch", *JOB, "--no-wait")
FOLDERS = {name: f"s3://bucket/data/{name}" for name in ("train", "validation", "test", "code")}
FLAGS = (*(word for name, uri in FOLDERS.items() for word in (f"--{name}", uri)), "--model", "net.py:build")


@pytest.fixture
def put(bucket):
    archive = save("shard.npz", **table()).read_bytes()

    def put(*names):
        for name in names:
            bucket.put_object(Key=f"data/{name}", Body=b"def build(): ..." if name.endswith(".py") else archive)

    return put


def test_every_folder_gets_its_slash_in_a_job_and_in_a_pipeline(put, calls, capsys):
    put("train/0.npz", "validation/0.npz", "test/0.npz", "code/net.py", "train_old/0.npz", "test.npz", "code2/net.py")
    expected = {name: f"{uri}/" for name, uri in FOLDERS.items()}
    assert command(*LAUNCH, *FLAGS) == command("pipeline", *JOB, *FLAGS, "--create") == 0
    assert uris(sent(calls, "CreateTrainingJob")[0]) == expected
    parameters = json.loads(sent(calls, "CreatePipeline")[0]["PipelineDefinition"])["Parameters"]
    defaults = {parameter["Name"]: parameter["DefaultValue"] for parameter in parameters}
    assert {name[:-3].lower(): uri for name, uri in defaults.items() if name.endswith("Uri")} == expected
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prefix", "matched"),
    [("part", "4 objects: 'part-1.npz', 'part-1.npz.old.npz', 'parts/'"), ("part-1.npz", "2 objects"), ("a.npz", "")],
)
def test_a_key_prefix_stays_and_says_what_it_matched(prefix, matched, put, calls, capsys):
    put("a.npz", "part-1.npz", "part-1.npz.old.npz", "parts/0.npz", "parts/1.npz")
    uri = f"s3://bucket/data/{prefix}"
    assert command(*LAUNCH, "--train", uri) == 0
    assert uris(sent(calls, "CreateTrainingJob")[0]) == {"train": uri}
    warning = capsys.readouterr().err
    assert f"{uri} is a key prefix, so the train channel gets {matched}" in warning if matched else not warning


def test_an_empty_folder_does_not_fall_back_on_its_neighbour(put, capsys):
    put("train/", "train_old/0.npz")
    assert command(*LAUNCH, "--train", "s3://bucket/data/train") == 2
    assert (
        "There is no .npz, .npy, .csv, .tsv, .jsonl or .parquet file under s3://bucket/data/train/."
        in capsys.readouterr().err
    )


@pytest.mark.parametrize("words", [("launch", "--dry-run"), ("pipeline",), ("pipeline", "--step-functions")])
def test_printing_asks_nothing_and_warns_of_each_uri_that_may_be_a_folder(words, calls, capsys):
    clear = ("--validation", "s3://bucket/data/validation/", "--test", "s3://bucket/data/test.npz")
    assert command(*words, *JOB, *FLAGS, *clear) == 0
    printed = capsys.readouterr()
    assert [line.split()[1] for line in printed.err.splitlines()] == [FOLDERS["train"], FOLDERS["code"]]
    assert '"s3://bucket/data/train"' in printed.out and not calls


def test_fast_file_mounts_only_folders_so_it_need_not_ask(calls, capsys):
    assert command(*LAUNCH, "--dry-run", "--input-mode", "FastFile", "--train", "s3://bucket/data/train") == 0
    assert uris(json.loads(capsys.readouterr().out)) == {"train": "s3://bucket/data/train/"}
    assert not calls


def test_a_uri_that_only_the_job_may_list_is_passed_on_with_a_warning(bucket, calls, stub, capsys):
    s3 = stub("s3")
    s3.add_response("list_objects_v2", {})  # The job's own checkpoints.
    s3.add_client_error("list_objects_v2", "AccessDenied")
    assert command(*LAUNCH, "--train", "s3://bucket/data/train") == 0
    assert uris(sent(calls, "CreateTrainingJob")[0]) == {"train": "s3://bucket/data/train"}
    assert "If it is a folder, end it with a slash" in capsys.readouterr().err


@pytest.mark.parametrize("refused", ["head_object", "get_object"])
def test_an_archive_that_only_the_job_may_read_gets_a_warning(refused, bucket, stub, capsys):
    s3 = stub("s3")
    s3.add_response("list_objects_v2", {})
    s3.add_response("list_objects_v2", {"Contents": [{"Key": "data/0.npz", "Size": 1000}]})
    if refused == "get_object":  # As without the right to its KMS key.
        s3.add_response("head_object", {"ContentLength": 1000, "ETag": "a"})
    s3.add_client_error(refused, "AccessDenied", http_status_code=403)
    assert command(*LAUNCH, "--train", "s3://bucket/data/") == 0
    assert "You cannot read s3://bucket/data/0.npz" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        ("--model", "s3://bucket/data/code/net.py:build"),
        ("--code", "s3://bucket/data/code/net.py", "--model", "net.py:build"),
        ("--code", "s3://bucket/data", "--model", "./code/net.py:build"),
        ("--code", "s3://bucket/data/code/", "--model", "/opt/in-the-image.py:build"),
    ],
)
def test_a_model_that_the_job_will_find_is_accepted(flags, put):
    put("a.npz", "code/net.py")
    assert command(*LAUNCH, "--train", "s3://bucket/data/a.npz", *flags) == 0


@pytest.mark.parametrize(
    ("names", "refusal"),
    [
        (["20240530_0001_abcde", "_SUCCESS"], ""),
        (["part-0.parquet", "_delta_log/00.json"], "holds a table of Delta"),
        (["_temporary/0/part-0.parquet"], "There is no .npz"),
    ],
)
def test_a_prefix_is_judged_as_the_job_will_judge_it(names, refusal, bucket, capsys):
    parquet = pd.DataFrame({"a": [1, 2], "y": [0, 1]}).to_parquet()
    for name in names:
        bucket.put_object(Key=f"data/train/{name}", Body=b"" if name == "_SUCCESS" else parquet)
    assert command(*LAUNCH, "--train", "s3://bucket/data/train") == (2 if refusal else 0)
    assert refusal in capsys.readouterr().err


@pytest.mark.parametrize("name", ["rows.csv.gz", "rows.jsonl.bz2", "rows"])
def test_an_uploaded_file_is_still_read_as_what_it_is(name, bucket, calls):
    frame = pd.DataFrame({"a": [1, 2, 3], "y": [0, 1, 0]})
    frame.to_json(name, orient="records", lines=True) if "jsonl" in name else frame.to_csv(name, index=False)
    assert command(*LAUNCH, "--train", name) == 0
    assert len(prepared(uris(sent(calls, "CreateTrainingJob")[0])["train"]).train) == 3
