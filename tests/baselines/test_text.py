"""Text in any script: its features, the linear fit and the export, against scikit-learn and plain strings."""

import json
import re
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import linear_model, metrics
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union

import tapetrain
from support import command, fit, prepared, serve
from table_support import model_columns, opened
from tapetrain.base.channels import Channels, as_channel
from tapetrain.base.peers import ALONE
from tapetrain.base.runtime import keras, tf
from tapetrain.baselines import kinds, text_linear, tfidf
from tapetrain.baselines.fitting import fit_baselines
from tapetrain.builtin import column_encoding
from tapetrain.data.opening import find_splits
from tapetrain.data.tasks import infer_heads
from tapetrain.model_sources import model_source
from tapetrain.settings import parse_settings

HAN, THAI = [chr(0x4E00 + number) for number in range(200)], [chr(0x0E01 + number) for number in range(46)]
CYRILLIC = list("абвгдежзиклмнопрстуфхцчшэюя")
WORDS = ["плохо", "café", "καλοσ", "good", "dog", "god", "很", "好吃", "ดี", "अच्छा", "جيد", "👍", "!", "it's", "12"]


def made_of(letters, space, count, seed=0):
    """Texts of three topics, which show in the less common of 600 words."""
    random = np.random.default_rng(0)
    words = np.array(["".join(random.choice(letters, random.integers(2, 6))) for _ in range(600)])
    shares = np.exp(random.normal(size=(3, 600)) * (np.arange(600) > 40)) / np.arange(20, 620)
    random = np.random.default_rng(seed + 1)
    topics = random.integers(0, 3, count)
    texts = [space.join(random.choice(words, 12, p=shares[topic] / shares[topic].sum())) for topic in topics]
    return pd.DataFrame({"text": texts, "y": topics})


def weighting_of(texts):
    frame = pd.DataFrame({"text": texts, "y": np.arange(len(texts)) % 2})
    return tfidf.fit(prepared(frame, column_types="text=text"))


def features_of(weighting, texts):
    return weighting.matrix(weighting.cells({"texts": np.array([[text.encode()] for text in texts])})).toarray()


def linear_baseline(data):
    heads = infer_heads(data.splits, data.statistics, parse_settings({}))[0]
    return fit_baselines(data, heads, {}, ALONE)["y"]["linear"]


def test_the_features_are_those_of_plain_strings():
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS, random.integers(1, 9))) for _ in range(80)]

    def words(text):
        found = re.findall(r"[很好吃ดี]|[\w\u0900-\u097f]+|\S", text)
        return [*found, *map(" ".join, zip(["", *found], found, strict=False))]

    def runs(text):
        found = (f" {text}   "[at : at + size] for size in (2, 3, 4) for at in range(len(text) + 1))
        return [run for run in found if run.strip()]

    expected = 0
    for analyzer in (words, runs):
        counts = CountVectorizer(analyzer=analyzer).fit_transform(texts)
        theirs = TfidfTransformer().fit_transform(counts.sqrt()).toarray()
        expected += theirs @ theirs.T
    ours = features_of(weighting_of(texts), texts)
    np.testing.assert_allclose(ours @ ours.T, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("trained", "asked"),
    [
        ("очень плохо", "ОЧЕНЬ Плохо"),
        ("πολύ καλός", "ΠΟΛΥ ΚΑΛΟΣ"),
        ("schöne grüße", "SCHÖNE GRÜẞE"),
        ("ılık iyi", "ILIK İYİ"),  # noqa: RUF001
        ('it\'s "great"', "It\u2019s “great”"),
        ("カメラ abc 12", "ｶﾒﾗ\u3000ＡＢＣ\n１２"),  # noqa: RUF001
    ],
)
def test_a_text_is_known_again_in_another_case_or_width(trained, asked):
    first, again, other = features_of(weighting_of([trained, "other words"] * 2), [trained, asked, "other"])
    assert first.any() and (first == again).all() and (first != other).any()


@pytest.mark.parametrize("window", [None, 3])
def test_the_layers_give_the_baselines_features(window):
    frame = made_of(CYRILLIC, " ", 40).assign(title=made_of(HAN, "", 40).text, blank="")
    settings = {"window": window, "horizon": 0} if window else {}
    data = prepared(frame, column_types="blank=text", input_keys="text,title,blank", **settings)
    (columns,) = model_columns(data)
    text = column_encoding.encode([columns]).text
    model = keras.Model(columns.tensor, text.bags)
    asked = [frame.text[0].upper(), frame.title[1], "", "👍 “a”\t.", frame.text[2] * 700, frame.title[3] * 1000]
    cells = np.array([[cell.encode()] * 3 for cell in asked]).reshape(-1, *data.inputs["texts"].shape)
    ours = np.concatenate(model(tf.constant(cells)), axis=-1)
    expected = text.weighting.matrix(text.weighting.cells({"texts": cells.reshape(-1, 3)})).toarray()
    assert np.count_nonzero(expected) > 200
    np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize(("letters", "space"), [(CYRILLIC, " "), (HAN, ""), (THAI, "")])
def test_the_baseline_is_as_good_as_scikit_learns_tf_idf(letters, space):
    train, test = made_of(letters, space, 900), made_of(letters, space, 2000, seed=1)
    both = make_union(TfidfVectorizer(ngram_range=(1, 2)), TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5)))
    theirs = make_pipeline(both, linear_model.LogisticRegression(C=4)).fit(train.text, train.y).score(test.text, test.y)
    ours = linear_baseline(prepared(train)).predict({"texts": np.array(test[["text"]])}, 1).argmax(axis=1)
    assert theirs > 0.7 and np.mean(ours == test.y) > theirs - 0.01


