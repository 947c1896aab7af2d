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


def choose(transport: str, device: Device, *, has_secret: bool, insecure: bool) -> list[type[Plane]]:
    """It blocks. Raises ValueError for a transport that the pool can't use."""
    if transport == CudaPlane.name and device.is_host:
        raise ValueError("transport='cuda' needs a pool on a GPU, and this one is in host memory")
    if transport in _BY_NAME:
        return [_BY_NAME[transport]]
    # Between host pools, shm copies once where NIXL copies three times. A GPU's bytes take shm through the host.
    planes = [ShmPlane, NixlPlane, TcpPlane] if device.is_host else [CudaPlane, NixlPlane, ShmPlane, TcpPlane]
    if transport == "auto" and not _takes_nixl(has_secret=has_secret, insecure=insecure):
        planes.remove(NixlPlane)
    return planes


def is_optional(plane: type[Plane], transport: str) -> bool:
    """Whether an engine goes on without this plane if it can't start."""
    return transport != plane.name and (plane is CudaPlane or (plane is NixlPlane and transport == "auto"))


def _takes_nixl(*, has_secret: bool, insecure: bool) -> bool:
    """UCX's ports accept any caller, so `auto` opens them only for a user who has asked for no guard at all."""
    if not (has_secret or insecure) or (fabric := nixl.fabric()) is None or not nixl.installed():
        return False
    if has_secret:
        log.warning(
            "NIXL could move KV between machines over RDMA (%s), which is faster than TCP, but the secret does not "
            "guard its ports. If a firewall does, turn it on with transport='auto+nixl' on both sides",
            fabric,
        )
    return not has_secret
