"""Where a recurrent layer keeps its state, cut into the parts that tensor parallelism splits.

A page holds the last inputs of a convolution, and then a matrix for each head. The convolution's channels are three
runs, and each rank has its own share of each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

FIELDS = "shapes", "dtypes", "state_alignment", "mamba_type"

_MAMBA2 = "MambaMixer2"
# By the module's class, since vLLM's `mamba_type` also covers layers of other shapes. Each has its kernel's size here.
_MODULES = {
    _MAMBA2: "conv_kernel_size",
    "QwenGatedDeltaNetAttention": "conv_kernel_size",
    "KimiGatedDeltaNetAttention": "conv_size",
    "KimiK3DeltaAttention": "conv_size",
    "Glm5NextLinearAttention": "conv_size",
}


def state_views(
    tensor: torch.Tensor, spec: Any, module: Any, ranks: int, *, channels_first: bool
) -> Iterator[tuple[str, int, torch.Tensor]]:
    """The suffix, the heads over all ranks and the view of each part. Raises ValueError for an unknown layer."""
    if (kind := type(module).__name__) not in _MODULES:
        raise ValueError(f"it is a {kind}, and the known recurrent layers are {', '.join(_MODULES)}")
    if [len(shape) for shape in spec.shapes] != [2, 3] or tensor.shape[1:3] != (1, 1):
        raise ValueError(f"its states have shapes {spec.shapes}, and not those of a convolution and a matrix per head")
    inputs, matrices = _states(tensor, spec)
    inputs = inputs.transpose(1, 2) if channels_first else inputs
    _, heads, value_width, key_width = matrices.shape
    key_heads, rest = divmod(inputs.shape[2] - heads * value_width, 2 * key_width)
    # Mamba2 gives every rank a copy of a single group, and then counts the copies as groups everywhere but here.
    all_key_heads = module.norm.n_groups if kind == _MAMBA2 else key_heads * ranks
    columns = getattr(module, _MODULES[kind]) - 1  # any further ones are scratch space for draft tokens
    if rest or key_heads != max(1, all_key_heads // ranks) or not 0 < columns <= inputs.shape[1]:
        raise ValueError(f"its states have shapes {spec.shapes}, which do not fit a {kind}")
    keys, values = (key_heads, all_key_heads, key_width), (heads, heads * ranks, value_width)
    runs = {"x": values, "b": keys, "c": keys} if kind == _MAMBA2 else {"q": keys, "k": keys, "v": values}
    parts = inputs.split_with_sizes([held * width for held, _, width in runs.values()], dim=2)
    for (name, (held, total, _)), part in zip(runs.items(), parts, strict=True):
        for column in range(columns):
            yield f".conv.{name}{column}", total, part[:, column].view(len(part), 1, held, -1)
    yield ".state", heads * ranks, matrices.flatten(2).unsqueeze(1)


def _states(tensor: torch.Tensor, spec: Any) -> Iterator[torch.Tensor]:
    pages, start, alignment = tensor[:, 0, 0].view(torch.uint8), 0, getattr(spec, "state_alignment", 1)  # new in 0.34
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        size = math.prod(shape) * dtype.itemsize
        yield pages[:, start : start + size].view(dtype).view(len(pages), *shape)
        start += size + -size % alignment
