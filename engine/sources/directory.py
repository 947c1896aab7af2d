"""Which engine holds which prefix, as hints in Valkey or Redis. A wrong or lost hint costs a hit and nothing else.

    kvferry:1:engine:ID     a string: the engine's address. This is its *lease*, which it renews while it lives.
    kvferry:1:prefix:HASH   a set: the IDs of the engines that hold the prefix. An ID without a lease is ignored.

An engine that can't tell what the server has of it takes a new ID, and announces everything again.
"""

from __future__ import annotations

import asyncio
import hashlib
import logging
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from urllib.parse import urlsplit

from kvferry.engine.layout.checks import as_seconds

if TYPE_CHECKING:
    from valkey.asyncio import Valkey

log = logging.getLogger("kvferry")

_HASH_BYTES = 16
_CONNECTIONS = 8
_BATCH_KEYS = 512  # a script holds up the server's other clients
_MAX_ASKED_KEYS = 4096  # of a longer list, evenly spaced ones are asked about
_ENTRY_LEASES = 120  # how many leases an entry lasts. Only this frees the entries of an engine that was killed.
_PAUSE_S = 1.0  # after a failure, during which the server is left alone

_NAMES = f"local engine, prefix, width = 'kvferry:1:engine:', 'kvferry:1:prefix:', {_HASH_BYTES}"

_WRITE = f"""{_NAMES}
local id, former, address, lease_ms, entry_ms, added, removed = unpack(ARGV)
if former ~= id then
    redis.call('DEL', engine .. former)
    redis.call('SET', engine .. id, address, 'PX', lease_ms)
elseif redis.call('PEXPIRE', engine .. id, lease_ms) == 0 then
    return 0
end
for at = 1, #removed, width do
    redis.call('SREM', prefix .. removed:sub(at, at + width - 1), id)
end
for at = 1, #added, width do
    local key = prefix .. added:sub(at, at + width - 1)
    redis.call('SADD', key, id)
    if redis.call('PTTL', key) < tonumber(entry_ms) then redis.call('PEXPIRE', key, entry_ms) end
end
return 1
"""

_HOLDERS = f"""{_NAMES}
local hashes, asker, most, turn = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local found, addresses, listed = {{}}, {{}}, {{[asker] = true}}
for count = #hashes / width, 1, -1 do
    local key = prefix .. hashes:sub((count - 1) * width + 1, count * width)
    local ids = redis.call('SRANDMEMBER', key, 4 * most)
    for n = 1, #ids do
        local id = ids[(n + turn) % #ids + 1]  -- a small set always comes in one order
        if addresses[id] == nil then addresses[id] = redis.call('GET', engine .. id) end
        local address = addresses[id]
        if not address then
            redis.call('SREM', key, id)
        elseif not listed[address] then
            listed[address] = true
            found[#found + 1] = {{address, count}}
            if #found == most then return found end
        end
    end
end
return found
"""


