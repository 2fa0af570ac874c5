"""The HTTP side of the server: routes, headers and limits."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tapetrain.serving.server.messages import JSON, MEDIA_TYPES, PICTURE_TYPES, Invocation, Refusal, Reply
from tapetrain.serving.server.traffic import Traffic

MB = 2**20
MOST_PAYLOAD_MB = 100  # SageMaker's limit for all the requests that a batch transform has open.
MOST_HELD_BYTES = 256 * MB  # In all bodies that are arriving or waiting.
BODY_SECONDS = 60.0
_LINGER_SECONDS, _SILENCE_SECONDS = 10.0, 1.0
ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"  # The one header of our own that SageMaker passes on, either way.


def make_app(invocations: "Invocations", batch_bytes: int) -> Starlette:
    """Any body of several examples can be answered if it has at most `batch_bytes`."""
    batch_mb = min(batch_bytes // MB, invocations.max_payload_mb)
    payload_mb = batch_mb or invocations.max_payload_mb
    parameters = {
        "MaxConcurrentTransforms": min(2, MOST_PAYLOAD_MB // payload_mb),  # One arrives while one is answered.
        "BatchStrategy": "MULTI_RECORD" if batch_mb else "SINGLE_RECORD",
        "MaxPayloadInMB": payload_mb,
    }

    async def ping(_: Request) -> Response:
        return Response()

    async def execution_parameters(_: Request) -> Response:
        return JSONResponse(parameters)

    routes = [
        Route("/invocations", invocations.post, methods=["POST"]),
        Route("/ping", ping, methods=["GET", "POST"]),
        Route("/execution-parameters", execution_parameters),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})


async def _no_such_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    text = f"{error.detail}. This server answers POST /invocations and GET /ping."
    return JSONResponse({"error": text}, error.status_code, error.headers)


@dataclass
class Invocations:
    reply_to: Callable[[Invocation], Awaitable[Reply]]
    max_payload_mb: int
    labels: bool
    traffic: Traffic
    _held_bytes: int = 0

    async def post(self, request: Request) -> Response:
        started = time.monotonic()
        response = await self._answer(request)
        self.traffic.add(response.status_code, time.monotonic() - started)
        return response

    async def _answer(self, request: Request) -> Response:
        headers, body = request.headers, bytearray()
        try:
            content_type = _content_type(headers.get("content-type"))
            await self._read(request, body)
            labels = self.labels or "labels" in re.split(r"[,;\s]+", headers.get(ATTRIBUTES, ""))
            reply = await self.reply_to(Invocation(body, content_type, _accepted(headers.get("accept")), labels))
        except Refusal as refusal:
            return _BeforeTheBodyEnds(refusal.reply)
        except ClientDisconnect:
            return Response(status_code=400)
        finally:
            self._held_bytes -= len(body)
        # Given as the media type, text/csv would get a charset, and then the SageMaker SDK does not know it.
        return Response(reply.body, reply.status, {"content-type": reply.content_type})

    async def _read(self, request: Request, body: bytearray) -> None:
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    self._check_size(len(body) + len(chunk))  # A chunked body states no length.
                    if self._held_bytes + len(chunk) > MOST_HELD_BYTES:
                        raise Refusal("Too many requests are waiting. Try again.", 503)
                    body += chunk
                    self._held_bytes += len(chunk)
        except TimeoutError:
            raise Refusal(f"The body did not arrive within {BODY_SECONDS:g} seconds.", 408) from None

    def _check_size(self, size: int) -> None:
        if size > (limit := self.max_payload_mb * MB):
            advice = "Send fewer examples at once, or raise --max-payload-mb"
            raise Refusal(f"The body is larger than the limit of {limit:,} bytes. {advice}.", 413)


def _content_type(header: str | None) -> str:
    name = (header or JSON).partition(";")[0].strip().lower()
    if name not in (known := (*MEDIA_TYPES, *PICTURE_TYPES)):
        raise Refusal(f"The Content-Type must be one of {', '.join(known)}, but it is {name!r}.", 415)
    return name


def _accepted(header: str | None) -> str:
    """The reply's type: the one that the Accept header ranks highest among those supported, or else JSON."""
    liking = {}
    for choice in (header or "").lower().split(","):
        name, quality = choice.partition(";")[0].strip(), re.search(r";\s*q=([01](\.[0-9]*)?)", choice)
        if name in MEDIA_TYPES:
            liking[name] = float(quality[1]) if quality else 1.0
    return max((name for name in liking if liking[name]), key=liking.__getitem__, default=JSON)


class _BeforeTheBodyEnds(Response):
    """A refusal that lets the client finish sending. Many clients would otherwise never read the reply."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.body, reply.status, {"connection": "close"}, reply.content_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while (await asyncio.wait_for(receive(), _SILENCE_SECONDS)).get("more_body"):
                    pass
        await send({"type": "http.response.body"})
