"""Says hello to a live engine, as any receiver does first, and tells how far that got."""

from __future__ import annotations

import asyncio
import socket
from enum import StrEnum

from kvferry.engine.protocol.messages import CODEC, Bye, Hello, Welcome
from kvferry.transport.address import Address, Tcp, connect
from kvferry.transport.channel import SILENCE_S
from kvferry.transport.channel.dial import Dial
from kvferry.transport.channel.sockets import ZmqSockets
from kvferry.transport.codec import PeerError, VersionError
from kvferry.transport.security import Keys
from kvferry.transport.threads import in_thread


class Step(StrEnum):
    """In the order that a greeting passes them."""

    REACHED = "reached"
    SECRET = "secret"
    VERSION = "wire version"
    SPEC = "spec"


class GreetingError(Exception):
    def __init__(self, step: Step, detail: str, remedy: str) -> None:
        super().__init__(detail)
        self.step, self.remedy = step, remedy


_REACH = "check that the engine is up, its `listen` or `advertise` address, and any firewall in between"


async def resolve(address: Address, timeout_s: float) -> Address:
    if not isinstance(address, Tcp):
        return address
    try:
        async with asyncio.timeout(timeout_s):
            return await in_thread(address.resolve)
    except OSError as error:
        raise GreetingError(Step.REACHED, str(error) or f"no name server answered for {address}", _REACH) from None


async def greet(address: Address, keys: Keys | None, timeout_s: float) -> Welcome:
    """Raises GreetingError. The address must be resolved."""
    try:
        messages = CODEC.decode(await _first_frame(address, keys, timeout_s))
    except VersionError as error:
        raise GreetingError(Step.VERSION, str(error), "install one release of kvferry on both sides") from None
    except PeerError as error:
        raise GreetingError(Step.VERSION, str(error), "check that this is an engine's address") from None
    except ConnectionAbortedError:
        raise await _turned_away(address, keys, timeout_s) from None
    except TimeoutError:
        raise await _silent(address, timeout_s) from None
    except ConnectionRefusedError:
        raise GreetingError(Step.REACHED, f"nothing listens at {address}", _REACH) from None
    match messages:
        case [Welcome() as welcome, *_]:
            return welcome
        case [Bye(detail=detail), *_]:
            raise GreetingError(Step.SPEC, f"it serves nobody: {detail}", "restart all the ranks of its group")
    raise GreetingError(Step.SPEC, "it did not answer as a sender does", "check that this is an engine's address")


async def _first_frame(address: Address, keys: Keys | None, timeout_s: float) -> bytes:
    answers: asyncio.Queue[bytes | OSError] = asyncio.Queue()
    sockets = ZmqSockets(lambda: None, SILENCE_S)
    dial = Dial(
        sockets,
        address,
        keys,
        heard=lambda frame: answers.put_nowait(frame or b""),
        refused=lambda: answers.put_nowait(ConnectionRefusedError()),
        lost=lambda _: answers.put_nowait(ConnectionAbortedError()),
    )
    try:
        dial.send(CODEC.encode([Hello()]))
        async with asyncio.timeout(timeout_s):
            answer = await answers.get()
    finally:
        dial.close(0)
        await sockets.wait_closed()
    if isinstance(answer, OSError):
        raise answer
    return answer


async def _turned_away(address: Address, keys: Keys | None, timeout_s: float) -> GreetingError:
    """An engine gives no reason to a caller that it does not know."""
    remedy = "give the engine's secret in KVFERRY_SECRET or --secret-file"
    if keys is None:
        return GreetingError(Step.SECRET, "it hung up: it needs a secret, or it is not an engine", remedy)
    try:
        await _first_frame(address, None, timeout_s)
    except OSError:
        return GreetingError(Step.SECRET, "it hung up: its secret is another, or it is not an engine", remedy)
    remedy = "give that engine the secret too: peers that have one can't talk to it"
    return GreetingError(Step.SECRET, "it has no secret, and one was given here", remedy)


async def _silent(address: Address, timeout_s: float) -> GreetingError:
    try:
        with socket.socket(address.family) as sock:
            async with asyncio.timeout(timeout_s):
                await connect(sock, address)
    except OSError as error:
        why = error.strerror or f"no answer in {timeout_s:g} s"
        return GreetingError(Step.REACHED, f"can't connect to {address}: {why}", _REACH)
    return GreetingError(
        Step.REACHED,
        f"{address} accepts connections, but no engine answered in {timeout_s:g} s",
        "its process may be frozen, its group may still lack a rank, or another program may have that port",
    )
