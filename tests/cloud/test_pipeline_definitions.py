import json
import re
from pathlib import Path

import pytest
from PIL import Image

from cloud.cloud_support import IMAGE, JOB, keys, sent
from support import ROOT, command, save, table
from tapetrain.serving.server.messages import PICTURE_TYPES
from tapetrain.storage import boto

FLAGS = (*JOB, "--train", "s3://bucket/data/", "--epochs", 3, "--name", "nightly")
REGISTER = ("--register", "models", "--serving-image", IMAGE)


@pytest.fixture
def printed(capsys):
    def printed(*words):
        assert command(*words) == 0
        return json.loads(capsys.readouterr().out)

    return printed


def resolved(value, known):
    """Fill in references, as an execution does."""
    if isinstance(value, list):
        return [resolved(inner, known) for inner in value]
    if not isinstance(value, dict):
        return value
    if "Get" in value:
        return known[value["Get"]]
    if join := value.get("Std:Join"):
        return join["On"].join(map(str, resolved(join["Values"], known)))
    return {key: resolved(inner, known) for key, inner in value.items()}


def test_the_pipeline_trains_what_launch_would_then_gates_and_registers(printed, calls):
    definition = printed("pipeline", *FLAGS, "--gate", "val_loss <= 2.5e-1", *REGISTER)
    known = {f"Parameters.{parameter['Name']}": parameter["DefaultValue"] for parameter in definition["Parameters"]}
    known["Execution.PipelineExecutionId"] = "e1"
    known["Steps.Train.FinalMetricDataList['final_val_loss'].Value"] = 0.5
    known["Steps.Train.ModelArtifacts.S3ModelArtifacts"] = "s3://model"
    train, gate = resolved(definition["Steps"], known)

    request = printed("launch", *FLAGS, "--dry-run", "--monitor", "val_loss")
    del request["TrainingJobName"], request["HyperParameters"]["monitor"]
    assert train["Arguments"] == json.loads(json.dumps(request).replace("/nightly/", "/nightly/e1/"))
    assert "SageMaker.CAPACITY_ERROR" in train["RetryPolicies"][1]["ExceptionType"]
    assert {"Parameters.TrainUri", "Parameters.epochs", "Parameters.InstanceType"} <= set(known)
    (condition,), (register,), (reject,) = gate["Arguments"].values()
    assert condition == {"Type": "LessThanOrEqualTo", "LeftValue": 0.5, "RightValue": 0.25}
    assert register["Arguments"]["InferenceSpecification"]["Containers"] == [
        {"Image": IMAGE, "ModelDataUrl": "s3://model"}
    ]
    assert (reject["Type"], reject["Arguments"]) == ("Fail", {"ErrorMessage": "val_loss is 0.5, and must be <= 0.25"})
    assert not calls


def test_every_gate_is_a_condition_and_the_job_itself_gets_none(printed):
    Path("settings.json").write_text('{"gate": "test_loss<2"}')
    gates = ("--config", "settings.json", "--gate", "final_val_roc_auc>=0.8", "--gate", "val_recall>.5, val_fp<=3")
    definition = printed("pipeline", *FLAGS, *gates)
    known = {f"Parameters.{parameter['Name']}": parameter["DefaultValue"] for parameter in definition["Parameters"]}
    names = ["test_loss", "val_roc_auc", "val_recall", "val_fp"]
    known |= {f"Steps.Train.FinalMetricDataList['final_{name}'].Value": name for name in names}
    train, gate = definition["Steps"]
    assert [tuple(test.values()) for test in resolved(gate, known)["Arguments"]["Conditions"]] == [
        ("LessThan", "test_loss", 2),
        ("GreaterThanOrEqualTo", "val_roc_auc", 0.8),
        ("GreaterThan", "val_recall", 0.5),
        ("LessThanOrEqualTo", "val_fp", 3),
    ]
    defined = {metric["Name"] for metric in train["Arguments"]["AlgorithmSpecification"]["MetricDefinitions"]}
    assert {f"final_{name}" for name in names} <= defined and "gate" not in train["Arguments"]["HyperParameters"]


def test_a_state_machines_job_tests_its_own_gates_and_throttling_is_retried(printed):
    train = printed("pipeline", *FLAGS, "--step-functions", "--gate", "loss<1", "--gate", "val_loss<2")["States"][
        "Train"
    ]
    assert train["Parameters"]["HyperParameters"]["gate"] == "loss<1,val_loss<2"
    assert "SageMaker.AmazonSageMakerException" in train["Retry"][0]["ErrorEquals"]


def test_with_no_serving_image_the_one_that_an_execution_trained_with_is_registered(printed):
    register = printed("pipeline", *FLAGS, "--register", "models")["Steps"][1]
    known = {"Parameters.Image": "another:tag", "Steps.Train.ModelArtifacts.S3ModelArtifacts": "s3://model"}
    served = resolved(register["Arguments"]["InferenceSpecification"], known)
    assert served["Containers"] == [{"Image": "another:tag", "ModelDataUrl": "s3://model"}]
    assert "text/csv" in served["SupportedContentTypes"]


