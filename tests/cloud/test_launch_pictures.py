"""A launched job gets the pictures that it reads, and its backbone's weights."""

from pathlib import Path

import numpy as np
import pytest

from cloud.cloud_support import JOB, sent, uris
from picture_support import photos
from support import command, prepared
from tapetrain.backbones import published

LAUNCH = ("launch", *JOB, "--no-wait")


@pytest.fixture(autouse=True)
def weights(monkeypatch):
    (file := Path("model.safetensors").absolute()).write_bytes(b"weights")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: file)
    known = published.BACKBONES["dinov2-small"]._replace(sha256=published._checksum(file))
    monkeypatch.setitem(published.BACKBONES, "dinov2-small", known)


def pixels(place, **settings):
    train = prepared(place, image_size=8, **settings).train
    return train.columns[0].take(np.arange(len(train)))


@pytest.mark.parametrize(("place", "label"), [("photos", "label"), ("photos/some.csv", "kind")])
def test_the_job_reads_from_s3_the_pictures_that_it_would_read_here(place, label, bucket, calls):
    frame = photos("photos", 6)
    Path("photos/secret.pem").write_text("secret")
    if label == "kind":
        frame[:4].to_csv(place, index=False)
    assert command(*LAUNCH, "--train", place, "--label-keys", label) == 0
    channels = uris(sent(calls, "CreateTrainingJob")[0])
    np.testing.assert_array_equal(pixels(channels["train"], label_keys=label), pixels(place, label_keys=label))
    names = [Path(item.key).name for item in bucket.objects.all()]
    assert len(names) == (7 if label == "label" else 6) and "model.safetensors" in names
    assert command(*LAUNCH, "--name", "again", "--train", channels["train"], "--label-keys", label) == 0
    assert uris(sent(calls, "CreateTrainingJob")[1]) == channels


def test_no_backbone_needs_no_channel_and_a_path_outside_is_refused(bucket, calls, capsys):
    frame = photos("photos", 4)
    assert command(*LAUNCH, "--train", "photos", "--backbone", "none") == 0
    assert list(uris(sent(calls, "CreateTrainingJob")[0])) == ["train"]
    frame.assign(file=[Path("photos", path).absolute() for path in frame.file]).to_csv("table.csv", index=False)
    assert command(*LAUNCH, "--train", "table.csv", "--label-keys", "kind") == 2
    assert "which the job would not find" in capsys.readouterr().err


def test_the_channels_weights_are_used_in_place_of_a_download(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    monkeypatch.setenv(published.FOLDER_VARIABLE, ".")
    assert published.find_weights("dinov2-small").file == Path("model.safetensors")
