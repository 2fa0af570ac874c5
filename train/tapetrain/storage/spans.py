"""Read on several threads. Where each read is costly, ranges that lie close together are read as one span."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from itertools import pairwise
from typing import TypeVar

import numpy as np

from tapetrain.storage.file import Numbers

T = TypeVar("T")
R = TypeVar("R")
MOST_THREADS = 16


def in_threads(function: Callable[[T], R], items: Sequence[T], threads: int = MOST_THREADS) -> list[R]:
    """Map a function over items in threads. Each call has its own threads, so `function` may call this too."""
    if min(len(items), threads) < 2:
        return list(map(function, items))
    pool, context = ThreadPoolExecutor(threads), copy_context()
    try:
        return list(pool.map(lambda item: context.copy().run(function, item), items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # An error or a signal must not wait for the rest.


def ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Map a function over items lazily and in order, while threads work on the next few."""
    pool, coming = ThreadPoolExecutor(threads), deque[Future[R]]()
    try:
        for item in items:
            coming.append(pool.submit(function, item))
            if len(coming) > threads or coming[0].done():
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def read_in_spans(
    read_span: Callable[[int, int], bytes],
    offsets: Numbers,
    lengths: Numbers,
    out: np.ndarray,
    *,
    widest_gap: int,
    span_bytes: int,
    threads: int = MOST_THREADS,
) -> None:
    """Do `File.read_ranges` with `read_span(start, stop)`. No span is longer than twice `span_bytes`."""
    target = out.reshape(-1).view(np.uint8)  # NumPy copies with Python's lock released.
    starts, stops, places = _short_ranges(np.array(offsets, np.int64), np.array(lengths, np.int64), span_bytes)
    reach = np.maximum.accumulate(stops)
    begins_a_span = (starts[1:] - reach[:-1] > widest_gap) | (np.diff(starts // span_bytes) > 0)

    def fill(ranges: slice) -> None:
        first = int(starts[ranges.start])
        content = np.frombuffer(read_span(first, int(stops[ranges].max())), np.uint8)
        for start, stop, place in zip(*(array[ranges].tolist() for array in (starts, stops, places)), strict=True):
            target[place : place + stop - start] = content[start - first : stop - first]

    borders = [0, *(np.flatnonzero(begins_a_span) + 1).tolist(), len(starts)]
    in_threads(fill, [slice(*pair) for pair in pairwise(borders) if len(starts)], threads)


def _short_ranges(offsets: np.ndarray, lengths: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut the long ranges, and sort all by offset. Give their starts, their stops and their places in the output."""
    cuts = -(-lengths // longest)
    whose = np.repeat(np.arange(len(offsets)), cuts)
    within = (np.arange(len(whose)) - (np.cumsum(cuts) - cuts)[whose]) * longest
    starts, places = offsets[whose] + within, (np.cumsum(lengths) - lengths)[whose] + within
    stops = np.minimum(starts + longest, (offsets + lengths)[whose])
    order = np.argsort(starts, kind="stable")
    return starts[order], stops[order], places[order]
