"""One run of `serve`, from top to bottom."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tapetrain.base import console, gpus, signals, streams
from tapetrain.base.errors import InputError
from tapetrain.base.job_files import model_id
from tapetrain.serving.answers import load
from tapetrain.serving.labels import Threshold, choose_thresholds, describe_thresholds
from tapetrain.serving.manifest import Manifest, find_version
from tapetrain.serving.server.app import ATTRIBUTES, MOST_PAYLOAD_MB, Invocations, make_app
from tapetrain.serving.server.decoding import shape_text
from tapetrain.serving.server.responder import Responder
from tapetrain.serving.server.traffic import Traffic
from tapetrain.serving.server.waiting import WaitingLine

_MOST_HEADER_BYTES = 2**16
_MOST_ATTRIBUTES = 1024  # SageMaker's limit, in characters.
_GRACE_SECONDS = 25  # SageMaker sends SIGKILL 30 seconds after SIGTERM.
_IDLE_SECONDS = 75  # Longer than a proxy usually keeps a connection, so that none is closed as it is reused.


@dataclass(frozen=True)
class Options:
    model_dir: Path | None  # None in the container.
    host: str | None
    port: int
    threshold: Threshold
    labels: bool
    max_payload_mb: int
    batch_size: int | None
    one_client: bool

    @property
    def folder(self) -> Path:
        return self.model_dir or Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"), "model")

    @property
    def address(self) -> tuple[str, int]:
        return self.host or ("127.0.0.1" if self.model_dir else "0.0.0.0"), self.port


def run(options: Options) -> None:
    """Serve until a signal arrives, and then finish the open requests."""
    with streams.never_failing():
        server, listener = prepare(options)
        with listener, signals.deferred():
            server.run([listener])
        console.say("Stopped serving.")


def prepare(options: Options) -> tuple[uvicorn.Server, socket.socket]:
    version = find_version(options.folder)
    manifest = Manifest.read(version)
    thresholds = choose_thresholds(options.threshold, manifest.heads, manifest.thresholds)
    # Listening comes before loading: a port that is taken shows at once, and an early /ping waits for the model.
    listener = _listen(*options.address)
    model = load(version, manifest, with_masks=False)
    _warn_of_an_unusable_gpu()
    responder = Responder(model, manifest, thresholds, options.batch_size, options.one_client)
    responder.warm_up()
    max_payload_mb = options.max_payload_mb or MOST_PAYLOAD_MB  # A batch transform's 0 means no limit.
    invocations = Invocations(WaitingLine(responder).reply_to, max_payload_mb, options.labels, Traffic())
    config = uvicorn.Config(
        make_app(invocations, responder.batch_bytes()),
        headers=_headers(version, manifest),
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    rows = {f"input {name}": f"{spec.dtype} of shape {shape_text(spec)}" for name, spec in manifest.inputs.items()}
    if columns := [column for spec in manifest.inputs.values() for column in spec.read_from]:
        by_type = {column.type: [other.name for other in columns if other.type == column.type] for column in columns}
        rows = {f"{type} columns": console.some(names, 30) for type, names in by_type.items()}
    rows["outputs"] = ", ".join(model.outputs) + describe_thresholds(thresholds)
    rows |= {f"output {name}": meaning for name, meaning in manifest.describe_binary_outputs().items()}
    rows["model id"] = model_id(version)
    if model.rows:
        rows["state"] = (
            "carried over" if options.one_client else "each request starts afresh; --one-client carries it over"
        )
    console.table(f"Serving {version} at {_url(listener)}/invocations", rows)
    if manifest.missed_gates:
        console.warn(f"This model missed its gate: {manifest.missed_gates}.")
    return _Server(config, invocations.traffic), listener


def _headers(version: Path, manifest: Manifest) -> list[tuple[str, str]]:
    """What every reply says of the model. Labels are the user's text, so they are percent-encoded."""
    id = model_id(version)
    attributes = urlencode({"model": id} | {f"positive.{head}": it for head, it in manifest.positive_labels.items()})
    return [
        ("x-tapetrain-model", id),
        (ATTRIBUTES, attributes if len(attributes) <= _MOST_ATTRIBUTES else f"model={id}"),
    ]


def _warn_of_an_unusable_gpu() -> None:
    from tapetrain.base.runtime import tf  # Loading the model has imported it.

    if not tf.config.list_physical_devices("GPU") and (gpu := gpus.gpu_of_host()):
        console.warn(f"{gpus.unusable(gpu)} Serving on the CPU.")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, traffic: Traffic) -> None:
        super().__init__(config)
        self._traffic = traffic

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        self._traffic.summarise()

    async def on_tick(self, counter: int) -> bool:
        """Stop on SIGHUP too. uvicorn watches only for SIGTERM and SIGINT."""
        self._traffic.summarise_if_due()
        return await super().on_tick(counter) or signals.received() is not None


class _Connection(HttpToolsProtocol):
    """Limits the size of the headers, which httptools does not."""

    _header_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The headers are too long.")

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Else each reply's body waits 40 ms.
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
