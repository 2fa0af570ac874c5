"""What the `model` setting may name, and where a run's folder has its model."""

import os

from tapetrain.base.job_files import KERAS_FILE

# The built-in families: each one's name, its class, and whether `model` may name it. model=auto picks the others.
FAMILIES = (
    ("mlp", "tapetrain.builtin.mlp:Mlp", True),
    ("lstm", "tapetrain.builtin.lstm:Lstm", True),
    ("cnn", "tapetrain.builtin.cnn:Cnn", True),
    ("table", "tapetrain.builtin.tabular:TabularEnsemble", False),
    ("columns", "tapetrain.builtin.tabular:ColumnsNetwork", False),
    ("forecaster", "tapetrain.builtin.forecaster:Forecaster", False),
    ("tcn", "tapetrain.builtin.tcn:Tcn", True),
    ("resnet", "tapetrain.builtin.resnet:Resnet", False),
    ("pretrained", "tapetrain.builtin.pretrained:Pretrained", False),
)
BUILT_IN_MODELS = ("auto", *(name for name, _, has_name in FAMILIES if has_name))
ARCHIVE_SUFFIXES = (".tar.gz", ".tgz")
# Where a model lies in a job's output, in its model folder, in a SageMaker job's folder, and in that one's output.
IN_A_FOLDER = (f"model/{KERAS_FILE}", KERAS_FILE, "output/model.tar.gz", "model.tar.gz")


def is_saved_model(value: str) -> bool:
    if value in BUILT_IN_MODELS:  # Even if a folder has that name.
        return False
    return is_one_file(value) or (".py:" not in value and ("/" in value or os.path.isdir(value)))


def is_one_file(value: str) -> bool:
    return value.endswith((".keras", *ARCHIVE_SUFFIXES))
