"""Allocates the staging that an engine's planes need. Planes that use one area share its staging."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import NamedTuple

from kvferry.engine.copy.device import CudaDevice, Device
from kvferry.engine.copy.memory import Region
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.planes.choice import is_optional
from kvferry.engine.planes.cuda import CudaPlane
from kvferry.engine.planes.pattern import PATTERN_ROOM_BYTES
from kvferry.engine.planes.plane import Plane
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.context import Config
from kvferry.engine.protocol.messages import Area
from kvferry.transport.memory import SharedMemory

log = logging.getLogger("kvferry")

_WARM_POOL_BYTES = 64 << 20  # a smaller pool's chunks are too few for page faults to matter


class Staging(NamedTuple):
    """`planes` are those that have got theirs."""

    planes: list[type[Plane]]
    outbound: dict[Area, Region]
    inbound: dict[Area, Region]


def allocate(planes: Sequence[type[Plane]], transport: str, pool: KVPool, device: Device, config: Config) -> Staging:
    """It blocks. One link's window of host staging is backed now, if the first plane will use it."""
    staging = Staging([], {}, {})
    warm_bytes = round(limits.WINDOW_CHUNKS + 0.5) * config.slot_bytes if pool.nbytes >= _WARM_POOL_BYTES else 0
    for plane in planes:
        area, cold = plane.area(device), planes[0].in_place
        try:
            if plane is CudaPlane:
                assert isinstance(device, CudaDevice)
                staging.outbound[area] = device.allocate_shared(config.outbound_bytes(area) + PATTERN_ROOM_BYTES)
            elif area not in staging.outbound:
                warm = 0 if cold and pool.memory else warm_bytes
                size_bytes = config.staging_bytes + config.reserve_bytes + PATTERN_ROOM_BYTES
                staging.outbound[area] = _region(device, area, size_bytes, "out", warm)
            if not plane.in_place and area not in staging.inbound:
                staging.inbound[area] = _region(device, area, config.staging_bytes, "in", 0 if cold else warm_bytes)
        except (ImportError, OSError) as error:
            if not is_optional(plane, transport):
                raise
            log.warning("this engine goes without the %s transport: %s", plane.name, error)
        else:
            staging.planes.append(plane)
    return staging


def _region(device: Device, area: Area, size_bytes: int, name: str, warm_bytes: int) -> Region:
    if area is Area.DEVICE_STAGING:
        assert isinstance(device, CudaDevice)
        return device.allocate(size_bytes)
    memory = SharedMemory.create(size_bytes, f"kvferry-staging-{name}")
    if warm_bytes:
        memory.commit(warm_bytes)
    device.pin(region := Region.shared(memory))
    return region
