"""A config's fields, as people save them: null is unset, and whatever is missing or malformed is named."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kvferry.engine.layout.checks import MAX_INT

MAX_FILE_BYTES = 16 << 20
MAX_LAYERS = 2048
MAX_ENTRIES = 2 * MAX_LAYERS
"""In an object or a list that is read. Some are walked for each layer."""

DTYPES = {
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "fp32": torch.float32,
    "float": torch.float32,
    "float64": torch.float64,
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e4m3fnuz": torch.float8_e4m3fnuz,
    "float8_e5m2": torch.float8_e5m2,
}


_DECLARE = """Declare its buffers instead, with your model's figures:
    buffers = [Buffer(f"{n}.{role}", layer=n, group="full", heads=8, width=128, dtype=torch.bfloat16)
               for n in range(32) for role in "kv"]
    spec = CacheSpec("my-model@r1", buffers, [Group("full")])
or, for plain attention:
    spec = CacheSpec.attention("my-model@r1", layers=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16)"""


def unknown(what: str) -> ValueError:
    return ValueError(f"kvferry does not know the cache of {what}, and will not guess its size.\n{_DECLARE}")


def spelling(value: object) -> str:
    return str(value).strip().lower().removeprefix("torch.")


def as_dtype(what: str, value: object) -> torch.dtype:
    if spelling(value) not in DTYPES:
        raise ValueError(f"{what} must be a floating-point dtype such as bfloat16, float16 or float32, not {value!r}")
    return DTYPES[spelling(value)]


@dataclass(frozen=True)
class Fields:
    """One object of a config. Methods take a field's spellings, and use the first that is set."""

    values: Mapping[str, Any]
    prefix: str = ""

    def __post_init__(self) -> None:
        if len(self.values) > MAX_ENTRIES:
            what = f"the config's {self.prefix[:-1]}" if self.prefix else "a config"
            raise ValueError(f"{what} must have at most {MAX_ENTRIES:,} fields, not {len(self.values):,}")

    @classmethod
    def load(cls, config: object) -> Fields:
        if isinstance(config, str | os.PathLike):
            config = _read(Path(config).expanduser())
        elif hasattr(config, "to_dict"):
            config = config.to_dict()
        if not isinstance(config, Mapping):
            raise ValueError(f"a config is a dict, a path or a transformers config, not {type(config).__name__}")
        return cls(config)

    def get(self, *names: str) -> Any:
        return self._find(names)[1]

    def number(self, *names: str, default: int | None = None, least: int = 1, most: int = MAX_INT) -> int:
        name, value = self._find(names)
        if value is None and default is not None:
            return default
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or value < least:
            raise self.complaint(name, f"a whole number of at least {least}")
        if value > most:
            raise self.complaint(name, f"at most {most:,}")
        return value

    def flag(self, name: str) -> bool:
        if self.get(name) not in (None, True, False):
            raise self.complaint(name, "true or false")
        return bool(self.get(name))

    def items(self, *names: str) -> list[Any]:
        """A list of numbers or names, or a pattern's letters."""
        name, value = self._find(names)
        if not isinstance(value, list | tuple | str) or not all(isinstance(item, int | float | str) for item in value):
            raise self.complaint(name, "a list of numbers or names")
        if len(value) > MAX_ENTRIES:
            raise self.complaint(name, f"at most {MAX_ENTRIES:,} entries long")
        return list(value)

    def dtype(self, *names: str) -> torch.dtype | None:
        name, value = self._find(names)
        return None if value in (None, "auto") else as_dtype(f"the config's {self.prefix}{name}", value)

    def section(self, name: str) -> Fields:
        """A nested object, which is empty if unset."""
        value = self.get(name)
        if value is not None and not isinstance(value, Mapping):
            raise self.complaint(name, "an object")
        return Fields(value or {}, f"{self.prefix}{name}.")

    def entry(self, name: str, index: int) -> Fields:
        """One object of a list that has one for each layer."""
        entries = self.get(name)
        if not isinstance(entries, list | tuple) or index >= len(entries) or not isinstance(entries[index], Mapping):
            raise self.complaint(name, "a list with an object for each layer")
        return Fields(entries[index], f"{self.prefix}{name}[{index}].")

    def with_values(self, values: Mapping[str, Any]) -> Fields:
        return Fields({**self.values, **values}, self.prefix)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Fields:
        return self.with_values({name: value for name, value in defaults.items() if self.get(name) is None})

    def complaint(self, name: str, wanted: str) -> ValueError:
        if self.get(name) is None:
            return ValueError(f"the config has no {self.prefix}{name}, which must be {wanted}")
        return ValueError(f"the config's {self.prefix}{name} must be {wanted}, not {self.get(name)!r:.200}")

    def _find(self, names: tuple[str, ...]) -> tuple[str, Any]:
        return next(((n, self.values[n]) for n in names if self.values.get(n) is not None), (names[0], None))


def _read(path: Path) -> Mapping[str, Any]:
    if path.is_dir():
        path /= "config.json"
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} does not exist: give a model's config.json, or its folder") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is too large to be a config.json")
    if data.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer: run `git lfs pull` to get the file itself")
    try:
        # The fields that matter are ASCII, so a stray byte in a description is no reason to refuse a file.
        config = json.loads(data.decode(json.detect_encoding(data), errors="replace"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error if data.strip() else 'it is empty'}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds a JSON {type(config).__name__}, where a config is one object")
    return config
