"""Whole transfers between two processes, each with wrapped tensors and only its own GPU in sight."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import statistics
import threading
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.machine import Mode, own_device, synchronize
from benchmarks.gpu.pages import BLOCK_BYTES, HostPages
from benchmarks.work import BLOCK_TOKENS, IDLE_S
from kvferry.engine import Engine, Verdict
from kvferry.engine.cli.processes import MessagePipe

_MATMUL_S = 1.0


class Route(NamedTuple):
    mode: Mode
    transport: str
    size_bytes: int


class Rank:
    def __init__(self, route: Route, pages: HostPages, engine: Engine, peer: MessagePipe) -> None:
        self.route, self.pages, self.engine, self.peer = route, pages, engine, peer
        self.runs = itertools.count()
        self.source = self.sender_pid = None

    async def receive(self, size_bytes: int, during: Callable[[], Any] | None = None) -> tuple[int, Verdict, float]:
        """The run's number, its verdict, and the seconds from `receive` to that. The offer is made before."""
        extent = self.pages.extent(size_bytes, run := next(self.runs), sending=False)
        self.peer.send([size_bytes, run])
        await self.peer.receive_async()
        await asyncio.sleep(IDLE_S)
        start_s = time.perf_counter()
        handle = self.engine.receive(str(run), extent, source=self.source)
        if during is not None:
            await during()
        return run, await handle, time.perf_counter() - start_s

    async def timed(self, size_bytes: int, runs: int) -> list[float]:
        """Seconds, after two runs that warm up."""
        seconds = []
        for _ in range(2 + runs):
            run, verdict, took_s = await self.receive(size_bytes)
            if not verdict.verified or verdict.repairs:
                raise AssertionError(verdict)
            if self.route.mode != "instant":
                self.pages.check_run(size_bytes, run)
            seconds.append(took_s)
        return seconds[2:]


@contextlib.asynccontextmanager
async def _open(route: Route, peer: MessagePipe, *, sending: bool) -> AsyncIterator[Rank]:
    with own_device(route.mode, int(sending), expandable=True) as device:
        pages = HostPages(route.size_bytes, device)
        if route.mode != "instant":
            pages.fill(sending=sending)
        async with Engine(pages.wrap(), transport=route.transport) as engine:
            rank = Rank(route, pages, engine, peer)
            peer.send([engine.address, os.getpid()])
            rank.source, rank.sender_pid = await peer.receive_async()
            yield rank


async def serve(_parent: MessagePipe, peer: MessagePipe, route: Route) -> None:
    """The sender. It offers what it is asked for, until the receiver has gone."""
    async with _open(route, peer, sending=True) as rank:
        while True:
            size_bytes, run = await peer.receive_async()
            rank.engine.send(str(run), rank.pages.extent(size_bytes, run, sending=True))
            peer.send()


async def time_transfers(parent: MessagePipe, peer: MessagePipe, route: Route) -> None:
    async with _open(route, peer, sending=False) as rank:
        large = await rank.timed(route.size_bytes, 21 if route.mode == "instant" else 5)
        small = await rank.timed(BLOCK_BYTES, 40)
        figures = speeds(route.size_bytes, large) | {"one_block_ms": 1e3 * statistics.median(small)}
        if route.mode == "gpu":
            figures["expandable_segments"] = any(each["is_expandable"] for each in torch.cuda.memory_snapshot())
        parent.send(figures | {"path": rank.engine.stats()["transport"]})


def speeds(size_bytes: int, seconds: list[float]) -> dict[str, float]:
    rates = [size_bytes / each / 1e9 for each in seconds]
    return {"gb_s": statistics.median(rates), "lowest_gb_s": min(rates), "highest_gb_s": max(rates)}


async def kill_sender(parent: MessagePipe, peer: MessagePipe, route: Route) -> None:
    """The receiver must get a verdict that admits only right tokens, and keep a device that works."""
    async with _open(route, peer, sending=False) as rank:

        async def kill_after_first_chunk() -> None:
            async with asyncio.timeout(30):
                while not rank.engine.stats()["bytes_received"]:
                    await asyncio.sleep(0)
            os.kill(rank.sender_pid, signal.SIGKILL)

        logging.getLogger("kvferry").setLevel(logging.ERROR)  # its warning is what this step expects
        run, verdict, _ = await rank.receive(route.size_bytes, kill_after_first_chunk)
        if verdict.reason != "peer_lost":
            raise AssertionError(verdict)
        rank.pages.check_run(verdict.verified_tokens // BLOCK_TOKENS * BLOCK_BYTES, run)
        parent.send({"reason": verdict.reason, "verified_tokens": verdict.verified_tokens})


async def time_matmuls(parent: MessagePipe, peer: MessagePipe, route: Route) -> None:
    """In the receiver's process, on a stream of their own, so that no receive has to wait for them."""
    async with _open(route, peer, sending=False) as rank:
        await rank.timed(route.size_bytes, 0)
        device, stop = rank.pages.words.device, threading.Event()
        alone = await asyncio.to_thread(_matmuls, device, threading.Event(), _MATMUL_S)
        beside, seconds = asyncio.create_task(asyncio.to_thread(_matmuls, device, stop, 60)), []
        until_s = time.perf_counter() + _MATMUL_S
        try:
            while time.perf_counter() < until_s:
                _, verdict, took_s = await rank.receive(route.size_bytes)
                if not verdict.verified:
                    raise AssertionError(verdict)
                seconds.append(took_s)
        finally:
            stop.set()
        moved = speeds(route.size_bytes, seconds)["gb_s"]
        parent.send({"alone_tflop_s": alone, "beside_transfers_tflop_s": await beside, "transfer_gb_s": moved})


def _matmuls(device: torch.device, stop: threading.Event, most_s: float) -> float:
    on_gpu = device.type == "cuda"
    side, dtype = (8192, torch.bfloat16) if on_gpu else (512, torch.float32)
    with torch.cuda.stream(torch.cuda.Stream(device)) if on_gpu else contextlib.nullcontext():
        left, right, out = (torch.randn(side, side, dtype=dtype, device=device) for _ in range(3))
        torch.matmul(left, right, out=out)
        synchronize(device)
        count, start_s = 0, time.perf_counter()
        while not stop.is_set() and time.perf_counter() - start_s < most_s:
            for _ in range(8):
                torch.matmul(left, right, out=out)
            synchronize(device)
            count += 8
    return count * 2 * side**3 / (time.perf_counter() - start_s) / 1e12
