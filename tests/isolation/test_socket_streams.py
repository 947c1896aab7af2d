"""What a caller of an ipc:// address can send costs only its own connection, and callers leave nothing behind."""

import asyncio
import gc
import os
import random
import threading
from contextlib import suppress

import pytest
import zmq
import zmq.asyncio
from support import ferry, open_side, until

GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x01NULL").ljust(64, b"\0")


async def call(side):
    return await asyncio.open_unix_connection(side.address.removeprefix("ipc://"))


@pytest.mark.parametrize(
    "stream",
    [b"GET / HTTP/1.1\r\n\r\n", GREETING.replace(b"NULL\0", b"PLAIN"), GREETING + b"\x02" + (1 << 40).to_bytes(8)],
    ids=["another protocol", "another mechanism", "a huge frame"],
)
async def test_a_stream_that_cannot_be_read_is_closed(stream):
    async with open_side() as prefill, open_side() as decode:
        reader, writer = await call(prefill)
        writer.write(stream)
        with suppress(ConnectionError):
            await asyncio.wait_for(reader.read(), 5)
        writer.close()
        assert (await ferry(prefill, decode)).verified


async def test_frames_are_told_apart_however_the_stream_is_cut():
    rng = random.Random(0)
    sizes = [0, 1, 255, 256, 70_000, *(rng.randrange(600) for _ in range(20))]
    frames = (b"\x02" + n.to_bytes(8) + b"\xc1" * n if n > 255 else bytes([0, n]) + b"\xc1" * n for n in sizes)
    stream = GREETING + b"\x04\x06\x05READY" + b"".join(frames)
    async with open_side() as prefill:
        _, writer = await call(prefill)
        while stream:
            size = rng.choice([1, 1, 2, 7, 300])
            writer.write(stream[:size])
            stream = stream[size:]
            await asyncio.sleep(0)
        await until(lambda: prefill.engines[0].stats()["frames_dropped"] >= len(sizes))
        await asyncio.sleep(0.05)
        assert prefill.engines[0].stats()["frames_dropped"] == len(sizes)
        writer.close()


async def test_a_message_of_several_parts_is_one_bad_frame():
    async with open_side() as prefill:
        with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.connect(prefill.address)
            await dealer.send_multipart([b"one", b"two" * 1000, b"three"])
            await until(lambda: prefill.engines[0].stats()["frames_dropped"])
        assert prefill.engines[0].stats()["frames_dropped"] == 1


def resources():
    gc.collect()
    return len(os.listdir("/proc/self/fd")), threading.active_count()  # noqa: PTH208


@pytest.mark.parametrize("options", [{}, {"secret": "shared"}], ids=str)
async def test_callers_that_leave_take_their_descriptors_and_threads_with_them(options):
    async with open_side(**options) as prefill, open_side(**options) as resident:
        assert (await ferry(prefill, resident)).verified
        descriptors, threads = resources()
        for number in range(4):
            async with open_side(**options) as decode:
                assert (await ferry(prefill, decode, f"request {number}")).verified
        del decode  # its pool has a descriptor
        await until(lambda: (now := resources())[0] <= descriptors and now[1] <= threads)
        assert (await ferry(prefill, resident, "last")).verified
