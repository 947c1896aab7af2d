"""One sender's part of one attempt: what was asked of it, and what it has attested."""

from __future__ import annotations

from dataclasses import dataclass, field

from kvferry.engine.protocol.messages import Result, Span
from kvferry.engine.protocol.receive.ledger import Ledger
from kvferry.kernels.table import Rows


@dataclass
class PeerFetch:
    spans: list[tuple[Ledger, range]] = field(default_factory=list)
    attested_bytes: int = 0  # by the results
    total_bytes: int | None = None  # by the closing frame, once it has come
    held_tokens: int | None = None  # by the same, from a store
    placed: int = 0  # results that were given a copy
    strays: int = 0

    @property
    def expected_bytes(self) -> int:
        return sum(len(rows) * ledger.route.row_bytes for ledger, rows in self.spans)

    def wire(self) -> tuple[Span, ...]:
        return tuple(Span(ledger.route.wire, rows.start, rows.stop, ledger.cell) for ledger, rows in self.spans)

    def place(self, result: Result, most_bytes: int) -> tuple[Ledger, Rows] | None:
        """Count a result, and say where it goes. None unless it attests exactly some rows that were asked for."""
        self.attested_bytes += result.size_bytes
        if result.span < len(self.spans):
            ledger, wanted = self.spans[result.span]
            rows = Rows(result.start, result.stop, ledger.cell)
            if (
                wanted.start <= rows.start < rows.stop <= wanted.stop
                and result.size_bytes == (rows.stop - rows.start) * ledger.route.row_bytes <= most_bytes
                and len(result.digests) == 8 * rows.cells * len(ledger.route.lanes)
                and self.attested_bytes <= 2 * self.expected_bytes  # a flood must not queue copies without end
            ):
                self.placed += 1
                return ledger, rows
        self.strays += result.size_bytes > 0
        return None

    def adds_up(self) -> bool:
        return not self.strays and self.attested_bytes == self.total_bytes == self.expected_bytes

    def explained(self) -> bool:
        """Whether a wrong total comes from ranges that the ledger has already failed."""
        return not self.strays and not all(ledger.covered() for ledger, _ in self.spans)
