"""`tapetrain serve` over real loopback connections, against the model as TensorFlow alone loads it."""

import asyncio
import csv
import http.client
import io
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import parse_qsl

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import ROOT, TAPETRAIN, command, fit, metrics_of, save, serve
from tapetrain import GateError
from tapetrain.base.inputs import Input
from tapetrain.base.job_files import model_id
from tapetrain.base.runtime import keras, tf
from tapetrain.serving import commands
from tapetrain.serving.manifest import Manifest, find_version
from tapetrain.serving.served import Served
from tapetrain.serving.server import app, encoding, responder, running, traffic, waiting
from tapetrain.serving.server.decoding import decode
from tapetrain.serving.server.messages import CSV, JSON, NPY, Invocation, Refusal, Reply

STORED = ROOT / "tests/stored/model-v1"  # An export of format 1: five floats in, the classes a, b and c out.
X, PROBABILITIES = (np.load(STORED / "data.npz")[key] for key in ("X", "probabilities"))
LABELS = ["abc"[column] for column in PROBABILITIES.argmax(axis=1)]
TWO = {"tokens": np.array([[1, 2, 3], [8, 0, 4], [5, 5, 5]], np.int16), "size": np.float32([[0.5], [-2], [3]])}


def options(*words):
    return running.Options(**commands.serve.make_context("serve", list(map(str, words))).params)


@contextmanager
def serving(*words):
    server, listener = running.prepare(options(*words, "--port", 0))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield listener.getsockname()[1]
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def old():
    with serving(STORED, "--max-payload-mb", 1) as port:
        yield port


@pytest.fixture(scope="module")
def two_inputs(tmp_path_factory):
    def build():
        tokens, size = keras.Input((None,), dtype="int16", name="tokens"), keras.Input((1,), name="size")
        both = keras.ops.concatenate([keras.ops.mean(keras.layers.Embedding(9, 2)(tokens), axis=1), size], axis=1)
        outputs = {"ill": keras.layers.Dense(1, "sigmoid")(both), "cost": keras.layers.Dense(1)(both)}
        return keras.Model({"tokens": tokens, "size": size}, outputs)

    folder = tmp_path_factory.mktemp("run")
    save(folder / "data/1.npz", **TWO, ill=["no", "=yes", "no"], cost=[0.5, 1.5, 2.25])
    save(folder / "data/2.npz", tokens=np.int16([[1]]), size=[[1.0]], ill=["=yes"], cost=[0.1])
    fit(build, folder / "data", output=folder, input_keys="tokens,size", label_keys="ill,cost")
    return folder


@pytest.fixture(scope="module")
def two(two_inputs):
    with serving(two_inputs, "--labels", "--threshold", 0, "--batch-size", 2) as port:
        yield port


def connect(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60))


def call(port, body=None, content_type=JSON, path="/invocations", **headers):
    """Gives the status, and the reply's body: parsed, if it is JSON."""
    with connect(port) as connection:
        body = json.dumps(body) if isinstance(body, dict | list) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()} | {"content-type": content_type}
        connection.request("GET" if body is None else "POST", path, body, headers)
        return read(connection.getresponse())


def read(response):
    body = response.read()
    return response.status, json.loads(body) if response.getheader("content-type") == JSON else body


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def lines(table):
    return "\r\n".join(",".join(map(str, row)) for row in table)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert np.shape(found) == np.shape(expected)


@pytest.mark.parametrize(
    ("body", "content_type", "key"),
    [
        ({"instances": X.tolist()}, JSON, "predictions"),
        ({"instances": [{"X": row} for row in X.tolist()]}, "Application/JSON; charset=utf-8", "predictions"),
        ({"inputs": X.tolist(), "signature_name": "serving_default"}, JSON, "outputs"),
        ({"inputs": {"X": X.tolist()}}, JSON, "outputs"),
        (X.tolist(), JSON, "predictions"),
        ([{"X": row} for row in X.tolist()], JSON, "predictions"),
        ("\n".join(map(json.dumps, X.tolist())), "application/jsonlines", "predictions"),
        ("\r\n\r\n".join(json.dumps({"X": row}) for row in X.tolist()), JSON, "predictions"),
        (lines(X), CSV, "predictions"),
        (f"\ufeffa,b,c,d,e\r\n\r\n{lines(X)}\r\n".encode(), CSV, "predictions"),
        (f"X_4,X_3,X_2,X_1,X_0\n{lines(X[:, ::-1])}", CSV, "predictions"),
        (npy(np.asfortranarray(X.astype(">f8"))), NPY, "predictions"),
    ],
    ids=itertools.count(),
)
def test_a_model_of_the_first_release_answers_every_form_of_request(old, body, content_type, key):
    status, reply = call(old, body, content_type, accept="*/*")
    assert (status, list(reply)) == (200, [key])
    assert_close(reply[key], PROBABILITIES)


