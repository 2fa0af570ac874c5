"""What one would write by hand around a SavedModel, with no checks: `minimal_servers.py threads|starlette MODEL`."""

import json
import socket
import sys
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tapetrain.base.runtime import tf

Answer = Callable[[bytes], bytes]


def with_threads(answer: Answer, listener: socket.socket) -> None:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self) -> None:
            body = answer(self.rfile.read(int(self.headers["Content-Length"])))
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    server = ThreadingHTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket = listener
    server.serve_forever()


def with_starlette(answer: Answer, listener: socket.socket) -> None:
    async def invocations(request: Request) -> Response:
        return Response(answer(await request.body()), media_type="application/json")

    app = Starlette(routes=[Route("/invocations", invocations, methods=["POST"])])
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def main(kind: str, version: str) -> None:
    loaded = tf.saved_model.load(version)
    model = loaded.signatures["serving_default"]

    def answer(body: bytes) -> bytes:
        outputs = model(X=tf.constant(np.array(json.loads(body)["instances"], np.float32)))
        return json.dumps({"predictions": outputs["y"].numpy().tolist()}).encode()

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print("{}:{}".format(*listener.getsockname()), flush=True)
    {"threads": with_threads, "starlette": with_starlette}[kind](answer, listener)


if __name__ == "__main__":
    main(*sys.argv[1:])
