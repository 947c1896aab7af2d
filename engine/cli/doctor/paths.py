"""Opens the path that a receiver here would take to a sending rank, and times verified reads over it."""

from __future__ import annotations

import asyncio
import itertools
from contextlib import AsyncExitStack
from time import perf_counter
from typing import NamedTuple, Self

import numpy as np
import torch

from kvferry.engine import CacheSpec, KVPool
from kvferry.engine.api.options import Options, Transport
from kvferry.engine.api.parts import Parts, build
from kvferry.engine.copy.memory import Region, Staged
from kvferry.engine.copy.queue import Arrival
from kvferry.engine.planes.connection import Connection
from kvferry.engine.planes.connections import Access
from kvferry.engine.planes.pattern import PATTERN_BYTES, make_pattern
from kvferry.engine.protocol.actions import Attach
from kvferry.engine.protocol.messages import Area
from kvferry.engine.telemetry.reporting import Reporter
from kvferry.kernels.table import Digests
from kvferry.transport import codec

# Each read starts elsewhere in the pattern than the last, so bytes that an earlier one left in staging don't pass.
_STARTS = range(0, 64 << 10, 4096)
_READ_BYTES = PATTERN_BYTES - _STARTS.stop
_IN_FLIGHT = 4  # as in a transfer
_MOST_READS, _MOST_S = 64, 1.0  # the link may be serving requests


class PathSpeed(NamedTuple):
    size_bytes: int
    elapsed_s: float
    reads: int
    wrong_reads: int


class PathTester:
    """The parts of an engine whose pool is never used."""

    def __init__(self, parts: Parts, expected: list[Digests | None]) -> None:
        self._parts = parts
        self._expected = expected

    @classmethod
    async def open(cls, stack: AsyncExitStack, device: str, transport: Transport, *, remote: bool) -> Self:
        spec = CacheSpec.attention("doctor", layers=1, kv_heads=1, head_dim=8, dtype=torch.bfloat16)
        options = Options(transport=transport, insecure=remote)  # or NIXL would keep to loopback
        parts = await build(KVPool.allocate(spec, 1, device=device), options, Reporter(), lambda: None, stack)
        own = Region(make_pattern())
        expected = [await parts.copies.digest_sample(_arrived(Staged(own, start)), _READ_BYTES) for start in _STARTS]
        return cls(parts, expected)

    async def connect(self, stack: AsyncExitStack, request: Attach) -> Connection:
        """Raises NoCommonPlane, PeerError or OSError."""
        connection = await self._parts.connections.connect(request, self._parts.copies.digest_sample)
        stack.callback(self._parts.connections.hangup, request.link)
        return connection

    async def measure(self, connection: Connection, access: bytes, timeout_s: float) -> PathSpeed:
        """Raises OSError."""
        area = Area.HOST_STAGING if connection.area is Area.POOL else connection.area
        offset, numbers = codec.unpack(Access, access).pattern_at[area], itertools.count()
        sound: list[bool] = []

        async def read_in_turn() -> None:
            while (number := next(numbers)) < _MOST_READS and perf_counter() < began_s + _MOST_S:
                turn = number % len(_STARTS)
                async with asyncio.timeout(timeout_s):
                    arrival = await connection.read_staging(offset + _STARTS[turn], _READ_BYTES)
                seen, expected = await self._parts.copies.digest_sample(arrival, _READ_BYTES), self._expected[turn]
                sound.append(seen is not None and expected is not None and np.array_equal(seen, expected))

        began_s = perf_counter()
        for outcome in await asyncio.gather(*(read_in_turn() for _ in range(_IN_FLIGHT)), return_exceptions=True):
            if outcome is not None:
                raise outcome
        return PathSpeed(len(sound) * _READ_BYTES, perf_counter() - began_s, len(sound), sound.count(False))


def _arrived(origin: Staged) -> Arrival:
    return Arrival(lambda: origin)
