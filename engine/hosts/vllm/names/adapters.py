"""Names LoRA adapters by their files. The files are read on other threads, so no method waits for a disk."""

from __future__ import annotations

import hashlib
import threading
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from kvferry.engine.hosts.common.checkpoints import folder_of

READ_S = 2.0
"""An adapter has no name while a look at its files has lasted this long."""


class Adapter(NamedTuple):
    """A digest of a LoRA adapter's files, if it is known, and how often the adapter was replaced."""

    digest: str | None
    changes: int


class Adapters:
    """Takes vLLM's `LoRARequest` objects. A worker reads an adapter's files again whenever it has dropped it."""

    def __init__(self) -> None:
        self._reading: dict[str, float] = {}  # by path: when its thread began
        self._read: dict[str, tuple[float, str | None]] = {}  # by path: when the last read began, and its digest
        self._loaded: dict[int, str | None] = {}  # by id: the digest of what the workers hold
        self._loaded_s: dict[int, float] = {}  # by id: when the workers last loaded it on request
        self._known: dict[tuple[str, str], Adapter] = {}  # by name and path, which is what vLLM's keys hold

    def check(self, lora: Any, since_s: float) -> Adapter | None:
        """The adapter, by a look at its files that began after `since_s`, or None to be asked again."""
        path, since_s = lora.lora_path, max(since_s, self._loaded_s.get(lora.lora_int_id, since_s))
        if path in self._read and (read := self._read[path])[0] >= since_s:
            return self._record(lora, read[1])
        if (start_s := self._reading.get(path)) is None:
            start_s = self._reading[path] = time.monotonic()
            with suppress(RuntimeError):  # the process is out of threads, which counts as a hung disk
                threading.Thread(target=self._read_files, args=(path,), name="kvferry-adapter", daemon=True).start()
        if time.monotonic() - start_s > READ_S:
            return self._record(lora, None)._replace(digest=None)
        return None

    def known(self, lora: Any) -> Adapter | None:
        return self._known.get((lora.lora_name, lora.lora_path))

    def loaded(self, lora: Any, digest: str | None) -> None:
        """The workers were asked to load it, and found files with this digest."""
        if lora.load_inplace:
            self.removed(lora.lora_int_id)
        self._loaded_s[lora.lora_int_id] = time.monotonic()
        self._record(lora, digest)

    def removed(self, lora_id: int) -> None:
        self._loaded.pop(lora_id, None)

    def _record(self, lora: Any, digest: str | None) -> Adapter:
        if digest not in (self._loaded.setdefault(lora.lora_int_id, digest), None):
            self._loaded[lora.lora_int_id] = None
        names, digest = (lora.lora_name, lora.lora_path), self._loaded[lora.lora_int_id]
        known = self._known.setdefault(names, Adapter(digest, 0))
        if known.digest != digest:
            self._known[names] = Adapter(digest, known.changes + 1)
        return self._known[names]

    def _read_files(self, path: str) -> None:
        self._read[path] = self._reading[path], digest_adapter(path)
        del self._reading[path]


def digest_adapter(path: str) -> str | None:
    """It waits for the disk, but reads only files whose size or times are new."""
    with suppress(OSError):
        folder = folder_of(path, "adapter_config.json")
        if files := sorted(folder.glob("adapter_*")) if folder else []:
            stats = [(it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for it in map(Path.stat, files)]
            return hashlib.sha256(b"".join(map(_digest_file, files, stats))).hexdigest()
    return None


@lru_cache(1 << 14)
def _digest_file(path: Path, _stat: object) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
