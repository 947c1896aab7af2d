"""A stand-in for `torch.cuda`, beneath the product's own CudaDevice. It does its work as late as CUDA may.

Nothing queued on a stream runs until somebody synchronizes with it. Its "device memory" is host memory, and its
kernels are the CPU's.
"""

import contextlib
import ctypes
import threading
from collections import deque
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import seam.devices
import torch
from fake_driver import Bindings

from kvferry.kernels.cpu import CpuKernels
from kvferry.kernels.table import CALLS_IN_FLIGHT, MAX_DIGESTS, check

_PATIENCE_S = 30
_REGISTER_READ_ONLY = 0x08
_MAPS = Path("/proc/self/maps")
_thread = threading.local()


class Stream:
    def __init__(self, _device=None, priority=0):
        self.cuda_stream, self.priority = id(self), priority
        self.queued = self.completed = self.launches = self.torn = 0
        self.polls = self.waits = self.spins = 0
        """How often the host has asked about it, and waited for an event: in all, and for one on which CUDA spins."""
        self.free = threading.Event()
        """Clear it, and the stream is busy with a long kernel."""
        self.free.set()
        self._queue = deque()
        self._writes = self._least = 0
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

    @property
    def depth(self):
        """The launches that have not completed."""
        return self._writes

    def query(self):
        self.polls += 1
        return self.completed >= self.queued

    def wait_event(self, event):
        self._append(event.synchronize)

    def record_event(self, event=None):
        event = event or Event()
        event.stream, event.position, event.device = self, self.queued, torch.device("cpu")
        return event

    def synchronize(self):
        self.run_to(self.queued)

    def finish_all_at_once(self):
        """As a device does that is quicker than its host: no wait returns before all that is queued has run."""
        self._least = self.queued
        self.free.set()

    def run_to(self, position):
        with self._running:
            while self.completed < max(position, self._least):
                assert self.free.wait(_PATIENCE_S)
                self._queue.popleft()()
                self.completed += 1

    def _append(self, step):
        self._queue.append(step)
        self.queued += 1


class Event:
    def __init__(self, blocking=False):
        self.stream, self.position, self.device, self._blocking = None, 0, None, blocking

    def query(self):
        self.stream.polls += 1
        return self.stream.completed >= self.position

    def synchronize(self):
        if self.stream.completed < self.position:
            self.stream.waits += 1
            self.stream.spins += not self._blocking
            self.stream.run_to(self.position)


@contextlib.contextmanager
def on_stream(stream):
    before, _thread.stream = getattr(_thread, "stream", None), stream
    try:
        yield
    finally:
        _thread.stream = before


class Gpu:
    """`sides` holds the stream of each engine that was opened on it. `copies` holds (bytes, whether pinned)."""

    def __init__(self, monkeypatch):
        self.default, self.bindings = Stream(), Bindings()
        self.sides, self.copies, self.allocations, self.pinned = [], [], [], {}
        self.pins_read_only = True
        self._monkeypatch = monkeypatch
        self._tensor_type = type("Memory", (DeviceTensor,), {"gpu": self})
        runtime = SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self._unregister)
        cuda = SimpleNamespace(
            Stream=lambda device, priority: self.sides.append(Stream(device, priority)) or self.sides[-1],
            Event=Event,
            current_stream=self.current,
            stream=on_stream,
            device=contextlib.nullcontext,
            cudart=lambda: runtime,
            check_error=_check_error,
        )
        seam.devices.replace_cuda(monkeypatch, self.bindings, cuda=cuda, empty=self._empty, as_tensor=self._as_tensor)

    def current(self, _device=None):
        return getattr(_thread, "stream", None) or self.default

    @contextlib.contextmanager
    def hosting(self, kernels=None):
        """Engines that start within this block take their pools to be on this GPU."""
        with self._monkeypatch.context() as patch:
            seam.devices.take_pools_to_be_on_a_gpu(patch, partial(kernels or Kernels, self))
            yield

    def is_pinned(self, address, size_bytes):
        return any(
            start <= address and address + size_bytes <= start + size for start, size in self.pinned.copy().items()
        )

    def _empty(self, size_bytes, dtype, device):
        memory = torch.randint(256, (size_bytes,), dtype=dtype)
        self.allocations.append(size_bytes)
        return memory.as_subclass(self._tensor_type)

    def _as_tensor(self, memory, device):
        described = memory.__cuda_array_interface__
        raw = (ctypes.c_uint8 * described["shape"][0]).from_address(described["data"][0])
        return torch.frombuffer(raw, dtype=torch.uint8).as_subclass(self._tensor_type)

    def _unregister(self, address):
        del self.pinned[address]

    def _register(self, address, size_bytes, flags):
        """CUDA pins a read-only mapping only if it is told that it is one."""
        [access] = [line.split()[1] for line in _MAPS.read_text().splitlines() if _within(address, line.split()[0])]
        if "w" not in access and not (flags & _REGISTER_READ_ONLY and self.pins_read_only):
            return "operation not supported"
        self.pinned[address] = size_bytes
        return None


