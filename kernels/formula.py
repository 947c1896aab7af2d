"""The digest, mod 2^64. A row is one (buffer, head, token), zero-padded to little-endian 64-bit words `w[j]`.

    x[j]   = w[j] ^ mix((j + 1) * GOLDEN)
    s      = sum over j of (lo32(x[j]) * hi32(x[j]) + x[j])
    digest = sum over rows of mix(s + (buffer << 48 | head << 32 | token) * GOLDEN)

It is a sum over rows, so it does not depend on sharding, layout, block size or the order of the work.
"""

from __future__ import annotations

import numpy as np

from kvferry.kernels.table import Digests

GOLDEN = 0x9E3779B97F4A7C15
MIX_FIRST = 0xBF58476D1CE4E5B9
MIX_SECOND = 0x94D049BB133111EB


def mix(values: Digests) -> Digests:
    """The splitmix64 finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(MIX_FIRST)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(MIX_SECOND)
    return values ^ (values >> np.uint64(31))


def word_keys(count: int) -> Digests:
    """What the first `count` words of every row are xored with."""
    return mix(np.arange(1, count + 1, dtype=np.uint64) * np.uint64(GOLDEN))
