"""The scheduler's copy of what the workers hold in host memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from kvferry.engine.extent import Prompt
from kvferry.engine.hosts.vllm.scheduling.keys import Name
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.sources.entries.scheme import Scheme


class MemoryEntries:
    """An entry counts when all `ranks` have it."""

    def __init__(self, spec: CacheSpec, ranks: int) -> None:
        self._scheme, self._ranks = Scheme(spec), ranks
        self._holders: Counter[bytes] = Counter()
        self._ends: set[bytes] = set()  # of saves, where alone a window or state is sure to be

    def keys(self, name: Name) -> dict[int, bytes]:
        """The key of each entry of a save, by the position at which it ends."""
        ends = self._scheme.positions(self._scheme.saved_tokens(len(name.tokens)))
        return dict(zip(ends, self._scheme.keys(Prompt(*name), ends), strict=True))

    def holds(self, key: bytes) -> bool:
        return self._holders[key] == self._ranks

    def match(self, name: Name, step_tokens: int) -> int:
        """The longest prefix that a load would give, in steps of this many tokens. Entries go from a prompt's end."""
        ends = range(step_tokens, len(name.tokens) + 1, step_tokens)
        found = zip(ends, self._scheme.keys(Prompt(*name), ends), strict=True)
        sure = (end for end, key in found if self.holds(key) and (key in self._ends or not self._scheme.has_tails))
        return max(sure, default=0)

    def saved(self, name: Name) -> None:
        if self._scheme.has_tails:
            self._ends.update(self._scheme.keys(Prompt(*name), [len(name.tokens)]))

    def changed(self, entries: Mapping[bytes, int]) -> list[bytes]:
        """Takes `Ended.entries`, and returns the keys that a rank has lost."""
        self._holders.update(entries)
        for key in entries:
            if not self._holders[key]:
                del self._holders[key]
                self._ends.discard(key)
        return [key for key, change in entries.items() if change < 0]

    def weights_changed(self, spec: CacheSpec) -> None:
        self._scheme = Scheme(spec)
