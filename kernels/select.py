"""Choose a back end for a device. Each is imported only when it is asked for."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager, closing
from typing import TYPE_CHECKING

from kvferry.kernels.table import Kernels

if TYPE_CHECKING:
    import torch

NAMES = ("auto", "cpu", "triton", "reference")


def load(name: str, device: torch.device) -> Kernels:
    """A back end for memory on `device`, compiled and ready. "auto" is Triton for CUDA and numba for the CPU."""
    if name not in NAMES:
        raise ValueError(f"kernels must be one of {', '.join(NAMES)}, not {name!r}")
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"no kernels run on {device}: memory must be on the CPU or a CUDA device")
    if name == "auto":
        name = "triton" if device.type == "cuda" else "cpu"
    if name == "triton":
        if device.type == "cpu" and "triton" not in sys.modules:
            os.environ.setdefault("TRITON_INTERPRET", "1")
        from kvferry.kernels.triton_launch import TritonKernels

        return TritonKernels(device)
    if device.type != "cpu":
        raise ValueError(f"the {name!r} kernels cannot reach memory on {device}: use 'auto' or 'triton'")
    if name == "reference":
        from kvferry.kernels.reference import ReferenceKernels

        return ReferenceKernels()
    from kvferry.kernels.cpu import CpuKernels

    return CpuKernels()


def paired() -> AbstractContextManager[Kernels]:
    """The CPU back end with a helper thread, which ends with the context."""
    from kvferry.kernels.cpu_pair import PairedKernels

    return closing(PairedKernels())
