"""Reading CSV, Parquet and DataFrames: against pandas, and as people really save them."""

import csv
import gzip
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import prepared, save, table
from table_support import customers, opened, read, roles, written
from tapetrain import InputError, JobError

FRAME = customers(30)
CLEAN = FRAME.to_csv(index=False)
HEADER, FIRST, *_ = CLEAN.splitlines(keepends=True)


def clean():
    return read(written(CLEAN, "clean.csv"), label_keys="churn")


@pytest.fixture
def in_small_parts(monkeypatch):
    monkeypatch.setattr("tapetrain.formats.tables.table._MOST_ROWS", 7)
    monkeypatch.setattr("tapetrain.formats.tables.csv_file._MOST_BLOCK_BYTES", 500)
    monkeypatch.setattr("tapetrain.formats.tables.column_types._MOST_ROWS", 25)


ROWS = st.tuples(
    st.none() | st.floats(-1e30, 1e30),
    st.none() | st.integers(-(2**53), 2**53),
    st.none() | st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)),
    st.none() | st.text('ab é漢,;"\n\t|', max_size=6).map(lambda inner: f"<{inner}>"),
    st.none() | st.booleans(),
)


@settings(max_examples=12)
@given(st.lists(ROWS, min_size=1, max_size=12), st.sampled_from(",;\t"))
def test_every_reader_gives_what_pandas_does(rows, separator):
    rows = [(1e20, 2**40, datetime(2020, 1, 1, 1), "<>", True), *rows]
    frame = pd.DataFrame(rows, columns=list("abcde")).assign(y=np.arange(len(rows)) / 2)
    frame.to_csv("t.csv", sep=separator, index=False)
    frame.to_parquet("t.parquet")
    theirs = pd.read_csv("t.csv", sep=separator, parse_dates=["c"], date_format="ISO8601")
    theirs["c"] = theirs.c.astype("datetime64[us]").astype("int64").where(theirs.c.notna()) / 1e6
    expected = {name: [None if pd.isna(value) else value for value in column] for name, column in theirs.items()}
    for data in ("t.csv", "t.parquet", frame, pa.table(frame)):
        found = read(data, input_keys="a,b,c,d,e")
        assert found.pop("d") == expected["d"]
        for name, values in found.items():
            np.testing.assert_allclose(np.array(values, float), np.array(expected[name], float), 1e-15, 1e-300)


def test_every_format_is_the_same_data_however_it_is_cut(in_small_parts, either_way):
    FRAME.to_parquet("t.parquet", row_group_size=11)
    FRAME.to_csv("t.tsv", sep="\t")
    sources = [written(CLEAN), written(gzip.compress(CLEAN.encode()), "t.csv.gz"), "t.tsv", "t.parquet", FRAME]
    assert len({opened(source, label_keys="churn").fingerprint for source in sources}) == 1
    changed = FRAME.assign(note=FRAME.note.str.replace("bad", "bed"))
    assert opened(changed, label_keys="churn").fingerprint != opened(FRAME, label_keys="churn").fingerprint
    notes, order = prepared("t.parquet", label_keys="churn").train.inputs["texts"], [5, 29, 0, 1, 2, 5]
    assert np.strings.decode(notes.take(np.array(order)))[:, 0].tolist() == FRAME.note[order].tolist()


def spelt(format, **options):
    return FRAME.assign(minutes=FRAME.minutes.map(format)).to_csv(index=False, **options)


