"""The least of the ranks' numbers, agreed at rank 0's address before anything else listens there."""

from __future__ import annotations

import asyncio
import socket
import struct
from contextlib import suppress

from kvferry.transport.address import Address, Listener
from kvferry.transport.auth import AuthListener, connect_with_token, read_exactly

_CLAIM = struct.Struct("<IIq")  # rank, size, value
_ANSWER = struct.Struct("<BqH")  # index into _ERRORS, the minimum, the length of the error's text
_ERRORS = None, TimeoutError, ValueError
_RETRY_S = 0.05


async def lead(value: int, size: int, address: Address, token: bytes, timeout_s: float) -> int:
    """Rank 0's part. It stops listening before it answers, so whatever a rank does next finds the address free."""
    claims: dict[int, int] = {}
    callers: dict[asyncio.Task[None], socket.socket] = {}
    problems: list[Exception] = []
    over = asyncio.Event()

    async def hear(sock: socket.socket) -> None:
        with suppress(OSError):
            sock.send(b"1")
            rank, their_size, theirs = _CLAIM.unpack(await read_exactly(sock, _CLAIM.size))
            if their_size != size or not 0 < rank < size:
                problems.append(ValueError(f"rank 0 has a group of {size}, and rank {rank} one of {their_size}"))
            elif rank in claims:
                problems.append(ValueError(f"two callers at {address} are rank {rank}"))
            else:
                claims[rank] = theirs
            if problems or len(claims) == size - 1:
                over.set()
                return
            with suppress(OSError):
                await read_exactly(sock, 1)
            if not over.is_set():  # it gave up, and may call again
                del claims[rank]

    listener = AuthListener(
        Listener(address), token, lambda sock: callers.update({asyncio.create_task(hear(sock)): sock})
    )
    try:
        async with asyncio.timeout(timeout_s):
            await over.wait()
    except TimeoutError:
        missing = sorted(set(range(1, size)) - set(claims))
        hint = "; a caller with another `secret` was turned away" if listener.refused else ""
        problems.append(TimeoutError(f"ranks {missing} did not call `minimum` at {address} in {timeout_s:g} s{hint}"))
    finally:
        over.set()
        await listener.close()
        for task in callers:
            task.cancel()
        await asyncio.gather(*callers, return_exceptions=True)
        least = min([value, *claims.values()])
        kind, text = (_ERRORS.index(type(problems[0])), str(problems[0]).encode()) if problems else (0, b"")
        for sock in callers.values():
            with sock, suppress(OSError):
                if problems or len(claims) == size - 1:  # else this call was interrupted
                    sock.send(_ANSWER.pack(kind, least, len(text)) + text)
    if problems:
        raise problems[0]
    return least


async def follow(value: int, rank: int, size: int, leader: Address, token: bytes, timeout_s: float) -> int:
    """The part of every other rank."""
    waiting_for = f"rank 0 did not call `minimum` at {leader}"
    try:
        async with asyncio.timeout(timeout_s):
            with await _reach(leader, token) as sock:
                try:
                    await read_exactly(sock, 1)
                except OSError:
                    raise PermissionError(f"rank 0 at {leader} hung up; do all ranks have the same `secret`?") from None
                waiting_for = f"some ranks did not call `minimum` at {leader}"
                try:
                    sock.send(_CLAIM.pack(rank, size, value))
                    kind, least, text_bytes = _ANSWER.unpack(await read_exactly(sock, _ANSWER.size))
                    text = (await read_exactly(sock, text_bytes)).decode(errors="replace")
                except OSError:
                    raise ConnectionError(f"rank 0 at {leader} was lost before it answered") from None
    except TimeoutError:
        raise TimeoutError(f"{waiting_for} in {timeout_s:g} s") from None
    if (error := _ERRORS[min(kind, len(_ERRORS) - 1)]) is not None:
        raise error(text)
    return int(least)


async def _reach(leader: Address, token: bytes) -> socket.socket:
    while True:
        with suppress(OSError):
            return await connect_with_token(leader, token)
        await asyncio.sleep(_RETRY_S)