@dataclass(frozen=True, repr=False)
class Directory:
    """Tells engines which of them holds a prefix. It holds nothing open, needs no closing, and can be pickled.

    `url` is `redis://`, `rediss://` for TLS, or `unix://`. A lookup waits for at most `timeout_s`. An engine that dies
    is forgotten after `lease_s`.
    """

    url: str
    timeout_s: float = field(default=0.25, kw_only=True)
    lease_s: float = field(default=30.0, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.url, str):
            raise TypeError(f"a directory needs a URL such as 'redis://host:6379', not {type(self.url).__name__}")
        for name in "timeout_s", "lease_s":
            object.__setattr__(self, name, as_seconds(name, getattr(self, name)))
        _client(self.url)

    @property
    def address(self) -> str:
        """Its name in logs and metrics: the URL without a password."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def __repr__(self) -> str:
        return f"<Directory at {self.address}>"


class Holder(NamedTuple):
    """An engine that announced `keys[key_index]`."""

    address: str
    key_index: int


class DirectoryClient:
    """One engine's use of a directory, on its event loop. It never raises for the server's sake.

    `address` is where peers reach the engine. A client that holds no keys has no timer, and sends nothing unasked.
    """

    def __init__(self, directory: Directory, address: str = "") -> None:
        self._directory, self._address = directory, address
        self._server = _client(directory.url)
        self._loop = asyncio.get_running_loop()
        self._held: set[bytes] = set()
        self._id: str | None = None  # None while the server is not known to have this engine's lease
        self._former_id = ""
        self._changes: dict[bytes, bool] = {}  # what the server has yet to hear under that ID: held, or not
        self._changed = asyncio.Event()
        self._failed_s: float | None = None
        self._writer = asyncio.create_task(self._keep_listed())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def announce(self, keys: Iterable[bytes]) -> None:
        """The engine holds these prefixes. Does not block."""
        added = set(map(_hashed, keys)) - self._held
        self._held |= added
        self._note(added, held=True)

    def withdraw(self, keys: Iterable[bytes]) -> None:
        """It holds these no more. Does not block."""
        removed = set(map(_hashed, keys)) & self._held
        self._held -= removed
        self._note(removed, held=False)

    def withdraw_all(self) -> None:
        """One command, however many keys there were. Does not block."""
        self._held.clear()
        self._drop_id()
        self._changed.set()

    async def holders(self, keys: Sequence[bytes], most: int = 4) -> list[Holder]:
        """Other engines that hold any of a prompt's keys, which come shortest first. The longest holder is first.

        Equal holders are picked at random. If the server fails or takes over `timeout_s`, there are none.
        """
        if not keys or (self._failed_s is not None and self._loop.time() < self._failed_s + _PAUSE_S):
            return []
        asked = range(len(keys))[:: -len(keys) // _MAX_ASKED_KEYS][::-1]
        hashes = b"".join(_hashed(keys[index]) for index in asked)
        arguments = hashes, self._address, most, secrets.randbits(16)
        found = await self._call(self._directory.timeout_s, "EVAL", _HOLDERS, 0, *arguments)
        return [Holder(address.decode(errors="replace"), asked[count - 1]) for address, count in found or ()]

    async def close(self) -> None:
        """End the lease, if the server answers within `timeout_s`."""
        self._writer.cancel()
        await asyncio.wait([self._writer])
        self._drop_id()
        await self._end_lease()
        with suppress(Exception):
            async with asyncio.timeout(self._directory.timeout_s):
                await self._server.aclose()

    def _note(self, hashes: set[bytes], *, held: bool) -> None:
        if self._id is not None:  # so that nothing piles up while the server is down
            self._changes |= dict.fromkeys(hashes, held)
        if hashes:
            self._changed.set()

    def _drop_id(self) -> None:
        self._id, self._former_id = None, self._id or self._former_id
        self._changes.clear()

    async def _end_lease(self) -> None:
        if former := self._former_id:
            self._former_id = ""
            await self._call(self._directory.timeout_s, "DEL", f"kvferry:1:engine:{former}")

    async def _keep_listed(self) -> None:
        lease_s = self._directory.lease_s
        refresh_s = 0.0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if self._changes else lease_s / 3 if self._held else None):
                    await self._changed.wait()
            self._changed.clear()
            if self._id is None and not self._held:
                await self._end_lease()
                continue
            if self._id is None or self._loop.time() > refresh_s:
                self._changes |= dict.fromkeys(self._held, True)
                refresh_s = self._loop.time() + lease_s * _ENTRY_LEASES / 2
            if not await self._write_batch():
                self._drop_id()
                self._changed.set()
                if self._failed_s is not None:
                    await asyncio.sleep(min(_PAUSE_S, lease_s / 3))

    async def _write_batch(self) -> bool:
        """Renews the lease too. False if the server failed, or has lost the lease."""
        former = self._id or self._former_id
        self._id = self._id or secrets.token_hex(8)
        batch = [self._changes.popitem() for _ in range(min(_BATCH_KEYS, len(self._changes)))]
        added, removed = (b"".join(key for key, held in batch if held is wanted) for wanted in (True, False))
        lease_s = self._directory.lease_s
        lease_ms = max(1, round(1000 * lease_s))
        arguments = self._id, former, self._address, lease_ms, lease_ms * _ENTRY_LEASES, added, removed
        return bool(await self._call(lease_s / 3, "EVAL", _WRITE, 0, *arguments))

    async def _call(self, timeout_s: float, *command: object) -> Any:
        """None if it fails. An outage is logged once."""
        try:
            async with asyncio.timeout(timeout_s):
                reply = await self._server.execute_command(*command)  # type: ignore[no-untyped-call]
        except Exception as error:
            if self._failed_s is None:
                log.warning("the directory at %s gives no hits for now: %r", self._directory.address, error)
            self._failed_s = self._loop.time()
            return None
        self._failed_s = None
        return reply


def _hashed(key: bytes) -> bytes:
    """Whoever reads the directory must not learn the keys by which peers serve their blocks."""
    return hashlib.blake2b(key, digest_size=_HASH_BYTES, person=b"kvferry").digest()


def _client(url: str) -> Valkey:
    """It connects with its first command. Raises ValueError for a bad URL."""
    try:
        from valkey.asyncio import BlockingConnectionPool, Valkey
    except ImportError:
        raise ImportError("a Directory needs kvferry's `directory` extra: pip install valkey") from None
    pool = BlockingConnectionPool.from_url(url, max_connections=_CONNECTIONS, timeout=None, socket_timeout=None)
    return Valkey.from_pool(pool)
