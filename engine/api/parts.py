"""Builds an engine's parts from its options, each once and from those before it."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kvferry.engine.api.options import Locations, Options
from kvferry.engine.copy import device as devices
from kvferry.engine.copy.copier import SAMPLE_BYTES, Copier
from kvferry.engine.copy.device import Device
from kvferry.engine.copy.gate import StreamGate
from kvferry.engine.copy.memory import Region
from kvferry.engine.copy.queue import CopyQueue
from kvferry.engine.copy.waiter import DeviceWaiter
from kvferry.engine.driver.driver import Driver
from kvferry.engine.driver.inbox import Inbox
from kvferry.engine.driver.recorder import Recorder
from kvferry.engine.driver.transfers import Transfers
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.planes import choice, staging
from kvferry.engine.planes.connections import Connections
from kvferry.engine.planes.cuda import CudaPlane
from kvferry.engine.planes.faults import FaultyConnection, FaultyEvents
from kvferry.engine.planes.inbound import InboundStaging
from kvferry.engine.planes.pattern import make_pattern, pattern_offset
from kvferry.engine.planes.plane import PlaneSetup
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.context import Config
from kvferry.engine.protocol.messages import CODEC, Message
from kvferry.engine.protocol.node import Node
from kvferry.engine.reuse.cache import PrefixCache, index_of
from kvferry.engine.reuse.shared import HostBlocks, SharedBlocks
from kvferry.engine.sources.hints import Directories
from kvferry.engine.sources.server import StoreServer
from kvferry.engine.telemetry.reporting import Reporter
from kvferry.kernels import select
from kvferry.kernels.table import Digests
from kvferry.transport.address import Listener, Tcp
from kvferry.transport.channel import ControlSockets
from kvferry.transport.security import Keys
from kvferry.transport.threads import in_thread

_COUNTERS = (
    "bytes_sent",
    "bytes_received",
    "bytes_saved",
    "repairs",
    "frames_dropped",
    "frames_late",
    "files_damaged",
    "blocks_damaged",
    "blocks_evicted_in_read",
)


@dataclass(frozen=True, kw_only=True)
class Parts:
    """Those parts of an open engine that its caller's calls reach."""

    options: Options
    kernels: str
    device: Device
    node: Node
    sockets: ControlSockets[Message]
    connections: Connections
    copies: CopyQueue
    inbound: list[InboundStaging]
    faults: FaultyEvents | None
    transfers: Transfers
    recorder: Recorder

    def stats(self) -> dict[str, Any]:
        """Safe from any thread: whatever the loop may change is copied in one step before it is walked."""
        senders, connections = self.node.senders.by_link.copy(), self.connections.by_link.copy()
        arenas = *self.node.server.chunks.staging.values(), *(each.arena for each in self.inbound)
        counters = dict.fromkeys(_COUNTERS, 0) | dict(self.node.context.counters)
        counters["frames_dropped"] += self.sockets.frames_dropped
        return counters | {
            "transport": "+".join(sorted(self.connections.planes_in_use())) or self.options.transport,
            "peers": {senders[link][0].address: each.plane for link, each in connections.items() if link in senders},
            "kernels": self.kernels,
            "pending": len(self.transfers.pending),
            "faults_injected": 0 if self.faults is None else self.faults.count,
            "connections_refused": self.connections.refused(),
            "wrong_secrets": self.sockets.wrong_secrets,
            "staging_bytes": sum(arena.size_bytes for arena in arenas),
            "staging_used_bytes": sum(arena.used_bytes for arena in arenas),
        }


