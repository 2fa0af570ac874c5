"""Channels that are read straight from S3, against the same files on disk."""

import functools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import s3_server
import tapetrain
from epochs import assert_resumes_exactly, assert_same_epochs, loader_of, read_epoch
from support import command, prepared, save, table
from table_support import read
from tapetrain import InputError, JobError
from tapetrain.formats.finding import find_sources
from tapetrain.storage import boto, s3


@pytest.fixture
def upload(bucket):
    def upload(folder, prefix):
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            bucket.put_object(Key=prefix + path.relative_to(folder).as_posix(), Body=path.read_bytes())

    return upload


@pytest.fixture
def server(monkeypatch):
    """Serves the folder bucket/. Its next requests for a range meet the `mishaps`."""

    class Handler(s3_server.Handler):
        def do_GET(self):
            mishap = server.mishaps.pop() if server.mishaps else None
            if mishap == "broken body":
                self.answer(206, 10**6)
                self.close_connection = True
            elif mishap:
                self.answer(mishap, 0)
            else:
                super().do_GET()

    server = s3_server.Server(Path.cwd(), handler=Handler)
    server.mishaps = []
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(s3, "PAUSES", (0, 0, 0))
    yield server
    server.shutdown()
    server.server_close()


def test_a_wide_parquet_file_takes_a_few_requests(server):
    frame = (
        pd.DataFrame(np.random.default_rng(0).random((400, 300), np.float32)).add_prefix("x").assign(label=[0, 1] * 200)
    )
    Path("bucket").mkdir()
    frame.to_parquet("bucket/wide.parquet", row_group_size=100)
    assert read("s3://bucket/wide.parquet") == read(frame)
    assert len(server.sent) < 20  # It has 1,204 column chunks.


def test_empty_markers_of_folders_are_passed_over(upload, bucket):
    save("d/part.npz/1.npz", **table(7))
    upload("d", "data/")
    for marker in ("data", "data/", "data/part.npz", "data/part.npz_$folder$", "empty.npz"):
        bucket.put_object(Key=marker)
    assert list(s3.find_objects("s3://bucket/data")) == ["part.npz/1.npz"]
    assert s3.find_objects("s3://bucket/empty.npz").size == 0


def test_with_no_credentials_a_public_object_is_read_and_a_private_one_asks_for_them(bucket, monkeypatch):
    content = save("train.npz", **table(7)).read_bytes()
    bucket.put_object(Key="public.npz", Body=content, ACL="public-read")
    bucket.put_object(Key="private/train.npz", Body=content)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setattr(boto, "session", functools.cache(boto.session.__wrapped__))
    assert len(prepared("s3://bucket/public.npz").train) == 7
    with pytest.raises(JobError, match="not public, and no AWS credentials were found"):
        find_sources("s3://bucket/private")


def test_an_access_point_is_addressed_by_its_own_host(monkeypatch):
    class Asked(Exception):
        pass

    def in_place_of_sending(request, **_):
        raise Asked(request.url)

    monkeypatch.setattr(boto, "session", functools.cache(boto.session.__wrapped__))
    boto.session().events.register("before-send.s3", in_place_of_sending)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://localhost:9")
    with pytest.raises(Asked, match=r"^http://lab-123456789012\.localhost:9/data/train\.npz$"):
        find_sources("s3://arn:aws:s3:eu-west-1:123456789012:accesspoint/lab/data/train.npz")


def test_a_folder_gives_the_epochs_of_the_local_one(upload, bucket, small_blocks, monkeypatch):
    save("d/train/10 +é.npz", **table(30, seed=1))
    np.savez_compressed("d/train/2.npz", **table(25))
    Path("d/val").mkdir()
    for key, array in table(9, seed=2).items():
        np.save(f"d/val/{key}.npy", array)
    save("d/.hidden/train.npz", X=[1])
    upload("d", "data/")
    bucket.put_object(Key="data/val/")
    bucket.put_object(Key="data-old/train.npz", Body=b"a sibling")
    pages, real = [], boto.client

    def two_keys_a_page(*arguments):
        client = real(*arguments)
        event = "provide-client-params.s3.ListObjectsV2"
        client.meta.events.register(event, lambda params, **_: pages.append(params.update(MaxKeys=2)))
        return client

    monkeypatch.setattr(boto, "client", two_keys_a_page)
    data, local = prepared("s3://bucket/data"), prepared("d", shuffle="blocks", check="quick")
    assert (len(pages), data.statistics) == (3, local.statistics)
    assert_same_epochs(data, local)


