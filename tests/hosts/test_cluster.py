"""Hosts as threads on loopback, with no training."""

import io
import json
import os
import pickle
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pytest

from support import free_addresses
from tapetrain import InputError, JobError
from tapetrain.base.snapshot import Snapshot
from tapetrain.hosts import cluster
from tapetrain.hosts.addresses import Hosts, endpoint
from tapetrain.hosts.cluster import Cluster


@pytest.mark.parametrize(("index", "message"), [(0, "did not arrive within 1 s"), (1, "did not answer within 1 s")])
def test_a_host_that_never_arrives(index, message, monkeypatch):
    monkeypatch.setenv("TAPETRAIN_ARRIVAL_SECONDS", "1")
    with pytest.raises(JobError, match=message), Cluster(Hosts(free_addresses(2), index)).joined(print):
        pass


def test_a_name_that_does_not_resolve_at_first_is_retried(monkeypatch):
    addresses, resolve, failures, answers = free_addresses(2), socket.getaddrinfo, [1, 2], {}

    def slow_to_resolve(*arguments):
        if failures and failures.pop():
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(*arguments)

    def host(index):
        with Cluster(Hosts(addresses, index)).joined(print) as joined:
            answers[index] = joined.gather(index * 10)

    monkeypatch.setattr(socket, "getaddrinfo", slow_to_resolve)
    first = threading.Thread(target=host, args=(0,))
    first.start()
    host(1)
    first.join()
    assert (answers, failures) == ({0: [0, 10], 1: [0, 10]}, [])


def test_a_host_that_falls_silent_is_given_up(monkeypatch):
    monkeypatch.setattr(cluster, "SILENCE_SECONDS", 1.0)
    addresses = free_addresses(2)
    with (
        socket.create_server(("127.0.0.1", int(addresses[0].split(":")[1]))),
        pytest.raises(JobError, match="has been silent for 1 s"),
        Cluster(Hosts(addresses, 1)).joined(print),
    ):
        pass


def test_tf_config_is_checked(monkeypatch):
    config = {"cluster": {"chief": ["a:1"], "worker": ["b:2", "c:3"]}, "task": {"type": "worker", "index": 1}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    assert Hosts.from_tf_config() == Hosts(("a:1", "b:2", "c:3"), 2)
    monkeypatch.setenv("TF_CONFIG", json.dumps(config | {"task": {"type": "ps", "index": 0}}))
    with pytest.raises(InputError, match="TF_CONFIG is"):
        Hosts.from_tf_config()


def run_host(addresses, index, work):
    with Cluster(Hosts(addresses, index)).joined(print) as joined:
        return work(joined)


def test_three_hosts_gather_copy_and_add_up():
    addresses, large = free_addresses(3), np.arange(2**21)

    def work(joined):
        index = joined.hosts.index
        return (
            joined.gather({"index": index}),
            joined.from_first(None),
            joined.from_first(Snapshot({"steps": 3}, {"a/b": large}) if joined.is_first else None),
            joined.add_up({"count": np.array(index + 1)}),
            joined.add_up({}),
        )

    with ThreadPoolExecutor(3) as pool:
        for values, nothing, snapshot, total, empty in pool.map(
            lambda index: run_host(addresses, index, work), range(3)
        ):
            assert values == [{"index": 0}, {"index": 1}, {"index": 2}]
            assert (nothing, snapshot.record, total, empty) == (None, {"steps": 3}, {"count": 6}, {})
            np.testing.assert_array_equal(snapshot.group("a")["b"], large)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@contextmanager
def first_host_that_sends(content):
    """Give the second host of a cluster whose first host sends these bytes, and then nothing."""
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:

        def serve():
            peer = server.accept()[0]
            peer.sendall(content)
            return peer

        served = pool.submit(serve)
        yield Cluster(Hosts((f"127.0.0.1:{server.getsockname()[1]}", "127.0.0.1:1"), 1))
        served.result().close()


def framed(*messages):
    ours, theirs = socket.socketpair()
    with theirs:
        with Connection(ours.detach()) as connection:
            for message in messages:
                connection.send_bytes(message)
        return theirs.recv(2**16)


def test_a_pickled_header_is_never_loaded():
    with (
        first_host_that_sends(framed(pickle.dumps(MakesAFolder()))) as second,
        pytest.raises(JobError, match="is gone"),
        second.joined(print),
    ):
        pass
    assert not Path("ran").exists()


@pytest.mark.parametrize("form", ["bare", "in an array"])
def test_pickled_arrays_are_never_loaded(form):
    np.savez(archive := io.BytesIO(), a=np.array([MakesAFolder()]))
    payload = pickle.dumps(MakesAFolder()) if form == "bare" else archive.getvalue()
    with (
        first_host_that_sends(framed(b'{"value": []}', b'{"value": {}, "payload": true}', payload)) as second,
        pytest.raises(ValueError, match="pickle"),
        second.joined(print),
    ):
        second.from_first(None)
    assert not Path("ran").exists()


def test_a_host_that_falls_silent_in_the_middle_of_a_message_is_given_up(monkeypatch):
    monkeypatch.setattr(cluster, "SILENCE_SECONDS", 1.0)
    with (
        first_host_that_sends(framed(b'{"value": []}')[:-3]) as second,
        pytest.raises(JobError, match="has been silent for 1 s"),
        second.joined(print),
    ):
        pass


def test_stray_connections_are_dropped_and_never_unpickled():
    addresses = free_addresses(2)
    strays = [b"", b"GET / HTTP/1.1\r\n\r\n", framed(pickle.dumps(MakesAFolder()))]
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run_host, addresses, 0, lambda joined: joined.gather("a"))
        while strays and not first.done():
            try:
                with socket.create_connection(endpoint(addresses[0])) as stray:
                    stray.sendall(strays.pop())
            except ConnectionRefusedError:
                time.sleep(0.05)
        assert run_host(addresses, 1, lambda joined: joined.gather("b")) == first.result() == ["a", "b"]
    assert not Path("ran").exists()


def test_hosts_with_unequal_numbers_of_gpus_are_refused_before_tensorflow_joins_them(monkeypatch):
    from tapetrain.training import devices

    addresses, own = free_addresses(2), threading.local()
    monkeypatch.setattr(devices, "quietly", ExitStack)
    monkeypatch.setattr(devices.tf.config, "get_visible_devices", lambda _: ["GPU"] * own.gpus)

    def host(index):
        own.gpus = (1, 4)[index]
        with pytest.raises(InputError) as refusal, Cluster(Hosts(addresses, index)).joined(print) as joined:
            devices.find_devices(joined, model_is_built=False)
        return str(refusal.value)

    with ThreadPoolExecutor(2) as pool:
        for message in pool.map(host, range(2)):
            assert f"number of GPUs: {addresses[0]} has 1, {addresses[1]} has 4" in message
