"""What the transfers are set beside: the kernels alone, a plain copy, and NIXL by itself."""

from __future__ import annotations

import importlib
import os
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from benchmarks.contenders.one_sided import nixl_module
from benchmarks.gpu.machine import Mode, synchronize
from benchmarks.gpu.pages import BLOCK_BYTES, PAGE_BYTES, HostPages
from benchmarks.gpu.transfers import speeds
from benchmarks.kernels import KernelCase, KernelWork, allocate
from benchmarks.work import IDLE_S, TIMEOUT_S
from kvferry.engine.cli.processes import MessagePipe
from kvferry.kernels.select import load


def _seconds(device: torch.device, work: Callable[[], Iterable[object]], runs: int = 7) -> list[float]:
    seconds = []
    for _ in range(1 + runs):
        synchronize(device)
        start_s = time.perf_counter()
        list(work())
        synchronize(device)
        seconds.append(time.perf_counter() - start_s)
    return seconds[1:]


def time_kernels(parent: MessagePipe, mode: Mode, size_bytes: int) -> None:
    """In four calls, over shuffled blocks. Without a GPU these are the CPU's kernels."""
    device = torch.device("cuda", 0) if mode == "gpu" else torch.device("cpu")
    kernels, case = load("auto", device), KernelCase("", call_blocks=size_bytes // 4 // BLOCK_BYTES)
    work = KernelWork(case, [allocate(2 * size_bytes, device) for _ in range(2)], size_bytes)
    work.check(kernels, lambda: synchronize(device))
    contenders = {
        "copy": work.memcpy,
        "digest": lambda: work.digest(kernels),
        "gather": lambda: work.gather(kernels),
        "scatter": lambda: work.scatter(kernels, False),
        "scatter_and_readback": lambda: work.scatter(kernels, True),
    }
    rates = {name: speeds(size_bytes, _seconds(device, run))["gb_s"] for name, run in contenders.items()}
    ratios = {f"{name}_over_copy": rates[name] / rates["copy"] for name in ("gather", "scatter")}
    parent.send({f"{name}_gb_s": rate for name, rate in rates.items()} | ratios)


def time_plain_copy(parent: MessagePipe, mode: Mode, size_bytes: int) -> None:
    """One contiguous copy in one process: to the second GPU if there is one."""
    target = torch.device("cuda", 0) if mode == "gpu" else torch.device("cpu")
    origin = torch.device("cuda", 1 % torch.cuda.device_count()) if mode == "gpu" else target
    source, into = (torch.ones(size_bytes, dtype=torch.uint8, device=device) for device in (origin, target))
    synchronize(origin)
    parent.send(speeds(size_bytes, _seconds(target, lambda: [into.copy_(source)])))


def run_nixl(parent: MessagePipe, peer: MessagePipe, mode: Mode, size_bytes: int, sending: bool) -> None:
    """It reads the same shuffled pages, and verifies nothing. Its processes see every GPU, as UCX needs."""
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    device = torch.device("cuda", sending % torch.cuda.device_count()) if mode == "gpu" else torch.device("cpu")
    if mode == "gpu":
        os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        torch.cuda.set_device(device)
    (pages := HostPages(size_bytes, device)).fill(sending=sending)
    nixl = importlib.import_module(nixl_module() or "nixl")
    agent = nixl.nixl_agent(f"sending-{sending}", nixl.nixl_agent_config(enable_listen_thread=False))
    agent.register_memory([pages.words])
    own = [pages.words.data_ptr(), PAGE_BYTES, device.index or 0, PAGE_BYTES, size_bytes // PAGE_BYTES]
    metadata, theirs = peer.exchange([agent.get_agent_metadata().hex(), own])
    if sending:
        peer.receive()  # until the receiver has gone
    kind = "VRAM" if mode == "gpu" else "DRAM"
    sides = ("NIXL_INIT_AGENT", own), (agent.add_remote_agent(bytes.fromhex(metadata)), theirs)
    lists = [agent.prep_xfer_dlist(name, np.array([run], dtype=np.uint64), kind) for name, run in sides]
    large = [_read(agent, lists, pages, size_bytes, run) for run in range(4)][1:]
    small = [_read(agent, lists, pages, BLOCK_BYTES, run) for run in range(4, 44)]
    parent.send(speeds(size_bytes, large) | {"one_block_ms": 1e3 * statistics.median(small)})


def _read(agent: Any, lists: list[Any], pages: HostPages, size_bytes: int, run: int) -> float:
    buffers, count, _ = pages.words.shape
    near, far = (
        np.add.outer(np.arange(buffers) * count, pages.blocks(size_bytes, run, sending=sending))
        .ravel()
        .astype(np.int32)
        for sending in (False, True)
    )
    time.sleep(IDLE_S)
    start_s = time.perf_counter()
    handle = agent.make_prepped_xfer("READ", lists[0], near, lists[1], far, b"")
    state = agent.transfer(handle)
    while state == "PROC" and time.perf_counter() - start_s < TIMEOUT_S:
        state = agent.check_xfer_state(handle)
    took_s = time.perf_counter() - start_s
    if state != "DONE":
        raise RuntimeError(f"NIXL's transfer ended as {state}")
    handle.release()
    pages.check_run(size_bytes, run)
    return took_s