def test_the_manuals_request_gets_the_manuals_reply(old):
    request, reply = re.search(r"-d '(.*)'\n```\n```\n(.*)", (ROOT / "docs/serving.md").read_text()).groups()
    (found,), (shown,) = call(old, request)[1]["predictions"], json.loads(reply)["predictions"]
    assert found == shown | {"y": pytest.approx(shown["y"], abs=1e-5)}


def test_accept_chooses_the_type_and_a_caller_may_ask_for_labels(old):
    assert_close(np.load(io.BytesIO(call(old, npy(X), NPY, accept=NPY)[1])), PROBABILITIES)
    text = call(old, lines(X), CSV, accept=f"{JSON};q=0.5, {CSV}, {NPY};q=0")[1]
    assert_close(np.loadtxt(io.BytesIO(text), delimiter=","), PROBABILITIES)

    asking = {"x_amzn_sagemaker_custom_attributes": "trace=1; labels"}
    assert [
        answer["y_label"] for answer in call(old, {"instances": X.tolist(), "labels": True})[1]["predictions"]
    ] == LABELS
    assert np.load(io.BytesIO(call(old, npy(X), NPY, accept=NPY, **asking)[1]))["y_label"].tolist() == LABELS
    rows = csv.reader(call(old, lines(X), CSV, accept=CSV, **asking)[1].decode().splitlines())
    assert [row[3] for row in rows] == LABELS


def test_several_inputs_and_outputs_go_by_name(two_inputs, two, monkeypatch):
    monkeypatch.setattr(encoding, "_VALUES_AT_ONCE", 7)
    expected, columns = serve(two_inputs, **TWO), {name: values.tolist() for name, values in TWO.items()}
    instances = [{name: values[row] for name, values in columns.items()} for row in range(3)]
    outputs, predictions = call(two, {"inputs": columns})[1]["outputs"], call(two, {"instances": instances})[1]
    for name in expected:
        assert_close(outputs[name], expected[name])
    assert predictions["predictions"] == [{name: values[row] for name, values in outputs.items()} for row in range(3)]
    assert expected["ill"].min() < 0.5 and outputs["ill_label"] == ["no"] * 3  # The threshold is 0.
    assert call(two, {"inputs": columns, "labels": False})[1]["outputs"].keys() == {"ill", "cost"}


@pytest.mark.parametrize("body", [X[0].tolist(), {"X": X[0].tolist()}])
def test_one_bare_example_is_a_request_of_one(old, body):
    assert_close(call(old, body)[1]["predictions"], PROBABILITIES[:1])


@pytest.mark.parametrize("count", [1, 3])
def test_json_lines_get_a_line_for_each_example(two_inputs, two, count):
    examples = [{name: values[row].tolist() for name, values in TWO.items()} for row in range(count)]
    body, lines_type = "".join(f"{json.dumps(example)}\n" for example in examples), "application/jsonlines"
    status, reply = call(two, body, lines_type, accept=lines_type)
    assert status == 200
    assert_close([json.loads(line)["cost"] for line in reply.splitlines()], serve(two_inputs, **TWO)["cost"][:count])


def test_a_reply_of_csv_has_no_charset_in_its_type(old):
    with connect(old) as connection:
        connection.request("POST", "/invocations", lines(X), {"content-type": CSV, "accept": CSV})
        assert connection.getresponse().getheader("content-type") == "text/csv"


def test_a_gpu_that_cannot_be_used_is_named_and_the_cpu_serves(monkeypatch, capsys):
    monkeypatch.setattr(running.gpus, "gpu_of_host", lambda: "Tesla T4, driver 470")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [])
    with serving(STORED) as port:
        assert_close(call(port, X.tolist())[1]["predictions"], PROBABILITIES)
    assert re.search("Tesla T4.*Serving on the CPU", " ".join("".join(capsys.readouterr()).split()))


