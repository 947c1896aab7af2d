"""All that differs between a pool in host memory and one on a GPU: streams, events and pinning."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from kvferry.engine.copy.memory import Region
from kvferry.transport.memory import SharedMemory


class Device:
    """Host memory, where work is complete when its call returns.

    `bounce` is set where the kernels can't address host staging: chunks then pass through it.
    """

    is_host = True
    bounce: Region | None = None

    def allocate(self, size_bytes: int) -> Region:
        """Memory that the kernels can address."""
        return Region.private(size_bytes)

    def caller_stream(self) -> AbstractContextManager[None]:
        """A context in which another thread queues its work where the calling thread would."""
        return nullcontext()

    def mark(self) -> Any:
        """An event that follows what the calling thread has queued so far. None if nothing can be pending."""
        return None

    def reached(self, mark: Any) -> bool:
        """Whether the work before a mark has completed. Does not block."""
        return True

    def submit(self, after: Sequence[Any], work: Callable[[], None]) -> Any:
        """Queue work behind these marks, and return its completion event."""
        work()

    def wait(self, event: Any) -> None:
        """Block until the work behind this event has completed."""

    def pin(self, memory: SharedMemory) -> None:
        """Let the device copy to and from this memory directly, until `close`."""

    def close(self) -> None:
        """Undo `pin`, and free `bounce`. No work may be pending."""


class CudaDevice(Device):
    """Copies run on a side stream, so the model's kernels never wait behind them."""

    is_host = False

    def __init__(self, device: torch.device, slot_bytes: int) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pinned: list[SharedMemory] = []
        self.bounce = self.allocate(slot_bytes)

    def allocate(self, size_bytes: int) -> Region:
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

    def mark(self) -> Any:
        return torch.cuda.current_stream(self._device).record_event()

    def reached(self, mark: Any) -> bool:
        with torch.cuda.device(self._device):  # a thread starts on device 0, where a call could make a second context
            return bool(mark.query())

    def submit(self, after: Sequence[Any], work: Callable[[], None]) -> Any:
        with self._on(self._stream):
            for mark in after:
                self._stream.wait_event(mark)
            try:
                work()
            except BaseException:
                self._stream.synchronize()  # part of it may be queued, and the caller is about to free the pages
                raise
            return self._stream.record_event(torch.cuda.Event(blocking=True))  # type: ignore[no-untyped-call]

    def wait(self, event: Any) -> None:
        with torch.cuda.device(self._device):
            event.synchronize()

    def pin(self, memory: SharedMemory) -> None:
        with torch.cuda.device(self._device):
            runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
            torch.cuda.check_error(runtime.cudaHostRegister(memory.address, memory.size_bytes, 0))
        self._pinned.append(memory)

    def close(self) -> None:
        self.bounce = None
        with torch.cuda.device(self._device):
            while self._pinned:
                torch.cuda.cudart().cudaHostUnregister(self._pinned.pop().address)  # type: ignore[no-untyped-call]


def open_device(device: torch.device, slot_bytes: int) -> Device:
    return CudaDevice(device, slot_bytes) if device.type == "cuda" else Device()
