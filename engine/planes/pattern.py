"""Known bytes at the end of outbound staging, on which `kvferry doctor --peer` times and verifies a path.

Reading them takes no part of the sender's loop, pool or copy queue, and shows nothing of any request.
"""

from __future__ import annotations

from functools import cache

import numpy as np
import torch

PATTERN_BYTES = 4 << 20
"""The least that a chunk may hold, so they fit any receiver's staging and bounce buffer."""

_PAGE_BYTES = 4096
PATTERN_ROOM_BYTES = PATTERN_BYTES + _PAGE_BYTES
"""What staging needs for them, beyond its chunks."""


@cache
def make_pattern() -> torch.Tensor:
    """The same everywhere: NumPy keeps a bit generator's raw stream fixed from release to release."""
    return torch.from_numpy(np.random.SFC64(0).random_raw(PATTERN_BYTES // 8).view(np.uint8))


def pattern_offset(staging_bytes: int) -> int:
    return (staging_bytes - PATTERN_BYTES) // _PAGE_BYTES * _PAGE_BYTES
