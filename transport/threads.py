"""Blocking calls off the loop, and waits that a cancellation must not cut short."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def in_thread(call: Callable[[], T]) -> T:
    """Run on a thread of its own, which ends with the call. The host's default executor may be full, or shut down.

    If cancelled, the call runs on and its result is dropped.
    """
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="kvferry-call", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the interpreter is exiting, or out of threads, and an engine must still close
        return call()
    result = await asyncio.wrap_future(outcome)
    thread.join()
    return result


async def outlast(future: asyncio.Future[T]) -> T:
    """Wait for a future. If cancelled, leave it running and hold the CancelledError back until it is done."""
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        raise cancelled
    return future.result()
