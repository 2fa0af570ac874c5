"""Folders as Spark, Athena and pandas write them. No row goes missing, and none is added."""

import bz2
import datetime
import decimal
import gzip
import json
import lzma
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import prepared, save, table
from table_support import customers, opened, read, roles, written
from tapetrain import InputError

FRAME = customers(40).rename(columns={"churn": "label"})
QUOTE = '"'
CSV = FRAME.to_csv(index=False).encode()
JSON_LINES = FRAME.to_json(orient="records", lines=True, date_format="iso").encode()


def zipped(**files):
    with zipfile.ZipFile("made.zip", "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return Path("made.zip").read_bytes()


CONTENTS = {
    "a.csv.bz2": lambda: bz2.compress(CSV),
    "a.csv.xz": lambda: lzma.compress(CSV),
    "a.csv.zst": lambda: pa.compress(CSV, "zstd", asbytes=True),
    "a.csv.zip": lambda: zipped(**{"a.csv": CSV, "__MACOSX/._a.csv": b"x"}),
    "a.jsonl": lambda: JSON_LINES,
    "a.jsonl.gz": lambda: gzip.compress(JSON_LINES),
    "part-00000.json": lambda: JSON_LINES,
    "000000_0": lambda: CSV,
    "20240301_120000_00001_abcde.gz": lambda: gzip.compress(CSV),
    "20240301_120000_00001_abcde": FRAME.to_parquet,
    "part-00000-x.c000": FRAME.to_parquet,
    "a.parquet.gzip": FRAME.to_parquet,
}


@pytest.mark.parametrize("name", CONTENTS)
def test_a_file_is_known_by_its_name_or_by_its_content(name):
    path = written(CONTENTS[name](), f"data/{name}")
    written("A table of customers, one a row.\nAsk the team.\n", "data/README")
    assert read("data") == read(path) == read(FRAME)


@pytest.mark.parametrize("name", [name for name in CONTENTS if name.startswith("a.csv")])
def test_a_compressed_file_that_is_cut_short_is_refused(name):
    with pytest.raises(InputError, match="is no whole"):
        read(written(CONTENTS[name]()[:-30], name))


def test_markers_empty_parts_and_failed_attempts_are_passed_over(capsys):
    written(CSV, "data/part-00001.csv")
    for name in ("_SUCCESS", "part-00000.csv", "x_$folder$", ".part-00001.csv.crc"):
        written("", f"data/{name}")
    written(gzip.compress(b""), "data/part-00002.csv.gz")
    written(CSV, "data/_temporary/0/part-00001.csv")
    written(FRAME.to_parquet(), "data/_common_metadata")
    assert read("data") == read(FRAME)
    assert not capsys.readouterr().err
    written(CSV, "data/_2023.csv")
    assert read("data") == read(FRAME)
    assert "_2023.csv" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("_delta_log/0.json", lambda: "{}", "Delta.*spark.read"),
        ("metadata/v1.metadata.json", lambda: "{}", "Iceberg.*spark.read"),
        (".hoodie/hoodie.properties", lambda: "x", "Hudi"),
        ("more.xlsx", lambda: zipped(**{"xl/workbook.xml": "", "a": ""}), "more.xlsx is a spreadsheet.*CSV UTF-8"),
        ("more.xls", lambda: b"\xd0\xcf\x11\xe0\xa1", "more.xls is a spreadsheet"),
        ("more.orc", lambda: b"ORC\n\x06", "more.orc is an ORC file"),
        ("more.json", lambda: FRAME.to_json(orient="records", date_format="iso"), "more.json is a JSON list"),
        ("more.txt", lambda: CSV, r"more.txt looks like data.* End its name in \.csv"),
        ("more.zip", lambda: zipped(**{"a.csv": CSV, "b.csv": CSV}), "more.zip holds 'a.csv', 'b.csv'.* Unzip"),
        ("more.npz", lambda: save("made.npz", **table()).read_bytes(), "a.csv looks like data.*more.npz holds arrays"),
    ],
)
def test_what_looks_like_data_and_would_be_left_out_stops_the_job(name, content, message):
    written(CSV, "data/day=1/a.csv")
    written(content(), f"data/{name}")
    with pytest.raises(InputError, match=message):
        read("data")


def test_one_partition_of_a_delta_table_is_refused_too():
    written(CSV, "data/day=1/a.csv")
    written("{}", "data/_delta_log/0.json")
    with pytest.raises(InputError, match="Delta"):
        read("data/day=1")


def test_notes_beside_arrays_are_named(capsys):
    save("data/a.npz", **table())
    written("id,name\n0,cat\n1,dog\n", "data/classes.csv")
    assert len(prepared("data").train) == 40
    assert "classes.csv' is passed over" in capsys.readouterr().err


def test_a_partition_is_a_column_unless_it_is_named_for_splits():
    FRAME.assign(team=["dev", "test"] * 20).to_parquet("teams", partition_cols=["team"])
    assert sorted(read("teams")["team"]) == ["dev"] * 20 + ["test"] * 20
    FRAME.assign(split=["train"] * 30 + ["test"] * 10).to_parquet("splits", partition_cols=["split"])
    assert {name: len(part) for name, part in prepared("splits").splits.items()} == {"train": 30, "test": 10}


