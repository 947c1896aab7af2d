"""What each kind of cache holds, and where a request can resume from it.

Code elsewhere asks a group's `rules` and never its kind, so a new kind is a class here and an entry in `RULES`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import ClassVar, Literal

Kind = Literal["full", "window", "chunked", "compressed", "opaque", "state"]


class Rules:
    """The rules of one group, whose `tokens` is `size`. This base class is full attention: a row for each token."""

    takes_size: ClassVar[bool] = False
    slides: ClassVar[bool] = False
    """Only the last rows matter, so a holder may lack the earlier ones."""
    one_position: ClassVar[bool] = False
    """It is valid at one position only, and takes one slot, whatever the length."""
    rewritten: ClassVar[bool] = False
    """The next token changes the last row in place. Such a row is a block of its own."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.row_tokens = 1

    @property
    def grows(self) -> bool:
        """Whether every row since the start is needed. Only such rows can be sent before the prompt's end."""
        return not self.slides and not self.one_position

    def rows(self, tokens: int, have: int) -> range:
        """The rows needed to resume after `tokens` tokens, by a holder that could resume after fewer, `have`."""
        return range(have // self.row_tokens, tokens // self.row_tokens)

    def tokens_of(self, rows: range, tokens: int) -> range:
        """The tokens that these rows stand for, in a cache of `tokens` tokens."""
        return range(rows.start * self.row_tokens, min(tokens, rows.stop * self.row_tokens))


class WindowRules(Rules):
    """A row for each token, of which the next token attends to the last `size`."""

    takes_size = slides = True

    def rows(self, tokens: int, have: int) -> range:
        return range(max(have, tokens - self.size), tokens)


class ChunkedRules(Rules):
    """A row for each token. The next token attends to those of its own chunk, and a chunk has `size` tokens."""

    takes_size = slides = True

    def rows(self, tokens: int, have: int) -> range:
        return range(max(have, tokens - tokens % self.size), tokens)


class CompressedRules(Rules):
    """A row for each `size` tokens, once they are all there."""

    takes_size = True

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.row_tokens = size


class OpaqueRules(CompressedRules):
    """A row for each block of `size` tokens, in a packing that can't be cut by token."""

    rewritten = True

    def rows(self, tokens: int, have: int) -> range:
        return range(have // self.size, -(-tokens // self.size))


class StateRules(Rules):
    """One row of recurrent state for a request."""

    one_position = rewritten = True

    def rows(self, tokens: int, have: int) -> range:
        return range(1)

    def tokens_of(self, rows: range, tokens: int) -> range:
        return range(tokens)


RULES: dict[Kind, type[Rules]] = {
    "full": Rules,
    "window": WindowRules,
    "chunked": ChunkedRules,
    "compressed": CompressedRules,
    "opaque": OpaqueRules,
    "state": StateRules,
}


class Resume:
    """Where a request can resume from all the groups of a cache together."""

    def __init__(self, groups: Iterable[Rules]) -> None:
        self._groups = tuple(groups)
        self.step_tokens = math.lcm(*(rules.row_tokens for rules in self._groups))
        """The distance between positions at which no group is in the middle of a row."""
        self.slides = any(rules.slides for rules in self._groups)
        self.one_position = any(rules.one_position for rules in self._groups)
        self.rewritten = any(rules.rewritten for rules in self._groups)
        self.grows = all(rules.grows for rules in self._groups)

    def serves_prefix(self, tokens: int) -> bool:
        """Whether a longer cache has the rows for resuming after `tokens`, if it has kept its windows."""
        return not self.one_position and not (self.rewritten and tokens % self.step_tokens)

    def floor(self, valid: int, length: int, checkpoint: int) -> int:
        """Where a request of `length` tokens can resume, whatever a receive does to the rows after its `valid` ones.

        `checkpoint` is where its recurrent state can be restored to.
        """
        if valid == length:
            return valid
        if self.one_position:
            return checkpoint
        if self.rewritten and (partial := valid % self.step_tokens):  # that block is written whole
            return 0 if self.slides else valid - partial
        return valid

    def after_failure(self, valid: int, floor: int, intact: int, target: int) -> int:
        """Where a request can resume if only `intact` tokens count, of a receive from `valid` to `target`."""
        if self.one_position or any(rules.slides and rules.rows(target, 0).start > valid for rules in self._groups):
            return floor
        tokens = intact - intact % self.step_tokens
        return tokens if tokens >= valid else floor  # windows are held at `valid`, not before it
