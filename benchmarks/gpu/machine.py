"""Sets a worker process up with one GPU, or with the tests' stand-in for one."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch

ROOT = Path(__file__).parents[2]

Mode = Literal["gpu", "stand-in", "instant"]
"""With "instant", the stand-in's copies take no time."""


@contextlib.contextmanager
def own_device(mode: Mode, number: int, *, expandable: bool = False) -> Iterator[torch.device]:
    """The process sees only its own GPU. If there is only one, processes share it."""
    torch.set_num_threads(1)
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    if mode == "gpu":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
        names = visible.split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = names[number % len(names)]
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{expandable}"
        yield torch.device("cuda", 0)
        return
    sys.path += [str(ROOT / "tests"), str(ROOT / "tests/devices")]
    import pytest
    from fake_cuda import Gpu, InstantKernels, QuickKernels

    kernels = InstantKernels if mode == "instant" else QuickKernels
    with pytest.MonkeyPatch.context() as patch, Gpu(patch).hosting(kernels):
        yield torch.device("cpu")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