def test_sagemakers_other_routes(old, two):
    assert call(old, path="/ping") == call(old, b"", path="/ping") == (200, b"")
    expected = {"MaxConcurrentTransforms": 2, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": 1}
    assert call(old, path="/execution-parameters") == (200, expected)
    assert call(two, path="/execution-parameters")[1]["BatchStrategy"] == "SINGLE_RECORD"
    assert (call(old, path="/predict")[0], call(old)[0]) == (404, 405)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, (os.path.abspath("unpickled"),)


TAKES = "The input 'X' takes float32 of shape (N, 5), but "


@pytest.mark.parametrize(
    ("body", "content_type", "words"),
    [
        ({"instances": [[1, 2, 3]]}, JSON, f"{TAKES}the request has the shape (1, 3)"),
        ({"instances": [1, 2, 3, 4, 5]}, JSON, f"{TAKES}the request has the shape (5,)"),
        ({"instances": []}, JSON, "has the shape (0,)"),
        ({"instances": [[0] * 5, [0] * 4]}, JSON, "its examples have the shapes (5,), (4,)"),
        ({"instances": [[0, 0, 0, 0, "1"]]}, JSON, "holds '1'"),
        ({"instances": [[0, 0, 0, 0, None]]}, JSON, "holds null"),
        ({"instances": [[0] * 5, [np.nan] * 5]}, JSON, "example 1 holds nan"),
        ({"instances": [[1e39] * 5]}, JSON, "example 0 holds 1e+39"),
        ({"instances": [[10**400] * 5]}, JSON, "does not fit that type"),
        ({"inputs": {"x": [[0] * 5]}}, JSON, "lacks 'X' and names the unknown input 'x'"),
        ({"inputs": [[0] * 5], "signature_name": "other"}, JSON, "Only the signature"),
        ({"inputs": [[0] * 5], "labels": "no"}, JSON, "true or false"),
        ({"inputs": [[0] * 5], "instances": [[0] * 5]}, JSON, 'either "instances" or "inputs"'),
        (b"\xff{", JSON, "is not JSON"),
        ("[" * 100_000, JSON, "is not JSON"),
        ('{"inputs": ' + "[" * 99 + "]" * 99 + "}", JSON, TAKES),
        ("1,2,3\n", CSV, f"{TAKES}the CSV has the shape (1, 3)"),
        ("1,2,3,4,5\n1,2", CSV, "has 5 columns, but its example 1 has 2"),
        ("1,2,NA,4,5\n1,2,3,4,5", CSV, "example 0 holds nan"),
        ("1,2,3,4,5\n1,2,x,4,5", CSV, "Example 1 has 'x', which is no number"),
        ("\n", CSV, "is empty"),
        ("1\r\n\r\n2", CSV, "the CSV has the shape (3, 1)"),
        ({"instances": [[0] * 5, [-3.4e38] * 5], "labels": True}, JSON, "gives NaN for example 1"),
        (npy(X[:2, :4]), NPY, f"{TAKES}the request has the shape (2, 4)"),
        (npy(X.astype(complex)), NPY, "holds complex128"),
        (npy(X)[:-1], NPY, "but the body holds"),
        (npy(X[:1]).replace(b"(1, 5), }" + b" " * 12, b"(1" + b"0" * 12 + b", 5), }"), NPY, "but the body holds 20"),
        (b"PK\x03\x04", NPY, "not what np.save writes"),
    ],
    ids=itertools.count(),
)
def test_a_bad_request_is_told_what_is_wrong(old, body, content_type, words):
    status, reply = call(old, body, content_type)
    assert status == 400
    assert words in reply["error"]


def test_nothing_is_unpickled(old):
    body = npy(np.full((1, 5), MakesAFolder()))
    assert call(old, body, NPY)[0] == 400
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        ([[1.5]], "takes int16 of shape (N, any), but example 0 holds 1.5"),
        ([[2**16]], "does not fit that type"),
        ([[]], "has the shape (1, 0)"),
        ([[9]], "not in [0, 9)"),
        ([[3, -1]], "the token -1 is not in [0, 9)"),
        ([[1], [2]], "'tokens' has the shape (2, 1), 'size' has the shape (1, 1)"),
    ],
)
def test_values_are_never_changed_to_fit(two, tokens, words):
    status, reply = call(two, {"inputs": {"tokens": tokens, "size": [[0]]}})
    assert status == 400
    assert words in reply["error"]