@pytest.mark.parametrize("lacking", [0, 1])
def test_a_column_that_one_file_lacks_is_missing_there(lacking, capsys):
    parts, minutes = [FRAME[:20], FRAME[20:]], FRAME.minutes.astype(np.float32).tolist()
    for number, part in enumerate(parts):
        written(part.drop(columns=["minutes"][: number == lacking]).to_csv(index=False), f"data/{number}.csv")
    minutes[20 * lacking : 20 * lacking + 20] = [None] * 20
    assert read("data")["minutes"] == minutes
    assert "Only some of the training files have the column 'minutes'" in capsys.readouterr().err
    written(parts[lacking].rename(columns={"minutes": "mins"}).to_csv(index=False), f"data/{lacking}.csv")
    with pytest.raises(InputError, match="Name the columns alike"):
        read("data")


def test_parts_that_lack_the_header_get_that_of_the_first():
    written(FRAME[:20].to_csv(index=False), "data/0.csv")
    written(FRAME[20:].to_csv(index=False, header=False), "data/1.csv")
    assert read("data") == read(FRAME)


def test_a_frame_its_parquet_file_and_its_csv_are_one_table():
    frame = pd.DataFrame(
        {
            "until": np.array(["2024-01-05", "9999-12-31"] * 20, "M8[us]"),
            "code": [12345678901, 12345678902, None, 5] * 10,
            "price": [decimal.Decimal("1.250"), decimal.Decimal("0.100")] * 20,
            "zone": pd.Categorical([10, 20, 30, 10] * 10),
            "month": pd.period_range("2000-01", periods=40, freq="M"),
            "quarter": pd.PeriodIndex(["2020Q1", "1969Q4"] * 20, freq="Q"),
            "clock": [datetime.time(row % 24, row, 5) for row in range(40)],
            "id": [uuid.UUID(int=row) for row in range(40)],
            "label": [0, 1] * 20,
        },
        pd.RangeIndex(1000, 1080, 2, name="serial"),
    )
    pq.write_table(pa.Table.from_pandas(frame), "t.parquet", use_deprecated_int96_timestamps=True)
    frame.to_csv("t.csv")
    types = {"column_types": "code=category"}
    assert (
        read(frame, **types) == read("t.parquet", **types) == read("t.csv", column_types="code=category,zone=category")
    )
    assert opened(frame, **types).fingerprint == opened("t.parquet", **types).fingerprint
    assert read("t.parquet", **types)["until"][1] == pd.Timestamp("9999-12-31").timestamp()
    assert roles("t.parquet")["id"] == "left out: a unique id"


def remarks(separator, quoted):
    lines = [f"{QUOTE if row in quoted else ''}remark {row} of many{separator}{row % 2}\n" for row in range(300)]
    return f"remark{separator}label\n" + "".join(lines)


def test_quotes_in_a_databases_dump_are_text():
    found = read(written(remarks("\t", (7, 107, 250))))["remark"]
    assert (len(found), found[7]) == (300, '"remark 7 of many')


@pytest.mark.parametrize("separator", ",\t")
def test_a_stray_quote_past_the_first_lines_is_refused(separator, monkeypatch):
    monkeypatch.setattr("tapetrain.formats.tables.csv_file._HEAD_BYTES", 1000)
    with pytest.raises(InputError, match=r"Line 109 .* opens a quote that swallows the next rows"):
        read(written(remarks(separator, (107, 250))))


@pytest.mark.parametrize("separator", ",\t")
def test_a_cell_of_several_lines_is_no_stray_quote(separator):
    frame = pd.DataFrame({"address": [f"{row}, High Street\nLeeds, UK" for row in range(30)], "label": [0, 1] * 15})
    assert read(written(frame.to_csv(index=False, sep=separator)))["address"] == frame.address.tolist()


@pytest.mark.parametrize("name", ["more.txt", "more"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_table_in_another_encoding_stops_the_job(name, encoding):
    written(CSV, "data/a.csv")
    written(FRAME.to_csv(sep="\t").encode(encoding), f"data/{name}")
    with pytest.raises(InputError, match=f"{name} (looks like data|is not text in the encoding UTF-8)"):
        read("data")


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "values"])
@pytest.mark.parametrize(("rows", "indent"), [(3, 0), (40, 2), (5000, 0)])
def test_a_table_in_any_json_that_pandas_writes_stops_the_job(orient, rows, indent):
    written(CSV, "data/a.csv")
    written(customers(rows).to_json(orient=orient, indent=indent, date_format="iso"), "data/more.json")
    with pytest.raises(InputError, match=r"more\.json is a .*lines=True"):
        read("data")


@pytest.mark.parametrize(
    "notes",
    [
        {"version": 2, "source": "crm"},
        {"mean": [1.5] * 30, "spread": [2.5] * 30},
        {"id2label": {"0": "no", "1": "yes"}, "label2id": {"no": 0, "yes": 1}},
        {"train": {"rows": 30}, "test": {"rows": 10}},
        {"type": "struct", "fields": [{"name": "plan"}]},
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_settings_in_json_are_no_data(notes, indent):
    written(CSV, "data/a.csv")
    written(json.dumps(notes, indent=indent), "data/notes.json")
    assert read("data") == read(FRAME)
