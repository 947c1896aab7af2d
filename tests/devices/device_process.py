"""A sender in a process of its own, with a stand-in GPU of its own."""

import pytest
from fake_cuda import Gpu
from oracle import Truth
from support import BLOCK_BYTES, SPEC, make_extent, make_pool, prompt

from kvferry.engine import Engine


class GpuProcess:
    async def open(self, address):
        self.engine = Engine(make_pool(wrapped=True), listen=address, transport="cuda", chunk_bytes=BLOCK_BYTES)
        with Gpu(pytest.MonkeyPatch()).hosting():
            await self.engine.start()
        return self.engine.address

    async def send(self, id, length):
        extent = make_extent(self.engine.pool, prompt(length))
        Truth(SPEC, length).write(self.engine.pool, extent)
        return await self.engine.send(id, extent)