def _within(address, span):
    start, stop = (int(edge, 16) for edge in span.split("-"))
    return start <= address < stop


def _check_error(error):
    if error is not None:
        raise RuntimeError(error)


class DeviceTensor(torch.Tensor):
    is_cuda = True

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        if function is not torch.Tensor.copy_:
            return super().__torch_function__(function, types, arguments, options)
        [host] = [tensor for tensor in arguments if not tensor.is_cuda]
        cls.gpu.copies.append((len(host), cls.gpu.is_pinned(host.data_ptr(), len(host))))
        target, source = (tensor.numpy() for tensor in arguments)
        cls.gpu.current().launch(partial(np.copyto, target, source), source.tobytes)
        if not (options or {}).get("non_blocking"):
            cls.gpu.current().synchronize()
        return arguments[0]


class Kernels:
    """As on a device, a call only queues its work, and its digests are valid from then until its buffer's next turn."""

    name = "triton"

    def __init__(self, gpu):
        self._gpu, self._cpu = gpu, CpuKernels()
        self._buffers = deque(np.zeros(MAX_DIGESTS, np.uint64) for _ in range(CALLS_IN_FLIGHT))

    def digest(self, source, rows, *, by_head=False):
        return self._queue(partial(self._cpu.digest, by_head=by_head), source, rows, by_head=by_head)

    def gather(self, source, target, rows):
        return self._queue(self._cpu.gather, source, target, rows)

    def scatter(self, source, target, rows, *, readback, by_head=False):
        scatter = partial(self._cpu.scatter, readback=readback, by_head=by_head)
        return self._queue(scatter, source, target, rows, by_head=by_head)

    def _queue(self, call, *arguments, by_head=False):
        *sides, rows = arguments
        for pages in sides:
            if (staging := seam.devices.staging_behind(pages)) is not None:
                assert staging.is_cuda, "a kernel was given host memory"
        check(rows, *sides, by_head=by_head)
        self._buffers.rotate()
        digests = self._buffers[0][: rows.cells * sides[0].table.columns(by_head=by_head)].reshape(rows.cells, -1)
        self._launch(lambda: np.copyto(digests, call(*arguments)), lambda: self._cpu.digest(sides[0], rows).tobytes())
        return digests

    def _launch(self, work, source):
        self._gpu.current().launch(work, source)


class QuickKernels(Kernels):
    """For timing: they do not look for bytes that change under a launch."""

    def _launch(self, work, source):
        self._gpu.current().launch(work)


class InstantKernels(Kernels):
    """Calls are checked and queued, but copy nothing and give zeros. What remains is the cost of control."""

    def _launch(self, work, source):
        self._gpu.current().launch(bytes)
