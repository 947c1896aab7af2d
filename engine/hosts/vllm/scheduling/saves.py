"""What goes to the store, and when.

A cache that keeps every row is saved when its request ends. vLLM frees windows and overwrites state long before that,
so such a cache is saved as its prefill passes the prompt's last whole block, which is where a repeat of it would hit.
"""

from __future__ import annotations

import time
from dataclasses import dataclass

from kvferry.engine.hosts.vllm.commands import NULL_BLOCK, Command, RequestBlocks, Save
from kvferry.engine.hosts.vllm.scheduling.blocks import Blocks, Tables
from kvferry.engine.hosts.vllm.scheduling.keys import Keys
from kvferry.engine.hosts.vllm.scheduling.offers import COMPLETE
from kvferry.engine.hosts.vllm.scheduling.requests import Tracked, new_id
from kvferry.engine.sources.lookups import StoreLookups

_SOUND = (*COMPLETE, "FINISHED_ABORTED")  # a stop string, too, ends a request as an abort


@dataclass(eq=False)
class HeldSave:
    tracked: Tracked
    command: Save
    ranks: int  # that have yet to report it
    computed_s: float | None = None


class Saves:
    """Commands for the workers, of which there are `ranks`, are added to `commands`."""

    def __init__(
        self, store: StoreLookups, blocks: Blocks, keys: Keys, ranks: int, lookahead: int, commands: list[Command]
    ) -> None:
        self._store, self._blocks, self._keys, self._commands = store, blocks, keys, commands
        self._ranks, self._lookahead = ranks, lookahead
        self._during_prefill = bool(blocks.windows or blocks.states)
        self._waiting: dict[str, HeldSave] = {}  # by request, for its pass to end and its salt to be confirmed
        self._started: dict[str, HeldSave] = {}  # by id

    @property
    def pending(self) -> bool:
        return bool(self._waiting or self._started)

    def at_end(self, tracked: Tracked, tables: Tables) -> tuple[str, RequestBlocks] | None:
        """The id and the extent to save of a request that has ended."""
        if self._during_prefill or tracked.request.status.name not in _SOUND:
            return None
        tokens = tracked.computed_tokens
        if self._lookahead:  # beyond the prompt, a draft layer's rows may be those of rejected tokens
            tokens = min(tokens, tracked.prompt_tokens - self._lookahead)
        extent = self._extent(tracked, tables, self._blocks.floor(tokens))
        return extent and (new_id(), extent)

    def scheduled(self, tracked: Tracked, start: int, end: int) -> None:
        """This step computes a request's tokens from `start` to `end`."""
        if not self._during_prefill or start >= tracked.prompt_tokens or tracked.request.num_preemptions:
            return
        tokens = self._blocks.floor(tracked.prompt_tokens - self._keys.tail_tokens)
        if not start < tokens <= end or (self._blocks.states and end != tokens):
            return
        if self._lookahead and tokens + self._lookahead > tracked.request.num_prompt_tokens:
            return  # its prompt was cut, so its last draft rows rest on a guess
        tables = self._blocks.for_resuming(self._blocks.tables(tracked), tokens)
        if self._blocks.window_starts(tracked, tables, tokens) is None or any(
            tables[index][-1] == NULL_BLOCK for index in self._blocks.states
        ):
            return
        if extent := self._extent(tracked, tables, tokens):
            self._blocks.hold(tables)
            self._waiting[tracked.id] = HeldSave(tracked, Save(new_id(), extent, tracked.passes), self._ranks)

    def start(self) -> None:
        """Start the saves that are ready."""
        for request_id, save in list(self._waiting.items()):
            tracked, request = save.tracked, save.tracked.request
            if request.num_preemptions or (request.is_finished() and request.status.name not in _SOUND):
                confirmed: bool | None = False
            elif tracked.computed_tokens >= save.command.extent.valid_tokens or request.is_finished():
                save.computed_s = save.computed_s or time.monotonic()
                confirmed = self._keys.confirm(tracked, save.computed_s)
            else:
                confirmed = None
            if confirmed:
                self._started[save.command.id] = self._waiting.pop(request_id)
                self._commands.append(save.command)
            elif confirmed is not None:
                self._blocks.release(self._waiting.pop(request_id).command.extent.blocks)

    def ended(self, save_id: str, ranks: int) -> None:
        save = self._started[save_id]
        save.ranks -= ranks
        if not save.ranks:
            self._blocks.release(self._started.pop(save_id).command.extent.blocks)

    def weights_changed(self) -> None:
        for save in self._waiting.values():
            save.tracked.outdated = True

    def _extent(self, tracked: Tracked, tables: Tables, tokens: int) -> RequestBlocks | None:
        if not tokens or self._store.stuck:  # a save to a stuck store would keep its blocks until its deadline
            return None
        if not (salts := self._keys.salts(tracked)):
            return None
        if not all(tracked.inputs.media):  # only vLLM's hashes name them, which may be of ids that a client uses again
            return None
        return RequestBlocks(self._keys.tokens(tracked, tokens), tables, salts[0], tokens)  # only what the store lacks
