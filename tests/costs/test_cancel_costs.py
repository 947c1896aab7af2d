"""A cancel costs the same however many other receives are pending."""

import asyncio
import os
import threading

from support import SPEC, make_pool, prompt, until
from work_meter import metered

from kvferry.engine import Engine, Extent


async def test_cancelling_receives_on_a_stalled_tcp_link_is_linear(monkeypatch):
    flowing, sendfile = threading.Event(), os.sendfile
    monkeypatch.setattr(os, "sendfile", lambda *args: flowing.wait() and sendfile(*args))

    async def calls_each(count):
        extents = {str(block): Extent(prompt(1), [block], salt=b"") for block in range(count)}
        prefill, decode = (Engine(make_pool(SPEC, count, 1), transport="tcp", timeout_s=120) for _ in range(2))
        async with prefill, decode:
            for id, extent in extents.items():
                prefill.send(id, extent)
            handles = [decode.receive(id, extent, source=prefill.address) for id, extent in extents.items()]
            try:
                await until(lambda: decode.stats()["staging_used_bytes"])
                await asyncio.sleep(0.5)  # until every chunk is announced
                with metered() as work:
                    for handle in reversed(handles):
                        handle.cancel()
                assert {verdict.reason for verdict in await asyncio.gather(*handles)} == {"cancelled"}
            finally:
                flowing.set()
        flowing.clear()
        return work.calls / count

    assert await calls_each(600) < 1.3 * await calls_each(60)
