"""How hosts agree: a control connection from each to the first, beside TensorFlow's own for the gradients.

TensorFlow's collectives cannot say why a host is gone, and cannot be joined before the data is checked.
"""

import io
import json
import operator
import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from tapetrain.base import console, signals
from tapetrain.base.errors import InputError, JobError, first_line
from tapetrain.base.exiting import exit_with
from tapetrain.base.snapshot import Snapshot, read_arrays, write_arrays
from tapetrain.hosts.addresses import Hosts, endpoint

Arrays = dict[str, np.ndarray]
ARRIVAL_SECONDS = 900.0
SILENCE_SECONDS = 60.0
_GRACE_SECONDS = 10.0  # For the job to end by itself once a host is lost.
_HEARTBEAT_SECONDS = 0.5
_GREETING = b"tapetrain 4"


class _Link:
    """Messages to and from one other host: a JSON header, and bytes. Never use `Connection.recv`, which unpickles."""

    def __init__(self, peer: socket.socket, name: str) -> None:
        peer.setblocking(True)  # Connection bypasses Python's socket timeouts, so the kernel keeps the time limit.
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            peer.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(SILENCE_SECONDS), 0))
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.name, self.connection = peer, name, Connection(os.dup(peer.fileno()))
        self.inbox: queue.SimpleQueue[tuple[Any, bytes]] = queue.SimpleQueue()
        self._sending = threading.Lock()

    def send(self, header: dict[str, Any], payload: bytes) -> None:
        with self._sending, suppress(OSError):  # The listening thread reports a lost host.
            self.connection.send_bytes(json.dumps(header | {"payload": bool(payload)}).encode())
            if payload:
                self.connection.send_bytes(payload)

    def receive(self) -> tuple[dict[str, Any], bytes]:
        header = json.loads(self.connection.recv_bytes())
        return header, self.connection.recv_bytes() if header.get("payload") else b""


