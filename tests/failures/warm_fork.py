"""Imported once by the fork server, so that each child starts with torch loaded and the kernels compiled."""

import gc

import remote  # noqa: F401
import torch

from kvferry.kernels import select

torch.set_num_threads(1)
select.load("auto", torch.device("cpu"))
gc.freeze()
