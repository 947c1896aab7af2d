"""A stand-in for `torch.cuda`, beneath the product's own CudaDevice. It does its work as late as CUDA may.

Nothing queued on a stream runs until somebody synchronizes with it. Its "device memory" is host memory, and its
kernels are the CPU's.
"""

import contextlib
import threading
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import seam.devices
import torch

from kvferry.kernels.cpu import CpuKernels

_PATIENCE_S = 30
_thread = threading.local()


class Stream:
    def __init__(self, _device=None):
        self.queued = self.completed = self.launches = self.polls = self.torn = 0
        self.free = threading.Event()
        """Clear it, and the stream is busy with a long kernel."""
        self.free.set()
        self._queue = deque()
        self._writes = 0
        self._running = threading.RLock()

    def launch(self, work, source=bytes):
        """`torn` counts the launches whose `source()` was changed by the host while they were in the queue."""
        seen = None if self._writes else source()  # else the stream itself may be about to write it

        def run():
            self.torn += seen is not None and seen != source()
            work()
            self._writes -= 1

        self._writes += 1
        self._append(run)
        self.launches += 1

    @property
    def pending(self):
        return self._writes > 0

    def wait_event(self, event):
        self._append(event.synchronize)

    def record_event(self, event=None):
        event = event or Event()
        event.stream, event.position = self, self.queued
        return event

    def synchronize(self):
        self.record_event().synchronize()

    def run_to(self, position):
        with self._running:
            while self.completed < position:
                assert self.free.wait(_PATIENCE_S)
                self._queue.popleft()()
                self.completed += 1

    def _append(self, step):
        self._queue.append(step)
        self.queued += 1


class Event:
    def __init__(self, blocking=False):
        self.stream, self.position = None, 0

    def query(self):
        self.stream.polls += 1
        return self.stream.completed >= self.position

    def synchronize(self):
        if self.stream.completed < self.position:
            self.stream.run_to(self.position)


@contextlib.contextmanager
def on_stream(stream):
    before, _thread.stream = getattr(_thread, "stream", None), stream
    try:
        yield
    finally:
        _thread.stream = before


class Gpu:
    """`sides` holds the stream of each engine that was opened on it. `copies` holds (host address, bytes)."""

    def __init__(self, monkeypatch):
        self.default = Stream()
        self.sides, self.copies, self.allocations, self.pinned = [], [], [], {}
        self._monkeypatch = monkeypatch
        runtime = SimpleNamespace(
            cudaHostRegister=lambda address, size, flags: self.pinned.update({address: size}),
            cudaHostUnregister=self.pinned.pop,
        )
        cuda = SimpleNamespace(
            Stream=lambda _: self.sides.append(Stream()) or self.sides[-1],
            Event=Event,
            current_stream=self.current,
            stream=on_stream,
            device=contextlib.nullcontext,
            cudart=lambda: runtime,
            check_error=lambda _: None,
        )
        seam.devices.replace_cuda(monkeypatch, cuda, self._empty)

    def current(self, _device=None):
        return getattr(_thread, "stream", None) or self.default

    @contextlib.contextmanager
    def hosting(self):
        """Engines that start within this block take their pools to be on this GPU."""
        with self._monkeypatch.context() as patch:
            seam.devices.take_pools_to_be_on_a_gpu(patch, partial(Kernels, self))
            yield

    def is_pinned(self, address, size_bytes):
        return any(start <= address and address + size_bytes <= start + size for start, size in self.pinned.items())

    def _empty(self, size_bytes, dtype, device):
        memory = torch.randint(256, (size_bytes,), dtype=dtype)
        self.allocations.append(size_bytes)
        return memory.as_subclass(type("Memory", (DeviceTensor,), {"gpu": self}))


class DeviceTensor(torch.Tensor):
    is_cuda = True

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        if function is not torch.Tensor.copy_:
            return super().__torch_function__(function, types, arguments, options)
        [host] = [tensor for tensor in arguments if not tensor.is_cuda]
        cls.gpu.copies.append((host.data_ptr(), len(host)))
        target, source = (tensor.numpy() for tensor in arguments)
        cls.gpu.current().launch(partial(np.copyto, target, source), source.tobytes)
        if not (options or {}).get("non_blocking"):
            cls.gpu.current().synchronize()
        return arguments[0]


class Kernels:
    """As on a device, a call only queues its work, and its digests are valid once that has run."""

    name = "triton"

    def __init__(self, gpu):
        self._gpu, self._cpu = gpu, CpuKernels()

    def digest(self, source, rows):
        return self._queue(self._cpu.digest, source, rows)

    def gather(self, source, target, rows):
        return self._queue(self._cpu.gather, source, target, rows)

    def scatter(self, source, target, rows, *, readback):
        return self._queue(partial(self._cpu.scatter, readback=readback), source, target, rows)

    def _queue(self, call, *arguments):
        *sides, rows = arguments
        for pages in sides:
            if (staging := seam.devices.staging_behind(pages)) is not None:
                assert staging.is_cuda, "a kernel was given host memory"
        digests = np.zeros((rows.cells, len(sides[0].table.lanes)), np.uint64)
        self._gpu.current().launch(
            lambda: np.copyto(digests, call(*arguments)), lambda: self._cpu.digest(sides[0], rows).tobytes()
        )
        return digests