SPELLINGS = {
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "a BOM and CRLF": "\ufeff" + FRAME.to_csv(index=False, lineterminator="\r\n"),
    "empty rows": "\n \n" + HEADER + ",,,,,,,,\n   \n" + CLEAN.removeprefix(HEADER) + "\n,,,,,,,,\n",
    "a title": "Customers of März, all of them\n\n" + CLEAN,
    "a title from a spreadsheet": "Customers,,,,,,,,\nExported,2024-01-31,,,,,,,\n" + CLEAN,
    "all in quotes": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "an index": FRAME.to_csv(),
    "row names, as R writes": FRAME.to_csv().removeprefix(","),
    "a separator at each line's end": CLEAN.replace("\n", ",\n"),
    "spaces": spelt(" {} ".format),
    "thousands": spelt("{:,}".format),
    "dollars": spelt("${:,.2f}".format),
    "German thousands": spelt(lambda x: f"{x:,} €".translate(str.maketrans(",.", ".,")), sep=";", decimal=","),
    "accents apart": CLEAN.replace("é", "e\u0301"),
    **{f"missing as {word}": FRAME.to_csv(index=False, na_rep=word) for word in ("NA", "n/a", "NULL", "#N/A")},
    **{
        f"dates as {format}": FRAME.to_csv(index=False, date_format=format)
        for format in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d %H:%M", "%b %d, %Y", "%d-%b-%y", "%FT02:00+02:00")
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_gives_the_clean_files_values(spelling):
    assert read(written(SPELLINGS[spelling]), label_keys="churn") == clean()


def test_shards_may_differ_in_order_and_in_type():
    Path("data").mkdir()
    FRAME[:10].to_csv("data/2.csv", index=False, sep=";", decimal=",")
    FRAME[10:20].iloc[:, ::-1].astype({"fee": "Int64"}).to_parquet("data/10.parquet")
    FRAME[:0].to_csv("data/11.csv", index=False)
    FRAME[20:].rename(columns=str.upper).to_csv("data/12.csv", index=False)
    assert read("data", label_keys="churn") == clean()
    FRAME[20:].drop(columns="churn").to_csv("data/12.csv", index=False)
    with pytest.raises(InputError, match=r"12\.csv has no column 'churn'"):
        read("data", label_keys="churn")


def test_a_partitions_folder_is_a_column():
    FRAME.to_parquet("data", partition_cols=["churn"])
    found = read("data", label_keys="churn")
    assert sorted(zip(found["meter"], found["churn"], strict=True)) == sorted(
        zip(FRAME.meter, FRAME.churn, strict=True)
    )


def test_tables_beside_arrays_are_passed_over():
    save("data/a.npz", **table(10))
    written("file,comment\na.npz,fine\n", "data/notes.csv")
    assert len(opened("data")) == 10


def with_cell(column, value):
    frame = FRAME.astype({column: object})
    frame.loc[27, column] = value
    return "Title\n\n" + frame.to_csv(index=False)


FAULTS = [
    (
        with_cell("minutes", "#DIV/0!"),
        r"Line 31 of table\.csv has '#DIV/0!' in the column 'minutes', which is no number",
    ),
    (with_cell("minutes", "inf"), "Line 31 .* infinite"),
    (with_cell("minutes", "12,5"), "Line 31 .* decimal mark"),
    (with_cell("since", "2023-02-30"), "Line 31 .* no date"),
    (with_cell("note", "x" * 100_001), "over the limit of 100,000 bytes"),
    (with_cell("churn", "Yes"), "both 'yes' and 'Yes'"),
    (CLEAN + "C1,basic,3\n", "Line 32 .* has 3 cells, but the table has 9 columns"),
    (CLEAN + "Total,,61000,,900,,,,\n", "Line 32 .* 'Total'"),
    (CLEAN.replace(FIRST, FIRST.replace(",no\n", ',"no\n').replace(",yes\n", ',"yes\n')), "Line 2 "),
    ('a,churn\n1,no\n2,"yes\n3,no\n4,yes\n', "Line 3 .* never closed"),
    (CLEAN.encode("cp1252"), "not text in the encoding UTF-8. Save it again as"),
    (CLEAN.encode("utf-16-le"), "UTF-8"),
    ("a;churn\n1,234;no\n2,345;yes\n", "Line 2 .* decimal mark or groups thousands"),
    ("day,churn\n01/02/2024,no\n03/04/2024,yes\n", "none shows whether the day or the month comes first"),
    ("a,a,churn\n1,2,no\n", "two columns named 'a'"),
    (HEADER, "has no row"),
    ("\n\n", "is empty"),
    (",".join(f"c{number}" for number in range(5001)), "5,001 columns; the limit is 5,000"),
]


@pytest.mark.parametrize(("content", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named(content, message):
    with pytest.raises(InputError, match=message):
        read(written(content), label_keys="churn")


def test_faults_past_the_first_rows_are_named_too(in_small_parts, monkeypatch):
    monkeypatch.setattr("tapetrain.formats.tables.csv_file._HEAD_BYTES", 1000)
    with pytest.raises(InputError, match=r"Line 31 .* 'twelve'"):
        read(written(with_cell("minutes", "twelve")), label_keys="churn")
    with pytest.raises(InputError, match="UTF-8"):
        read(written(CLEAN.encode() + FIRST.replace("C0", "é").encode("cp1252")), label_keys="churn")
    with pytest.raises(InputError, match="no whole gzip file"):
        read(written(gzip.compress(CLEAN.encode())[:-20], "t.csv.gz"), label_keys="churn")


def test_other_bad_sources_are_named():
    with pytest.raises(InputError, match="no Parquet file, or is damaged"):
        read(written(CLEAN, "t.parquet"))
    with pytest.raises(InputError, match=r"column 'vector', which is no single value.* ignore_keys"):
        read(pa.table({"vector": [[1.0], [2.0]], "y": [0, 1]}))


def test_what_only_later_rows_show(in_small_parts):
    """The first rows have one value, no value, and dates that could be either way round."""
    days = pd.date_range("2024-01-01", periods=80, freq="4h")
    frame = pd.DataFrame({"flat": [1] * 79 + [2], "rare": [None] * 78 + ["a", "b"], "day": days, "y": [0, 1] * 40})
    found = read(written(frame.to_csv(index=False, date_format="%d/%m/%Y %H:%M")))
    assert (found["flat"][-1], found["rare"][-2:]) == (2, ["a", "b"])
    assert found["day"] == [day.replace(tzinfo=UTC).timestamp() for day in days]


def test_a_date_format_settles_the_order():
    found = read(written("day,y\n01/02/2024,0\n03/04/2024,1\n"), column_types={"day": "%d/%m/%Y"})
    assert found["day"] == [datetime(2024, month, day, tzinfo=UTC).timestamp() for day, month in ((1, 2), (3, 4))]


def test_a_csv_with_no_header_has_numbered_columns():
    written("1,0.5,red\n0,1.5,blue\n1,2.5,red\n")
    with pytest.raises(InputError, match=r"no header.* label_keys=0"):
        read("table.csv")
    assert read("table.csv", label_keys="0") == {"0": [1, 0, 1], "1": [0.5, 1.5, 2.5], "2": ["red", "blue", "red"]}


def test_a_frames_dated_index_and_mixed_objects_are_read():
    frame = pd.DataFrame({0: [1, "a", 2.5, "b"], "y": [0, 1, 0, 1]}, index=pd.date_range("2024-01-01", periods=4))
    assert roles(frame) == {"index": "input", "0": "input", "y": "label"}
    assert read(frame)["0"] == ["1", "a", "2.5", "b"]


@pytest.mark.processes
def test_a_job_on_arrays_never_imports_pyarrow():
    save("a.npz", **table())
    code = "import sys, tapetrain.__main__ as m; m.run(['inspect', 'a.npz']); sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize("memory_bytes", [1, 3000])
def test_parquet_that_is_read_a_few_columns_at_a_time_gives_the_same_rows(memory_bytes, monkeypatch):
    FRAME.to_parquet("t.parquet", row_group_size=11)
    monkeypatch.setattr("tapetrain.formats.tables.parquet_file.MEMORY_BYTES", memory_bytes)
    monkeypatch.setattr("tapetrain.formats.tables.table.CELLS_AT_ONCE", 40)
    assert read("t.parquet", label_keys="churn") == read(FRAME, label_keys="churn")
    with pytest.raises(JobError, match=r"Cannot write to none/such: .* Set scratch_dir"):
        read("t.parquet", label_keys="churn", scratch_dir="none/such")