def test_a_pipeline_is_created_then_updated_and_started(bucket, printed, calls):
    flags = (*FLAGS, "--train", save("train.npz", **table()))
    created = printed("pipeline", *flags, "--create")
    assert created["execution"] is None and len(keys(bucket, "runs/inputs/")) == 1
    started = printed("pipeline", *flags, *REGISTER, "--start")
    assert len(sent(calls, "CreatePipeline")) == 1 and started["pipeline"] == created["pipeline"]

    sagemaker = boto.client("sagemaker")
    stored = json.loads(sagemaker.describe_pipeline(PipelineName="nightly")["PipelineDefinition"])
    assert stored == printed("pipeline", *flags, *REGISTER)
    assert [step["Type"] for step in stored["Steps"]] == ["Training", "RegisterModel"]
    (execution,) = sagemaker.list_pipeline_executions(PipelineName="nightly")["PipelineExecutionSummaries"]
    assert execution["PipelineExecutionArn"] == started["execution"]


def test_each_run_of_the_state_machine_has_its_own_name_and_checkpoints(printed):
    flags = (*FLAGS, "--name", "n" * 40, "--output", "s3://bucket/it's{1}")
    states = printed("pipeline", *flags, "--step-functions")["States"]
    assert states["Name"]["Parameters"] == {"name.$": f"States.Format('{'n' * 26}-{{}}', States.UUID())"}
    assert states["Train"]["Resource"] == "arn:aws:states:::sagemaker:createTrainingJob.sync"
    ours, request = states["Train"]["Parameters"], printed("launch", *flags, "--dry-run")
    assert ours["CheckpointConfig"]["S3Uri.$"] == r"States.Format('s3://bucket/it\'s\{1\}/{}/checkpoints/', $.name)"
    different = {key for key in ours | request if ours.get(key) != request.get(key)}
    assert different == {"TrainingJobName", "TrainingJobName.$", "CheckpointConfig", "TensorBoardOutputConfig"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--gate", "val_loss"), "Write it like"),
        (("--gate", "val_rocauc>0.9"), "Did you mean 'val_roc_auc'"),
        (("--gate", "test_loss<1", "--train", "train.npz"), "it has no test data"),
        (("--model-unitz", 8), "Did you mean 'model_units'"),
        (("--serving-image", IMAGE), "Add --register GROUP"),
        ((*REGISTER, "--register", "my models"), "--register cannot be"),
        (("--step-functions",), "prints the job alone"),
        (("--gate", "val_loss<1", "--verbose", 0), "prints no metrics"),
        (("--resume", "never"), "a retry would start from nothing"),
    ],
)
def test_a_wrong_pipeline_is_refused_before_any_call(flags, message, calls, capsys):
    save("train.npz", **table())
    assert command("pipeline", *FLAGS, "--start", *flags) == 2
    assert message in capsys.readouterr().err
    assert not calls


def test_the_launchers_policy_allows_every_sagemaker_and_logs_call_in_the_source():
    policy = json.loads((ROOT / "examples/pipelines/launcher-policy.json").read_text())
    allowed = {action for statement in policy["Statement"] for action in statement["Action"]}
    source = "".join(path.read_text() for path in (ROOT / "train/tapetrain/cloud").rglob("*.py"))
    made = re.findall(r'(sagemaker|logs)(?:"\))?\.(?:get_paginator\(")?([a-z]+_[a-z_]+)["(]', source)
    needed = {f"{service}:{method.title().replace('_', '')}" for service, method in made}
    assert len(needed) == 26 and needed <= allowed


@pytest.mark.parametrize(
    ("data", "flags", "others"),
    [
        ("one.npz", (), ["text/csv", "application/x-npy"]),
        ("two.npz", ("--input-keys", "X,Z", "--model", "net.py:build"), []),
        ("rows.csv", (), ["text/csv"]),
        ("pictures", ("--backbone", "none"), list(PICTURE_TYPES)),
        ("rows.csv", ("--window", 4), []),
    ],
)
def test_the_registered_content_types_are_those_that_the_model_takes(data, flags, others, printed):
    save("one.npz", **table()), save("two.npz", **table(), Z=table()["X"])
    Path("rows.csv").write_text("a,y\n" + "".join(f"{n / 7},{n % 5 / 3}\n" for n in range(60)))
    Path("net.py").write_text("build = 1")
    for shade in range(6):
        Path(f"pictures/{shade % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (shade, 0, 0)).save(f"pictures/{shade % 2}/{shade}.png")
    register = printed("pipeline", *FLAGS, "--train", data, *flags, "--register", "models")["Steps"][1]
    types = register["Arguments"]["InferenceSpecification"]["SupportedContentTypes"]
    assert types == ["application/json", "application/jsonlines", *others]


def test_the_jobs_role_passes_the_check_of_sdk_3():
    """The SDK's iam_role_resolver.py simulates these with no resource, so only a grant on * allows them."""
    interfaces = (f"{verb}NetworkInterface{end}" for verb in ("Create", "Delete") for end in ("", "Permission"))
    described = (f"Describe{it}" for it in ("NetworkInterfaces", "Vpcs", "DhcpOptions", "Subnets", "SecurityGroups"))
    pulling = ("GetDownloadUrlForLayer", "BatchGetImage", "BatchCheckLayerAvailability", "GetAuthorizationToken")
    simulated = {*(f"ec2:{it}" for it in (*interfaces, *described)), *(f"ecr:{it}" for it in pulling)}
    statements = json.loads((ROOT / "examples/pipelines/job-policy.json").read_text())["Statement"]
    on_everything = {action for it in statements if it["Resource"] == "*" for action in it["Action"]}
    assert on_everything == simulated | {"cloudwatch:PutMetricData"}
