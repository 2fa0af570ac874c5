"""`deploy` against moto, which keeps the resources. The tests script the states and refusals that moto lacks."""

import json
import shlex
import signal
from collections import defaultdict
from types import SimpleNamespace

import pytest
from moto.sagemaker.models import sagemaker_backends

from cloud.cloud_support import IMAGE, JOB, ROLE, assert_the_api_takes, sent
from support import command, save, table
from tapetrain.base import signals
from tapetrain.storage import boto

NOTHING = {"endpoints": [], "configs": [], "models": []}


class Account:
    """Refuses what SageMaker refuses of a busy endpoint. `script` has the errors of each operation's next calls."""

    def __init__(self):
        self.backend, self.script = sagemaker_backends["123456789012"]["us-east-1"], defaultdict(list)
        self.states, self.reason, self.under_way = [], None, None

    def resources(self):
        held = self.backend.endpoints, self.backend.endpoint_configs, self.backend._models
        return dict(zip(NOTHING, map(sorted, held), strict=True))

    def served_model(self, name):
        config = self.backend.endpoint_configs[self.backend.endpoints[name].endpoint_config_name]
        return self.backend._models[config.production_variants[0]["ModelName"]].primary_container["ModelDataUrl"]

    def goes_through(self, *states, reason=None):
        """After the next creation or update, each description of the endpoint finds it in the next state."""
        self.states, self.reason = list(states), reason

    def before_call(self, model, params, **_):
        request, endpoints = json.loads(params["body"]), self.backend.endpoints
        if model.name == "DescribeEndpoint" and self.under_way and self.states:
            self._advance(endpoints[request["EndpointName"]])
        if self.script[model.name]:
            error = {"Code": self.script[model.name].pop(0), "Message": "Its own words."}
            return SimpleNamespace(status_code=400), {"Error": error}
        if model.name in ("UpdateEndpoint", "DeleteEndpoint"):
            assert endpoints[request["EndpointName"]].endpoint_status in ("InService", "Failed")
        if model.name == "DeleteEndpointConfig":
            in_use = [endpoint.endpoint_config_name for endpoint in endpoints.values()]
            assert request["EndpointConfigName"] not in in_use
        if model.name in ("CreateEndpoint", "UpdateEndpoint"):
            self.under_way, self.states = request["EndpointConfigName"], self.states or ["InService"]
        return (SimpleNamespace(status_code=200), {}) if model.name == "UpdateEndpoint" else None  # moto has none.

    def _advance(self, endpoint):
        state = self.states.pop(0)
        if state == "Ctrl-C":
            signal.raise_signal(signal.SIGINT)
        endpoint.endpoint_status, endpoint.failure_reason = state, self.reason
        if not self.states:
            if not self.reason:
                endpoint.endpoint_config_name = self.under_way
            self.under_way = self.reason = None


@pytest.fixture
def account(bucket, calls, monkeypatch, capsys):
    """Holds the finished jobs first and second."""
    data = save("train.npz", **table())
    private = (
        "--subnet",
        "subnet-1",
        "--subnet",
        "subnet-2",
        "--security-group",
        "sg-1",
        "--network-isolation",
        "--kms-key",
        "alias/k",
    )
    for name, flags in (("first", ()), ("second", private)):
        assert command("launch", *JOB, "--train", data, "--name", name, "--no-wait", *flags) == 0
    account, real = Account(), boto.client

    def client(service):
        client = real(service)
        client.meta.events.register("before-call.sagemaker", account.before_call)
        return client

    monkeypatch.setattr(boto, "client", client)
    capsys.readouterr()
    calls.clear()
    return account


def test_a_job_is_served_by_its_own_image_until_the_printed_command_deletes_it(account, calls, capsys):
    account.goes_through("Creating", "Creating", "InService")
    assert command("deploy", "first") == 0
    (model,) = sent(calls, "CreateModel")
    artifact = "s3://bucket/runs/first/output/model.tar.gz"
    assert (model["PrimaryContainer"], model["ExecutionRoleArn"]) == ({"Image": IMAGE, "ModelDataUrl": artifact}, ROLE)
    assert account.served_model("first") == artifact
    printed = capsys.readouterr().out
    assert printed.count("Creating") == 1 and "1 x ml.m5.large" in printed
    assert "invoke-endpoint --region us-east-1 --endpoint-name first " in printed

    assert command(*shlex.split(printed.rpartition("tapetrain ")[2])) == 0
    assert account.resources() == NOTHING
    assert command("deploy", "first", "--delete") == 2
    assert "There is no endpoint first in us-east-1" in capsys.readouterr().err


def test_a_gpu_whose_default_driver_is_too_old_for_the_image_gets_a_newer_one(account, capsys):
    for instance_type, image in (("ml.g5.xlarge", "al2-ami-sagemaker-inference-gpu-2-1"), ("ml.g6.xlarge", None)):
        assert command("deploy", "first", "--instance-type", instance_type, "--dry-run") == 0
        config = json.loads(capsys.readouterr().out)["CreateEndpointConfig"]
        assert_the_api_takes("CreateEndpointConfig", config)
        assert config["ProductionVariants"][0].get("InferenceAmiVersion") == image