@pytest.mark.parametrize("shape", [(), (2, 3), (None, 2)])
def test_a_line_of_csv_is_one_flattened_example_with_exact_integers(shape):
    expected = 2**60 + np.arange(24).reshape(-1, *(size or 3 for size in shape))
    body = f"\ufeff{lines(expected.reshape(len(expected), -1))}\n".encode()
    found = decode(Invocation(body, CSV, JSON, False), {"X": Input(shape, "int64")}).arrays["X"]
    np.testing.assert_array_equal(found, expected, strict=True)


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("Xy"), inner, max_size=2),
    max_leaves=8,
)


@settings(max_examples=80)
@given(ANYTHING, st.sampled_from(["instances", "inputs"]), st.sampled_from(["float32", "uint8", "bool"]))
def test_any_json_is_read_as_it_was_meant_or_refused(value, key, dtype):
    invocation = Invocation(json.dumps({key: [value]}).encode(), JSON, JSON, False)
    try:
        found = decode(invocation, {"X": Input((None,), dtype)}).arrays["X"]
    except Refusal as refusal:
        assert refusal.reply.status == 400
    else:
        meant = np.array([value["X"] if isinstance(value, dict) else value], float)
        np.testing.assert_array_equal(found, meant.astype("float32") if dtype == "float32" else meant)


def test_an_unknown_type_gets_415(old, two):
    assert call(old, "X=1", "application/x-www-form-urlencoded")[0] == 415
    assert call(two, "1,2", CSV)[0] == 415


@contextmanager
def begun(port, length):
    """A request whose body has not been sent."""
    with connect(port) as connection:
        connection.request("POST", "/invocations", headers={"content-length": length})
        yield connection


def test_a_body_past_the_limit_gets_413_however_it_is_sent(old):
    with begun(old, 10**12) as connection:
        status, reply = read(connection.getresponse())
    assert status == 413
    assert "limit of 1,048,576 bytes" in reply["error"]
    assert call(old, bytes(20 * 2**20), connection="close")[0] == 413  # It is all sent before the reply is read.
    assert call(old, iter([bytes(2**19)] * 3))[0] == 413  # In chunks, with no length.
    assert call(old, json.dumps({"inputs": X.tolist()}).ljust(2**20))[0] == 200


def test_the_other_limits(old, monkeypatch):
    body = json.dumps({"inputs": X[:4].tolist()})
    monkeypatch.setattr(responder, "MOST_VALUES_IN_A_REPLY", 12)
    monkeypatch.setattr(app, "MOST_HELD_BYTES", 2000)
    assert call(old, {"inputs": X[:5].tolist()})[0] == 413
    assert call(old, body.ljust(2001))[0] == 503
    with begun(old, 2000) as connection:
        connection.send(b" " * 1999)  # And hang up.
    with monkeypatch.context() as hurried, connect(old) as connection:
        hurried.setattr(app, "BODY_SECONDS", 0.05)
        connection.request("POST", "/invocations", headers={"content-length": 9})
        assert connection.getresponse().status == 408
    assert call(old, body.ljust(2000))[0] == 200  # None of them still counts.
    with socket.create_connection(("127.0.0.1", old), timeout=60) as raw:
        raw.sendall(b"GET /ping HTTP/1.1\r\nlong: ".ljust(2**16 + 1, b"a"))
        assert raw.recv(12) == b"HTTP/1.1 400"


def test_a_failure_of_the_model_costs_one_request_and_a_slow_one_no_ping(old, monkeypatch):
    entered, released = threading.Event(), threading.Event()

    def slow_failure(*_):
        entered.set()
        released.wait(60)
        raise RuntimeError("broken")

    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(Served, "__call__", slow_failure)
        slow = pool.submit(call, old, {"inputs": X.tolist()})
        assert entered.wait(60)
        assert call(old, path="/ping")[0] == 200
        assert not slow.done()
        released.set()
        assert slow.result() == (500, {"error": "The request could not be answered (RuntimeError: broken)."})
    assert call(old, {"inputs": X.tolist()})[0] == 200


