"""Frees the ticket of a streamed request that ends before it reaches the scheduler. It runs in the API server.

vLLM tells a connector of a request that it rejects. But it takes a streamed one for accepted as soon as it has a
generator, which submits nothing until it is read.
"""

from __future__ import annotations

import asyncio
import functools
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

_UNREAD_S = 1.0  # a stream that is read later than this computes its prompt itself

_tasks: set[asyncio.Future[None]] = set()


def watch_streams(serving: Any) -> None:
    """Changes vLLM's `GenerateBaseServing` class, once."""
    original = serving._with_kv_transfer_rejection_cleanup  # noqa: SLF001
    if hasattr(original, "__wrapped__"):
        return

    @functools.wraps(original)
    async def with_cleanup(self: Any, awaitable: Awaitable[Any], request: Any, raw_request: Any) -> Any:
        result, params = await original(self, awaitable, request, raw_request), request.kv_transfer_params
        if not (isinstance(result, AsyncGenerator) and params and params.get("do_remote_prefill")):
            return result
        rank = self._get_data_parallel_rank(raw_request)

        def release() -> None:
            rejected = self.engine_client.notify_kv_transfer_request_rejected
            _tasks.add(task := asyncio.ensure_future(rejected(uuid.uuid4().hex, params, data_parallel_rank=rank)))
            task.add_done_callback(_tasks.discard)

        return _watched(result, asyncio.get_running_loop().call_later(_UNREAD_S, release), release)

    serving._with_kv_transfer_rejection_cleanup = with_cleanup  # noqa: SLF001


async def _watched(
    stream: AsyncGenerator[Any], unread: asyncio.TimerHandle, release: Callable[[], None]
) -> AsyncGenerator[Any]:
    unread.cancel()
    answered = False
    try:
        async with aclosing(stream):
            async for chunk in stream:
                answered = answered or not (isinstance(chunk, str) and chunk.startswith(('data: {"error"', "data: [")))
                yield chunk
    finally:
        if not answered:
            release()
