"""A row means the same alone and among others, in every format, to `predict`, `serve` and the bare SavedModel."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpp_loader
from support import command, fit, prepared, started
from table_support import written
from tapetrain import InputError
from tapetrain.base.channels import as_channel
from tapetrain.serving.finding_arrays import find_data
from tapetrain.serving.manifest import Manifest, find_version
from tapetrain.serving.served import Served
from tapetrain.serving.server import responder
from tapetrain.serving.server.messages import CSV, JSON, Invocation
from tapetrain.settings import Settings

COLUMNS = ["zip", "price", "rate", "town", "day", "clock"]
ZIPS, TOWNS = ["01234", "00567", "89012"], ["Zürich", "St. Gallen", "Bern"]


def german(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It is trained on a German file, in which every column bears on the label."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("run")
    zips, towns, price = random.integers(0, 3, 400), random.integers(0, 3, 400), random.integers(1000, 9000, 400)
    rate, days, hours = random.uniform(1, 9, 400).round(2), random.integers(0, 300, 400), random.integers(0, 24, 400)
    columns = {
        "id": range(400),
        "zip": np.take(ZIPS, zips),
        "price": list(map(german, price.tolist())),
        "rate": list(map(german, rate.tolist())),
        "town": np.take(TOWNS, towns),
        "day": (pd.Timestamp("2023-01-01") + pd.to_timedelta(days, "D")).strftime("%d/%m/%Y"),
        "clock": [f"{hour}:30" for hour in hours],
        "y": list(map(german, (zips + towns + price / 3000 + rate / 3 + days / 100 + hours / 8).round(2).tolist())),
    }
    pd.DataFrame(columns).to_csv(folder / "train.csv", sep=";", index=False)
    fit(None, folder / "train.csv", output=folder)
    return folder


@pytest.fixture(scope="module")
def model(run):
    manifest = Manifest.read(version := find_version(run))
    return manifest, Served(version, manifest.inputs), cpp_loader.Session(version)


def asked(model, body, content_type=JSON):
    manifest, served, _ = model
    text = body if isinstance(body, str) else json.dumps(body)
    (reply,) = responder.Responder(served, manifest, {}, None)([Invocation(text.encode(), content_type, JSON, False)])
    answer = json.loads(reply.body)
    return answer["error"] if "error" in answer else np.ravel(answer["predictions"])


def predicted(model, data):
    """As `predict` reads the data, with the model that is already loaded."""
    manifest, served, _ = model
    examples, _ = find_data(as_channel(data), manifest, None, Settings())
    return served({name: column.take(np.arange(len(column))) for name, column in examples.inputs.items()})["y"].ravel()


ROW = st.fixed_dictionaries(
    {
        "zip": st.sampled_from([*ZIPS, "99999", None]),
        "price": st.none() | st.integers(1000, 9000),
        "rate": st.none() | st.sampled_from([1.0, 2.5, 2.125, 7.375]),
        "town": st.sampled_from([*TOWNS, "Genf", None]),
        "day": st.none() | st.dates(pd.Timestamp("2023-01-01").date(), pd.Timestamp("2023-12-31").date()),
        "clock": st.none() | st.times().map(lambda time: time.replace(microsecond=0, fold=0)),
    }
)


def seconds(day):
    return pd.Timestamp(day).timestamp()


# Each column's spellings in text, and as JSON's own values.
AS_TEXT = {
    "zip": [str, lambda code: str(int(code)), lambda code: f"{int(code)}.0", lambda code: f" {int(code)}.00"],
    "price": [german, str, lambda price: f"{price}.0"],
    "rate": [german, str],
    "town": [
        str,
        lambda town: town.replace("B", "b"),
        lambda town: f"\u00a0{town} ",
        lambda town: unicodedata.normalize("NFD", town),
    ],
    "day": [str, *(lambda day, way=way: day.strftime(way) for way in ("%d/%m/%Y", "%Y%m%d", "%b %d, %Y"))],
    "clock": [str, lambda time: time.strftime("%I:%M:%S %p")],
}
AS_JSON = {
    "zip": [int, float],
    "price": [int, float],
    "rate": [float],
    "day": [seconds, lambda day: int(seconds(day) * 1000), lambda day: int(day.strftime("%Y%m%d"))],
}


@given(st.lists(ROW, min_size=1, max_size=5), st.randoms(use_true_random=False))
@settings(max_examples=40)
def test_a_row_gets_one_answer(model, rows, random):
    def spelt(ways, gaps):
        return [
            {
                name: random.choice(gaps) if value is None else random.choice(ways(name))(value)
                for name, value in row.items()
            }
            for row in rows
        ]

    def bare(cells):
        numbers = {name: [np.nan if row[name] is None else row[name] for row in rows] for name in ("price", "rate")}
        days = [np.nan if row["day"] is None else seconds(row["day"]) for row in rows]
        clocks = [np.nan if row["clock"] is None else pd.Timedelta(str(row["clock"])).total_seconds() for row in rows]
        words = {name: [row[name] or "" for row in cells] for name in ("zip", "town")}
        return model[2]("y", day=days, clock=clocks, **numbers, **words)

    expected, text = bare(rows), pd.DataFrame(spelt(AS_TEXT.get, ["", "NA"]))[COLUMNS]
    records = spelt(lambda name: AS_TEXT[name] + AS_JSON.get(name, []), [None])
    typed = pd.DataFrame(rows).astype({"price": float, "rate": float, "zip": float, "day": "datetime64[s]"})
    typed.to_parquet("new.parquet")
    separator = random.choice(",;\t")
    found = [bare(text.to_dict("records")), asked(model, records), predicted(model, typed)]
    found += [
        predicted(model, "new.parquet"),
        predicted(model, written("\n".join(map(json.dumps, records)), "a.jsonl")),
    ]
    for header in (True, False):
        csv = text.to_csv(index=False, header=header, sep=separator)
        found += [asked(model, csv, CSV), predicted(model, written(csv))] if csv.strip(",;\t\n") else []
    found.append([asked(model, line, CSV)[0] for line in text.to_csv(index=False, header=False, sep=";").splitlines()])
    found.append([asked(model, [record])[0] for record in records])
    for answers in found:
        np.testing.assert_allclose(answers, expected, atol=1e-4)


def test_every_column_bears_on_the_answer(model):
    """Or the test above could not fail."""
    one, other = "01234;1.000;1;Bern;01/01/2023;0:30", "89012;9.000;9;Zürich;30/09/2023;18:30"
    lines = [";".join([*other.split(";")[:count], *one.split(";")[count:]]) for count in range(7)]
    assert (np.abs(np.diff(asked(model, "\n".join(lines), CSV))) > 0.3).all()


def test_the_training_file_can_be_posted_with_or_without_its_header_and_its_label(run, model):
    lines = (run / "train.csv").read_text().splitlines()
    assert command("predict", run, run / "train.csv", "--output", "answers.csv") == 0
    expected = pd.read_csv("answers.csv").y
    for body in (lines, lines[1:], [line.rpartition(";")[0] for line in lines[1:]]):
        np.testing.assert_allclose(asked(model, "\r\n".join(body), CSV), expected, atol=1e-4)
    assert "give 6 or 7 or 8 columns in the order of the training data" in asked(model, "1;2;3\n", CSV)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"day": 45000}, "near the training dates in no unit"),
        ({"day": 9e18}, "near the training dates in no unit"),
        ({"clock": "2023-01-01"}, "no time of day"),
        ({"price": "cheap"}, "no number"),
    ],
)
def test_a_cell_that_does_not_fit_is_named(model, change, message):
    assert message in asked(model, [dict.fromkeys(COLUMNS) | change])


def test_validation_and_fine_tuning_read_by_the_schema(run):
    written("zip;price;rate;town;day;clock;y\n1234;5.250;3;Bern;01/02/2023;9:00;2,125\n", "new.csv")
    validation = prepared(run / "train.csv", "new.csv").splits["validation"]
    tuned = started(str(run), "new.csv").data.train
    for examples in (validation, tuned):
        row = {name: column.take(np.arange(1)).tolist() for name, column in (examples.inputs | examples.labels).items()}
        assert (row["numbers"], row["categories"], row["y"]) == ([[5250, 3]], [[b"Bern", b"01234"]], [2.125])
        assert sorted(row["dates"][0]) == [9 * 3600, seconds("2023-02-01")]


def test_two_spellings_that_training_had_stay_apart():
    written("code,y\n" + "007,a\n7,b\n0042,a\n" * 3, "train.csv")
    data = prepared("train.csv", written("code,y\n007,a\n7,b\n07,b\n42.0,a\n"))
    codes = data.splits["validation"].inputs["categories"].take(np.arange(4))
    assert codes.ravel().tolist() == [b"007", b"7", b"07", b"0042"]


def test_a_mark_that_training_never_showed_is_read_by_the_range_or_refused():
    written("count;y\n" + "".join(f"{count};{count % 2}\n" for count in (1200, 5000, 7001, 9000)), "narrow.csv")
    written("count;y\n" + "".join(f"{count};{count % 2}\n" for count in (0, 3, 7001, 9000)), "wide.csv")
    new = written("count;y\n5.250;1\n5,250;0\n")
    assert (
        prepared("narrow.csv", new).splits["validation"].inputs["numbers"].take(np.arange(2)).tolist() == [[5250]] * 2
    )
    with pytest.raises(InputError, match=r"Line 2 .* '5\.250' .* decimal mark or groups thousands"):
        prepared("wide.csv", new)


def test_an_empty_row_gets_an_answer(model):
    for answers in (
        predicted(model, written(",".join(COLUMNS) + "\n,,,,,\n\n,,,,,\n")),
        asked(model, ";;;;;\n" * 2, CSV),
    ):
        np.testing.assert_allclose(answers, [asked(model, [dict.fromkeys(COLUMNS)])[0]] * 2, atol=1e-5)


def test_in_a_single_column_an_empty_line_is_a_row():
    fit("mlp", written("a,y\n" + "".join(f"{row % 7},{row % 2}\n" for row in range(30))), model_units=2)
    assert command("predict", "out", written("a\n1\n\n3\n\n\n", "new.csv"), "--output", "answers.csv") == 0
    assert len(pd.read_csv("answers.csv")) == 3


def test_columns_that_are_unlike_the_training_data_are_named(run, model, capsys, monkeypatch):
    usual = pd.read_csv(run / "train.csv", sep=";", dtype=str)
    assert command("evaluate", run, run / "train.csv") == 0
    assert "unlike" not in capsys.readouterr().err
    usual.assign(town="Paris", rate="", price="900000").to_csv("odd.csv", sep=";", index=False)
    for words in (["predict", run, "odd.csv", "--output", "answers.csv"], ["evaluate", run, "odd.csv"]):
        assert command(*words) == 0
        said = capsys.readouterr().err
        assert "'town' is an unseen category in 100%" in said and "'rate' is missing in 100%" in said
        assert "'price' is far out of its range" in said and "'zip'" not in said
    respond, now = responder.Responder(model[1], model[0], {}, None), [0]
    monkeypatch.setattr(responder.time, "monotonic", lambda: now[0])
    for now[0], line in enumerate(Path("odd.csv").read_bytes().splitlines()[1:150]):
        respond([Invocation(line, CSV, JSON, False)])
    assert capsys.readouterr().err.count("unlike the training data") == 2  # After 20 rows, and a minute and 20 later.


def trained_on(data):
    fit("mlp", data if isinstance(data, str) else written(data.to_csv(index=False)), model_units=4)
    manifest = Manifest.read(version := find_version(Path("out")))
    return manifest, Served(version, manifest.inputs), None


def reviews():
    random, words = np.random.default_rng(0), ["well", "the", "item", "was", "good", "bad", "1"]
    texts = [" ".join(random.choice(words, 5)) for _ in range(100)]
    return pd.DataFrame({"text": texts, "y": ["good", "bad"] * 50})


@pytest.mark.parametrize("label_first", [False, True])
def test_a_line_of_text_is_read_whole_whatever_its_neighbours(label_first):
    model = trained_on(reviews()[["y", "text"] if label_first else ["text", "y"]])
    whole = ["well, the item was good", "well,the item", "good, bad", "well, the item, was bad", "the item"]
    labelled = {"was bad": "was bad", '"well, bad\nitem"': "well, bad\nitem"}
    texts = dict(zip(whole, whole, strict=True)) | {'"the item,good"': "the item,good"}
    texts |= {f"good,{cell}" if label_first else f"{cell},good": text for cell, text in labelled.items()}
    lines, expected = list(texts), asked(model, [{"text": text} for text in texts.values()])
    assert len(set(expected)) == len(lines)
    for some in (slice(None), slice(2), slice(-2, None), *(slice(at, at + 1) for at in range(len(lines)))):
        body = "\n".join(lines[some]) + "\n\n"
        for answers in (asked(model, body, CSV), predicted(model, written(body))):
            np.testing.assert_allclose(answers, expected[some], atol=1e-6)
    assert len(asked(model, "well, the item\n\nwas bad\n", CSV)) == 3


def test_beside_other_inputs_a_text_that_would_be_cut_is_refused():
    model = trained_on(reviews().assign(stars=np.arange(100) % 5)[["stars", "text", "y"]])
    assert "'the item' where the label would be" in asked(model, "3,well, the item\n", CSV)
    expected = asked(model, [{"stars": 3, "text": "well, the item"}])
    for line in ('3,"well, the item"', '3,"well, the item",bad'):
        np.testing.assert_allclose(asked(model, line, CSV), expected, atol=1e-6)


def test_a_percentage_without_its_sign_is_refused():
    model = trained_on(written("rate,y\n" + "".join(f"{rate}%,{rate / 7}\n" for rate in range(100))))
    expected = model[1]({"numbers": np.float32([[0.4], [0.4], [0.99], [1.5], [np.nan]])})["y"].ravel()
    np.testing.assert_allclose(asked(model, [{"rate": it} for it in ("40%", 0.4, 0.99, "150%", None)]), expected, 1e-5)
    for answer in (asked(model, [{"rate": 40}]), asked(model, "40\n", CSV)):
        assert "'rate', which has no % sign" in answer
    with pytest.raises(InputError, match="'rate', which has no % sign"):
        predicted(model, pd.DataFrame({"rate": [0.4, 40]}))


def test_rows_with_no_header_need_not_hold_the_index_that_pandas_saved():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=["y", "a", "b"]).sample(
        frac=1, random_state=0
    )
    frame.to_parquet("train.parquet")
    model = trained_on("train.parquet")
    np.testing.assert_allclose(asked(model, "9,1,2\n", CSV), asked(model, [{"a": 1, "b": 2}]))
    assert "index" not in asked(model, "1\n", CSV)


def test_fine_tuning_names_a_column_with_new_categories(run, capsys):
    usual = pd.read_csv(run / "train.csv", sep=";", dtype=str)[:200]
    for frame, count in ((usual, 0), (usual.assign(town=["Genf"] * 80 + ["Bern"] * 120), 1)):
        started(str(run), written(frame.to_csv(sep=";", index=False)), validation_split=0)
        said = capsys.readouterr().err
        assert said.count("unlike") == said.count("'town' is an unseen category in 40%") == count
    assert "train a new one" in said