def test_only_a_lone_client_in_quick_succession_is_answered_without_the_models_thread(monkeypatch):
    monkeypatch.setattr(waiting, "_QUICK_SECONDS", 60)

    def respond(invocations):
        return [Reply(threading.current_thread().name.encode()) for _ in invocations]

    async def on_the_models_thread(line, *bodies):
        replies = await asyncio.gather(*(line.reply_to(Invocation(body, "", "", False)) for body in bodies))
        return replies[0].body.startswith(b"model")

    async def ask():
        line, found = waiting.WaitingLine(respond), []
        for last in ([b"1"], [b"a longer one"], [b"1", b"2"]):
            for _ in range(120):
                await on_the_models_thread(line, b"1")
            found.append(await on_the_models_thread(line, *last))
        return [*found, await on_the_models_thread(line, b"1")]

    assert asyncio.run(ask()) == [False, True, True, True]


def test_clients_at_once_each_get_their_own_answer(old):
    rows = [number % len(X) for number in range(160)]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda row: call(old, {"instances": [X[row].tolist()]})[1], rows))
    assert_close([reply["predictions"][0] for reply in replies], PROBABILITIES[rows])


@pytest.mark.parametrize("sample", ["model-v1-raw-heads", "model-v2"])
def test_a_stored_export_with_raw_scores_predicts_and_serves(sample):
    """Never make these files again: users hold such models. The head is_ill has raw scores, and grade has none."""
    folder = ROOT / "tests/stored" / sample
    data, manifest = np.load(folder / "data.npz"), Manifest.read(folder / "000000001")
    assert {name: head.raw for name, head in manifest.heads.items()} == {"is_ill": True, "grade": False}
    assert manifest.keys == {"X": "X", "is_ill": "is ill", "grade": "grade"}
    assert manifest.thresholds.keys() == {"is_ill"}
    scores = data["scores"][:, 0]
    assert ((scores > 0) & (scores < 0.5)).any()  # Taken for a probability, such a score would get the other label.

    assert command("predict", folder, folder / "data.npz", "--output", "p.npz") == 0
    with serving(folder, "--labels") as port:
        served = call(port, {"inputs": data["X"].tolist()})[1]["outputs"]
    for found in (np.load("p.npz"), served):
        np.testing.assert_allclose(found["is_ill"], data["scores"], atol=1e-5)
        np.testing.assert_allclose(found["grade"], data["probabilities"], atol=1e-5)
        assert list(found["is_ill_label"]) == ["yes" if score > 0 else "no" for score in scores]
        assert list(found["grade_label"]) == ["abc"[column] for column in data["probabilities"].argmax(axis=1)]


def test_waiting_requests_share_a_call_by_shape_and_a_bad_one_fails_alone(two_inputs, monkeypatch):
    version = two_inputs / "model/000000001"
    manifest, sizes, real = Manifest.read(version), [], Served.__call__
    respond = responder.Responder(Served(version, manifest.inputs), manifest, {}, None)
    monkeypatch.setattr(
        Served, "__call__", lambda model, inputs: sizes.append(len(inputs["size"])) or real(model, inputs)
    )

    def replies(*requests):
        bodies = (
            json.dumps({"inputs": {"tokens": tokens, "size": [[1]] * len(tokens)}}).encode() for tokens in requests
        )
        return respond([Invocation(body, JSON, JSON, False) for body in bodies])

    requests = [[1, 2]], [[3]], [[4, 5], [6, 7]], [[8, 8]]
    alone = [json.loads(replies(tokens)[0].body)["outputs"]["cost"] for tokens in requests]
    sizes.clear()
    for reply, expected in zip(replies(*requests), alone, strict=True):
        assert_close(json.loads(reply.body)["outputs"]["cost"], expected)
    assert sizes == [4, 1]
    assert [reply.status for reply in replies([[1]], [[9]], [[2]])] == [200, 400, 200]


