"""Looking after a store as a whole, whatever specs it holds. Each of these is safe while engines use the folder."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from kvferry.engine.sources.disk import format
from kvferry.engine.sources.disk.folder import UPKEEP_WAIT, Folder
from kvferry.engine.sources.disk.index import Index
from kvferry.engine.sources.entries.catalog import BrokenIndex


def stats(folder: Folder) -> dict[str, Any]:
    def gather(index: Index) -> dict[str, Any]:
        totals = index.totals()
        specs: dict[str, dict[str, Any]] = {}
        for parts, entries, size_bytes in index.kinds():
            layout = index.layout(parts.partition("-")[0])
            empty = {"model": layout.model, "fingerprint": layout.fingerprint, "entries": 0, "files": 0, "bytes": 0}
            spec = specs.setdefault(layout.fingerprint, empty)
            spec["entries"] += entries
            spec["files"] += entries * len(parts.split())
            spec["bytes"] += size_bytes
        return {
            "path": str(folder.path),
            "version": format.VERSION,
            "entries": sum(spec["entries"] for spec in specs.values()),
            "files": sum(spec["files"] for spec in specs.values()),
            "bytes": totals.size_bytes,
            "max_bytes": folder.cap(index),
            "evicted": totals.evicted,
            "damaged": totals.damaged,
            "specs": sorted(specs.values(), key=lambda spec: -spec["bytes"]),
        }

    try:
        return folder.read(gather)
    except BrokenIndex:
        return folder.change(gather)


def size_bytes(folder: Folder) -> int | None:
    """None if the index can't say. Unlike `stats`, this mends nothing."""
    with suppress(OSError):
        return folder.read(Index.totals).size_bytes
    return None


def check(folder: Folder, *, repair: bool, progress: Callable[[int], object] = int) -> dict[str, Any]:
    """Compare every file with its digests, and the index with the files. `progress` is told of each file's bytes.

    To `repair` is to remove the damaged files, and to build the index again if anything was wrong.
    """
    checked, damaged, missing, unindexed = 0, [], [], []
    sound = False
    with suppress(BrokenIndex):
        sound = folder.read_settled(Index.sound) and folder.read_settled(Index.totals) is not None
    for path in folder.files():
        name = f"{path.parent.name}/{path.name}"
        if (file := folder.verify(name)) is not None:
            progress(file.size_bytes)
            if sound and not folder.read_settled(partial(_listed, name)):
                unindexed.append(name)
        elif path.exists():  # or else it was evicted meanwhile
            damaged.append(name)
        checked += 1
    key = b""
    while sound and (entries := folder.read_settled(partial(Index.after, key=key))):
        missing += [name for entry in entries for name in entry.names if not (folder.entries / name).exists()]
        key = entries[-1].key

    def confirm(index: Index) -> None:
        """Without the lock, a save or an eviction in progress looks like a fault."""
        unindexed[:] = [name for name in unindexed if not _listed(name, index) and (folder.entries / name).exists()]
        missing[:] = [name for name in missing if _listed(name, index) and not (folder.entries / name).exists()]

    def remove(index: Index) -> None:
        for name in damaged:
            if folder.verify(name) is None:
                (folder.entries / name).unlink(missing_ok=True)
        index.count("damaged", len(damaged) + len(missing))

    if missing or unindexed:
        folder.change(confirm, UPKEEP_WAIT)
    ok = sound and not (damaged or missing or unindexed)
    if repair and not ok:
        folder.change(remove, UPKEEP_WAIT)
        folder.rebuild()
        folder.trim()
    found = {"damaged": damaged, "missing": missing, "unindexed": unindexed, "index_damaged": not sound}
    return {"ok": ok, "checked": checked, **found, "repaired": repair and not ok}


def _listed(name: str, index: Index) -> bool:
    entry = index.get(bytes.fromhex(name[3:67]))
    return entry is not None and name in entry.names