def test_a_dry_run_only_reads_and_the_endpoint_is_as_private_as_the_job(account, calls, capsys):
    flags = ("--serving-image", "other:1", "--env", "A=b", "--tag", "team=a", "--instance-count", 2, "--dry-run")
    assert command("deploy", "second", "--name", "n" * 63, *flags) == 0
    requests = json.loads(capsys.readouterr().out)
    assert all(name.startswith("Describe") for name, _ in calls)
    assert list(requests) == ["CreateModel", "CreateEndpointConfig", "CreateEndpoint"]
    for operation, request in requests.items():
        assert_the_api_takes(operation, request)
        assert request["Tags"] == [{"Key": "team", "Value": "a"}]
    model, config, _ = requests.values()
    assert (model["PrimaryContainer"]["Image"], model["PrimaryContainer"]["Environment"]) == ("other:1", {"A": "b"})
    assert model["VpcConfig"]["Subnets"] == ["subnet-1", "subnet-2"] and model["EnableNetworkIsolation"]
    assert (config["KmsKeyId"], config["ProductionVariants"][0]["InitialInstanceCount"]) == ("alias/k", 2)


def test_an_update_keeps_the_machines_and_deletes_the_earlier_parts(account, calls, capsys):
    assert (
        command("deploy", "first", "--name", "live", "--instance-type", "ml.c5.xlarge", "--env=A=1", "--env=B=2") == 0
    )
    account.backend.endpoints["live"].production_variants[0]["DesiredInstanceCount"] = 3  # As autoscaling does.
    account.goes_through("Updating", "InService")
    capsys.readouterr()
    assert command("deploy", "second", "--name", "live", "--env=B=3", "--json") == 0
    printed = capsys.readouterr()
    updated = sent(calls, "CreateModel")[-1]
    assert updated["PrimaryContainer"]["Environment"] == {"A": "1", "B": "3"}
    assert "VpcConfig" not in updated and "the endpoint stays outside any" in printed.err
    result = json.loads(printed.out)
    assert (result["instance_type"], result["instance_count"]) == ("ml.c5.xlarge", 3)
    assert account.served_model("live") == result["model"] == "s3://bucket/runs/second/output/model.tar.gz"
    assert [len(names) for names in account.resources().values()] == [1, 1, 1]
    assert not sent(calls, "DeleteEndpoint")


def test_an_update_keeps_the_network_unless_it_is_given_and_an_empty_value_removes_a_variable(account, calls):
    assert command("deploy", "second", "--name", "live", "--env=A=1", "--env=B=2") == 0
    next(iter(account.backend._models.values())).enable_network_isolation = True  # moto drops it.
    assert command("deploy", "first", "--name", "live", "--env=A=") == 0
    assert command("deploy", "first", "--name", "live", "--subnet=s-3", "--subnet=s-4", "--security-group=sg-2") == 0
    created, kept, moved = sent(calls, "CreateModel")
    assert kept["VpcConfig"] == created["VpcConfig"] and kept["EnableNetworkIsolation"]
    assert moved["VpcConfig"] == {"Subnets": ["s-3", "s-4"], "SecurityGroupIds": ["sg-2"]}
    assert kept["PrimaryContainer"]["Environment"] == moved["PrimaryContainer"]["Environment"] == {"B": "2"}


@pytest.mark.parametrize(("refusals", "code", "endpoints"), [(2, 0, ["first"]), (9, 2, [])])
def test_a_configuration_that_does_not_show_at_once_is_waited_for(account, refusals, code, endpoints):
    account.script["CreateEndpoint"] += ["ValidationException"] * refusals
    assert command("deploy", "first") == code
    assert account.resources()["endpoints"] == endpoints


def test_an_arm_instance_takes_an_image_that_is_named_for_arm(account):
    image = ("--serving-image", "tensorflow-inference-arm64:2.19")
    assert command("deploy", "first", "--instance-type", "ml.m6gd.large", *image, "--dry-run") == 0


@pytest.mark.parametrize("refused", ["CreateModel", "CreateEndpointConfig", "CreateEndpoint", None])
def test_a_failure_at_any_call_leaves_nothing(refused, account, capsys):
    account.script[refused].append("ResourceLimitExceeded")
    account.goes_through("Creating", "Failed", reason="Its own words.")
    assert command("deploy", "first") == 1
    errors = capsys.readouterr().err
    assert "Its own words." in errors and "Warning" not in errors
    assert account.resources() == NOTHING


