"""Time as a function of a prompt's length, through the medians that were measured."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping

from kvferry.engine.protocol.limits import CHUNK_BYTES

LONGEST_TOKENS = 1 << 20
"""How far the break-even length is looked for."""

_TOKEN_BYTES = 8  # each token is hashed, so even a cache of one fixed size costs more for a longer prompt


class Curve:
    """Straight lines between neighbouring points, over the `work` that a length means.

    Where time grows faster than the work, as attention's does, a curve that is `convex` follows a power law instead.
    """

    def __init__(self, medians_ms: Mapping[int, float], work: Callable[[int], float], *, convex: bool) -> None:
        self.lengths = sorted(medians_ms)
        self._points = [(work(tokens), medians_ms[tokens]) for tokens in self.lengths]
        self.work = work
        self._convex = convex

    @classmethod
    def transfer(cls, medians_ms: Mapping[int, float], size_bytes: Callable[[int], int]) -> Curve:
        return cls(medians_ms, lambda tokens: size_bytes(tokens) + _TOKEN_BYTES * tokens, convex=False)

    @classmethod
    def recompute(cls, medians_ms: Mapping[int, float]) -> Curve:
        return cls(medians_ms, float, convex=True)

    def covers(self, tokens: int) -> bool:
        return self.lengths[0] <= tokens <= self.lengths[-1]

    def __call__(self, tokens: int) -> float:
        return self.local_ms(tokens)

    def local_ms(self, tokens: int) -> float:
        x, points = self.work(tokens), self._points
        if self.covers(tokens):
            after = bisect_left(self.lengths, tokens)
            return (
                points[after][1] if self.lengths[after] == tokens else self._through(x, *points[after - 1 : after + 1])
            )
        # Outside, the slope comes from a point well away from the edge: between close ones it is mostly noise.
        (edge_x, edge_ms), *inner = points if tokens < self.lengths[0] else points[::-1]
        far = next((point for point in inner if not edge_x / 2 < point[0] < edge_x * 2), None)
        proportional = edge_ms * x / edge_x
        if far is None:
            return proportional
        steepest = edge_ms * (x / edge_x) ** 2 if self._convex and x > edge_x else proportional
        low, high = sorted((edge_ms, steepest))
        return min(max(self._through(x, (edge_x, edge_ms), far), low), high)

    def _through(self, x: float, one: tuple[float, float], other: tuple[float, float]) -> float:
        (x0, y0), (x1, y1) = one, other
        if self._convex and (power := math.log(y1 / y0) / math.log(x1 / x0)) > 1:
            return float(y0 * (x / x0) ** power)
        return y0 + (y1 - y0) * (x - x0) / (x1 - x0)


class LinkCurve(Curve):
    """A transfer's curve, with a link between the two sides."""

    def __init__(self, local: Curve, moved_bytes: Callable[[int], float], bytes_per_s: float) -> None:
        super().__init__({tokens: local(tokens) for tokens in local.lengths}, local.work, convex=False)
        self._moved_bytes, self._bytes_per_s = moved_bytes, bytes_per_s

    def link_ms(self, tokens: int) -> float:
        return 1000 * self._moved_bytes(tokens) / self._bytes_per_s

    def __call__(self, tokens: int) -> float:
        """The link and the machines work on different chunks at once, so the faster adds only one chunk's time."""
        faster_ms, slower_ms = sorted((self.local_ms(tokens), self.link_ms(tokens)))
        return slower_ms + faster_ms / max(1.0, self._moved_bytes(tokens) / CHUNK_BYTES)


def break_even(transfer: Curve, recompute: Curve) -> int | None:
    """The length from which the transfer is faster, up to the longest that was measured.

    If recomputing is faster there, it is the first longer length at which it no longer is, or None.
    """

    def wins(tokens: int) -> bool:
        return transfer(tokens) < recompute(tokens)

    longest = min(transfer.lengths[-1], recompute.lengths[-1])
    steps = {round(2 ** (step / 8)) for step in range(8 * int(math.log2(LONGEST_TOKENS)) + 1)}
    grid = sorted({*steps, *transfer.lengths, *recompute.lengths})
    won = next((tokens for tokens in grid if tokens >= longest and wins(tokens)), None)
    if won is None:
        return None
    lost = max((tokens for tokens in grid if tokens < won and not wins(tokens)), default=0)
    return bisect_left(range(won + 1), True, lo=lost + 1, key=wins)
