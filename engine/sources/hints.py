"""Which prefixes an engine tells a directory of, and asks it about."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from kvferry.engine.extent import Prompt
from kvferry.engine.index import TAG_BYTES, BlockIndex, CachedBlock
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.protocol.actions import Locate
from kvferry.engine.protocol.messages import Key
from kvferry.engine.sources.directory import Directory, DirectoryClient
from kvferry.transport.address import parse

STRIDE_TOKENS = 256
"""A directory pays for each key, and a peer says exactly how much it has. So only some of its blocks are listed."""


def is_listed(tokens: int, block_tokens: int) -> bool:
    """Each stride, and the first few powers of two, for short prompts."""
    blocks, stride = tokens // block_tokens, -(-STRIDE_TOKENS // block_tokens)
    return not blocks % stride or (blocks < stride and blocks.bit_count() == 1)


def hint(fingerprint: str, key: bytes) -> bytes:
    return fingerprint.encode() + key[:TAG_BYTES]


async def holders(client: DirectoryClient, fingerprint: str, prompt: Prompt, have: int, block_tokens: int) -> list[str]:
    """The peers that may have more of a prompt, the best first. So may one that is listed only up to `have`."""
    ends = [end for end in range(block_tokens, len(prompt) + 1, block_tokens) if is_listed(end, block_tokens)]
    ends = ends[max(0, sum(end <= have for end in ends) - 1) :]
    found = []
    for holder in await client.holders([hint(fingerprint, key) for key in prompt.keys(ends)]):
        with suppress(ValueError):
            parse(holder.address)
            found.append(holder.address)
    return found


def listed_group(pool: KVPool) -> tuple[str, int]:
    """The group whose blocks stand for a prefix, and their tokens."""
    group = min(pool.spec.groups, key=lambda group: (group.rules.one_position, group.rules.slides))
    return group.name, pool.block_rows[group.name] * group.row_tokens


class Directories:
    """An engine's clients of directories. `located` is told the answer to each `Locate`."""

    def __init__(self, pool: KVPool, address: str, located: Callable[[Key, Sequence[str]], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._pool, self._address, self._located = pool, address, located
        self._group, self._block_tokens = listed_group(pool)
        self._clients: dict[Directory, DirectoryClient] = {}
        self._asking: dict[Key, asyncio.Task[None]] = {}
        self._listing: tuple[DirectoryClient, BlockIndex] | None = None

    def list_in(self, directory: Directory, index: BlockIndex) -> None:
        """From now on, tell this directory of each change that `changed` reports."""
        self._listing = self._client(directory), index

    def changed(self, blocks: Sequence[CachedBlock]) -> None:
        """From any thread."""
        keys = [each.key for each in blocks if each.group == self._group and is_listed(each.tokens, self._block_tokens)]
        if keys:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._update, keys)

    def new_epoch(self) -> None:
        if self._listing is not None:
            client, index = self._listing
            client.withdraw_all()
            self.changed(index.blocks())

    def locate(self, request: Locate) -> None:
        self._asking[request.key] = asyncio.create_task(self._locate(request))

    def forget(self, key: Key) -> None:
        if key in self._asking:
            self._asking.pop(key).cancel()

    async def close(self) -> None:
        self._listing, asking = None, list(self._asking.values())
        for key in list(self._asking):
            self.forget(key)
        await asyncio.gather(*asking, *(client.close() for client in self._clients.values()), return_exceptions=True)

    def _client(self, directory: Directory) -> DirectoryClient:
        if directory not in self._clients:
            self._clients[directory] = DirectoryClient(directory, self._address)
        return self._clients[directory]

    def _update(self, keys: Sequence[bytes]) -> None:
        """By what the index holds now, so the order of the reports does not matter."""
        if self._listing is not None:
            (client, index), fingerprint = self._listing, self._pool.spec.fingerprint
            held = {key for key in keys if index.find(self._group, key) is not None}
            client.withdraw(hint(fingerprint, key) for key in keys if key not in held)
            client.announce(hint(fingerprint, key) for key in held)

    async def _locate(self, request: Locate) -> None:
        assert isinstance(request.hints.directory, Directory)
        client, fingerprint = self._client(request.hints.directory), self._pool.spec.fingerprint
        found = await holders(client, fingerprint, request.prompt, request.have, self._block_tokens)
        del self._asking[request.key]
        self._located(request.key, found)
