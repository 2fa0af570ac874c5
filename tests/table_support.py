"""A small table with every type of column, and what a job reads of one."""

from pathlib import Path

import numpy as np
import pandas as pd

from tapetrain.base.channels import Channels, as_channel
from tapetrain.builtin.column_encoding import columns_of
from tapetrain.data.opening import find_splits
from tapetrain.data.tasks import infer_heads
from tapetrain.model_sources import model_source
from tapetrain.settings import parse_settings

WORDS = ["good", "bad", "slow", "fast", "call", "again", "price", "café"]


def customers(count=60, seed=0):
    """`churn` follows from the plan, the meter's small differences, a missing fee and a word."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "customer": [f"C{seed}{number:05}" for number in range(count)],
            "plan": random.choice(["basic", "pro", 'Zürich, "old"', None], count),
            "minutes": random.normal(2000, 500, count).round(2),
            "since": pd.Timestamp("2022-01-01") + pd.to_timedelta(random.integers(0, 900, count), "D"),
            "fee": np.where(random.random(count) < 0.2, np.nan, random.integers(5, 50, count)),
            "meter": 1e12 + random.normal(0, 1, count).round(3),
            "vip": random.random(count) < 0.3,
            "note": [" ".join(random.choice(WORDS, 5)) for _ in range(count)],
        }
    )
    score = 2 * (frame.plan == "pro") + (frame.meter - 1e12) + 2 * frame.fee.isna() + 2 * frame.note.str.contains("bad")
    return frame.assign(churn=np.where(score > 2, "yes", "no"))


def written(text, name="table.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def opened(data, **settings):
    settings = parse_settings(settings)
    return find_splits(Channels(as_channel(data)), settings, model_source(settings).needs)["train"]


def model_columns(data):
    """The inputs of a built-in model on this table."""
    from tapetrain.base.runtime import keras

    tensors = {name: keras.Input(one.shape, dtype=one.dtype) for name, one in data.inputs.items()}
    return columns_of(data, tensors, infer_heads(data.splits, data.statistics, parse_settings({}))[0])


def values_of(examples):
    """Each column that is read, by name, with None for missing."""
    found = {}
    for column in examples.columns:
        table = column.take(np.arange(len(column))).reshape(len(column), -1)
        for described, values in zip(column.table_columns, table.T.tolist(), strict=True):
            found[described.name] = [
                value.decode() or None if isinstance(value, bytes) else None if value != value else value
                for value in values
            ]
    return found


def read(data, **settings):
    return values_of(opened(data, **settings))


def roles(data, **settings):
    return {column.name: column.role for column in opened(data, **settings).table}
