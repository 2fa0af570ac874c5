"""Settings as SageMaker carries them: a flat object of strings, to which others add names of their own."""

import json
from typing import Any

from tapetrain.base import spelling
from tapetrain.settings import LABEL_SETTINGS, canonical_name


def of(given: dict[str, Any]) -> dict[str, str]:
    """The settings as they were given, since the container reads them with the same parser."""
    return {
        canonical_name(name): json.dumps(value) if isinstance(value, dict | list) else str(value)
        for name, value in given.items()
        if spelling.unquoted(value) is not None or (isinstance(value, str) and canonical_name(name) in LABEL_SETTINGS)
    }


def is_setting(name: str) -> bool:
    """False for what SDKs and tuning jobs add."""
    return not name.startswith(("sagemaker_", "_tuning_")) and name != "model_dir"
