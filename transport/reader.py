"""What a data plane that crosses machines offers: reads from a sender's staging into this side's."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Protocol

import torch


class StagingReader(Protocol):
    """One sender's staging. A plane never writes anything but staging, so a late write can't reach a page."""

    def read(self, offset: int, into: torch.Tensor) -> Future[None]:
        """Copy from `offset` in the sender's staging into these bytes, without blocking.

        The future ends, with OSError or without, only once nothing more can land there. Cancelling it
        succeeds only if the read has not begun.
        """

    def close(self) -> None:
        """Fail the reads in progress as soon as that is safe. Does not block."""
