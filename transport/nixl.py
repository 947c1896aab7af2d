"""The NIXL plane: RDMA, NVLink or whatever else UCX finds. A receiver reads a sender's staging into its own.

NIXL can't call back, time out or abort: a read that is released in flight still lands. So one thread makes every
call, polls only while a read is in flight, and ends a read's future only when NIXL says that it is over.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import secrets
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from queue import Empty, SimpleQueue
from types import ModuleType
from typing import Any, NamedTuple

import torch

from kvferry.transport import codec

_PACKAGES = "nixl", "nixl_cu13", "nixl_cu12"  # the first picks among the others, by torch's CUDA version
_LEAST_RELEASE = 1, 4  # before it, the progress thread can crash
_RDMA_DEVICES, _RDMA_FILES = Path("/sys/class/infiniband"), Path("/dev/infiniband")
_PROGRESS_SLEEP_US = 20_000
"""Traffic wakes NIXL's progress thread, but it can miss that, and a read then waits this long. 0 spins a core."""

_POLL_S = 50e-6, 0.05  # the pause is a share of the time since anything last happened, within these bounds
_POLL_SHARE = 1 / 8


class RemoteStaging(codec.Record, frozen=True):
    """A sender's staging, as a receiver needs to know it."""

    agent: codec.Text
    metadata: bytes
    address: codec.Count
    size_bytes: codec.Count
    gpu: codec.Count | None


class _Flight(NamedTuple):
    request: int
    peer: str
    future: Future[None]
    spare: int | None  # the address of memory that was registered for this read alone


def installed() -> bool:
    return any(map(importlib.util.find_spec, _PACKAGES))


def fabric() -> str | None:
    """The name of an RDMA device with a port that is up. A container can list devices that it may not open."""
    if any(os.access(path, os.R_OK | os.W_OK) for path in _RDMA_FILES.glob("uverbs*")):
        for state in sorted(_RDMA_DEVICES.glob("*/ports/*/state")):
            with suppress(OSError):
                if "ACTIVE" in state.read_text():
                    return state.parents[2].name
    return None


def load() -> ModuleType:
    """NIXL's bindings. Its Python wrapper has no way to let the progress thread sleep."""
    if not Path("/sys/module/efa").exists():
        # The EFA module in NIXL 1.5's wheel loads the system's libnl beside its own, and the process crashes at exit.
        os.environ.setdefault("UCX_MODULES", "^efa")
    for package in _PACKAGES:
        try:
            importlib.import_module(package)
        except ModuleNotFoundError as error:
            if error.name not in _PACKAGES:
                raise
        else:
            _require_sound_release(package)
            return importlib.import_module(f"{package}._bindings")
    raise ModuleNotFoundError("the nixl transport needs NIXL: pip install 'nixl>=1.5'", name="nixl")


def _require_sound_release(package: str) -> None:
    with suppress(metadata.PackageNotFoundError):  # built from source, with no record of its release
        release = metadata.version(package)
        if tuple(map(int, re.findall(r"\d+", release)[:2])) < _LEAST_RELEASE:
            raise ImportError(f"the progress thread of NIXL {release} can crash: pip install 'nixl>=1.5'", name="nixl")


