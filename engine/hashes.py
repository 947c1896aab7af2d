"""Names KV by the hashes of its blocks, for hosts that don't pass tokens."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import numpy as np

from kvferry.engine.layout.checks import MAX_TOKENS, require_int

# Stores name their entries by the result, so these are part of the stored formats.
_DOMAIN = b"kvferry block hash 1\0"
_SIGN = np.int64(-1 << 63)

_LEAST_BLOCK_TOKENS = 4  # a token carries 63 bits of its block's hash


def tokens_from_hashes(hashes: Iterable[bytes], block_tokens: int) -> list[int]:
    """Stand-ins for the tokens of a prompt's blocks, to pass wherever tokens are taken.

    Two results agree for exactly as many blocks as their hashes do. They are negative, so no real prompt equals one.
    """
    block_tokens, words = require_int("block_tokens", block_tokens, _LEAST_BLOCK_TOKENS, MAX_TOKENS), bytearray()
    for number, value in enumerate(hashes):
        if not isinstance(value, bytes):
            raise TypeError(f"a block's hash must be bytes, not {type(value).__name__}")
        if (number + 1) * block_tokens > MAX_TOKENS:
            raise ValueError(f"an extent may have at most {MAX_TOKENS:,} tokens, and these blocks have more")
        words += hashlib.shake_256(_DOMAIN + block_tokens.to_bytes(8, "little") + value).digest(8 * block_tokens)
    tokens: list[int] = (np.frombuffer(words, "<i8") | _SIGN).tolist()
    return tokens
