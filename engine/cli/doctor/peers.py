"""The checks of `kvferry doctor --peer`. They claim no offer and name no prompt, so the peer's cache plays no part."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvferry.engine import CacheSpec
from kvferry.engine.api.options import Transport
from kvferry.engine.cli.doctor.greeting import GreetingError, Step, greet, resolve
from kvferry.engine.cli.doctor.paths import PathTester
from kvferry.engine.cli.doctor.report import Check
from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.output import format_bytes
from kvferry.engine.planes.connections import Access, NoCommonPlane
from kvferry.engine.protocol.actions import Attach
from kvferry.engine.protocol.context import shard_of
from kvferry.engine.protocol.messages import WIRE_VERSION, Welcome
from kvferry.transport import codec
from kvferry.transport.address import Address, Tcp, parse
from kvferry.transport.security import Keys

_HERE = "this machine"
_WITHIN_A_MACHINE = "cuda", "shm"


class PeerSettings(NamedTuple):
    secret: str | None
    device: str
    transport: Transport
    timeout_s: float


class Greeted(NamedTuple):
    """What rank 0 has said of its group."""

    welcome: Welcome
    spec: CacheSpec
    access: Access
    machine: str
    only_local: bool
    """Whether the address that it gives out is of no use on another machine."""


@dataclass
class PeerFindings:
    address: str
    greeted: Greeted | None = None
    checks: list[Check] = field(default_factory=list)
    paths: list[dict[str, Any]] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
        spec = self.greeted and self.greeted.spec
        return {
            "address": self.address,
            "model": spec and spec.model,
            "fingerprint": spec and spec.fingerprint,
            "bytes_per_token": spec and spec.bytes_per_token,
            "ranks": self.greeted and len(self.greeted.welcome.members),
            "paths": self.paths,
            "checks": [check._asdict() for check in self.checks],
        }


async def check_peers(addresses: Sequence[str], settings: PeerSettings) -> list[PeerFindings]:
    keys = None if settings.secret is None else Keys(settings.secret)
    peers = [await _meet(address, keys, settings.timeout_s) for address in addresses]
    if machines := {peer.greeted.machine for peer in peers if peer.greeted}:
        async with AsyncExitStack() as stack:
            try:
                tester = await PathTester.open(stack, settings.device, settings.transport, remote=machines != {_HERE})
            except (ValueError, ImportError) as error:
                raise UsageError(str(error)) from None
            for peer in peers:
                for rank in range(len(peer.greeted.welcome.members) if peer.greeted else 0):
                    peer.checks.append(await _try_rank(peer, rank, tester, keys, settings.timeout_s))
    return peers


async def _meet(address: str, keys: Keys | None, timeout_s: float) -> PeerFindings:
    peer = PeerFindings(address)
    passed = {
        Step.REACHED: "it answers",
        Step.SECRET: "it needs none" if keys is None else "it has the same one",
        Step.VERSION: f"{WIRE_VERSION} on both sides",
    }
    try:
        resolved = await resolve(parse(address), timeout_s)
        peer.greeted = _read_welcome(await greet(resolved, keys, timeout_s), resolved)
        last = Check(Step.SPEC, "ok", _describe(peer.greeted))
    except GreetingError as error:
        last = Check(error.step, "failed", str(error), error.remedy)
    peer.checks = [*(Check(step, "ok", passed[step]) for step in [*Step][: [*Step].index(Step(last.name))]), last]
    return peer


def _read_welcome(welcome: Welcome, address: Address) -> Greeted:
    if not welcome.members:
        raise GreetingError(Step.SPEC, "it is not rank 0 of its group", "give the group's `engine.address`")
    try:
        spec, access = CacheSpec.from_dict(json.loads(welcome.spec)), codec.unpack(Access, welcome.access)
        given_out = parse(welcome.members[0].address)
    except (ValueError, RecursionError, codec.PeerError) as error:
        remedy = "install one release of kvferry on both sides"
        raise GreetingError(Step.SPEC, f"its greeting can't be read: {error}", remedy) from None
    is_here = not isinstance(address, Tcp) or address.loopback or address.local_host() == address.host
    only_local = not isinstance(given_out, Tcp) or given_out.loopback or given_out.host == "localhost"
    return Greeted(welcome, spec, access, _HERE if is_here else str(address).rpartition(":")[0], only_local)


def _describe(greeted: Greeted) -> str:
    spec, members = greeted.spec, greeted.welcome.members
    fixed = f" and {format_bytes(spec.fixed_bytes)} a request" if spec.fixed_bytes else ""
    return (
        f"{spec.model!r:.200}, {spec.layers} layers, {spec.bytes_per_token:,} bytes a token{fixed}, "
        f"on {len(members)} rank{'s' * (len(members) > 1)}; fingerprint {spec.fingerprint[:12]}"
    )


async def _try_rank(peer: PeerFindings, rank: int, tester: PathTester, keys: Keys | None, timeout_s: float) -> Check:
    assert peer.greeted is not None
    name, welcome = f"transfer, rank {rank}", peer.greeted.welcome
    member = welcome.members[rank]
    address = member.address if rank else peer.address
    try:
        if rank:
            welcome = await greet(await resolve(parse(address), timeout_s), keys, timeout_s)
        async with AsyncExitStack() as stack:
            request = Attach(rank, address, welcome.access, peer.greeted.spec, shard_of(member))
            connection = await tester.connect(stack, request)
            speed = await tester.measure(connection, welcome.access, timeout_s)
    except GreetingError as error:
        return Check(name, "failed", str(error), error.remedy)
    except NoCommonPlane as error:
        return Check(name, "failed", str(error), "give --transport and --device as your receivers have them")
    except (OSError, ValueError, KeyError, codec.PeerError) as error:
        remedy = "fix its `data_port` and let that through the firewall; shm and cuda need one machine and one user"
        return Check(name, "failed", str(error) or "its data connection did not answer in time", remedy)
    if speed.wrong_reads:
        detail = f"{speed.wrong_reads} of {speed.reads} reads over {connection.plane} gave wrong bytes"
        return Check(name, "failed", detail, "try from another machine, to tell a faulty link from a faulty peer")
    gb_per_s = speed.size_bytes / speed.elapsed_s / 1e9
    peer.paths.append({"rank": rank, "address": address, "transport": connection.plane, "gb_per_s": round(gb_per_s, 4)})
    rate = f"{gb_per_s:,.2f} GB/s ({8 * gb_per_s:,.1f} Gbit/s)"
    return Check(name, "ok", f"{format_bytes(speed.size_bytes)} verified over {connection.plane}, at {rate}")


def check_exchange(first: Greeted | None, second: Greeted | None) -> list[Check]:
    """Whether the second peer can receive from the first, by what they have said of themselves."""
    if first is None or second is None:
        return [Check("exchange", "skipped", "it needs the specs of both peers", "mend that, and run this again")]
    spec = Check("same spec", "ok", "their fingerprints are equal")
    if difference := first.spec.difference(second.spec):
        detail = "{} is {!r:.200} on the first, and {!r:.200} on the second".format(*difference)
        spec = Check(spec.name, "failed", detail, "run the same weights, dtypes and cache options on both")
    forth, back = _transport(first, second), _transport(second, first)
    if forth is None:
        sends, receives = " or ".join(first.access.planes), " or ".join(second.access.receives_by)
        place = f", on another machine than {first.welcome.members[0].address}," * (first.machine != second.machine)
        detail = f"the first sends by {sends}, and the second{place} receives by {receives}"
        remedy = "give both one `transport` and, across machines, a tcp:// address beyond loopback"
        return [spec, Check("common path", "failed", detail, "name the sender first, or " * bool(back) + remedy)]
    reverse = f"the first from the second over {back}" if back else "not the other way"
    return [spec, Check("common path", "ok", f"the second can receive from the first over {forth}, and {reverse}")]


def _transport(sender: Greeted, receiver: Greeted) -> str | None:
    apart = sender.machine != receiver.machine
    usable = [name for name in sender.access.planes if not (apart and (sender.only_local or name in _WITHIN_A_MACHINE))]
    return next((name for name in receiver.access.receives_by if name in usable), None)
