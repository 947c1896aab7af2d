"""Asks peers what they share, for a scheduler that has no engine and must never wait."""

from __future__ import annotations

import asyncio
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple, Self

import zmq

from kvferry.engine.extent import Prompt
from kvferry.engine.layout.checks import as_seconds, int_array, require_int
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.protocol.limits import MAX_IDLE_PEERS
from kvferry.engine.protocol.messages import CODEC, Find, Found, Hello, Message, Welcome
from kvferry.engine.protocol.receive.question import ends_of, tags_after
from kvferry.engine.sources.directory import Directory, DirectoryClient
from kvferry.engine.sources.hints import holders
from kvferry.engine.sources.interface import checked_sources
from kvferry.transport.address import parse
from kvferry.transport.channel import SILENCE_S
from kvferry.transport.channel.dial import Dial
from kvferry.transport.channel.sockets import ZmqSockets
from kvferry.transport.codec import PeerError
from kvferry.transport.security import Keys, check_secret


class PeerMatch(NamedTuple):
    """The longest prefix that a peer has, and the peers that have any more than was had, the longest first."""

    tokens: int
    peers: list[str]


class PeerLookups:
    """Keeps its connections on a thread of its own. Only a peer's rank 0 is asked, so a fetch may get less."""

    def __init__(self, *, secret: str | bytes | None = None, timeout_s: float = 0.5) -> None:
        """`timeout_s` is how long a peer may take. One that takes longer is passed by until it answers."""
        check_secret(secret)
        self._keys, self._timeout_s = None if secret is None else Keys(secret), as_seconds("timeout_s", timeout_s)
        self._peers: OrderedDict[str, _Peer] = OrderedDict()
        self._directories: dict[Directory, DirectoryClient] = {}
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="kvferry-peers", daemon=True)
        self._thread.start()

    def start(
        self,
        spec: CacheSpec,
        tokens: Iterable[int],
        *,
        salt: bytes,
        sources: Iterable[str | Directory],
        block_tokens: int,
        have: int = 0,
    ) -> Future[PeerMatch]:
        """How far peers could bring a request that has `have` tokens, in whole blocks. Their trouble is only a miss."""
        prompt, listed = Prompt(int_array("tokens", tokens), salt), checked_sources(sources, Directory)
        sizes = require_int("block_tokens", block_tokens), require_int("have", have, 0, len(prompt))
        if self._stop.is_set():
            raise RuntimeError("these lookups are closed")
        return asyncio.run_coroutine_threadsafe(self._match(spec.fingerprint, prompt, listed, *sizes), self._loop)

    def close(self) -> None:
        """Cancels the lookups that have not ended."""
        with suppress(RuntimeError):  # it was closed before
            self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self) -> None:
        async def serve() -> None:
            self._sockets = ZmqSockets(lambda: None, SILENCE_S)
            await self._stop.wait()
            for task in (lookups := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*lookups, return_exceptions=True)
            for peer in self._peers.values():
                peer.close()
            self._sockets.close_all(0)
            await asyncio.gather(self._sockets.wait_closed(), *(each.close() for each in self._directories.values()))

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())

    async def _match(
        self, fingerprint: str, prompt: Prompt, sources: Iterable[str | Directory], block_tokens: int, have: int
    ) -> PeerMatch:
        tags, found = cache(partial(tags_after, prompt, have)), dict[str, int]()

        async def ask(source: str | Directory) -> None:
            if isinstance(source, Directory):
                if source not in self._directories:
                    self._directories[source] = DirectoryClient(source)
                listed = await holders(self._directories[source], fingerprint, prompt, have, block_tokens)
                await asyncio.gather(*map(ask, listed))
            elif source not in found:
                found[source] = have
                with suppress(zmq.ZMQError):  # the process is out of descriptors
                    ends = await self._peer(source).ask(fingerprint, have, tags, self._timeout_s)
                    found[source] = max([have, *(end for end in ends if not end % block_tokens and end <= len(prompt))])

        await asyncio.gather(*map(ask, sources))
        peers = sorted((peer for peer in found if found[peer] > have), key=found.__getitem__, reverse=True)
        while len(self._peers) > MAX_IDLE_PEERS and not next(iter(self._peers.values())).asking:
            self._peers.popitem(last=False)[1].close()
        return PeerMatch(found[peers[0]] if peers else have, peers)

    def _peer(self, address: str) -> _Peer:
        if address not in self._peers or self._peers[address].closed:
            self._peers[address] = _Peer(self._sockets, address, self._keys)
        self._peers.move_to_end(address)
        return self._peers[address]


class _Peer:
    """One link. Whatever goes wrong closes it, and the next lookup dials afresh."""

    def __init__(self, sockets: ZmqSockets, address: str, keys: Keys | None) -> None:
        self._dial = Dial(sockets, parse(address), keys, heard=self._heard, refused=self.close, lost=self.close)
        self._dial.send(CODEC.encode([Hello()]))
        self._greeted, self._grain = asyncio.Event(), 0
        self._numbers = itertools.count()
        self._silence: asyncio.TimerHandle | None = None
        self.asking: dict[int, asyncio.Future[Found | None]] = {}
        self.closed = False

    async def ask(self, fingerprint: str, have: int, tags: Callable[[int], bytes], timeout_s: float) -> set[int]:
        if self._silence is not None:
            return set()
        loop, number = asyncio.get_running_loop(), next(self._numbers)
        answer = self.asking[number] = loop.create_future()
        try:
            async with asyncio.timeout(timeout_s):
                await self._greeted.wait()
                if self._grain and not self.closed:
                    self._dial.send(CODEC.encode([Find("", fingerprint, number, have, tags(self._grain))]))
                    if (found := await answer) is not None:
                        return ends_of(found, have, self._grain)
        except TimeoutError:
            self._silence = self._silence or loop.call_later(SILENCE_S, self.close)
        except ConnectionError:
            self.close()
        finally:
            del self.asking[number]
        return set()

    def close(self, _why: str = "") -> None:
        if not self.closed:
            self.closed = True
            self._dial.close(0)
            self._greeted.set()
            for number in self.asking:
                self._answer(number, None)

    def _answer(self, number: int, found: Found | None) -> None:
        if number in self.asking and not self.asking[number].done():
            self.asking[number].set_result(found)

    def _heard(self, frame: bytes | None) -> None:
        if self._silence is not None:
            self._silence.cancel()
            self._silence = None
        try:
            messages: list[Message] = CODEC.decode(frame or b"")
        except PeerError:
            self.close()
            return
        for message in messages:
            if isinstance(message, Found):
                self._answer(message.attempt, message)
            elif isinstance(message, Welcome) and not self._greeted.is_set():
                self._grain = message.grain
                self._greeted.set()
            else:
                self.close()
