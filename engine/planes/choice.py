"""Which planes an engine has for its `transport` option, in the order that a receiver tries them."""

from __future__ import annotations

import logging

from kvferry.engine.copy.device import Device
from kvferry.engine.planes.cuda import CudaPlane
from kvferry.engine.planes.nixl import NixlPlane
from kvferry.engine.planes.plane import Plane
from kvferry.engine.planes.shm import ShmPlane
from kvferry.engine.planes.tcp import TcpPlane
from kvferry.transport import nixl

log = logging.getLogger("kvferry")

_BY_NAME = {plane.name: plane for plane in (CudaPlane, NixlPlane, ShmPlane, TcpPlane)}


def choose(transport: str, device: Device, *, guarded: bool, open_to_all: bool) -> list[type[Plane]]:
    """It blocks. Raises ValueError for a transport that the pool can't use.

    `guarded` says that the engine is set up for a network, and `open_to_all` that it has no secret and listens on
    every address. UCX listens on every address too, and accepts any caller, so only then does it expose nothing new.
    """
    if transport == CudaPlane.name and device.is_host:
        raise ValueError("transport='cuda' needs a pool on a GPU, and this one is in host memory")
    if transport in _BY_NAME:
        return [_BY_NAME[transport]]
    planes: list[type[Plane]] = [ShmPlane, TcpPlane] if device.is_host else [CudaPlane, ShmPlane, TcpPlane]
    fabric = nixl.fabric() if nixl.installed() else None
    if transport == "auto+nixl" or (fabric and open_to_all):
        # Within a machine shm takes fewer copies, unless a network card can reach both GPUs' memory.
        planes.insert(planes.index(ShmPlane if fabric and not device.is_host else TcpPlane), NixlPlane)
    elif fabric and guarded:
        log.warning(
            "NIXL could move KV between machines over RDMA (%s), which is faster than TCP, but it opens ports on every "
            "address that no secret guards. If a firewall does, turn it on with transport='auto+nixl' on both sides",
            fabric,
        )
    return planes


def is_optional(plane: type[Plane], transport: str) -> bool:
    """Whether an engine goes on without this plane if it can't start."""
    return transport != plane.name and (plane is CudaPlane or (plane is NixlPlane and transport == "auto"))
