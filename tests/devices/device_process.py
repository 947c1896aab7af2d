"""Senders in processes of their own."""

import os

import pytest
from fake_cuda import Gpu
from oracle import Truth
from support import BLOCK_BYTES, SPEC, make_extent, make_pool, prompt

from kvferry.engine import Engine


class Sender:
    async def send(self, id, length):
        extent = make_extent(self.engine.pool, prompt(length))
        Truth(SPEC, length).write(self.engine.pool, extent)
        return await self.engine.send(id, extent)


class GpuProcess(Sender):
    """With a stand-in GPU of its own."""

    async def open(self, address):
        self.engine = Engine(make_pool(wrapped=True), listen=address, transport="cuda", chunk_bytes=BLOCK_BYTES)
        with Gpu(pytest.MonkeyPatch()).hosting():
            await self.engine.start()
        return self.engine.address


class OtherUsersProcess(Sender):
    async def open(self):
        options = {"listen": "tcp://127.0.0.1:0", "transport": "auto+nixl"}
        async with Engine(make_pool(), **options):  # it loads all that the other user may not read
            pass
        os.setuid(65534)
        self.engine = Engine(make_pool(), **options)
        await self.engine.start()
        return self.engine.address
