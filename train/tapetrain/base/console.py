"""All that a job prints: bars in a terminal, plain lines anywhere else."""

import re
import sys
import textwrap
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta

QUIET_SECONDS = 30.0
_verbose = ContextVar("verbose", default=1)
_CONTROL_CODES = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_BEFORE_A_FIGURE = re.compile(r"=(?=[-+0-9.e]+;)")


def printable(text: str) -> str:
    """Escape control codes: keys, labels and paths come from users, and must not drive a terminal or end a line."""
    return _CONTROL_CODES.sub(lambda match: ascii(match.group())[1:-1], text)


def _sentence(text: str) -> str:
    """Escape control codes, and anything that looks like the `name=value;` pairs that metrics are read from."""
    return _BEFORE_A_FIGURE.sub(r"\\x3d", printable(text))


def pair_name(name: str) -> str:
    """A metric's name, as one word of a line of pairs."""
    return re.sub("[ =;]", lambda match: rf"\x{ord(match.group()):02x}", printable(name))


def on_terminal() -> bool:
    return sys.stdout.isatty()


@contextmanager
def verbosity(level: int) -> Iterator[None]:
    """Set the verbosity for a block. At 0, only warnings and errors are printed."""
    token = _verbose.set(level)
    try:
        yield
    finally:
        _verbose.reset(token)


def is_verbose() -> bool:
    return bool(_verbose.get())


def say(text: str) -> None:
    verbatim(_sentence(text))


def verbatim(line: str) -> None:
    """Print a line whose `name=value;` pairs are meant to be read as metrics."""
    if is_verbose():
        print(printable(line), flush=True)


def aside(text: str) -> None:
    """Print to standard error. A closed stream is ignored, so that the exit code does not change."""
    with suppress(OSError):
        print(_sentence(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    aside(f"Warning: {text}")


def error(text: str) -> None:
    aside(f"Error: {text}")


def table(title: str, rows: Mapping[str, str]) -> None:
    width = max(map(len, rows), default=0)
    say(title)
    for name, value in rows.items():
        say(f"  {name:<{width}}  {value}")


def size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} bytes"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, most: int) -> str:
    """Cut a long text after its last whole sentence that fits. If none does, mark where words are left out."""
    if len(text) <= most:
        return text
    sentences = re.match(r"(?s).*[.!?](?=\s)", text[: most + 1])
    return sentences[0] if sentences else textwrap.wrap(text[: 2 * most], most - 6)[0] + " [...]"


def some(values: Iterable[object], most: int = 10) -> str:
    """List the first few of many values."""
    texts = [repr(value) for value in values]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


@dataclass
class Progress:
    """Work that any thread advances, and that another thread shows."""

    label: str
    total: int
    unit: str
    done: int = 0
    note: str = ""
    _done_before: int = field(init=False)
    _started: float = field(default_factory=time.monotonic)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self._done_before = self.done

    def advance(self, amount: int) -> None:
        with self._lock:
            self.done += amount

    def status(self) -> str:
        seconds = time.monotonic() - self._started
        rate = (self.done - self._done_before) / max(seconds, 1e-9)
        if not self.total or rate <= 0:
            return f"{timedelta(seconds=round(seconds))} so far"
        speed = size(rate) if self.unit == "bytes" else f"{rate:,.0f} {self.unit}"
        left = timedelta(seconds=round(max(self.total - self.done, 0) / rate))
        parts = [f"{self.done / self.total:.0%}", self.note, f"{speed}/s", f"{left} left"]
        return ", ".join(part for part in parts if part)


@contextmanager
def progress(label: str, total: int = 0, unit: str = "bytes", done: int = 0) -> Iterator[Progress]:
    """Show work while it lasts. With no `total`, show only that it is still going on."""
    work, finished = Progress(label, total, unit, done), threading.Event()
    if not is_verbose():
        yield work
        return
    show = _show_bar if on_terminal() else _show_lines
    thread = threading.Thread(target=show, args=(work, finished), daemon=True)
    thread.start()
    try:
        yield work
    finally:
        finished.set()
        thread.join()


def _show_lines(work: Progress, finished: threading.Event) -> None:
    while not finished.wait(QUIET_SECONDS):
        # Standard error, so that the output of --json stays JSON.
        aside(f"{work.label}: {work.status()}")


def _show_bar(work: Progress, finished: threading.Event) -> None:
    if finished.wait(0.2):  # Short work would only flicker.
        return
    from rich import progress as bars

    label, status = (bars.TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}"))
    with bars.Progress(label, bars.BarColumn(20), status, transient=True, auto_refresh=False) as display:
        task = display.add_task(printable(work.label), total=work.total or None, status=work.status())
        while not finished.wait(0.2):
            display.update(task, completed=work.done, status=work.status(), refresh=True)
