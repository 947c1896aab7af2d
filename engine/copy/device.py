"""All that differs between a pool in host memory and one on a GPU: streams, events and pinning."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from kvferry.engine.copy.memory import PeerRegion, Region
from kvferry.engine.copy.releases import Releases
from kvferry.transport.cuda import CudaDriver, DeviceMemory

log = logging.getLogger("kvferry")

_HIGHEST_PRIORITY = -100  # torch takes the nearest that the device has
_REGISTER_READ_ONLY = 0x08  # cudaHostRegisterReadOnly
_STILL_PINNED: dict[int, object] = {}
"""Memory that CUDA refused to unpin stays mapped, or the GPU would read its pages for whatever took its address."""


@dataclass(eq=False, slots=True)
class Mark:
    """A device event that follows a caller's work. Marks of one `stream` are reached in order."""

    event: Any
    stream: Hashable
    reached: bool = False


class Device:
    """Host memory, where work is complete when its call returns.

    `bounce` is set where the kernels can't address host staging: chunks then pass through it.
    """

    is_host = True
    bounce: Region | None = None

    def caller_stream(self) -> AbstractContextManager[None]:
        """A context in which another thread queues its work where the calling thread would."""
        return nullcontext()

    def check_event(self, event: Any) -> None:
        """Raises unless a caller's own event can be made a mark."""
        raise ValueError("`after` is for a pool on a GPU, and this one is in host memory")

    def mark(self, event: Any = None) -> Mark | None:
        """Of the caller's event, or else of what the calling thread has queued so far. None if nothing is pending."""
        return None

    def submit(self, after: Sequence[Mark], work: Callable[[], None]) -> Any:
        """Queue work behind these marks, and return its completion event. None if it has completed."""
        work()

    def wait(self, event: Any) -> None:
        """Block until the work behind this event has completed."""

    def pin(self, region: Region, *, writable: bool = True) -> None:
        """Let the device copy this host memory directly, for as long as the region lasts. It blocks.

        A refusal is logged, and only costs speed. Call it on a thread of its own: CUDA keeps a thread's last error,
        which torch would raise at that thread's next kernel.
        """

    def close(self) -> None:
        """Unpin and free everything. No work may be pending. It blocks."""


class CudaDevice(Device):
    """Copies run on a side stream. The device starts their blocks before those of the model's waiting kernels."""

    is_host = False

    def __init__(self, device: torch.device, slot_bytes: int) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=_HIGHEST_PRIORITY)  # type: ignore[no-untyped-call]
        self.bounce = self._from_torch(slot_bytes)
        self._releases = Releases()

    def allocate(self, size_bytes: int) -> Region:
        """Device memory that NIXL can serve."""
        try:
            driver = self._driver
        except (ImportError, OSError) as error:  # as with ROCm
            log.warning("NIXL's staging comes from torch, whose expandable segments lose CUDA IPC: %s", error)
            return self._from_torch(size_bytes)
        return self._own(driver.allocate(size_bytes))

    def allocate_shared(self, size_bytes: int) -> Region:
        """Device memory that another process can map. Raises ImportError or OSError."""
        return self._own(self._driver.create_shared(size_bytes))

    def map_peer(self, fd: int, size_bytes: int) -> PeerRegion:
        """Another engine's `allocate_shared`, for as long as the region lasts. Raises OSError."""
        memory = self._driver.map_shared(fd, size_bytes)
        self._releases.add(region := PeerRegion(memory), memory.free)
        return region

    @cached_property
    def _driver(self) -> CudaDriver:
        return CudaDriver(self._device.index or 0)

    def _own(self, memory: DeviceMemory) -> Region:
        self._releases.add(self, memory.free)
        with torch.cuda.device(self._device), torch.inference_mode(False):
            return Region(torch.as_tensor(memory, device=self._device), memory)

    def _from_torch(self, size_bytes: int) -> Region:
        with torch.inference_mode(False):
            tensor = torch.empty(size_bytes, dtype=torch.uint8, device=self._device)
        # torch may hand out memory that work queued on this stream still uses, and this is for another stream.
        torch.cuda.current_stream(self._device).synchronize()
        return Region(tensor)

    def caller_stream(self) -> AbstractContextManager[None]:
        return self._on(torch.cuda.current_stream(self._device))

    @contextmanager
    def _on(self, stream: torch.cuda.Stream) -> Iterator[None]:
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            yield

    def check_event(self, event: Any) -> None:
        if not isinstance(event, torch.cuda.Event):
            raise TypeError(f"`after` takes a torch.cuda.Event, not {type(event).__name__}")
        if event.device is None:  # CUDA takes such an event to be complete
            raise ValueError("`after` has not been recorded")
        if event.device != self._device:
            raise ValueError(f"`after` was recorded on {event.device}, and the pool is on {self._device}")

    def mark(self, event: Any = None) -> Mark | None:
        with torch.cuda.device(self._device):  # a thread starts on device 0, where a call could make a second context
            if event is not None:
                return None if event.query() else Mark(event, event)  # its stream is not known
            stream = torch.cuda.current_stream(self._device)
            return None if stream.query() else Mark(_record(stream), stream.cuda_stream)

    def submit(self, after: Sequence[Mark], work: Callable[[], None]) -> Any:
        with self._on(self._stream):
            for mark in after:
                self._stream.wait_event(mark.event)
            try:
                work()
            except BaseException:
                self._stream.synchronize()  # part of it may be queued, and the caller is about to free the pages
                raise
            return _record(self._stream)

    def wait(self, event: Any) -> None:
        with torch.cuda.device(self._device):
            event.synchronize()

    def pin(self, region: Region, *, writable: bool = True) -> None:
        tensor, runtime = region.tensor, torch.cuda.cudart()  # type: ignore[no-untyped-call]
        try:
            with torch.cuda.device(self._device):
                flags = 0 if writable else _REGISTER_READ_ONLY
                torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), len(tensor), flags))
        except RuntimeError as error:
            log.warning("can't pin %d bytes of staging, so the GPU copies them more slowly: %s", len(tensor), error)
        else:
            self._releases.add(region, partial(self._unpin, tensor, region.memory))

    def _unpin(self, tensor: torch.Tensor, memory: object) -> None:
        _STILL_PINNED[tensor.data_ptr()] = tensor, memory
        with torch.cuda.device(self._device):
            runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
            torch.cuda.check_error(runtime.cudaHostUnregister(tensor.data_ptr()))
        del _STILL_PINNED[tensor.data_ptr()]

    def close(self) -> None:
        self.bounce = None
        self._releases.close()


def _record(stream: torch.cuda.Stream) -> Any:
    """An event on which a thread sleeps. On a plain one it would spin."""
    return stream.record_event(torch.cuda.Event(blocking=True))  # type: ignore[no-untyped-call]


def open_device(device: torch.device, slot_bytes: int) -> Device:
    return CudaDevice(device, slot_bytes) if device.type == "cuda" else Device()
