"""Puts a fake GPU beneath the product, and takes away the guards that order work on it."""

from types import SimpleNamespace

import torch

from kvferry.engine.copy import device, gate
from kvferry.kernels import select
from kvferry.transport.memory import SharedMemory


def replace_cuda(monkeypatch, cuda, empty):
    """The product's devices get these for `torch.cuda` and `torch.empty`."""
    monkeypatch.setattr(device, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda, "empty": empty}))


def take_pools_to_be_on_a_gpu(monkeypatch, make_kernels):
    """For the engines that start from now on. Each gets `make_kernels()`."""
    monkeypatch.setattr(device, "open_device", device.CudaDevice)
    monkeypatch.setattr(select, "load", lambda *_: make_kernels())


def staging_behind(pages):
    """The staging tensor that one side of a kernel call lies in. None if it lies in a pool."""
    match pages.table.owner:
        case (torch.Tensor() as tensor, None | SharedMemory()):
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
    monkeypatch.setattr(device.CudaDevice, "mark", lambda self: None)


def ignore_completion_events(monkeypatch):
    """A copy counts as done once it is queued."""
    monkeypatch.setattr(device.CudaDevice, "wait", lambda self, event: None)
