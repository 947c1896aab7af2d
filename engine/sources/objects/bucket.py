"""Requests to a bucket, through obstore. Each blocks, and raises OSError if it fails."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from kvferry.engine.copy.memory import Bytes
from kvferry.transport.threads import fulfil

if TYPE_CHECKING:
    from obstore import ObjectMeta

T = TypeVar("T")
R = TypeVar("R")

_UPLOADS = 8
_REQUESTS = 16  # at once, for one lookup or one chunk

# By default obstore tries for three minutes. Long before that, computing the KV again is the quicker way.
_RETRIES = {
    "max_retries": 3,
    "retry_timeout": timedelta(seconds=5),
    "backoff": {"init_backoff": timedelta(milliseconds=50), "max_backoff": timedelta(seconds=1), "base": 2},
}


class Bucket:
    """Names are relative to the URL's path. Making one sends no request."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        try:
            from obstore.exceptions import BaseError
            from obstore.store import from_url
        except ImportError:
            raise ImportError("an ObjectStore needs kvferry's `objects` extra: pip install obstore") from None
        keywords: dict[str, Any] = {"retry_config": _RETRIES, **options}
        try:
            self._client = from_url(url, **keywords)
        except (BaseError, ValueError) as error:
            raise ValueError(f"obstore refuses this URL or these options: {_headline(error)}") from None
        self._uploads = threading.Semaphore(_UPLOADS)

    def objects(self, folder: str) -> Sequence[ObjectMeta]:
        with _as_os_error():
            return self._client.list(folder, chunk_size=1000).collect()

    def read(self, name: str, start: int, stop: int) -> Bytes | None:
        """None if the object is missing, or ends within the range."""
        try:
            with _as_os_error():
                data = memoryview(self._client.get_range(name, start=start, end=stop))
        except FileNotFoundError:
            return None
        return np.frombuffer(data, np.uint8) if len(data) == stop - start else None

    def upload(self, name: str, data: Bytes) -> Future[None]:
        """Blocks only while the store has its fill of uploads."""
        self._uploads.acquire()
        try:
            upload = _start(partial(self._put, name, data))
        except BaseException:
            self._uploads.release()
            raise
        upload.add_done_callback(lambda _: self._uploads.release())
        return upload

    def delete(self, name: str | Sequence[str]) -> None:
        with _as_os_error():
            self._client.delete(name)

    def _put(self, name: str, data: Bytes) -> None:
        """In one request, so that an upload which dies leaves nothing, not even hidden parts."""
        with _as_os_error():
            self._client.put(name, data.data, use_multipart=False)


def in_parallel(request: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The first failure stops the requests that have not begun."""
    todo, results = list(enumerate(items))[::-1], dict[int, R]()
    lock = threading.Lock()

    def take() -> tuple[int, T] | None:
        with lock:
            return todo.pop() if todo else None

    def serve() -> None:
        try:
            for number, item in iter(take, None):
                results[number] = request(item)
        finally:
            with lock:
                todo.clear()

    helpers = [_start(serve) for _ in range(min(len(items), _REQUESTS) - 1)]
    serve()
    for helper in helpers:
        helper.result()
    return [results[number] for number in range(len(items))]


def _start(call: Callable[[], T]) -> Future[T]:
    """On a daemon, unlike an executor's threads, so that a bucket which hangs can't hold up the process's exit."""
    outcome: Future[T] = Future()
    try:
        threading.Thread(target=fulfil, args=(outcome, call), name="kvferry-bucket", daemon=True).start()
    except RuntimeError as error:
        raise OSError(str(error)) from None
    return outcome


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise (FileNotFoundError if isinstance(error, FileNotFoundError) else OSError)(_headline(error)) from None


def _headline(error: Exception) -> str:
    """obstore follows its message with a dump of the error's structure."""
    return " ".join(str(error).partition("\n\nDebug source")[0].split())
