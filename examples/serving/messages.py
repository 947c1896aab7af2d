"""What the router and the workers tell each other, as JSON lines. KV never travels this way."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

_LONGEST_LINE_BYTES = 64 << 20


@dataclass(frozen=True)
class Settings:
    model: str
    pool_tokens: int = 4096  # in each worker
    block_tokens: int = 16
    step_tokens: int = 128  # the most that one model step computes
    timeout_s: float = 120.0  # of a transfer, which when streamed includes the rest of its prefill
    faults: dict[str, float] = field(default_factory=dict)  # each kind's chance, for each chunk that decode receives
    max_repairs: int = 2


@dataclass(frozen=True)
class Request:
    tokens: list[int]
    max_new_tokens: int
    stop: list[list[int]] = field(default_factory=list)  # token sequences that end the answer, and are left out of it
    tenant: str = ""

    def __post_init__(self) -> None:
        if not self.tokens or not all(self.stop):
            raise ValueError("a prompt and a stop sequence each need at least one token")
        if self.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}")

    @property
    def salt(self) -> bytes:
        """Everything besides the tokens that decides the KV, or who may share it. Add adapters and images here."""
        return self.tenant.encode()


@dataclass(frozen=True)
class Update:
    """The next tokens of an answer. The last update has `finish`: "stop" or "length"."""

    tokens: list[int]
    finish: str | None
    reused_tokens: int  # of the prompt, found in decode's prefix cache


class Line:
    """One end of a socket pair."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, sock: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=sock, limit=_LONGEST_LINE_BYTES))

    def send(self, **message: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message, default=vars).encode() + b"\n")

    async def __aiter__(self) -> AsyncIterator[dict[str, Any]]:
        """The messages, until the other end closes or dies."""
        with suppress(ConnectionError):
            while (text := await self._reader.readline()).endswith(b"\n"):
                yield json.loads(text)

    def close(self) -> None:
        self._writer.close()
