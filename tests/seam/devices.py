"""Puts a fake GPU beneath the product, and takes away the guards that order work on it."""

from types import SimpleNamespace

import numpy as np
import torch

from kvferry.engine.copy import copier, device, gate
from kvferry.engine.hosts.vllm import passes
from kvferry.engine.planes import connections
from kvferry.kernels import select
from kvferry.transport import cuda, nixl
from kvferry.transport.memory import SharedMemory


def replace_cuda(monkeypatch, bindings, **parts_of_torch):
    """The product's devices get these for NVIDIA's bindings, and for `torch.cuda` and torch's other names."""
    monkeypatch.setattr(cuda, "load", lambda: bindings)
    monkeypatch.setattr(device, "torch", SimpleNamespace(**vars(torch) | parts_of_torch))


def take_pools_to_be_on_a_gpu(monkeypatch, make_kernels):
    """For the engines that start from now on. Each gets `make_kernels()`."""
    monkeypatch.setattr(device, "open_device", device.CudaDevice)
    monkeypatch.setattr(select, "load", lambda *_: make_kernels())


def record_between_passes(monkeypatch, record):
    """A vLLM worker's events come from `record()`, wherever its pool is."""
    monkeypatch.setattr(passes, "_record", lambda device: record())


def staging_behind(pages):
    """The staging tensor that one side of a kernel call lies in. None if it lies in a pool."""
    match pages.table.owner:
        case (torch.Tensor() as tensor, None | SharedMemory() | cuda.DeviceMemory()):
            return tensor
    return None


def hold_calls_for(monkeypatch, seconds):
    """How long a call is kept from the protocol while its caller's stream is busy."""
    monkeypatch.setattr(gate, "MAX_HOLD_S", seconds)


def queue_copies_at_once(monkeypatch):
    """A copy no longer waits on the host for its caller's stream, so only the device keeps their order."""
    monkeypatch.setattr(gate.StreamGate, "when_reached", lambda self, key, run: run())


def ignore_callers_stream(monkeypatch):
    """Copies no longer follow the work that their caller had queued."""
    monkeypatch.setattr(device.CudaDevice, "mark", lambda self, event=None: None)


def ignore_completion_events(monkeypatch, stream):
    """A copy on this stream counts as done once it is queued."""
    wait = device.CudaDevice.wait
    monkeypatch.setattr(device.CudaDevice, "wait", lambda self, event: event.stream is stream or wait(self, event))


def ignore_the_kernels_buffers(monkeypatch):
    """A call no longer waits until the digests in its buffer have been taken."""
    monkeypatch.setattr(copier.Copier, "_keep_in_flight", lambda self, count: None)


def trust_every_path(monkeypatch):
    """A path passes its proof, whatever it reads."""
    monkeypatch.setattr(copier.Copier, "_digest_sample", lambda *_: np.zeros((1, 1), np.uint64))


def limit_trials(monkeypatch, seconds):
    """How long a path has for its proof, if there is another."""
    monkeypatch.setattr(connections, "TRIAL_S", seconds)


def look_for_rdma_in(monkeypatch, root):
    """In place of /sys and /dev."""
    monkeypatch.setattr(nixl, "_RDMA_DEVICES", root / "sys/class/infiniband")
    monkeypatch.setattr(nixl, "_RDMA_FILES", root / "dev/infiniband")
