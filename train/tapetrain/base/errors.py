"""The failures that a user is told about in one message, with no traceback."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path

from tapetrain.base.console import shortened

# When cuDNN, XLA's autotuner or a copy to a GPU gets no room, TensorFlow reports only that it failed.
# A tensor of more than 2^31 values has the same cure.
_OUT_OF_MEMORY_ON_A_GPU = {
    "InternalError": (
        "Failed to call DoRnnForward",
        "Failed to call DoRnnBackward",
        "Dst tensor is not initialized",
        "Autotuning failed for HLO",
        "exceed int32 bounds",
    ),
    "InvalidArgumentError": ("exceed int32 bounds", "too large for int32", "tensor too large"),
    "NotFoundError": ("No algorithm worked", "All configs failed during profiling"),
}
# With a GPU, an error that reaches several devices comes as a numbered list.
_FIRST_OF_SEVERAL = re.compile(r"(?s).*?root error\(s\) found\.\s*\(0\) [A-Z_]+: ")


class JobError(Exception):
    """The job cannot go on, for a reason that the message gives in full."""

    exit_code = 1


class InputError(JobError):
    """The settings, the data or the model are wrong."""

    exit_code = 2


class GateError(JobError):
    """The model missed a gate. Its results have been written."""

    exit_code = 3


def first_line(error: BaseException) -> str:
    """Name a library's error in one line of whole sentences; Keras and TensorFlow put pages around the cause."""
    text = str(getattr(error, "message", None) or error).replace("\x1b[1m", "").replace("\x1b[0m", "")
    if text.startswith(("Graph execution error", "in user code")):  # The cause comes after the stack.
        text = _last_of_a_stack(text)
    text = _FIRST_OF_SEVERAL.sub("", text)
    text = message_of_assertion(text) or text
    lines = [line.strip() for line in text.splitlines() if "Exception encountered when" not in line]
    cause: list[str] = []
    for line in dropwhile(lambda line: not line, lines):  # Libraries break their sentences over lines.
        if cause and (not line or line.startswith("[[") or cause[-1].endswith((".", "!", "?"))):
            break
        cause.append(line)
    return f"{type(error).__name__}: {shortened(' '.join(cause), 600)}" if cause else type(error).__name__


def message_of_assertion(text: str) -> str | None:
    """TensorFlow puts each piece of a failed assertion's message in brackets, and escapes its quotes."""
    pieces = re.search(r"assertion failed: \[(.*)\]", text)
    return pieces[1].replace("] [", " ").replace("\\'", "'").strip() if pieces else None


def _last_of_a_stack(text: str) -> str:
    if text.startswith("in user code"):
        return text.split("\n\n", 2)[-1].strip().partition(": ")[2] or text
    return text.partition("[[")[0].strip().rpartition("\n\n")[2]


def is_out_of_memory(error: BaseException) -> bool:
    kind = type(error).__name__
    in_other_words = any(words in str(error) for words in _OUT_OF_MEMORY_ON_A_GPU.get(kind, ()))
    return isinstance(error, MemoryError) or kind == "ResourceExhaustedError" or in_other_words


@contextmanager
def holding_the_model() -> Iterator[None]:
    """Explain running out of memory for the weights or the optimizer, where a smaller micro-batch cannot help."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise JobError(
            "The model does not fit in memory, with its gradients and its optimizer's state. "
            f"Use a smaller model or a larger device. ({first_line(error)})"
        ) from error


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn an exception from a user's code into one message that names the user's own line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, JobError) or is_out_of_memory(error):
            raise
        package = str(Path(__file__).parents[1])
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if "-packages" not in frame.filename and not frame.filename.startswith((package, sys.base_prefix, "<"))
        ]
        where = f" (at {frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise InputError(f"{what}: {first_line(error)}{where}") from error
