"""A worker process that runs one rank of either side, for one case after another."""

from __future__ import annotations

import ctypes
import gc
import logging
import os
import time
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from kvferry.engine import CacheSpec, Engine, RankGroup, Shard
from kvferry.engine.cli.errors import CommandError
from kvferry.engine.cli.measure.case import TimingCase
from kvferry.engine.cli.measure.request_pool import RequestPool
from kvferry.engine.cli.processes import MessagePipe
from kvferry.engine.layout.sizing import free_bytes
from kvferry.kernels import select

TIMEOUT_S = 120.0

_MEMCPY_BYTES = 512 << 20  # beyond any cache, so a longer copy can go over the same buffers again


async def serve(pipe: MessagePipe) -> None:
    """Run each step that the command names, and answer with its result."""
    os.environ.setdefault("UCX_NET_DEVICES", "lo")  # both sides are on this machine
    logging.getLogger("kvferry").addHandler(logging.NullHandler())  # the command reports failed verdicts itself
    torch.set_num_threads(1)  # after a fill, idle OpenMP threads would spin into the timed span
    rank = TimedRank()
    try:
        while True:
            step, arguments = await pipe.receive_async()
            try:
                pipe.send(await getattr(rank, step)(**arguments))
            except (ValueError, MemoryError, OSError, ImportError, RuntimeError) as error:
                raise CommandError(str(error) or repr(error)) from None
    finally:
        await rank.stack.aclose()


class TimedRank:
    def __init__(self) -> None:
        self.stack = AsyncExitStack()
        self._copied: list[Any] = []

    async def load(self, kernels: str) -> None:
        select.load(kernels, torch.device("cpu"))

    async def open(
        self,
        case: dict[str, Any],
        spec: dict[str, Any],
        shard: list[Any],
        group: list[Any] | None,
        number: int,
        source: str | None,
        kernels: Literal["auto", "cpu", "triton"],
    ) -> str:
        """Allocate and start an engine. It sends, unless it has a `source`. `number` counts both sides' ranks."""
        settings = TimingCase(**case)
        assert settings.block_tokens is not None
        device = torch.device(settings.device)
        if device.type == "cuda":
            device = torch.device("cuda", number % torch.cuda.device_count() if device.index is None else device.index)
            torch.cuda.set_device(device)
        self._source = source
        self._request = RequestPool(
            CacheSpec.from_dict(spec),
            Shard(*shard),
            settings.tokens,
            settings.block_tokens,
            device,
            wrapped=bool(settings.wrapped),
        )
        if source is None:
            self._request.fill()
        self._engine = Engine(
            self._request.pool,
            group=None if group is None else RankGroup(*group),
            transport=case["transport"],
            readback=case["readback"],
            kernels=kernels,
            timeout_s=TIMEOUT_S,
        )
        await self.stack.enter_async_context(self._engine)
        return self._engine.address

    async def shuffle(self) -> None:
        """New blocks for the next receive, so that the bytes of the last one don't pass for its own."""
        self._request.shuffle()

    async def transfer(self, id: str, start_s: float) -> dict[str, Any]:
        """Both times are CLOCK_MONOTONIC, which all processes share."""
        engine, extent = self._engine, self._request.extent
        before = engine.stats()["bytes_received"]
        time.sleep(max(0.0, start_s - time.monotonic()))  # the loop's timers are only good to a millisecond
        start_s = time.monotonic()
        handle = engine.send(id, extent) if self._source is None else engine.receive(id, extent, source=self._source)
        verdict = await handle
        return {
            "start_s": start_s,
            "end_s": time.monotonic(),
            "failure": None if verdict.verified and not verdict.repairs else str(verdict),
            "bytes": engine.stats()["bytes_received"] - before,
        }

    async def memcpy(self, size_bytes: int) -> float:
        """The seconds that one plain copy takes, between buffers on the pool's device that are paged in already."""
        device, piece = self._request.pool.device, max(1, min(size_bytes, _MEMCPY_BYTES))
        if not self._copied:
            if 2 * piece > free_bytes(device):
                raise MemoryError(f"{device} has no room for the {2 * piece:,} bytes that memcpy is timed on")
            if device.type == "cpu":  # NumPy asks for huge pages and calls the C library: the best that memcpy does
                self._copied = [np.full(piece, value, np.uint8) for value in (1, 2)]
            else:
                self._copied = [torch.full([piece], value, dtype=torch.uint8, device=device) for value in (1, 2)]
        source, target = self._copied
        start_s = time.monotonic()
        for offset in range(0, size_bytes, piece):
            target[: size_bytes - offset] = source[: size_bytes - offset]
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.monotonic() - start_s

    async def check(self) -> str | None:
        return self._request.wrong_buffer()

    async def close(self) -> None:
        await self.stack.aclose()
        del self._engine, self._request, self._copied[:]

    async def idle(self) -> int:
        return idle_rss_bytes()


def idle_rss_bytes() -> int:
    """Free what can be freed, and tell this process's resident memory."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps freed pools of small tensors for itself
        trim(0)
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
