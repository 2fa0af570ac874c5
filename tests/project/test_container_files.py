"""The image's pins, the compose files and `make push`. `make image-test` covers the image itself."""

import base64
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
import urllib.request
from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tapetrain.base.errors import InputError

ROOT = Path(__file__).resolve().parents[2]
ONE_HOST = {"HOSTS": "train", "CURRENT_HOST": "train"}
lay_out = runpy.run_path(str(ROOT / "container" / "compose_job.py"))["lay_out"]


def pins(name):
    lines = (ROOT / "container" / name).read_text().splitlines()
    assert all(re.fullmatch(r"[a-z0-9-]+==[\w.]+", line) for line in lines)
    return dict(line.split("==") for line in lines)


def test_the_pins_satisfy_the_package():
    pinned = pins("requirements.txt")
    for text in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        requirement = Requirement(text)
        version = pinned.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"Run container/pin.sh for {text}."


def services(*overrides, **variables):
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    files = ["docker-compose.yml", *(f"container/compose.{name}.yml" for name in overrides)]
    command = ["docker-compose", *(f"--file={file}" for file in files), "config", "--format=json"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TAPETRAIN_")}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment | variables))["services"]


def mounts(service):
    return {volume["target"]: volume.get("source") for volume in service["volumes"]}


def test_own_data_does_not_meet_the_checkpoints_of_the_demo():
    demo, own = services()["train"], services(TAPETRAIN_TRAIN="data")["train"]
    for folder in ("/opt/ml/model", "/opt/ml/output", "/opt/ml/checkpoints"):
        assert mounts(demo)[folder] != mounts(own)[folder]


def test_every_variable_reaches_the_container():
    roles = ("train", "validation", "test", "code", "hyperparameters")
    variables = {f"TAPETRAIN_{role.upper()}": f"my {role}" for role in roles}
    service = services(TAPETRAIN_OUTPUT="/results", **variables)["train"]
    assert service["environment"].items() >= variables.items()
    assert mounts(service) == {f"/mnt/{role}": str(ROOT / f"my {role}") for role in roles} | {
        "/mnt/checkout": str(ROOT / "docker-compose.yml"),
        "/mnt/output": "/results",
        **{f"/opt/ml/{name}": f"/results/{name}" for name in ("model", "output", "checkpoints")},
    }


def test_the_server_is_asked_for_by_name_reads_the_jobs_model_and_is_published_on_loopback():
    assert list(services()) == ["train"]
    found = services(COMPOSE_PROFILES="serve", TAPETRAIN_TRAIN="data", TAPETRAIN_PORT="9000")
    assert mounts(found["serve"]) == {"/opt/ml/model": mounts(found["train"])["/opt/ml/model"]}
    (port,) = found["serve"]["ports"]
    assert (port["host_ip"], port["published"], port["target"]) == ("127.0.0.1", "9000", 8080)


def test_only_the_override_asks_for_a_gpu():
    plain, gpu = services()["train"], services("gpu")["train"]
    assert (plain["build"]["target"], gpu["build"]["target"]) == ("cpu", "gpu")
    assert "deploy" not in plain
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_the_gpu_override_gives_nccl_its_memory():
    gpu = services("gpu")["train"]
    assert (int(gpu["shm_size"]), gpu["ulimits"]["memlock"]) == (2**30, -1)


def test_two_hosts_share_the_data_but_no_results_and_publish_no_port():
    hosts = services("two-hosts", TAPETRAIN_TRAIN="data")
    for name, service in hosts.items():
        assert service["environment"]["HOSTS"].split(",") == list(hosts) == ["train", "train-2"]
        assert service["environment"]["CURRENT_HOST"] == name
        assert mounts(service)["/mnt/train"] == str(ROOT / "data")
        assert service["stop_grace_period"] == "2m0s"
        assert "ports" not in service
    assert mounts(hosts["train-2"])["/opt/ml/checkpoints"] is None


def test_folders_and_files_become_channels_and_a_restart_starts_clean(tmp_path):
    given, folder = tmp_path / "mnt", tmp_path / "input"
    (given / "train").mkdir(parents=True)
    (given / "train" / "part.npz").write_text("rows")
    (given / "code").write_text("source")
    (given / "hyperparameters").write_text('{"epochs": 3}')
    variables = ONE_HOST | {"TAPETRAIN_TRAIN": "data/", "TAPETRAIN_TEST": ""}

    lay_out(folder, given, variables | {"TAPETRAIN_CODE": "src/net.py", "TAPETRAIN_HYPERPARAMETERS": "a.json"})
    assert (folder / "data" / "train" / "part.npz").read_text() == "rows"
    assert (folder / "data" / "code" / "net.py").read_text() == "source"
    assert (folder / "config" / "hyperparameters.json").read_text() == '{"epochs": 3}'

    lay_out(folder, given, variables)
    assert list(json.loads((folder / "config" / "inputdataconfig.json").read_text())) == ["train"]
    assert (folder / "config" / "hyperparameters.json").read_text() == "{}"
    assert (given / "train" / "part.npz").exists()


@pytest.mark.parametrize(
    ("roles", "message"),
    [(["validation"], "TAPETRAIN_TRAIN is missing"), (["train", "hyperparameters"], "must name a JSON file")],
)
def test_wrong_variables_are_refused(tmp_path, roles, message):
    for role in roles:
        (tmp_path / role).mkdir()
    with pytest.raises(InputError, match=message):
        lay_out(tmp_path / "input", tmp_path, ONE_HOST | {f"TAPETRAIN_{role.upper()}": "x" for role in roles})


@pytest.fixture
def ecr(monkeypatch, tmp_path):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "eu-west-1",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    yield boto3.Session().client("ecr", region_name="eu-west-1")
    urllib.request.urlopen(f"{endpoint}/moto-api/reset", data=b"").close()  # Its state outlives the server.
    server.stop()


PUT_IMAGE = """
import boto3, json, os, sys
tag = sys.argv[1].rpartition(":")[2]
kind = os.environ.get("PUSHED_TYPE", "application/vnd.docker.distribution.manifest.v2+json")
manifest = json.dumps({"schemaVersion": 2, "mediaType": kind, "config": {"digest": tag}, "layers": []})
boto3.client("ecr", "eu-west-1").put_image(repositoryName="tapetrain", imageManifest=manifest, imageTag=tag)
"""


@pytest.fixture
def push(ecr, tmp_path):
    """Run the script with a `docker` that records its calls, and pushes a manifest with no layers."""
    docker, log = tmp_path / "docker", tmp_path / "calls"
    docker.write_text(
        f'#!/bin/sh\necho "$*" >>"{log}"\n'
        f'if [ "$1" = login ]; then cat >"{tmp_path}/password"; fi\n'
        f'if [ "$1" = push ]; then "{sys.executable}" "{tmp_path}/put_image.py" "$2"; fi\n'
        'test "$1" != "$FAILING"\n'
    )
    docker.chmod(0o755)
    (tmp_path / "put_image.py").write_text(PUT_IMAGE)

    def run(*arguments, failing=""):
        log.write_text("")
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "FAILING": failing}
        command = [sys.executable, ROOT / "container" / "push.py", *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        return result, log.read_text().splitlines()

    return run


def test_push_creates_the_repository_once_and_pushes_to_it(ecr, push, tmp_path):
    result, calls = push()
    (repository,) = ecr.describe_repositories()["repositories"]
    uri = repository["repositoryUri"]
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, f"{uri}:gpu")
    assert calls == [
        f"build --platform=linux/amd64 --target=gpu --tag={uri}:gpu --output=type=image,oci-mediatypes=false {ROOT}",
        f"login --username=AWS --password-stdin {uri.removesuffix('/tapetrain')}",
        f"push {uri}:gpu",
    ]
    token = ecr.get_authorization_token()["authorizationData"][0]["authorizationToken"]
    assert base64.b64decode(token) == b"AWS:" + (tmp_path / "password").read_bytes()

    result, calls = push("--target=cpu", "--tag=v2")
    assert (result.returncode, result.stdout) == (0, f"{uri}:v2\n")
    assert "--target=cpu" in calls[0]


def test_an_oci_manifest_fails_the_push(push, monkeypatch):
    monkeypatch.setenv("PUSHED_TYPE", "application/vnd.oci.image.manifest.v1+json")
    result, _ = push()
    assert result.returncode == 1 and "was pushed as application/vnd.oci" in result.stderr


def test_a_failed_build_pushes_nothing(push):
    result, calls = push(failing="build")
    assert (result.returncode, len(calls)) == (1, 1)
    assert "`docker build` failed" in result.stderr


@pytest.mark.parametrize(
    ("unset", "message"), [("AWS_REGION", "No AWS region"), ("AWS_ACCESS_KEY_ID", "No AWS credentials")]
)
def test_push_names_what_is_missing_before_it_builds(push, monkeypatch, unset, message):
    monkeypatch.delenv(unset)
    result, calls = push()
    assert (result.returncode, calls) == (1, [])
    assert result.stderr.startswith(message)