class Cluster:
    """This host's connections to the others. With one host, every method answers at once."""

    def __init__(self, hosts: Hosts) -> None:
        self.hosts, self.is_first = hosts, hosts.index == 0
        self.index, self.count = hosts.index, hosts.count
        self._links: list[_Link] = []
        self._error: JobError | signals.Stopped | None = None
        self._ended = threading.Event()
        self._last_chance: Callable[[], None] | None = None

    def gather(self, value: Any) -> list[Any]:
        """Give every host's JSON value to every host, in the hosts' order."""
        if not self.is_first:
            self._send({"value": value})
            return self._next(self._links[0])[0]
        values = [value, *(self._next(link)[0] for link in self._links)]
        self._send({"value": values})
        return values

    def from_first(self, snapshot: Snapshot | None) -> Snapshot | None:
        if not self.is_first:
            record, payload = self._next(self._links[0])
            return None if record is None else Snapshot(record, read_arrays(io.BytesIO(payload)))
        self._send({"value": snapshot and snapshot.record}, snapshot.arrays if snapshot else None)
        return snapshot

    def add_up(self, arrays: Arrays) -> Arrays:
        """Give every host the sum of all hosts' arrays."""
        return self._reduced(arrays, lambda ours, theirs: {key: np.asarray(ours[key] + theirs[key]) for key in ours})

    def gather_arrays(self, arrays: Arrays) -> Arrays:
        """Give every host all hosts' arrays. Their names must differ."""
        return self._reduced(arrays, operator.or_)

    def _reduced(self, arrays: Arrays, join: Callable[[Arrays, Arrays], Arrays]) -> Arrays:
        if not self.is_first:
            self._send({"value": None}, arrays)
            return read_arrays(io.BytesIO(self._next(self._links[0])[1]))
        for link in self._links:
            arrays = join(arrays, read_arrays(io.BytesIO(self._next(link)[1])))
        self._send({"value": None}, arrays)
        return arrays

    @property
    def has_lost_a_host(self) -> bool:
        return self._error is not None

    @contextmanager
    def before_giving_up(self, action: Callable[[], None]) -> Iterator[None]:
        """If a lost host leaves this block stuck in a collective, another thread runs `action` and ends the process."""
        self._last_chance = action
        try:
            yield
        finally:
            self._last_chance = None

    def check(self) -> None:
        if self._error:
            raise self._error

    @contextmanager
    def joined(self, record_failure: Callable[[str], None]) -> Iterator["Cluster"]:
        """Meet the other hosts; on leaving, tell them how this one ended."""
        if self.count == 1:
            yield self
            return
        try:
            seconds = float(os.environ.get("TAPETRAIN_ARRIVAL_SECONDS", ARRIVAL_SECONDS))
            self._accept_all(seconds) if self.is_first else self._connect(seconds)
            for link in self._links:
                threading.Thread(target=self._listen, args=(link,), daemon=True).start()
            threading.Thread(target=self._watch, args=(record_failure,), daemon=True).start()
            self.gather(None)  # The first host's port is now free for TensorFlow.
            yield self
        except signals.Stopped as stop:
            self._send({"left": stop.signal})
            raise
        except Exception as error:
            if not isinstance(error, JobError):
                time.sleep(2 * _HEARTBEAT_SECONDS)  # A broken collective is a symptom; the cause may be on its way.
            self.check()
            cause = str(error) if isinstance(error, JobError) else first_line(error)
            address = self.hosts.addresses[self.index]
            self._send({"failed": f"{address} failed: {cause}", "code": getattr(error, "exit_code", 1)})
            raise
        else:
            self._send({"left": 0})
        finally:
            self._ended.set()
            for link in self._links:
                with suppress(OSError):
                    link.socket.shutdown(socket.SHUT_WR)

    def _accept_all(self, seconds: float) -> None:
        """Listen on the first host's own port, before TensorFlow does, so that a cluster needs no second one."""
        host, port = endpoint(self.hosts.addresses[0])
        arrived: dict[int, _Link] = {}
        deadline = time.monotonic() + seconds
        local_only = host in ("localhost", "::1") or host.startswith("127.")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            server = socket.create_server((host if local_only else "", port), family=family)
        except OSError as error:
            raise JobError(f"Cannot listen on port {port} for the other hosts: {error.strerror}.") from None
        with server, console.progress("Waiting for the other hosts"):
            server.settimeout(_HEARTBEAT_SECONDS)
            while missing := [self.hosts.addresses[index] for index in range(1, self.count) if index not in arrived]:
                if time.monotonic() > deadline:
                    raise JobError(f"{', '.join(missing)} did not arrive within {seconds:.0f} s.")
                self._send({})
                with suppress(OSError, EOFError, ValueError, LookupError):  # A stray connection is dropped.
                    link = _Link(server.accept()[0], "")
                    if link.connection.recv_bytes(len(_GREETING)) == _GREETING:
                        index = link.receive()[0]["index"]
                        link.name, arrived[index] = self.hosts.addresses[index], link
                        self._links = [arrived[index] for index in sorted(arrived)]

    def _connect(self, seconds: float) -> None:
        first, deadline = self.hosts.addresses[0], time.monotonic() + seconds
        with console.progress(f"Waiting for {first}"):
            while not self._links:
                try:
                    self._links = [_Link(socket.create_connection(endpoint(first), timeout=5), first)]
                except OSError as error:  # Its name may not resolve yet, either.
                    if time.monotonic() > deadline:
                        raise JobError(f"{first} did not answer within {seconds:.0f} s: {error}.") from None
                    time.sleep(_HEARTBEAT_SECONDS)
        self._links[0].connection.send_bytes(_GREETING)
        self._send({"index": self.index})

    def _listen(self, link: _Link) -> None:
        while True:
            try:
                header, payload = link.receive()
            except (BlockingIOError, TimeoutError):
                header = {"failed": f"{link.name} has been silent for {SILENCE_SECONDS:.0f} s.", "code": 1}
            except (OSError, EOFError, ValueError):
                header = {"failed": f"{link.name} is gone: its process was killed, or its network is down.", "code": 1}
            if "value" in header:
                link.inbox.put((header["value"], payload))
            elif header.get("signal"):
                signals.relay(header["signal"])
            elif "failed" in header or "left" in header:
                return self._on_host_ended(header)

    def _on_host_ended(self, message: dict[str, Any]) -> None:
        if self._error is None and message.get("left") != 0:
            if "left" in message:
                self._error = signals.Stopped(message["left"])
                signals.relay(message["left"])
            else:
                kind = InputError if message["code"] == InputError.exit_code else JobError
                self._error = kind(f"The host {message['failed']}")
            if self.is_first:
                self._send(message)

    def _watch(self, record_failure: Callable[[str], None]) -> None:
        """Send heartbeats, pass signals on, and end a job that is stuck in a collective with a host that is lost."""
        while self._error is None:
            self._send({"signal": signals.received()})
            if self._ended.wait(_HEARTBEAT_SECONDS):
                return
        if not self._ended.wait(_GRACE_SECONDS):
            if self._last_chance:
                with suppress(OSError):
                    self._last_chance()
            console.error(str(self._error))
            if isinstance(self._error, JobError):
                record_failure(str(self._error))
            exit_with(self._error.exit_code)

    def _send(self, header: dict[str, Any], arrays: Arrays | None = None) -> None:
        """Send a message: from the first host to all the others, or from another host to the first."""
        payload = io.BytesIO()
        if arrays is not None and self._links:
            write_arrays(payload, arrays)
        for link in self._links:
            link.send(header, payload.getvalue())

    def _next(self, link: _Link) -> tuple[Any, bytes]:
        while True:
            error = self._error  # Read first: what was sent before the error still counts.
            with suppress(queue.Empty):
                return link.inbox.get(timeout=0.05)
            if error:
                raise error
