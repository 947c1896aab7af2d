"""What one turn of the host's loop may spend on an engine's transfers."""

import asyncio

import torch
from support import make_pool

from kvferry.engine import CacheSpec, Engine, Extent

SPEC = CacheSpec.attention("tiny@1", layers=16, kv_heads=8, head_dim=128, dtype=torch.bfloat16)  # 1 MiB a block


async def test_many_sends_in_one_turn_share_one_allowance_for_copies():
    async with Engine(make_pool(SPEC, 1)) as sender, Engine(make_pool(SPEC, 20)) as receiver:
        extents = [Extent(range(16), [block], salt=b"") for block in range(20)]
        sender.send("meet", extents[0])
        assert await receiver.receive("meet", extents[0], source=sender.address)
        handles = [receiver.receive(str(n), extent, source=sender.address) for n, extent in enumerate(extents)]
        await asyncio.sleep(0.3)  # for the fetches to arrive, so that each send can be served at once
        before = sender.stats()["bytes_sent"]
        for n in range(20):
            sender.send(str(n), extents[0])
        assert 0 < sender.stats()["bytes_sent"] - before <= 2 << 20
        assert all(await asyncio.gather(*handles))