@pytest.mark.parametrize("refused", ["UpdateEndpoint", None])
def test_a_failed_update_leaves_the_earlier_model_in_service(refused, account, capsys):
    assert command("deploy", "first") == 0
    before = account.resources()
    account.script[refused].append("ResourceLimitExceeded")
    account.goes_through("Updating", "InService", reason="Its own words.")
    assert command("deploy", "second", "--name", "first") == 1
    assert "Its own words." in capsys.readouterr().err
    assert account.resources() == before and "/first/" in account.served_model("first")


def test_a_failed_endpoint_that_could_not_be_deleted_is_replaced_by_the_next(account, capsys):
    account.goes_through("Failed", reason="No answer to ping.")
    account.script["DeleteEndpoint"].append("AccessDeniedException")
    assert command("deploy", "first") == 1
    assert "No answer to ping. Nor could it be deleted" in capsys.readouterr().err
    assert command("deploy", "second", "--name", "first") == 0
    assert "/second/" in account.served_model("first") and len(account.resources()["models"]) == 1


def test_ctrl_c_deletes_nothing_in_use_and_delete_later_finds_it_all(account, capsys):
    # The two names share more than a part's name has room for.
    name, neighbour = "n" * 50 + "a", "n" * 50 + "b"
    assert command("deploy", "first", "--name", neighbour) == 0
    untouched = account.resources()
    assert command("deploy", "first", "--name", name) == 0
    account.goes_through("Ctrl-C", *["Updating"] * 5, "InService")
    with signals.handled(), pytest.raises(signals.Stopped):
        command("deploy", "second", "--name", name)
    assert f"billed until `tapetrain deploy {name} --delete`" in capsys.readouterr().err

    assert command("deploy", name, "--delete", "--dry-run") == 0
    assert len(json.loads(capsys.readouterr().out)["DeleteModel"]) == 2 and len(account.resources()["models"]) == 3
    assert command("deploy", name, "--delete") == 0
    assert account.resources() == untouched


def test_an_endpoint_that_someone_else_made_is_neither_changed_nor_deleted(account, capsys):
    sagemaker = boto.client("sagemaker")
    sagemaker.create_model(ModelName="m", ExecutionRoleArn=ROLE)
    variant = {"VariantName": "all", "ModelName": "m", "InstanceType": "ml.m5.large", "InitialInstanceCount": 1}
    sagemaker.create_endpoint_config(EndpointConfigName="theirs", ProductionVariants=[variant])
    sagemaker.create_endpoint(EndpointName="first", EndpointConfigName="theirs")
    assert command("deploy", "first") == command("deploy", "first", "--delete") == 2
    assert "did not make" in capsys.readouterr().err
    assert account.resources() == {"endpoints": ["first"], "configs": ["theirs"], "models": ["m"]}


def test_a_mistake_or_an_unfinished_job_makes_nothing(account, calls, capsys):
    for flags, message in (
        (("--name", "my_model"), "--name cannot be 'my_model'"),
        (("--instance-type", "m5.large"), "Did you mean 'ml.m5.large'"),
        (("--role", "the-name-of-a-role-and-no-arn"), "--role cannot be"),
        (("--env", "a-b=1"), "A name in --env cannot be"),
        (("--subnet", "subnet-1"), "both --subnet and --security-group"),
        (("--subnet", "subnet-1", "--security-group", "sg-1"), "needs two subnets"),
        (("--instance-type", "ml.c7g.large"), "has an Arm processor"),
    ):
        assert command("deploy", "first", *flags) == 2
        assert message in capsys.readouterr().err
    assert command("deploy", "runs/first") == 2 and "serves a local model" in capsys.readouterr().err
    for status, message in (("InProgress", "not Completed"), ("Failed", "not Completed"), ("Stopped", "--resume-from")):
        account.backend.training_jobs["first"].training_job_status = status
        assert command("deploy", "first") == 1
        assert message in capsys.readouterr().err
    assert all(name.startswith("Describe") for name, _ in calls)


def test_an_uncompressed_artifact_is_deployed_as_a_prefix(account, capsys):
    job = next(job for job in account.backend.training_jobs.values() if job.training_job_name == "first")
    job.output_data_config["CompressionType"] = "NONE"
    job.model_artifacts = {"S3ModelArtifacts": "s3://bucket/runs/first/output/model"}
    assert command("deploy", "first", "--dry-run") == 0
    request = json.loads(capsys.readouterr().out)["CreateModel"]
    assert_the_api_takes("CreateModel", request)
    folder = {"S3Uri": "s3://bucket/runs/first/output/model/", "S3DataType": "S3Prefix", "CompressionType": "None"}
    assert request["PrimaryContainer"] == {"Image": IMAGE, "ModelDataSource": {"S3DataSource": folder}}


def test_a_serving_image_in_another_region_is_refused(account, capsys):
    assert command("deploy", "first", "--serving-image", IMAGE.replace("us-east-1", "us-west-2")) == 2
    assert "is in us-west-2" in capsys.readouterr().err and account.resources() == NOTHING
