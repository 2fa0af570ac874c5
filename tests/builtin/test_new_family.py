"""A family is one file and one line, and the core knows of none."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support import ROOT, TAPETRAIN, save, table

PACKAGE = ROOT / "train/tapetrain"


def test_the_data_and_the_loop_never_mention_built_in_models():
    files = [path for folder in ("data", "training") for path in (PACKAGE / folder).rglob("*.py")]
    assert len(files) > 50
    assert [path.name for path in files if re.search("(?i)built[-_ ]?in\\b", path.read_text())] == []


@pytest.mark.processes
def test_the_manuals_family_trains_resumes_and_predicts():
    file, families = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text())
    line = families.splitlines(keepends=True)[1]
    package = shutil.copytree(PACKAGE, Path("source/tapetrain"))
    (package / "builtin/wide.py").write_text(file)
    places = package / "base/model_places.py"
    places.write_text(places.read_text().replace("FAMILIES = (\n", f"FAMILIES = (\n{line}"))

    def run(*words):
        subprocess.run([*TAPETRAIN, *words], check=True, env=os.environ | {"PYTHONPATH": "source"})

    job = ["--train", save("d.npz", **table(200)), "--output", "out", "--model", "wide", "--model-units", "7"]
    for epochs in ("1", "8"):
        run("train", *job, "--epochs", epochs, "--lr", "0.05")
    run("predict", "out", "d.npz", "--output", "answers.csv")
    metrics = json.loads(Path("out/output/data/metrics.json").read_text())
    assert metrics["resumed_from_step"] > 0 and metrics["final"]["accuracy"] > 0.9
