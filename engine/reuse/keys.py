"""The keys of a prompt's prefixes, each hashed once however the prompt grows."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from kvferry.engine.extent import Prompt

_AHEAD = 64  # keys that are hashed at a time, so that a long hit is one loop and an early miss stays cheap


class PrefixKeys:
    """`Prompt.key` at each multiple of `grain` tokens. Whoever owns `tokens` may append to them, and `cut` them."""

    def __init__(self, tokens: Sequence[int], salt: bytes, grain: int) -> None:
        self._tokens = tokens
        self._grain = grain
        self._salt = salt
        self._prompt_tokens = len(tokens)
        self._restart()

    def at(self, position: int) -> bytes:
        if (index := position // self._grain) >= len(self._keys):
            # Appended tokens may be drafts. To cut what has been hashed means hashing all before it again.
            self._hash_to(max(position, min(position + _AHEAD * self._grain, self._prompt_tokens)))
        return self._keys[index]

    def cut(self, length: int) -> None:
        """The tokens from here on will change."""
        self._prompt_tokens = min(self._prompt_tokens, length)
        if (len(self._keys) - 1) * self._grain > length:
            self._restart()

    def _restart(self) -> None:
        self._chain = Prompt((), self._salt).chain()
        self._keys = [self._chain.digest()]

    def _hash_to(self, stop: int) -> None:
        grain, chain, keys = self._grain, self._chain, self._keys
        tokens = array("q", self._tokens[(len(keys) - 1) * grain : stop])
        for end in range(grain, len(tokens) + 1, grain):
            chain.update(tokens[end - grain : end])
            keys.append(chain.digest())
