"""The guide's SageMaker job, with moto for AWS and this test for SageMaker's host."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cloud.cloud_support import IMAGE, ROLE, keys, lay_out, packed, run_container, sent, uris
from manual import blocks, commands
from support import command


@pytest.mark.processes
def test_the_guides_arrays_go_to_sagemaker_and_come_back_as_answers(bucket, calls):
    (_, making_data), (_, shell) = blocks("guide.md", "Arrays larger than memory, on SageMaker")
    exec(making_data, {})
    shell = shell.replace("$IMAGE", IMAGE).replace("$ROLE", ROLE).replace("$BUCKET", bucket.name)
    inspect, launch, download, predict = commands(shell)
    assert command(*inspect) == 0
    assert command(*launch) == 0

    (request,) = sent(calls, "CreateTrainingJob")
    (channel,) = request["InputDataConfig"]
    assert channel["InputMode"] == "FastFile" and request["EnableManagedSpotTraining"]
    prefix = uris(request)["train"].removeprefix("s3://bucket/")
    Path("ml/input/data/train").mkdir(parents=True)
    for name in keys(bucket, prefix):
        bucket.download_file(prefix + name, f"ml/input/data/train/{name}")
    lay_out(request["HyperParameters"], {"train": {"TrainingInputMode": "FastFile"}})
    code, log = run_container()
    assert code == 0, log
    bucket.put_object(Key="runs/traces/output/model.tar.gz", Body=packed("ml/model"))
    bucket.put_object(Key="runs/traces/output/output.tar.gz", Body=packed("ml/output/data"))

    assert command(*download) == 0
    assert command(*predict) == 0
    assert np.mean(pd.read_csv("answers.csv")["y_label"] == np.load("today.npz")["y"]) > 0.95
