"""Checks of the numbers that callers pass. Each returns plain Python numbers, which are what the caller must keep."""

from __future__ import annotations

import itertools
import math
import operator
import struct
from array import array
from collections.abc import Iterable, Sized
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Annotated, Any

import msgspec
import numpy as np

MAX_INT = (1 << 63) - 1
MAX_TOKENS = 1 << 24
"""In a prompt, and blocks in a table. It is what stops an endless iterator."""

MAX_SECONDS = 10 * 365 * 86400.0
"""What a longer wait is cut to, since timers and frames take no infinity."""

_BATCH = 1 << 16


class _Integers(msgspec.Struct, array_like=True):
    items: list[Annotated[int, msgspec.Meta(ge=-MAX_INT - 1, le=MAX_INT)]]


class WrongType(TypeError, ValueError):
    """An argument is not the kind of number that was wanted. Callers may catch it as either."""


def as_int(name: str, value: object) -> int:
    """An integer of Python, numpy or torch that fits in 64 bits."""
    number = _integer(name, value)
    if not -MAX_INT - 1 <= number <= MAX_INT:
        raise ValueError(f"{name} must fit in 64 bits, unlike {_brief(number)}")
    return number


def require_int(name: str, value: object, least: int = 1, most: int = MAX_INT) -> int:
    number = _integer(name, value)
    if number < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {_brief(number)}")
    if number > most:
        raise ValueError(f"{name} must be at most {most}, not {_brief(number)}")
    return number


def as_limit(name: str, value: object, least: int = 1) -> int:
    """An upper bound, which may be of any size: one that can never be reached is cut to fit 64 bits."""
    return require_int(name, min(_integer(name, value), 1 << 62), least)


def as_float(name: str, value: object) -> float:
    """A real number of Python, numpy or torch. It may be infinite."""
    number = _scalar(value)
    if isinstance(number, bool) or not isinstance(number, Real | Decimal):
        raise WrongType(f"{name} must be a number, not {_brief(value)}")
    with suppress(OverflowError):
        if not math.isnan(number):
            return float(number)
    raise ValueError(f"{name} must be a number that a float can hold, not {_brief(number)}")


def as_seconds(name: str, value: object) -> float:
    if (seconds := as_float(name, value)) <= 0:
        raise ValueError(f"{name} must be a positive number of seconds, not {_brief(value)}")
    return min(seconds, MAX_SECONDS)


def int_array(name: str, values: Iterable[int], most: int = MAX_TOKENS) -> array[int]:
    """A list, tuple, range, iterator, array or tensor of at most `most` integers."""
    if (plain := _plain(values, most)) is not None:
        return array("q", struct.pack(f"{len(plain)}q", *plain))  # twice as fast as from the list
    if type(values) is np.ndarray and values.dtype == np.int64 and values.ndim == 1 and len(values) <= most:
        return array("q", values.tobytes())
    numbers = array("q")
    try:
        if isinstance(values, str | bytes | bytearray):
            raise TypeError(f"it is a {type(values).__name__}")
        if len(shape := getattr(values, "shape", [0])) != 1:
            raise TypeError(f"its shape is {tuple(shape)}")
        if fits := not isinstance(values, Sized) or len(values) <= most:
            rest = iter(values.tolist() if hasattr(values, "tolist") else values)
            while fits and (batch := list(itertools.islice(rest, _BATCH))):
                numbers.fromlist(_plain(batch, _BATCH) or [_integer("each", value) for value in batch])
                fits = len(numbers) <= most
    except (TypeError, OverflowError) as error:
        raise WrongType(f"{name} must be a flat sequence of 64-bit integers: {error}") from None
    if not fits:
        raise ValueError(f"{name} may have at most {most:,} items")
    return numbers


def int_list(name: str, values: Iterable[int]) -> list[int]:
    return _plain(values, MAX_TOKENS) or int_array(name, values).tolist()


def _plain(values: object, most: int) -> list[int] | None:
    """A copy, if it is a list of Python's own integers that fit. That is the usual case, and the quickest to check."""
    try:
        return msgspec.convert((values,), _Integers).items if isinstance(values, list) and len(values) <= most else None
    except msgspec.ValidationError:
        return None


def _integer(name: str, value: object) -> int:
    if type(value) is int:
        return value
    number = _scalar(value)
    if isinstance(number, bool) or not hasattr(number, "__index__") or hasattr(number, "shape"):
        raise WrongType(f"{name} must be an integer, not {_brief(value)}")
    return operator.index(number)


def _scalar(value: Any) -> Any:
    """The Python number in a numpy scalar, or in an array or tensor of one item."""
    return value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", [0])) == 1 else value


def _brief(value: Any) -> str:
    """For a message, in a time and length that don't grow with the value."""
    value = _scalar(value)
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a number of {value.bit_length():,} bits"
    if isinstance(value, str):
        return repr(value[:40])
    return repr(value) if isinstance(value, int | float | None) else f"this {type(value).__name__}"
