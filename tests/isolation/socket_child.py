"""A host that runs out of descriptors. It takes a command on each line, and answers each with a line of JSON."""

import asyncio
import json
import os
import resource
import sys
import time
from contextlib import AsyncExitStack, suppress

from oracle import Truth
from support import SPEC, make_extent, make_pool, prompt

from kvferry.engine import Engine

LENGTH = 48


class Host:
    def __init__(self, stack):
        self.stack, self.held, self.pool = stack, [], make_pool()
        self.engine = self.request = None

    async def open(self, options):
        self.engine = await self.stack.enter_async_context(Engine(self.pool, **options))
        return self.engine.address

    async def offer(self, id):
        extent = make_extent(self.pool, prompt(LENGTH))
        Truth(SPEC, LENGTH).write(self.pool, extent)
        self.engine.send(id, extent)

    async def fetch(self, id, source):
        self.request = self.engine.receive(id, make_extent(self.pool, prompt(LENGTH), first=8), source=source)

    async def verdict(self):
        verdict = await self.request
        return verdict.reason and str(verdict.reason)

    async def exhaust(self, leave=0):
        with suppress(OSError):
            while True:
                self.held.append(os.dup(1))
        for _ in range(leave):
            os.close(self.held.pop())

    async def free(self):
        while self.held:
            os.close(self.held.pop())

    async def cpu_s(self):
        return time.process_time()


async def main():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    lines = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    async with AsyncExitStack() as stack:
        host = Host(stack)
        async for line in lines:
            command, *arguments = json.loads(line)
            print(json.dumps(await getattr(host, command)(*arguments)), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
