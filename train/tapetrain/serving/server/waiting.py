"""Requests wait here for the model's one thread, which takes all that arrived while it was busy."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tapetrain.serving.server.messages import Invocation, Reply

_MOST_REQUESTS_AT_ONCE, _MOST_BYTES_AT_ONCE = 64, 2**20
_QUICK_SECONDS = 0.01  # From one reply to the next.
_QUICK_REPLIES_TO_TRUST = 100


class _LoneClient:
    """Notices small requests in quick succession, one at a time. Handing one to a thread takes as long as answering."""

    def __init__(self) -> None:
        self._streak, self._largest, self._last_reply = 0, 0, 0.0

    def continues_with(self, invocations: Sequence[Invocation]) -> bool:
        is_alike = len(invocations) == 1 and len(invocations[0].body) <= 2 * self._largest
        return is_alike and self._streak >= _QUICK_REPLIES_TO_TRUST and self._is_recent

    def note(self, invocations: Sequence[Invocation], replies: Sequence[Reply]) -> None:
        if len(invocations) == 1 and replies[0].status == 200 and self._is_recent:
            self._streak, self._largest = self._streak + 1, max(self._largest, len(invocations[0].body))
        else:
            self._streak = self._largest = 0
        self._last_reply = time.monotonic()

    @property
    def _is_recent(self) -> bool:
        return time.monotonic() - self._last_reply < _QUICK_SECONDS


class WaitingLine:
    """Hands the waiting requests to the model together. None is held back for others to join it."""

    def __init__(self, respond: Callable[[list[Invocation]], list[Reply]]) -> None:
        self._respond = respond
        self._thread = ThreadPoolExecutor(1, "model")
        self._waiting: deque[tuple[Invocation, asyncio.Future[Reply]]] = deque()
        self._working: asyncio.Task | None = None
        self._lone_client = _LoneClient()

    async def reply_to(self, invocation: Invocation) -> Reply:
        reply = asyncio.get_running_loop().create_future()
        self._waiting.append((invocation, reply))
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        return await reply

    async def _work(self) -> None:
        while self._waiting:
            invocations, futures = zip(*self._take(), strict=True)
            if self._lone_client.continues_with(invocations):
                replies = self._respond(list(invocations))
            else:
                loop = asyncio.get_running_loop()
                replies = await loop.run_in_executor(self._thread, self._respond, list(invocations))
            self._lone_client.note(invocations, replies)
            for future, reply in zip(futures, replies, strict=True):
                if not future.cancelled():
                    future.set_result(reply)

    def _take(self) -> list[tuple[Invocation, asyncio.Future[Reply]]]:
        taken = [self._waiting.popleft()]
        size = len(taken[0][0].body)
        while self._waiting and len(taken) < _MOST_REQUESTS_AT_ONCE and size < _MOST_BYTES_AT_ONCE:
            taken.append(self._waiting.popleft())
            size += len(taken[-1][0].body)
        return taken
