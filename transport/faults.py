"""Faults on demand, to show what verification catches. They act on real bytes and frames, below it."""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import numpy.typing as npt

__all__ = ["KINDS", "FaultPlan"]

KINDS = ("skip", "truncate", "duplicate", "skip_and_duplicate", "misroute", "flip_bit", "stale", "delay", "disconnect")

_MAX_DELAY_S = 10 * 365 * 86400.0  # timers take no infinity


class FaultPlan:
    """Gives each chunk that an engine receives a chance of one fault. The same seed draws the same sequence.

    | kind | what happens to the chunk |
    |---|---|
    | `skip` | it is lost, and the sender still reports success |
    | `truncate` | only its first part arrives |
    | `duplicate` | it arrives twice |
    | `skip_and_duplicate` | it is lost and its neighbour arrives twice, so the totals agree |
    | `misroute` | its bytes are right, and land in the wrong places |
    | `flip_bit` | one bit changes |
    | `stale` | a buffer's earlier contents arrive in its place |
    | `delay` | its copy starts `delay_s` late |
    | `disconnect` | the connection is cut |

    `limit` is how many more faults it may inject, or None for no limit. `injected` counts them by kind.
    """

    def __init__(
        self, chances: Mapping[str, float], seed: int = 0, *, delay_s: float = 0.05, limit: int | None = None
    ) -> None:
        for kind in chances:
            if kind not in KINDS:
                raise ValueError(f"unknown fault {kind!r}; the kinds are {', '.join(KINDS)}")
        self.chances = {kind: _number(f"the chance of {kind!r}", chance, 0, 1) for kind, chance in chances.items()}
        self.delay_s = min(_number("delay_s", delay_s, 0, math.inf), _MAX_DELAY_S)
        count = math.inf if limit is None else _number("limit", limit, -math.inf, math.inf)
        if math.isfinite(count) and not count.is_integer():
            raise ValueError(f"limit must be a whole number, not {count}")
        self.limit = int(count) if 0 <= count < math.inf else None
        seed = _plain(seed)
        self.injected: Counter[str] = Counter()
        self._draws = random.Random(seed)
        self._places = random.Random(seed)  # used on the copying thread, so it must not disturb the draws

    def draw(self) -> str | None:
        """The next chunk's fault, if it has one. If the chances add up to more than 1, they are shares."""
        point = self._draws.random() * max(1.0, sum(self.chances.values()))
        for kind, chance in self.chances.items():
            point -= chance
            if point < 0 and self.limit != 0:
                self.limit = None if self.limit is None else self.limit - 1
                self.injected[kind] += 1
                return kind
        return None

    def deliver(self, kind: str, chunk: npt.NDArray[np.uint8], buffer: npt.NDArray[np.uint8]) -> None:
        """Move a chunk into a buffer of its size, the way this fault would."""
        if kind == "truncate":
            kept = self._places.randrange(len(chunk) // 2 + 1)
            buffer[:kept] = chunk[:kept]
        elif kind == "misroute":
            buffer[:] = np.roll(chunk, len(chunk) // 2)
        elif kind == "flip_bit":
            buffer[:] = chunk
            buffer[self._places.randrange(len(chunk))] ^= 1 << self._places.randrange(8)


def _plain(value: Any) -> Any:
    """The Python number in one of numpy's or torch's."""
    return value.item() if getattr(value, "shape", None) == () else value


def _number(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value := _plain(value), bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not this {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {number}")
    return number
