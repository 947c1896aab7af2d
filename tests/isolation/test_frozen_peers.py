"""Healthy traffic keeps moving beside frozen peers, at the shipped sizes. Only the deadlines are longer."""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys

import peer_process
import pytest
from oracle import Truth
from peer_process import BLOCKS, SPEC, extent, untouched_pool
from support import make_pool, until
from transports import nixl  # noqa: F401

from kvferry.engine import Engine, Extent

NOTHING = Extent([], [], salt=b"")
TRUTH = Truth(SPEC, 16 * BLOCKS)


@contextlib.contextmanager
def peers(*arguments):
    command = [sys.executable, peer_process.__file__, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


async def moves(sender, receiver, first=0):
    TRUTH.write(sender.pool, extent())
    sender.send("healthy", extent())
    verdict = await asyncio.wait_for(receiver.receive("healthy", extent(first=first), source=sender.address), 60)
    return verdict.verified and not verdict.repairs and TRUTH.holds(receiver.pool, extent(first=first))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_a_sender_serves_a_healthy_receiver_beside_64_frozen_ones(transport):
    async with (
        Engine(make_pool(SPEC, BLOCKS, wrapped=True), transport=transport, timeout_s=300) as sender,
        Engine(make_pool(SPEC, BLOCKS), transport=transport) as healthy,
    ):
        for n in range(64):
            sender.send(f"meet {n}", NOTHING)
        with peers("receivers", 64, transport, sender.address) as process:
            await asyncio.to_thread(process.stdout.readline)
            process.send_signal(signal.SIGSTOP)
            stuck = [sender.send(f"big {n}", extent()) for n in range(64)]
            await until(lambda: sender.stats()["staging_used_bytes"] > 128 << 20)
            assert await moves(sender, healthy)
            assert not any(handle.done() for handle in stuck)
            assert sender.stats()["staging_bytes"] == (128 + 48 + 128 * (transport == "tcp")) << 20


@pytest.mark.parametrize(("transport", "count"), [("tcp", 64), ("nixl", 10)])
async def test_a_receiver_reads_from_a_healthy_sender_beside_frozen_ones(transport, count, request, monkeypatch):
    if transport == "nixl":
        request.getfixturevalue("nixl")
        monkeypatch.setenv("UCX_TLS", "tcp")  # between local processes, UCX would read a frozen one's memory
    async with (
        Engine(make_pool(SPEC, BLOCKS), transport=transport) as healthy,
        Engine(untouched_pool(BLOCKS * (count + 1)), transport=transport, timeout_s=300) as receiver,
    ):
        with peers("senders", count, transport) as process:
            addresses = json.loads(await asyncio.to_thread(process.stdout.readline))
            assert all(
                await asyncio.gather(
                    *(receiver.receive(f"meet {n}", NOTHING, source=at) for n, at in enumerate(addresses))
                )
            )
            stuck = [
                receiver.receive(f"big {n}", extent(first=BLOCKS * n), source=at) for n, at in enumerate(addresses)
            ]
            print(file=process.stdin, flush=True)
            process.stdout.readline()  # this blocks the loop, so each sender has announced a chunk that nobody read
            process.send_signal(signal.SIGSTOP)
            await until(lambda: receiver.stats()["staging_used_bytes"] >= 112 << 20)
            assert await moves(healthy, receiver, first=BLOCKS * count)
            assert not any(handle.done() for handle in stuck)