async def build(
    pool: KVPool, options: Options, reporter: Reporter, on_crash: Callable[[], None], stack: AsyncExitStack
) -> Parts:
    """Allocate, compile and listen. Closing the stack undoes it, in the opposite order."""
    host = HostBlocks(options.share) if isinstance(options.share, SharedBlocks) else None
    shared = index_of(options.share) if isinstance(options.share, PrefixCache) else None if host is None else host.index
    where = await in_thread(options.locate)
    listener = Listener(where.control)
    stack.callback(listener.close)
    config = _config(pool, options, where, listener)
    kernels = await in_thread(partial(select.load, options.kernels, pool.device))
    device = devices.open_device(pool.device, config.slot_bytes)
    stack.push_async_callback(in_thread, device.close)
    inline = kernels.name == "cpu" and device.is_host
    # Through staging, both sides' copies already run at once, and a second thread each measured 10% slower.
    direct = stack.enter_context(select.paired()) if inline else kernels
    copier = Copier(pool, kernels, direct, device, readback=options.readback)
    planes, outbound, regions = await in_thread(partial(_staging, pool, device, options, where, config))
    pattern_at = {area: pattern_offset(len(region.tensor)) for area, region in outbound.items()}
    sample = await in_thread(partial(_write_sample, copier, zip(outbound.values(), pattern_at.values(), strict=True)))

    device_chunk_bytes = config.device_chunk_bytes if CudaPlane in planes else 0
    node = Node(replace(config, staging_areas=frozenset(outbound), device_chunk_bytes=device_chunk_bytes), shared)
    inbox = Inbox(node)
    stack.callback(inbox.events.clear)
    faults = (
        None
        if options.faults is None
        else FaultyEvents(inbox, options.faults, partial(inbox.report, node.context.send))
    )
    inbound = {area: InboundStaging(region, options.timeout_s) for area, region in regions.items()}
    setup = PlaneSetup(
        pool=pool,
        device=device,
        outbound=outbound,
        inbound=inbound,
        control=listener.address,
        data=where.data,
        guarded=options.guarded,
        lost=partial(inbox.call, node.link_lost),
    )
    wrap = None if faults is None else partial(FaultyConnection, faults, copier)
    connections = Connections(options.transport, [plane(setup) for plane in planes], wrap)
    node.server.access = await connections.serve(sample, pattern_at, stack)
    keys = None if options.secret is None else await in_thread(partial(Keys, options.secret))
    sockets = ControlSockets(CODEC, faults or inbox, listener, keys)
    stack.push_async_callback(sockets.close)

    waiter = DeviceWaiter(threads=0 if device.is_host else 2)  # for the caller's stream, and for the copies'
    stack.callback(waiter.close)
    gate = StreamGate(device, waiter)
    copied = partial(inbox.call, node.copied)
    copies = CopyQueue(copier, gate, waiter, outbound, connections.read, copied, inline=inline)
    for each in inbound.values():
        stack.push_async_callback(each.close)
    stack.callback(connections.close)
    stack.push_async_callback(copies.close)
    stack.callback(gate.close)
    saved = partial(inbox.call, node.saved)
    stores = StoreServer(node, pool, device, copier, copies, connections, faults or inbox, saved)
    directories = Directories(pool, config.group_address, partial(inbox.call, node.located))
    stack.push_async_callback(directories.close)
    recorder = Recorder(node.context, pool, device, waiter, copier, copies, partial(inbox.call, node.recorded))
    stack.push_async_callback(recorder.close)
    if shared is not None:
        if shared.watcher is not None:
            raise ValueError("another open engine shares or scrubs this cache already")
        if options.directory is not None and config.rank == 0:
            directories.list_in(options.directory, shared)
            recorder.on_change = directories.changed
        recorder.watch(shared)
    transfers = Transfers(pool, node, inbox, gate, stores, directories, host, reporter)
    driver = Driver(node, inbox, sockets, connections, copies, stores, directories, recorder, transfers, on_crash)
    stack.push_async_callback(driver.stop)
    stack.push_async_callback(stores.close)
    driver.start()
    return Parts(
        options=options,
        kernels=kernels.name,
        device=device,
        node=node,
        sockets=sockets,
        connections=connections,
        copies=copies,
        inbound=list(inbound.values()),
        faults=faults,
        transfers=transfers,
        recorder=recorder,
    )


def _config(pool: KVPool, options: Options, where: Locations, listener: Listener) -> Config:
    public, group = where.public, options.group
    if isinstance(public, Tcp) and isinstance(listener.address, Tcp):
        public = Tcp(public.host, public.port or listener.address.port)
    return Config(
        spec=pool.spec,
        shard=pool.shard,
        block_rows=pool.block_rows,
        address=str(public),
        incarnation=1 + secrets.randbits(62),
        rank=group.rank if group else 0,
        size=group.size if group else 1,
        leader=group.leader if group else "",
        single_use=isinstance(where.control, Tcp) and not where.control.port,
        timeout_s=options.timeout_s,
        lease_s=options.offer_lease_s,
        max_repairs=options.max_repairs,
        source_timeout_s=options.source_wait_s,
        chunk_bytes=options.chunk_bytes or limits.CHUNK_BYTES,
        direct_chunk_bytes=options.chunk_bytes or limits.DIRECT_CHUNK_BYTES,
        device_chunk_bytes=options.chunk_bytes
        or min(limits.DEVICE_CHUNK_BYTES, pool.nbytes // limits.DEVICE_STAGING_CHUNKS),
    )


def _staging(pool: KVPool, device: Device, options: Options, where: Locations, config: Config) -> staging.Staging:
    open_to_all = options.secret is None and where.on_every_address
    planes = choice.choose(options.transport, device, guarded=options.guarded, open_to_all=open_to_all)
    return staging.allocate(planes, options.transport, pool, device, config)


def _write_sample(copier: Copier, outbound: Iterable[tuple[Region, int]]) -> Digests:
    sample, pattern = secrets.token_bytes(SAMPLE_BYTES), make_pattern()
    digests, *_ = [copier.write_sample(sample, region, pattern, at).result() for region, at in outbound]
    return digests
