"""What passes between the HTTP side and the model's side."""

import json
from typing import NamedTuple

from tapetrain.base.console import shortened

JSON, NPY, CSV = "application/json", "application/x-npy", "text/csv"
JSON_LINES = ("application/jsonlines", "application/jsons", "application/jsonl", "application/x-ndjson")
MEDIA_TYPES = (JSON, NPY, CSV, *JSON_LINES)
PICTURE_TYPES = ("image/jpeg", "image/png", "image/webp", "image/bmp", "image/gif", "application/x-image")
_LONGEST_ERROR = 1000  # It may quote the request.


class Invocation(NamedTuple):
    body: bytes | bytearray
    content_type: str
    accept: str  # The one type that the reply is to have.
    labels: bool  # Whether HEAD_label is wanted, unless the body says otherwise.


class Reply(NamedTuple):
    body: bytes
    content_type: str = JSON
    status: int = 200


class Refusal(Exception):
    def __init__(self, text: str, status: int = 400) -> None:
        super().__init__(text)
        self.reply = Reply(json.dumps({"error": shortened(text, _LONGEST_ERROR)}).encode(), JSON, status)