def test_an_array_of_strings_gets_the_same_baseline():
    train = made_of(CYRILLIC, " ", 100)
    strings = np.array(train.text, str)
    np.savez("train.npz", X=strings, y=train.y)
    Path("own.py").write_text("def build(): pass")
    ours = linear_baseline(prepared(model="own.py:build")).predict({"X": strings}, 1)
    np.testing.assert_allclose(ours, linear_baseline(prepared(train)).predict({"texts": strings[:, None]}, 1))


def test_a_regression_on_numbers_and_text_is_as_good_as_ridge():
    random = np.random.default_rng(0)
    x, text = random.normal(size=(2000, 3)), sparse.random_array((2000, 400), density=0.03, rng=random).tocsr() / 2
    y = 1e4 + 50 * (x @ [1, -2, 0] + text @ random.normal(size=400) + 0.3 * random.normal(size=2000))
    kernel, bias = text_linear.fit(x[:1000], text[:1000], y[:1000, None], np.ones(1000), "", in_order=False)
    both = np.hstack([x, text.toarray()])
    theirs = linear_model.RidgeCV(np.logspace(-3, 2, 11)).fit(both[:1000], y[:1000]).predict(both[1000:])
    error = metrics.root_mean_squared_error
    assert error(y[1000:], both[1000:] @ kernel + bias) < 1.03 * error(y[1000:], theirs)


def test_one_long_cell_neither_shrinks_the_sample_nor_sets_the_length():
    texts = ["a short note"] * 3000 + ["word " * 19_000]
    weighting = weighting_of(texts[::-1])
    assert weighting.lengths == [256] and weighting.idf.max() == pytest.approx(1 + np.log(3002 / 2))


def test_text_without_spaces_is_told_from_ids_and_categories():
    random = np.random.default_rng(0)

    def drawn(letters, length, kinds=1000):
        return np.resize(["".join(random.choice(letters, length)) for _ in range(kinds)], 1000)

    texts = {"chinese": drawn(HAN, 8), "thai": drawn(THAI, 30), "japanese": drawn([*HAN, *"のはをです"], 20, kinds=100)}
    categories = {
        "town": drawn(HAN, 6, kinds=300),
        "province": drawn(THAI, 12, kinds=77),
        "size": drawn(HAN, 1, kinds=3),
    }
    ids = {
        "token": [str(uuid.UUID(bytes=random.bytes(16))) for _ in range(1000)],
        "digest": [random.bytes(32).hex() for _ in range(1000)],
        "order": [f"北京市订单-{number * 7:06}" for number in range(1000)],
        "mail": [f"first.last{number}@example.com" for number in range(1000)],
    }
    frame = pd.DataFrame(texts | categories | ids | {"y": np.arange(1000) % 2})
    found = {column.name: (column.type, column.role) for column in opened(frame).table if column.name != "y"}
    expected = dict.fromkeys(texts, ("text", "input")) | dict.fromkeys(categories, ("category", "input"))
    assert found == expected | dict.fromkeys(ids, ("category", "left out: a unique id"))

    settings = parse_settings({})
    needs = model_source(settings).needs._replace(reads_tables_literally=True)
    resumed = find_splits(Channels(as_channel(frame)), settings, needs)["train"]
    assert {column.type for column in resumed.table if column.name in texts} == {"category"}


PLAIN_KERAS = """
import json, sys, keras, tensorflow as tf
model = keras.saving.load_model("out/model/model.keras")
print(json.dumps(model(tf.constant(json.load(sys.stdin))[:, None]).numpy().tolist()))
assert "tapetrain" not in sys.modules
"""


@pytest.mark.processes
def test_an_export_answers_alike_everywhere_and_is_fine_tuned(capsys):
    train, test = made_of(CYRILLIC, " ", 500), made_of(CYRILLIC, " ", 300, seed=1)
    test = test.assign(text=test.text.str.upper())
    test.to_csv("test.csv", index=False)
    train.to_csv("train.csv", index=False)
    scores = fit("auto", "train.csv", test="test.csv")["baselines"]["test"]["y"]["scores"]
    served = serve(text=test.text.tolist())["y"]
    assert np.mean(served.argmax(axis=1) == test.y) == pytest.approx(scores["model"]["accuracy"])
    assert min(scores["model"]["accuracy"], scores["linear"]["accuracy"]) > 0.7

    stored = kinds.read(Path("out/model/000000001"))["y"]["linear"].predict({"texts": np.array(test[["text"]])}, 1)
    np.testing.assert_allclose(served, stored, atol=0.01)
    capsys.readouterr()
    assert command("evaluate", "out", "test.csv", "--json") == 0
    again = json.loads(capsys.readouterr().out)["baselines"]["y"]["scores"]
    assert again["linear"] == pytest.approx(scores["linear"])

    asked = json.dumps(test.text.tolist())
    done = subprocess.run([sys.executable, "-c", PLAIN_KERAS], input=asked, capture_output=True, text=True, check=True)
    np.testing.assert_allclose(json.loads(done.stdout), served, atol=1e-5)

    more = made_of(CYRILLIC, " ", 1000, seed=2)
    more.assign(y=(more.y + 1) % 3).to_csv("renamed.csv", index=False)
    tuned = tapetrain.fit("out", train="renamed.csv", output="tuned")
    assert tuned["final"]["val_accuracy"] > 0.7
