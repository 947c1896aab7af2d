"""Imported once by the fork server, so that each worker starts with its libraries loaded."""

import gc

import ops_support  # noqa: F401
import torch
import transformers.modeling_utils  # noqa: F401

from kvferry.kernels import select

torch.set_num_threads(1)
select.load("auto", torch.device("cpu"))
gc.freeze()
