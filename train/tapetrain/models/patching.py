"""Change a layer while a graph is traced, and only then: a job changes a model's weights and nothing else of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(target: object, name: str, value: Any) -> Iterator[None]:
    attributes = vars(target)  # Past Keras's __setattr__, which tracks what it is given.
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