def test_an_object_that_is_replaced_or_deleted_is_named(bucket, from_disk):
    bucket.put_object(Key="train.npz", Body=save("train.npz", **table()).read_bytes())
    loader = loader_of(prepared("s3://bucket/train.npz"))
    bucket.put_object(Key="train.npz", Body=save("train.npz", **table(seed=1)).read_bytes())
    with pytest.raises(JobError, match=r"s3://bucket/train\.npz changed while"):
        read_epoch(loader)
    bucket.Object("train.npz").delete()
    with pytest.raises(JobError, match=r"Cannot read s3://bucket/train\.npz: .*NoSuchKey"):
        read_epoch(loader)


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        (
            "s3://bucket/typo.npz",
            r"s3://bucket/typo\.npz holds no \.npz, .* or \.parquet file with data; it holds nothing",
        ),
        ("s3://absent/data", "Cannot read s3://absent/data: there is no such bucket"),
        ("s3://", "no valid S3 URI"),
        ("s3://bucket/text.npz", r"s3://bucket/text\.npz is not an \.npz archive"),
        ("s3://bucket/empty.npz", r"s3://bucket/empty\.npz is not an \.npz archive: it is empty"),
    ],
)
def test_mistakes(bucket, uri, message):
    bucket.put_object(Key="text.npz", Body=b"text")
    bucket.put_object(Key="empty.npz")
    with pytest.raises(InputError, match=message):
        prepared(uri)


def test_throttling_and_broken_bodies_are_retried_but_not_for_ever(server, from_disk):
    save("bucket/train.npz", X=table()["X"])
    loader = loader_of(prepared("s3://bucket/train.npz", label_keys=[], shuffle="rows"), batch_size=40)
    expected = read_epoch(loader)["X"]
    server.mishaps += [503, "broken body", 500]
    np.testing.assert_array_equal(read_epoch(loader)["X"], expected)
    assert not server.mishaps
    for mishaps, message in (["broken body"] * 4, "Connection broken"), ([403], "s3:GetObject"):
        server.mishaps += mishaps
        with pytest.raises(JobError, match=rf"Cannot read s3://bucket/train\.npz: .*{message}"):
            read_epoch(loader)


def test_a_server_that_ignores_the_etag_cannot_mix_two_versions(server, from_disk):
    loader = loader_of(prepared(f"s3://{save('bucket/train.npz', **table())}"))
    save("bucket/train.npz", **table(seed=1))
    with pytest.raises(JobError, match="changed while"):
        read_epoch(loader)


def test_an_epoch_in_blocks_fetches_the_data_once_in_few_requests(server, from_disk):
    path = save("bucket/train.npz", X=np.zeros((500, 10_000), np.float32))
    loader = loader_of(prepared(f"s3://{path}", label_keys=[]), batch_size=100)
    server.sent.clear()
    reader = loader.reader()
    reader.read(0, np.arange(500))
    reader.read(1, np.arange(500))
    reader.buffers._background.shutdown()  # It has begun a third epoch.
    assert sum(server.sent) == 3 * 20_000_000
    assert len(server.sent) < 3 * 10


def test_validating_on_a_holdout_fetches_nothing(server, from_disk):
    arrays = table(500, 1000)
    held_out = prepared(f"s3://{save('bucket/train.npz', **arrays)}", validation_split=0.1).splits["validation"]
    server.sent.clear()
    numbers = np.arange(50)
    np.testing.assert_array_equal(
        held_out.take(held_out.inputs["X"], held_out.rows(numbers)), arrays["X"][held_out.rows(numbers)]
    )
    assert not server.sent


@pytest.mark.usefixtures("equal_bits")
def test_a_killed_job_ends_as_an_unbroken_one_on_the_local_file(server, small_blocks, monkeypatch):
    path = save("bucket/train.npz", **table(60))
    assert_resumes_exactly(f"s3://{path}", monkeypatch, {"data": path, "shuffle": "blocks", "check": "quick"})


def test_the_commands_take_a_uri(server, capsys):
    path = save("bucket/data.npz", **table(classes=3))
    results = []
    for place in (path, f"s3://{path}"):
        assert command("inspect", place, "--json") == 0
        results.append(json.loads(capsys.readouterr().out)["heads"])
    assert results[0] == results[1] != {}
    job = ["--model", "mlp", "--model-units", "2", "--epochs", "1", "--allow-overlap", "true"]
    assert command("train", "--train", place, "--test", place, "--output", "out", *job) == 0
    assert command("predict", "out", place, "--output", "p.npz") == 0
    capsys.readouterr()
    assert command("evaluate", "out", place, "--json") == 0
    accuracy = (np.load("p.npz")["y"].argmax(axis=1) == table(classes=3)["y"]).mean()
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize(("rows", "requests"), [(40, 1), (2000, 3)])
def test_an_archives_headers_take_few_requests(bucket, monkeypatch, rows, requests):
    bucket.put_object(Key="train.npz", Body=save("train.npz", **table(rows)).read_bytes())
    spans, real = [], s3.S3File._span
    monkeypatch.setattr(s3.S3File, "_span", lambda *span: spans.append(span) or real(*span))
    (archive,) = find_sources("s3://bucket/train.npz")
    assert (archive.listing(), len(spans)) == (f"'X' ({rows}, 5) float32, 'y' ({rows},) int64", requests)


def test_a_jobs_output_must_be_local():
    assert command("train", "--train", save("train.npz", **table()), "--output", "s3://bucket/run") == 2
    assert command("demo", "--output", "s3://bucket/run") == 2
    with pytest.raises(InputError, match="a local path is needed"):
        tapetrain.fit(train="train.npz", output="s3://bucket/run")
    assert not Path("s3:").exists()
