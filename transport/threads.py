"""Blocking calls off the loop, and waits that a cancellation must not cut short."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def fulfil(outcome: Future[T], call: Callable[[], T]) -> None:
    """Give a future the outcome of a call, unless it was cancelled first."""
    if outcome.set_running_or_notify_cancel():
        _run(outcome, call)


def _run(outcome: Future[T], call: Callable[[], T]) -> None:
    try:
        outcome.set_result(call())
    except BaseException as error:
        outcome.set_exception(error)


async def in_thread(call: Callable[[], T]) -> T:
    """Run on a thread of its own, which ends with the call. The host's default executor may be full, or shut down.

    If cancelled, the call runs on and its result is dropped.
    """
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()
    thread = threading.Thread(target=_run, args=(outcome, call), name="kvferry-call", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the interpreter is exiting, or out of threads, and an engine must still close
        return call()
    result = await asyncio.wrap_future(outcome)
    thread.join()
    return result


async def wait_uncancellable(future: asyncio.Future[T]) -> T:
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
