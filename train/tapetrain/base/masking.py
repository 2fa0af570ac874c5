"""Keep passwords and tokens out of what is printed or stored."""

import os
import re
from typing import Any

_MASK = "***"
_SECRET_VARIABLE = re.compile(r"[A-Z0-9_]*(PASSWORD|TOKEN|SECRET|SECRET_ACCESS_KEY|API_KEY)")
_BEFORE_A_HOST = re.compile(r"(?<=://)([^/:\s]*:(?!\d+/)\S*|[^/\s]+)(?=@)")
_IN_A_QUERY = re.compile(r"(?i)([?&;](?:password|pwd|\w*token)=)[^&;\s]+")
_SHORTEST_SECRET = 6  # A shorter value would be found inside ordinary words.


def masked(value: Any) -> Any:
    """A copy of a text or of JSON data, without the credentials in its URIs and the values of secret variables."""
    if isinstance(value, dict):
        return {name: _MASK if _SECRET_VARIABLE.fullmatch(name) else masked(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [masked(inner) for inner in value]
    return _IN_A_QUERY.sub(rf"\1{_MASK}", _BEFORE_A_HOST.sub(_MASK, value)) if isinstance(value, str) else value


def masked_message(text: str) -> str:
    """Mask a library's message, which may also quote a secret variable of this process."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(name) and len(value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value.strip(), _MASK)
    return masked(text)
