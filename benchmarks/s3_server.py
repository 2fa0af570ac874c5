"""Just enough of S3 to read a folder on loopback, with a delay for each request. It counts what it sends.

python benchmarks/s3_server.py FOLDER SECONDS prints its address, and serves until its standard input closes.
"""

import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Server(ThreadingHTTPServer):
    """Each folder in `root` is a bucket. GET /sent gives the bytes of objects that were sent so far."""

    request_queue_size = 128

    def __init__(self, root: Path, delay: float = 0, handler: type[BaseHTTPRequestHandler] | None = None) -> None:
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.root, self.delay, self.sent = root, delay, list[int]()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def do_HEAD(self) -> None:
        time.sleep(self.server.delay)
        self.answer(200, self.file.stat().st_size)

    def do_GET(self) -> None:
        if self.path == "/sent":
            self.answer(200, 20)
            self.wfile.write(f"{sum(self.server.sent):20}".encode())
            return
        time.sleep(self.server.delay)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.answer(206, last + 1 - first)
        self.send_range(first, last + 1 - first)

    def send_range(self, start: int, count: int) -> None:
        self.server.sent.append(count)
        with self.file.open("rb") as file:
            self.connection.sendfile(file, start, count)

    def answer(self, status: int, length: int) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.send_header("ETag", f'"{self.file.stat().st_mtime_ns}"' if self.file.exists() else '""')
        self.end_headers()

    @property
    def file(self) -> Path:
        return self.server.root / self.path.lstrip("/")

    def log_message(self, *_: object) -> None:
        pass


def environment(url: str) -> dict[str, str]:
    """With these, boto3 talks to that address and to nothing else."""
    keys = {"AWS_ACCESS_KEY_ID": "benchmark", "AWS_SECRET_ACCESS_KEY": "benchmark", "AWS_DEFAULT_REGION": "us-east-1"}
    files = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    return keys | files | {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": url, "AWS_ENDPOINT_URL_S3": url}


if __name__ == "__main__":
    print(Server(Path(sys.argv[1]), float(sys.argv[2])).url, flush=True)
    sys.stdin.read()
