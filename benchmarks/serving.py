"""`tapetrain serve` beside minimal servers around the same SavedModel: clients that each send one row at a time."""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

import tapetrain
from harness import TAPETRAIN

SHAPES = {"mlp": (32,), "lstm": (100, 16)}
PEER = [sys.executable, str(Path(__file__).with_name("minimal_servers.py"))]
HEAD = "POST /invocations HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
ROWS = 256


@dataclass
class Tally:
    rates: list[float] = field(default_factory=list)  # Of each round.
    megabytes: list[float] = field(default_factory=list)  # Resident after each round.
    latencies: list[float] = field(default_factory=list)
    errors: int = 0
    wrong: int = 0


def trained(model: str, folder: Path) -> tuple[Path, list[bytes], np.ndarray]:
    """The model, a request for each row, and the answers that TensorFlow alone gives."""
    x = np.random.default_rng(0).normal(size=(ROWS, *SHAPES[model])).astype(np.float32)
    np.savez(folder / "train.npz", X=x, y=x.reshape(ROWS, -1, x.shape[-1]).mean(axis=1)[:, :3].argmax(axis=1))
    tapetrain.fit(model, train=folder / "train.npz", output=folder, epochs=3, verbose=0)
    from tapetrain.base.runtime import tf

    version = folder / "model/000000001"
    loaded = tf.saved_model.load(str(version))
    bodies = [json.dumps({"instances": [row]}) for row in x.tolist()]
    requests = [f"{HEAD}Content-Length: {len(body)}\r\n\r\n{body}".encode() for body in bodies]
    return version, requests, loaded.signatures["serving_default"](X=x)["y"].numpy()


@contextmanager
def started(*words: object) -> Iterator[tuple[psutil.Process, int]]:
    with subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield psutil.Process(process.pid), int(re.search(r"127\.0\.0\.1:(\d+)", process.stdout.readline())[1])
        finally:
            process.kill()


async def client(port: int, first: int, requests: list[bytes], deadline: float) -> list[tuple[int, bool, bytes, float]]:
    """On one connection. The replies are judged afterwards, so that the clients leave the cores to the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    replies = []
    while (began := time.perf_counter()) < deadline:
        row = (first + len(replies)) % len(requests)
        writer.write(requests[row])
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
        replies.append((row, head.startswith(b"HTTP/1.1 200"), body, time.perf_counter() - began))
    writer.close()
    return replies


async def one_round(
    port: int, clients: int, seconds: float, requests: list, expected: np.ndarray, tally: Tally
) -> None:
    began = time.perf_counter()
    each = (client(port, number * ROWS // clients, requests, began + seconds) for number in range(clients))
    replies = [reply for found in await asyncio.gather(*each) for reply in found]
    tally.rates.append(len(replies) / (time.perf_counter() - began))
    for row, succeeded, body, latency in replies:
        tally.latencies.append(latency)
        if succeeded:
            tally.wrong += not np.abs(json.loads(body)["predictions"] - expected[row : row + 1]).max() < 1e-5
        else:
            tally.errors += 1


def show(tallies: dict[str, Tally]) -> None:
    ours = statistics.median(tallies["tapetrain serve"].rates)
    print("| Server | Requests/s: median (least to most) | Our ratio | p99, ms | MB after each round | Failed |")
    for name, tally in tallies.items():
        rate, slow = statistics.median(tally.rates), np.percentile(tally.latencies, 99)
        memory = ", ".join(f"{it:.0f}" for it in tally.megabytes)
        print(
            f"| {name} | {rate:,.0f} ({min(tally.rates):,.0f} to {max(tally.rates):,.0f}) | {ours / rate:.2f} "
            f"| {slow * 1000:.1f} | {memory} "
            f"| {tally.errors} errors, {tally.wrong} wrong of {len(tally.latencies):,} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="mlp")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=60, help="of load on tapetrain's server")
    parser.add_argument("--peer-seconds", type=float, default=15, help="of load on each of the others")
    parser.add_argument("--rounds", type=int, default=6, help="the servers take turns, since a machine's speed drifts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        version, requests, expected = trained(options.model, Path(folder))
        servers = {
            "tapetrain serve": stack.enter_context(started(*TAPETRAIN, "serve", version, "--port", 0)),
            "http.server": stack.enter_context(started(*PEER, "threads", version)),
            "Starlette": stack.enter_context(started(*PEER, "starlette", version)),
        }
        tallies = {name: Tally() for name in servers}
        for _, port in servers.values():
            asyncio.run(one_round(port, options.clients, 1, requests, expected, Tally()))
        for _ in range(options.rounds):
            for name, (process, port) in servers.items():
                seconds = (options.seconds if name == "tapetrain serve" else options.peer_seconds) / options.rounds
                asyncio.run(one_round(port, options.clients, seconds, requests, expected, tallies[name]))
                tallies[name].megabytes.append(process.memory_info().rss / 1e6)
    show(tallies)
    sys.exit(any(tally.errors or tally.wrong for tally in tallies.values()))


if __name__ == "__main__":
    main()