def test_only_the_container_listens_beyond_loopback_and_sagemakers_variables_count(monkeypatch):
    assert (options().folder, options().address) == (Path("/opt/ml/model"), ("0.0.0.0", 8080))
    assert options("run").address == ("127.0.0.1", 8080)
    variables = {"SAGEMAKER_BIND_TO_PORT": "9001", "SAGEMAKER_MAX_PAYLOAD_IN_MB": "20", "TAPETRAIN_LABELS": "true"}
    for name, value in (variables | {"TAPETRAIN_THRESHOLD": "best"}).items():
        monkeypatch.setenv(name, value)
    assert options() == running.Options(None, None, 9001, "best", True, 20, None, False)
    assert options("--port", 7).port == 7


def test_a_missing_model_and_a_taken_port_are_named(old, capsys):
    assert command("serve", "nowhere") == command("serve", STORED, "--port", old) == 2
    assert re.search("no exported model in nowhere.*Cannot listen on 127.0.0.1", capsys.readouterr().err, re.DOTALL)


@pytest.mark.processes
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_as_sagemaker_starts_it_and_a_signal_lets_an_open_request_finish(number):
    shutil.copytree(STORED, "ml/model")
    variables = os.environ | {"SAGEMAKER_BASE_DIR": "ml", "SAGEMAKER_BIND_TO_PORT": "0"}
    words, body = [*TAPETRAIN, "serve", "--host", "127.0.0.1"], json.dumps({"inputs": X.tolist()}).encode()
    with subprocess.Popen(words, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r"127.0.0.1:(\d+)", process.stdout.readline())[1])
            with begun(port, len(body)) as unfinished, connect(port) as idle:
                idle.request("GET", "/ping")
                assert read(idle.getresponse()) == (200, b"")
                process.send_signal(number)
                assert idle.sock.recv(1) == b""  # The server has begun to stop.
                unfinished.send(body)
                assert_close(read(unfinished.getresponse())[1]["outputs"], PROBABILITIES)
            assert (process.wait(30), process.stderr.read()) == (0, "")
        finally:
            process.kill()


@pytest.mark.parametrize(("most_values", "strategy", "megabytes"), [(3 * 2**19, "MULTI", 2), (3 * 2**17, "SINGLE", 6)])
def test_a_batch_transform_is_asked_for_no_more_than_can_be_answered(most_values, strategy, megabytes, monkeypatch):
    monkeypatch.setattr(responder, "MOST_VALUES_IN_A_REPLY", most_values)
    with serving(STORED) as port:
        asked = call(port, path="/execution-parameters")[1]
        assert (asked["BatchStrategy"], asked["MaxPayloadInMB"]) == (f"{strategy}_RECORD", megabytes)
        rows = (megabytes * 2**20 - 128) // 5 if strategy == "MULTI" else 1  # No format is denser than a byte a value.
        status, reply = call(port, npy(np.zeros((rows, 5), np.uint8)), NPY, accept=NPY)
    assert (status, np.load(io.BytesIO(reply)).shape) == (200, (rows, 3))


def test_the_server_names_its_model_and_its_missed_gate_and_sums_up_its_requests(monkeypatch, capsys):
    with pytest.raises(GateError):
        fit("mlp", {"X": X, "y": np.where(X[:, 0] > 0, "sehr übel\r\nx: y", "ok")}, model_units=2, gate="loss<0")
    id, said = metrics_of()["model_id"], ""
    capsys.readouterr()
    with serving("out") as port, connect(port) as connection:
        start = capsys.readouterr()
        assert "This model missed its gate: loss<0 (it is" in start.err
        assert id in start.out and "the probability of the class 'sehr übel" in start.out
        for body in ({"instances": X.tolist()}, {"instances": X.tolist()}, {}):
            connection.request("POST", "/invocations", json.dumps(body))
            (reply := connection.getresponse()).read()
            assert reply.getheader("x-tapetrain-model") == id != model_id(find_version(STORED))
            attributes = dict(parse_qsl(reply.getheader("x-amzn-sagemaker-custom-attributes")))
            assert attributes == {"model": id, "positive.y": "sehr übel\r\nx: y"}
        assert not capsys.readouterr().out
        monkeypatch.setattr(traffic, "SECONDS_BETWEEN_SUMMARIES", 0)
        for _ in range(100):
            if said := capsys.readouterr().out:
                break
            time.sleep(0.1)
    assert re.search(r"3 requests, 1 refused \(4xx\), 0 failed \(5xx\); latency p50 [\d.]+ ms", said)
    assert "request" not in capsys.readouterr().out
