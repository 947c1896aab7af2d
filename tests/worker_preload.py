"""Imported once by the fork server of the command's tests, so that workers start with their libraries loaded."""

import gc

import seam.command  # noqa: F401
import torch
import transformers.models.auto.modeling_auto
import transformers.models.llama.modeling_llama  # noqa: F401

from kvferry.kernels import select

torch.set_num_threads(1)
select.load("auto", torch.device("cpu"))
gc.freeze()
