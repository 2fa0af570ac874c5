"""`mlflow_uri`, against MLflow's own server on loopback and its local stores."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import command, fit, free_addresses, metrics_of, save, table
from tapetrain import GateError, InputError
from tapetrain.base.folders import Output
from tapetrain.base.masking import masked
from tapetrain.base.runtime import keras
from tapetrain.report import tracking
from tapetrain.settings import parse_settings

PASSWORD = "hunter2-s3cret"
SMALL = {"model_units": 4, "validation": table(seed=1)}
# MLflow's server behind a gate that wants the password or AWS's signature, and that a file named down closes.
SERVER = f"""
import os
from flask import request
from mlflow.server import app
from werkzeug.serving import make_server

@app.before_request
def gate():
    if os.path.exists("down"):
        return "down", 500
    is_signed = "sagemaker-mlflow/aws4_request" in request.headers.get("Authorization", "")
    if not is_signed and getattr(request.authorization, "password", None) != {PASSWORD!r}:
        return "who?", 401

server = make_server("127.0.0.1", 0, app, threaded=True)
print(server.port, flush=True)
server.serve_forever()
"""


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    variables = {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/mlflow.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(folder / "artifacts"),
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
    }
    start = [sys.executable, "-c", SERVER]
    with subprocess.Popen(start, cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE) as process:
        try:
            host = f"127.0.0.1:{int(process.stdout.readline())}"
            yield SimpleNamespace(host=host, uri=f"http://me:{PASSWORD}@{host}", down=folder / "down", process=process)
        finally:
            process.kill()


@pytest.fixture
def server(running_server):
    yield running_server
    running_server.down.unlink(missing_ok=True)
    running_server.process.send_signal(signal.SIGCONT)


@pytest.fixture(autouse=True)
def own_experiment(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")


def client(uri):
    from tapetrain.report.mlflow_run import MlflowClient

    return MlflowClient(uri)


def runs(uri):
    return client(uri).search_runs([client(uri).get_experiment_by_name(Path.cwd().name).experiment_id])


def curve(uri, run, name):
    return sorted((point.step, point.value) for point in client(uri).get_metric_history(run.info.run_id, name))


def at_epoch(number, action):
    return [keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch == number and action())]


@pytest.mark.processes
def test_one_run_holds_a_job_through_a_stop_a_refused_resume_and_a_missed_gate(server, capsys, caplog):
    given = {"mlflow_uri": server.uri, "keep": "best", **SMALL}
    with pytest.raises(SystemExit):
        fit("mlp", table(), epochs=3, callbacks=at_epoch(1, lambda: signal.raise_signal(signal.SIGTERM)), **given)
    with pytest.raises(InputError, match="another run"):
        fit("mlp", seed=1, **given)
    assert [run.info.status for run in runs(server.uri)] == ["KILLED"]

    metrics = fit("mlp", epochs=4, gate="loss<100", callbacks=at_epoch(9, None), **given)
    (run,) = runs(server.uri)
    data = run.data
    assert (run.info.status, run.info.run_name, data.tags["gates"]) == ("FINISHED", "out", "passed")
    assert (data.params["epochs"], data.tags["resumed.epochs"], data.params["model_units"]) == ("3", "4", "4")
    assert curve(server.uri, run, "val_loss") == [(it["epoch"], it["val_loss"]) for it in metrics["history"]]
    assert data.metrics["final_val_loss"] == metrics["final"]["val_loss"]
    for name, scores in metrics["baselines"]["validation"]["y"]["scores"].items():
        assert data.metrics[f"baselines.validation.y.{name}.accuracy"] == scores["accuracy"]
    assert (data.tags["model"], data.tags["model_id"]) == (str(Path("out/model").resolve()), metrics["model_id"])
    report = client(server.uri).download_artifacts(run.info.run_id, "report.html", ".")
    assert Path(report).read_bytes() == Path("out/output/data/report.html").read_bytes()

    with pytest.raises(GateError):
        fit("mlp", epochs=4, gate="loss<0", **given)
    (run,) = runs(server.uri)
    assert (run.info.status, run.data.tags["gates"]) == ("FAILED", "missed") and "loss<0" in run.data.tags["failure"]
    assert not [record for record in caplog.records if record.name.startswith("mlflow") and record.levelno > 20]
    written = [path.read_bytes() for path in Path("out").rglob("*") if path.is_file()]
    assert not any(PASSWORD.encode() in text for text in (*written, str((capsys.readouterr(), run)).encode()))


@pytest.mark.processes
def test_a_server_that_goes_away_costs_neither_the_job_nor_its_resume(server, monkeypatch, capsys):
    monkeypatch.setattr(tracking, "LAST_SECONDS", 0.5)
    given = {"mlflow_uri": server.uri, "keep": "best", **SMALL}
    assert fit("mlp", table(), epochs=2, callbacks=at_epoch(1, server.down.touch), **given)["status"] == "completed"
    assert "The MLflow run lacks its" in capsys.readouterr().err

    monkeypatch.setattr(tracking, "LAST_SECONDS", 30)
    metrics = fit("mlp", epochs=4, callbacks=at_epoch(3, server.down.unlink), **given)
    (run,) = runs(server.uri)
    assert run.info.status == "FINISHED" and PASSWORD not in str(capsys.readouterr())
    assert curve(server.uri, run, "loss") == [(it["epoch"], it["loss"]) for it in metrics["history"]]


@pytest.mark.processes
def test_a_server_that_hangs_holds_nothing_up(server, monkeypatch):
    monkeypatch.setattr(tracking, "LAST_SECONDS", 0.2)
    with tracking.Tracker(Output.under(Path("out"))) as tracker:
        tracker.connect(server.uri, None)
        server.process.send_signal(signal.SIGSTOP)
        started = time.monotonic()
        tracker.begin({"seed": "0"}, [{"epoch": 1, "loss": 1.0}])
    assert time.monotonic() - started < 5


@pytest.mark.processes
def test_sagemakers_server_is_reached_by_its_arn_with_signed_requests(server, monkeypatch):
    monkeypatch.setenv("SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT", f"http://{server.host}")
    monkeypatch.setenv("TRAINING_JOB_NAME", "job-1")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # The job sets both of these, and later tests must not see that.
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
    with tracking.Tracker(Output.under(Path("out"))) as tracker:
        tracker.connect("arn:aws:sagemaker:us-east-1:123456789012:mlflow-tracking-server/ours", None)
        tracker.begin({"seed": "0"}, [{"epoch": 1, "top@5": 0.5, "undefined": None}])
    (run,) = runs(server.uri)
    assert (run.info.run_name, run.info.status, run.data.metrics) == ("job-1", "FINISHED", {"top_5": 0.5})


@pytest.mark.processes
@pytest.mark.parametrize("uri", ["http://me:wrong-{secret}@{host}", "http://me:{secret}@127.0.0.1:9", "htp://{host}"])
def test_a_wrong_uri_is_refused_before_the_data_is_read(uri, server, capsys):
    uri = uri.format(secret=PASSWORD, host=server.host)
    assert command("train", "--train", "absent.npz", "--output", "out", "--mlflow-uri", uri) == 2
    said = str(capsys.readouterr()) + Path("out/output/failure").read_text()
    assert "Cannot track the run at" in said and PASSWORD not in said


@pytest.mark.parametrize("uri", ["mlruns", pytest.param("sqlite:///{here}/mlflow.db", marks=pytest.mark.processes)])
def test_a_local_store_from_the_variable_gets_a_failure_with_its_cause(uri, monkeypatch):
    uri = uri.format(here=Path.cwd())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(InputError, match="absent"):
        fit("mlp", "absent.npz")
    (run,) = runs(uri)
    assert run.info.status == "FAILED" and "absent.npz" in run.data.tags["failure"]
    with pytest.raises(InputError, match="absent"):
        fit("mlp", "absent.npz", mlflow_uri="off")
    assert len(runs(uri)) == 1


@pytest.mark.parametrize("uri", ["localhost:5000", "mlflow.example.com", "me:pw@host", "http://me:p/w@127.0.0.1:9"])
def test_what_mlflow_would_misread_is_refused_without_being_quoted(uri):
    with pytest.raises(InputError, match="tracking URI") as refusal:
        parse_settings({"mlflow_uri": uri}).tracking_uri({})
    assert uri not in str(refusal.value)


def test_credentials_are_masked_and_other_uris_are_left_alone():
    plain = ["s3://bucket/a@b/", "http://host:5000/a@b", "1.dkr.ecr.x.amazonaws.com/t@sha256:0", {"MAX_TOKENS": "5"}]
    assert masked(plain) == plain
    secret = ["http://a:b@c@host/x", "https://token@host", "postgresql://h/db?password=b&x=1", {"HF_TOKEN": "b"}]
    assert masked(secret) == [
        *("http://***@host/x", "https://***@host", "postgresql://h/db?password=***&x=1", {"HF_TOKEN": "***"})
    ]


@pytest.mark.processes
def test_of_two_hosts_only_the_first_logs_and_the_second_never_imports_mlflow(server):
    save("train.npz", **table())
    program = (
        "import sys, tapetrain; from tapetrain.base.exiting import exit_with;"
        "tapetrain.fit('mlp', train='train.npz', output=sys.argv[1], epochs=1, model_units=2, mlflow_uri=sys.argv[2]);"
        "exit_with(10 + ('mlflow' in sys.modules))"
    )
    workers = free_addresses(2)
    hosts = []
    for index in range(2):
        config = json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": index}})
        start = [sys.executable, "-c", program, f"host-{index}", server.uri]
        hosts.append(subprocess.Popen(start, env=os.environ | {"TF_CONFIG": config}))
    try:
        assert [host.wait(240) for host in hosts] == [11, 10]
    finally:
        for host in hosts:
            host.kill()
    (run,) = runs(server.uri)
    assert (run.info.status, run.data.metrics["final_loss"]) == ("FINISHED", metrics_of("host-0")["final"]["loss"])