def ucx_settings(*, loopback: bool, on_gpu: bool) -> dict[str, str]:
    """The user's own UCX_ variables take precedence.

    POSIX_ERROR_HANDLING would let UCX use shared memory, but a sender then crashes when another user's process calls.
    """
    settings = {"NET_DEVICES": "lo"} if loopback else {}
    if on_gpu:  # or a read between GPUs without NVLink can fall back to TCP
        settings["CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
    return settings


class NixlAgent:
    """One NIXL agent. `describe` and `close` block, and nothing else does."""

    def __init__(self, outbound: torch.Tensor, inbound: torch.Tensor, *, loopback: bool = True) -> None:
        """UCX listens on every network device, unguarded, unless `loopback` or UCX_NET_DEVICES says otherwise."""
        self._name = f"kvferry-{secrets.token_hex(12)}"  # so a restarted peer is a new one
        self._tensors = outbound, inbound
        self._gpu: int | None = inbound.device.index if inbound.is_cuda else None
        self._agent: Any = None
        self._registered: dict[int, tuple[Any, torch.Tensor]] = {}  # by address
        self._flights: list[_Flight] = []
        self._holds: Counter[str] = Counter()  # each peer's readers and flights
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        self._opened: Future[RemoteStaging] = Future()
        self._thread = threading.Thread(target=self._serve, name="kvferry-nixl", daemon=True)
        self._thread.start()
        self._queue(partial(self._start, loopback))

    def describe(self) -> bytes:
        """Waits until the agent is up, and raises ImportError or OSError if it can't be."""
        return codec.pack(self._opened.result())

    def reader(self, info: bytes) -> NixlReader:
        """For the agent that gave this description. Raises PeerError; if it can't be reached, its reads fail."""
        reader = NixlReader(self, codec.unpack(RemoteStaging, info))
        self._queue(partial(self._meet, reader))
        return reader

    def read(self, reader: NixlReader, offset: int, into: torch.Tensor) -> Future[None]:
        future: Future[None] = Future()
        if not self._queue(partial(self._begin, reader, offset, into, future)):
            future.set_exception(OSError("the NIXL plane is closed"))
        return future

    def release(self, reader: NixlReader) -> None:
        self._queue(partial(self._let_go, reader.staging.agent))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._calls.put(None)
        self._thread.join()

    def _queue(self, call: Callable[[], None]) -> bool:
        with self._lock:
            if not self._closed:
                self._calls.put(call)
            return not self._closed

    # The rest runs on the agent's thread.

    def _serve(self) -> None:
        quiet_s = 0.0
        while True:
            pause_s = min(max(_POLL_S[0], quiet_s * _POLL_SHARE), _POLL_S[1])
            try:
                call = self._calls.get(timeout=pause_s if self._flights else None)
            except Empty:
                quiet_s += pause_s
            else:
                if call is None:
                    return self._shut()
                call()
                del call  # it may refer to spare memory
                quiet_s = 0.0
            # One failure makes NIXL drop its peer. The peer's other reads must end before it can be met again.
            while self._sweep():
                quiet_s = 0.0

    def _start(self, loopback: bool) -> None:
        try:
            self._nixl = load()
            self._opened.set_result(self._open(loopback))
        except Exception as error:  # NIXL's exceptions share no base class
            self._opened.set_exception(error if isinstance(error, ImportError) else _failure(error))

    def _open(self, loopback: bool) -> RemoteStaging:
        nixl, outbound = self._nixl, self._tensors[0]
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _PROGRESS_SLEEP_US  # without RDMA, it serves peers' reads
        self._agent = nixl.nixlAgent(self._name, config)
        settings = ucx_settings(loopback=loopback, on_gpu=self._gpu is not None)
        pairs = ",".join(f"{name}={value}" for name, value in settings.items())
        self._backend = self._agent.createBackend("UCX", {"engine_config": pairs} if pairs else {})
        for tensor in self._tensors:
            self._register(tensor)
        return RemoteStaging(self._name, self._agent.getLocalMD(), outbound.data_ptr(), len(outbound), self._gpu)

    def _register(self, tensor: torch.Tensor) -> int:
        gpu = self._gpu if tensor.is_cuda else None
        region = self._nixl.nixlRegDList(self._kind(gpu), [(tensor.data_ptr(), len(tensor), gpu or 0, "")])
        self._agent.registerMem(region, [self._backend])
        self._registered[tensor.data_ptr()] = region, tensor
        return tensor.data_ptr()

    def _deregister(self, address: int | None) -> None:
        if address is not None:
            with suppress(Exception):
                self._agent.deregisterMem(self._registered[address][0])
            del self._registered[address]

    def _kind(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

    def _meet(self, reader: NixlReader) -> None:
        self._holds[reader.staging.agent] += 1
        try:
            if reader.staging.agent != self._name:
                self._agent.loadRemoteMD(reader.staging.metadata)
        except Exception as error:
            reader.refusal = f"UCX has no way to the sender ({error}); without a `secret` it stays on loopback"

    def _let_go(self, peer: str) -> None:
        self._holds[peer] -= 1
        if not self._holds[peer]:
            del self._holds[peer]
            if peer != self._name:
                with suppress(Exception):  # NIXL drops a failed peer by itself
                    self._agent.invalidateRemoteMD(peer)

    def _begin(self, reader: NixlReader, offset: int, into: torch.Tensor, future: Future[None]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        nixl, source, size_bytes, spare = self._nixl, reader.staging, len(into), None
        try:
            if reader.closed or reader.refusal:
                raise ConnectionError(reader.refusal or "the link is closed")
            if offset + size_bytes > source.size_bytes:
                raise ConnectionError("the chunk lies outside the sender's staging")
            gpu, inbound = self._gpu if into.is_cuda else None, self._tensors[1]
            if not 0 <= into.data_ptr() - inbound.data_ptr() < len(inbound):
                spare = self._register(into)
            near = nixl.nixlXferDList(self._kind(gpu), [(into.data_ptr(), size_bytes, gpu or 0)])
            far = nixl.nixlXferDList(self._kind(source.gpu), [(source.address + offset, size_bytes, source.gpu or 0)])
            request = self._agent.createXferReq(nixl.NIXL_READ, near, far, source.agent)
        except Exception as error:
            self._deregister(spare)
            future.set_exception(_failure(error))
            return
        flight = _Flight(request, source.agent, future, spare)
        self._flights.append(flight)
        self._holds[flight.peer] += 1
        self._step(flight, self._agent.postXferReq)

    def _sweep(self) -> bool:
        """Whether any read has ended."""
        return sum(self._step(flight, self._agent.getXferStatus) for flight in list(self._flights)) > 0

    def _step(self, flight: _Flight, call: Callable[[int], Any]) -> bool:
        failure = None
        try:
            if call(flight.request) == self._nixl.NIXL_IN_PROG:
                return False
        except Exception as error:
            failure = _failure(error)
        self._flights.remove(flight)
        with suppress(Exception):
            self._agent.releaseXferReq(flight.request)
        self._deregister(flight.spare)
        self._let_go(flight.peer)
        if failure is None:
            flight.future.set_result(None)
        else:
            flight.future.set_exception(failure)
        return True

    def _shut(self) -> None:
        """Staging outlives the agent, since a stalled read can land until its connection is gone."""
        steps = [partial(self._agent.releaseXferReq, flight.request) for flight in self._flights]
        steps += [partial(self._agent.invalidateRemoteMD, peer) for peer in self._holds if peer != self._name]
        steps += [partial(self._agent.deregisterMem, region) for region, _ in self._registered.values()]
        while steps:
            with suppress(Exception):
                steps.pop(0)()
        self._agent = self._backend = None
        for flight in self._flights:
            flight.future.set_exception(OSError("the NIXL plane is closed"))
        del self._tensors, self._registered


class NixlReader:
    """A `StagingReader`. A read from a frozen peer stays pending, and keeps its slot, until it answers or dies."""

    def __init__(self, agent: NixlAgent, staging: RemoteStaging) -> None:
        self._agent = agent
        self.staging = staging
        self.closed = False
        self.refusal: str | None = None

    def read(self, offset: int, into: torch.Tensor) -> Future[None]:
        return self._agent.read(self, offset, into)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._agent.release(self)


def _failure(error: Exception) -> OSError:
    return OSError(f"NIXL failed: {error}")
