"""Blocking calls, off the loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


async def in_thread(call: Callable[[], T]) -> T:
    """Run on a thread of its own, which ends with the call. The host's default executor may be full, or shut down.

    If cancelled, the call runs on and its result is dropped.
    """
    executor = ThreadPoolExecutor(1, "kvferry-call")
    try:
        result = await asyncio.get_running_loop().run_in_executor(executor, call)
    except BaseException:
        executor.shutdown(wait=False)
        raise
    executor.shutdown()
    return result
