"""A list and a dict that only their PrefixCache changes. They compare, copy and pickle as the plain kinds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError("a reserved extent's tokens and blocks are read-only; use `cache.extend`, or change a copy")


class SealedList(list[int]):
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def grow(self, values: Iterable[int]) -> None:
        super().extend(values)

    def put(self, index: int, value: int) -> None:
        super().__setitem__(index, value)

    def cut(self, length: int) -> list[int]:
        """Returns what was cut off."""
        rest = self[length:]
        super().__delitem__(slice(length, None))
        return rest

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class SealedDict(dict[str, SealedList]):
    pop = popitem = clear = update = setdefault = __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
