"""The tokens and the salt under which a request's KV is offered, loaded and saved."""

from __future__ import annotations

import hashlib
import json

from kvferry.engine.hosts.vllm.names.salts import Salts
from kvferry.engine.hosts.vllm.scheduling.requests import Tracked


class Keys:
    """A draft layer's row depends on the next `lookahead` tokens too. So each row is named by the last token that
    decided it, and the tokens before the first row's go into the salt.
    """

    def __init__(self, salts: Salts, lookahead: int, *, rewinds: bool) -> None:
        """`rewinds` says whether a cache can go back by a token, which vLLM does if all of a prompt was loaded."""
        self._salts, self._lookahead = salts, lookahead
        self.tail_tokens = max(1, lookahead)
        """How many of a request's last tokens no store can spare it."""
        self.left_tokens = lookahead if rewinds else self.tail_tokens
        """How many of a prompt's last tokens are not transferred."""

    def salts(self, tracked: Tracked) -> tuple[bytes, ...]:
        """See `Salts.of`."""
        salts = () if tracked.outdated else self._salts.of(tracked.request, tracked.inputs)
        if not self._lookahead:
            return salts
        first = json.dumps(self._slice(tracked, 0, self._lookahead)).encode()
        return tuple(hashlib.sha256(salt + first).digest() for salt in salts)

    def tokens(self, tracked: Tracked, rows: int) -> list[int]:
        return self._slice(tracked, self._lookahead, self._lookahead + rows)

    def transfer_tokens(self, tracked: Tracked) -> int:
        return tracked.prompt_tokens - self.left_tokens

    def confirm(self, tracked: Tracked, since_s: float) -> bool | None:
        """Whether KV that was complete at `since_s` is what its salts say, or None to be asked again.

        A worker may have read the adapter's files again at any time until then.
        """
        confirmed = self._salts.confirm(tracked.request, tracked.inputs, since_s)
        return confirmed and not tracked.outdated

    def _slice(self, tracked: Tracked, start: int, stop: int) -> list[int]:
        request = tracked.request
        if not tracked.cut_tokens:
            return list(request.all_token_ids[start:stop])
        return [*request.all_token_ids[: request.num_prompt_tokens], *tracked.cut_tokens][start:stop]


def content_salt(salts: tuple[bytes, ...]) -> str | None:
    """Peers that have a ticket use the last salt. If there is another, the ticket carries it."""
    return salts[0].hex() if len(salts) > 1 else None
