"""Jobs on picture files, from the folder or the table to every way of getting an answer."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import manual
import tapetrain
from described import long_job_on_a_gpu
from picture_support import photos, pixels_of
from support import assert_identical, command, fit, prepared, serve, started, trained, weights_of
from tapetrain import InputError
from tapetrain.backbones import published
from tapetrain.base.runtime import keras
from tapetrain.formats.pictures import files
from tapetrain.serving.manifest import Manifest, find_version
from tapetrain.serving.served import Served
from tapetrain.serving.server.messages import CSV, JSON, Invocation
from tapetrain.serving.server.responder import Responder

SMALL = {"backbone": "none", "image_size": 12}


def server_of(run):
    manifest = Manifest.read(version := find_version(Path(run)))
    responder = Responder(Served(version, manifest.inputs), manifest, {}, None)

    def ask(body, content_type=JSON):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        (reply,) = responder([Invocation(body, content_type, JSON, False)])
        return reply.status, json.loads(reply.body)

    return ask


def b64(path):
    return {"b64": base64.b64encode(Path(path).read_bytes()).decode()}


def labels_of(examples):
    return [label.decode() for label in examples.labels["label"].take(np.arange(len(examples)))]


def test_a_folder_gives_each_pictures_pixels_and_its_subfolder(either_way):
    frame = photos("photos", 12, classes=("train", "07"))
    for junk in ("Thumbs.db", "train/Thumbs.db", "train/._0.jpg", ".DS_Store", "LICENSE.txt"):
        Path("photos", junk).write_bytes(b"\0junk")
    train = prepared("photos", image_size="10x14").train
    rows = np.random.default_rng(0).permutation(12)
    paths = [Path(train.inputs["image"].locate(row)).relative_to("photos").as_posix() for row in rows]
    assert dict(zip(paths, np.array(labels_of(train))[rows], strict=True)) == dict(
        zip(frame.file, frame.kind, strict=True)
    )
    expected = [pixels_of(Path("photos", path), 10, 14) for path in paths]
    np.testing.assert_allclose(train.inputs["image"].take(rows), expected, atol=12)


def test_splits_and_the_wrappers_of_an_archive_are_no_classes(capsys):
    photos("all/set/seg_train/seg_train", 8)
    photos("all/set/val", 4, seed=1)
    photos("all/set/test", 2, classes=("",), seed=2)
    splits = prepared("all", **SMALL).splits
    assert list(splits) == ["train", "validation"]
    assert [set(labels_of(part)) for part in splits.values()] == [{"green", "red"}] * 2
    assert "all/set/test is not used" in capsys.readouterr().err


def test_each_picture_is_decoded_once_if_there_is_room(from_disk, monkeypatch):
    photos("photos", 20)
    calls, decode = [], files.decode
    monkeypatch.setattr(files, "decode", lambda content, shape: calls.append(1) or decode(content, shape))
    kept = trained("mlp", "photos", epochs=3, **SMALL)
    assert len(calls) == 20
    monkeypatch.setattr(files, "_SHARE_OF_SCRATCH", 0)
    assert_identical(weights_of(trained("mlp", "photos", epochs=3, **SMALL)), weights_of(kept))
    assert len(calls) > 80


def test_a_broken_picture_is_named_with_a_count_of_the_others(either_way):
    photos("photos", 12)
    Path("photos/green/bad.jpg").write_text("<html>")
    Path("photos/red/cut.png").write_bytes(next(Path("photos").rglob("*.PNG")).read_bytes()[:99])
    Image.new("RGB", (9, 9)).save("photos/red/scan.tiff")
    with pytest.raises(
        InputError, match=r"photos/(green/bad.jpg|red/cut.png|red/scan.tiff) is .*, and 2 more cannot be read"
    ):
        prepared("photos", **SMALL)


def test_a_table_that_could_be_the_data_or_whose_pictures_are_elsewhere_is_refused():
    frame = photos("photos", 24)
    frame[["size", "kind"]].to_csv("photos/notes.csv", index=False)
    with pytest.raises(InputError, match=r"notes.csv, which names none of them"):
        prepared("photos", label_keys="kind")
    frame.to_csv("elsewhere.csv", index=False)
    with pytest.raises(InputError, match=r"no other can be read.*ignore_keys"):
        prepared("elsewhere.csv", label_keys="kind")
    assert prepared("elsewhere.csv", label_keys="kind", ignore_keys="file").train.input_keys == ["bright", "size"]


def test_copies_of_a_picture_stay_on_one_side_of_the_holdout():
    frame = photos("photos", 30)
    for path in frame.file:
        shutil.copy(Path("photos", path), Path("photos", path.replace("/", "/copy of ")))
    splits = prepared("photos", validation_split=0.3, **SMALL).splits
    train, held = (
        {it.inputs["image"].take(it.rows(np.array([n]))).tobytes() for n in range(len(it))} for it in splits.values()
    )
    assert len(held) > 5 and not train & held


def test_a_table_with_a_picture_and_three_labels_trains_resumes_predicts_and_serves():
    frame = photos("photos", 60).assign(shop=["a", "b", "c"] * 20, price=np.arange(60) % 7 / 2)
    frame.to_csv("photos/labels.csv", index=False)

    def brighter(example, random):
        return example | {"file": np.clip(example["file"] + random.integers(0, 9, dtype=np.int16), 0, 255)}

    job = {"label_keys": "kind,size,bright", "augment": brighter, "validation_split": 0.2, "ema_momentum": 0.5, **SMALL}
    whole = fit(None, "photos/labels.csv", epochs=2, output="whole", **job)
    fit(None, "photos", **job)
    resumed = fit(None, "photos", epochs=2, **job)
    assert resumed["resumed_from_step"] and resumed["history"][1]["val_loss"] == whole["history"][1]["val_loss"]

    assert command("predict", "out", "photos/labels.csv", "--output", "answers.csv") == 0
    answers, ask, some = pd.read_csv("answers.csv"), server_of("out"), frame[:6]
    assert answers.file.tolist() == frame.file.tolist()
    paths = [Path("photos", path) for path in some.file]
    records = [row | {"file": b64(path)} for row, path in zip(some.to_dict("records"), paths, strict=True)]
    served = [answer["size"] for answer in ask({"instances": records})[1]["predictions"]]
    np.testing.assert_allclose(np.ravel(served), answers["size"][:6], rtol=1e-4)
    bare = serve(file=[path.read_bytes() for path in paths], shop=list(some.shop), price=some.price.astype("float32"))
    np.testing.assert_allclose(np.ravel(bare["size"]), answers["size"][:6], rtol=1e-2)
    status, reply = ask({"instances": [records[0] | {"file": str(paths[0])}]})
    assert status == 400 and "b64" in reply["error"]
    assert ask(paths[0].read_bytes(), "image/jpeg")[0] == ask(some.to_csv().encode(), CSV)[0] == 415


def test_a_model_of_a_folder_answers_for_a_folder_a_file_and_a_request(capsys):
    photos("photos", 40)
    new = photos("new", 10, seed=1)
    shutil.move(Path("new", new.file[0]), "new/green/<b>red.jpg")
    assert fit(None, "photos", test="new", epochs=15, **SMALL)["final"]["test_accuracy"] == pytest.approx(0.9)
    report = Path("out/output/data/report.html").read_text()
    assert report.count("data:image/jpeg") == 1 and "new/green/&lt;b&gt;red.jpg" in report
    assert command("predict", "out", "new/red", "--output", "answers.csv") == 0
    answers, ask = pd.read_csv("answers.csv"), server_of("out")
    assert answers.label_label.tolist() == ["red"] * 4
    path = Path("new/red", answers.image[0])
    assert command("predict", "out", path, "--output", "one.csv") == 0
    replies = [
        ask(path.read_bytes(), "application/x-image"),
        ask({"instances": [b64(path)]}),
        ask({"image": b64(path)}),
    ]
    found = [pd.read_csv("one.csv").label[0], *(np.ravel(reply["predictions"])[0] for _, reply in replies)]
    assert found == pytest.approx([answers.label[0]] * 4, rel=1e-4)
    assert ask(b"junk", "image/png") == (
        400,
        {"error": "The picture 'image' of example 0 is no JPEG, PNG, WebP, BMP or GIF."},
    )
    assert fit("out", "new", output="tuned")["final"]["accuracy"] > 0.5


def pooled(shape):
    layers = keras.layers
    stack = [layers.Rescaling(1 / 255), layers.Conv2D(2, 3), layers.GlobalAveragePooling2D(), layers.Dense(1)]
    return keras.Sequential([keras.Input(shape), *stack])


@pytest.mark.parametrize("shape", [(10, 16, 3), (8, 8, 1)])
def test_a_users_model_gets_the_size_that_it_declares(shape):
    photos("photos", 8)
    run = trained(lambda: pooled(shape), "photos", checkpoints="saved")
    assert run.data.train.inputs["image"].shape == shape
    assert started(lambda: pooled(shape), "photos", checkpoints="saved", epochs=2).resumed_from_step == 1
    assert started(lambda spec: pooled(spec.inputs["image"].shape), "photos").data.inputs["image"].shape == (
        224,
        224,
        3,
    )


def test_a_model_of_open_size_trains_on_mixed_sizes_as_one_batch():
    frame = photos("photos", 6)
    assert fit(lambda: pooled((None, None, 3)), "photos", batch_size="full")["steps"] == 1
    assert command("predict", "out", "photos", "--output", "answers.csv") == 0
    answers, model = pd.read_csv("answers.csv"), keras.saving.load_model("out/model/model.keras")
    assert sorted(answers.image) == sorted(frame.file)
    for path, answer in zip(answers.image, answers.label, strict=True):
        expected = keras.ops.sigmoid(model(pixels_of(Path("photos", path))[None]))[0, 0]
        bare = serve(image=[Path("photos", path).read_bytes()])["label"][0, 0]
        assert [answer, bare] == pytest.approx([float(expected)] * 2, rel=1e-4)


def test_a_dataset_for_fit_gives_pixels():
    photos("photos", 6)
    ((pixels, labels),) = tapetrain.dataset("photos", 6, image_size=8)
    assert (pixels.shape, sorted(np.ravel(labels))) == ((6, 8, 8, 3), [0, 0, 0, 1, 1, 1])


def offline(monkeypatch):
    def refuse(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)


def test_with_no_network_the_job_is_refused_before_it_decodes(monkeypatch):
    photos("photos", 6)
    offline(monkeypatch)
    monkeypatch.setattr(files, "decode", None)
    with pytest.raises(InputError, match=r"set backbone to that folder.*backbone=none"):
        fit(None, "photos")


@pytest.mark.processes
def test_the_default_backbone_stays_frozen_through_a_resume_and_a_load_until_it_is_thawed():
    def backbone_of(run):
        return keras.saving.load_model(f"{run}/model/model.keras").get_layer("pretrained_dinov2-small")

    photos("photos", 12)
    fit(None, "photos", image_size=14)
    assert fit(None, "photos", image_size=14, epochs=2)["resumed_from_step"] == 1
    assert not any(weight.trainable for weight in backbone_of("out").weights)
    for name, value in (("backbone", "resnet18"), ("backbone", "none"), ("image_size", 28)):
        with pytest.raises(InputError, match="keeps"):
            fit("out", "photos", output="other", **{name: value})
    kept = started("out", "photos").trainer.model
    assert len(kept.trainable_weights) < 5
    run = started("out", "photos", image_size=14, backbone="dinov2-small", freeze_backbone=False)
    assert run.settings.learning_rate == 1e-5
    assert all(weight.trainable for weight in run.trainer.model.get_layer("pretrained_dinov2-small").weights)


@pytest.mark.processes
def test_a_backbones_many_features_do_not_drown_the_other_columns():
    random = np.random.default_rng(0)
    for name, count in (("train", 150), ("test", 50)):
        rows = photos(name, count, seed=count)[["file"]].assign(area=random.normal(500, 100, count))
        rows.assign(price=2 * rows.area + random.normal(0, 10, count)).to_csv(f"{name}/rows.csv", index=False)
    job = {"backbone": "resnet18", "image_size": 32, "label_keys": "price", "test": "test/rows.csv"}
    assert fit(None, "train/rows.csv", **job)["final"]["test_rmse"] < 14  # The noise is 10.


def test_a_header_with_other_names_is_not_taken_for_a_picture():
    photos("photos", 6)[["file", "kind"]].to_csv("rows.csv", index=False)
    fit(None, "photos", **SMALL)
    with pytest.raises(InputError, match=r"'image'.*'file'"):
        tapetrain.predict("out", "rows.csv")


def test_splits_inside_the_classes_are_refused():
    photos("photos", 8, classes=("red/train", "red/test", "green/train"))
    with pytest.raises(InputError, match="photos/red holds splits"):
        prepared("photos")


@pytest.mark.processes
def test_a_downloaded_backbone_learns_from_few_pictures_and_then_needs_no_network(monkeypatch, capsys):
    photos("photos", 60)
    photos("new", 10, seed=1)
    job = {"backbone": "resnet18", "image_size": 48, "test": "new", "ema_momentum": 0.5}
    whole = fit(None, "photos", epochs=2, output="whole", **job)
    assert whole["final"]["test_accuracy"] >= 0.9
    assert "resnet18 from timm/resnet18.a1_in1k (Apache-2.0), frozen" in capsys.readouterr().out
    fit(None, "photos", **job)
    offline(monkeypatch)
    assert fit(None, "photos", epochs=2, **job)["final"] == whole["final"]
    assert command("predict", "out", "new", "--output", "answers.csv") == 0
    answers = pd.read_csv("answers.csv")
    plain = keras.saving.load_model("out/model/model.keras")(
        prepared("new", image_size=48).train.columns[0].take(np.arange(10))
    )
    np.testing.assert_allclose(np.ravel(plain), answers.label, atol=1e-4)


@pytest.mark.processes
def test_on_a_gpu_the_backbone_is_fine_tuned_and_must_beat_its_frozen_self(monkeypatch):
    photos("photos", 24)
    monkeypatch.setattr("tapetrain.builtin.recipe.gpu_of_host", lambda: "NVIDIA H100")
    folder = str(published.find_weights("dinov2-small").file.parent)
    with long_job_on_a_gpu():
        run = started(None, "photos", backbone=folder, image_size=28, validation_split=0.25)
        before = weights_of(run)
        run.train()
    assert run.trainer.runner.training.xla
    assert run.settings.freeze_backbone == "false" and run.trainer.state.start["val_accuracy"] > 0.8
    assert sum(not np.array_equal(*pair) for pair in zip(before, weights_of(run), strict=True)) > 20
    pixels = run.served.network.sample["image"]
    np.testing.assert_array_equal(run.served.model(pixels), run.served.model(pixels, training=False))


@pytest.mark.processes
def test_a_users_model_and_arrays_take_a_backbone_too():
    def build(spec):
        image = keras.Input((32, 32, 3))
        return keras.Model(image, keras.layers.Dense(1)(spec.backbone(image, "resnet18")))

    frame = photos("photos", 16)
    assert trained(build, "photos", epochs=30, lr=0.01).trainer.state.history[-1]["accuracy"] > 0.9
    arrays = {
        "X": np.array([pixels_of(Path("photos", it), 16, 16) / 255 for it in frame.file]),
        "y": frame.kind == "red",
    }
    assert trained(None, arrays, backbone="resnet18", image_size=32).trainer.state.history[-1]["accuracy"] > 0.9


@pytest.mark.processes
def test_the_manuals_job_and_model_run():
    photos("photos", 8)
    photos("new_photos", 3, classes=("",), seed=1)
    assert manual.run(manual.blocks("pictures.md"), {}) == 2
    assert len(pd.read_csv("answers.csv")) == 3
    assert trained("photos.py:build", "photos").data.inputs["image"].shape == (96, 96, 3)


@pytest.mark.parametrize("settings", [{}, {"group_key": "image_id"}])
def test_a_picture_on_several_rows_is_an_input_and_stays_on_one_side(settings):
    frame = pd.concat([photos("photos", 30)] * 4, ignore_index=True).rename(columns={"file": "image_id"})
    frame = frame[["image_id"]].assign(temp=np.arange(120) / 7, shop=list("abc") * 40, label=np.arange(120) % 7 % 2)
    frame.to_csv("photos/rows.csv", index=False)
    splits = prepared("photos/rows.csv", validation_split=0.3, **SMALL, **settings).splits
    train, held = (set(frame.image_id[part.rows(np.arange(len(part)))]) for part in splits.values())
    assert splits["train"].inputs["image_id"].shape == (12, 12, 3) and len(held) > 5 and not train & held


def test_a_folders_name_is_a_class_as_it_is_unless_all_are_splits():
    photos("photos", 9, classes=("NA", "null", " c"))
    assert set(labels_of(prepared("photos", **SMALL).train)) == {"NA", "null", "c"}
    photos("flat", 4, classes=("train", "test"))
    with pytest.raises(InputError, match="a subfolder for each class"):
        prepared("flat", **SMALL)
    shutil.copy("photos/NA/0.jpg", "photos/NA/scan")
    with pytest.raises(InputError, match="NA/scan is a picture"):
        prepared("photos", **SMALL)
