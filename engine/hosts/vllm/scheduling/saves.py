"""What goes to the stores and is shared with peers, and when.

A cache that keeps every row is saved when its request ends. vLLM frees windows and overwrites state long before that,
so such a cache is saved as its prefill passes the prompt's last whole block, which is where a repeat of it would hit.
"""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile

from kvferry.engine.hosts.vllm.commands import NULL_BLOCK, Command, Ended, RequestBlocks, Save
from kvferry.engine.hosts.vllm.scheduling.blocks import Blocks, Tables
from kvferry.engine.hosts.vllm.scheduling.events import Events
from kvferry.engine.hosts.vllm.scheduling.keys import Keys, Name
from kvferry.engine.hosts.vllm.scheduling.offers import COMPLETE
from kvferry.engine.hosts.vllm.scheduling.requests import Tracked, new_id
from kvferry.engine.hosts.vllm.scheduling.search import Searches
from kvferry.engine.hosts.vllm.tiers import Tier

_SOUND = (*COMPLETE, "FINISHED_ABORTED")  # a stop string, too, ends a request as an abort


@dataclass(eq=False)
class PendingSave:
    tracked: Tracked
    command: Save
    ranks: int = 0
    """The ranks that have yet to report a save whose blocks are held here. One in a `HandOver` ends with that."""
    computed_s: float | None = None
    stored: set[Tier] = field(default_factory=set)


class Saves:
    """Commands for the workers, of which there are `ranks`, are added to `commands`."""

    def __init__(
        self, searches: Searches, blocks: Blocks, keys: Keys, ranks: int, lookahead: int, commands: list[Command]
    ) -> None:
        self._searches, self._blocks, self._keys, self._commands = searches, blocks, keys, commands
        self._ranks, self._lookahead = ranks, lookahead
        self._during_prefill = bool(blocks.windows or blocks.states)
        self._waiting: dict[str, PendingSave] = {}  # by request, for its pass to end and its salt to be confirmed
        self._sent: dict[str, PendingSave] = {}  # by id, until every rank has ended it
        self.events = Events(blocks)

    @property
    def pending(self) -> bool:
        return bool(self._waiting) or any(save.ranks for save in self._sent.values())

    def at_end(self, tracked: Tracked, tables: Tables) -> Save | None:
        """What to save of a request that has ended."""
        if self._during_prefill or tracked.request.status.name not in _SOUND or not self._searches.responsive():
            return None
        tokens = tracked.computed_tokens
        if self._lookahead:  # beyond the prompt, a draft layer's rows may be those of rejected tokens
            tokens = min(tokens, tracked.prompt_tokens - self._lookahead)
        return self._save(tracked, tables, self._keys.name(tracked, tokens))

    def scheduled(self, tracked: Tracked, start: int, end: int) -> None:
        """This step computes a request's tokens from `start` to `end`."""
        if not self._during_prefill or start >= tracked.prompt_tokens or tracked.request.num_preemptions:
            return
        tokens = self._blocks.floor(tracked.prompt_tokens - self._keys.tail_tokens)
        if not start < tokens <= end or (self._blocks.states and end != tokens):
            return
        if self._lookahead and tokens + self._lookahead > tracked.request.num_prompt_tokens:
            return  # its prompt was cut, so its last draft rows rest on a guess
        if not self._searches.responsive():
            return
        tables = self._blocks.for_resuming(self._blocks.tables(tracked), tokens)
        if self._blocks.window_starts(tracked, tables, tokens) is None:
            return
        if any(tables[index][-1] == NULL_BLOCK for index in self._blocks.states):
            return
        if len((name := self._keys.name(tracked, tokens)).tokens) < tokens:
            return
        if save := self._save(tracked, tables, name):
            self._blocks.hold(tables)
            self._waiting[tracked.id] = PendingSave(tracked, save, self._ranks)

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
                self._sent[save.command.id] = self._waiting.pop(request_id)
                self._commands.append(save.command)
            elif confirmed is not None:
                self._blocks.release(self._waiting.pop(request_id).command.extent.blocks)

    def handed_over(self, tracked: Tracked, save: Save) -> None:
        self._sent[save.id] = PendingSave(tracked, save)

    def reported(self, handed_over: Collection[str], ended: Ended) -> None:
        """Every rank has reported the `HandOver` of the requests in `handed_over`."""
        if (memory := self._searches.memory) is not None:
            self.events.evicted(memory.changed(ended.entries))
        for save_id, tier in ended.stored:
            if save_id in self._sent:
                self._sent[save_id].stored.add(tier)
        if handed_over:
            for save in [it for it in self._sent.values() if not it.ranks and it.tracked.id in handed_over]:
                self._done(save)
        for save_id, ranks in ended.saves.items():
            save = self._sent[save_id]
            save.ranks -= ranks
            if not save.ranks:
                self._blocks.release(save.command.extent.blocks)
                self._done(save)

    def distrust(self) -> None:
        for save in *self._waiting.values(), *self._sent.values():
            save.tracked.outdated = True

    def _done(self, save: PendingSave) -> None:
        del self._sent[save.command.id]
        tracked, extent, stored = save.tracked, save.command.extent, save.stored
        name, memory = Name(extent.tokens, extent.salt), self._searches.memory
        if tracked.outdated:
            return
        if stored - {Tier.MEMORY}:
            self.events.stored(tracked, len(name.tokens))
        if memory is not None and Tier.MEMORY in stored:
            memory.saved(name)
            self.events.in_memory(tracked, dict(takewhile(lambda it: memory.holds(it[1]), memory.keys(name).items())))

    def _save(self, tracked: Tracked, tables: Tables, name: Name) -> Save | None:
        """A store writes only what it lacks."""
        tokens, tiers = self._blocks.floor(len(name.tokens)), self._searches.responsive()
        if not (tokens and tiers):
            return None
        return Save(
            new_id(), RequestBlocks(name.tokens[:tokens], tables, name.salt, tokens), tiers, tracked.passes, tracked.id
        )
