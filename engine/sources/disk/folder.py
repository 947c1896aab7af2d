"""A store's folder, which any number of processes and specs may share.

One lock covers every change to the index and to the set of files. Bulk bytes are written outside it, as
drafts, and renamed into place. Readers take no lock: a file that goes from under them is a miss.
The lock's holder may be frozen, so only saves and upkeep wait long for it.
"""

from __future__ import annotations

import errno
import logging
import os
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from kvferry.engine.sources.disk import format
from kvferry.engine.sources.disk.format import File
from kvferry.engine.sources.disk.index import Entry, Index, connect
from kvferry.engine.sources.disk.locks import FolderLock, Stall, Wait, is_busy, locked_at_once
from kvferry.engine.sources.entries.catalog import BrokenIndex

log = logging.getLogger("kvferry")

T = TypeVar("T")

SAVE_WAIT = Wait(3.0, 30.0)
UPKEEP_WAIT = Wait(30.0, 30.0)
MEND_WAIT = Wait(0.5, 1.0)
"""For a load that has found damage."""

_OPEN_WAIT = Wait(0.1, 1.0)
_USE_WAIT = Wait(0.02, 0.02)
_READ_WAIT_S = 0.05
_MAX_UNCOUNTED_USES = 64
_READ_ONLY = errno.EROFS, errno.EACCES, errno.EPERM
_ROW_BYTES = 256  # about what a file adds to the index
_TRIM_ENTRIES = 256  # evicted under one hold of the lock


class Folder:
    """Everything lies in one subfolder, named for the format's version. Nothing outside it is touched."""

    def __init__(self, path: str | os.PathLike[str], max_bytes: int | None = None) -> None:
        if not os.fspath(path):
            raise ValueError("a store needs a folder, not an empty path")
        self.__setstate__({"path": Path(path).expanduser().absolute(), "_max_bytes": max_bytes})
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, "a store needs a folder, and this is a file", str(self.path))
        found = (re.fullmatch(r"kvferry-v([0-9]+)", child.name) for child in self.path.glob("kvferry-v*"))
        if (newest := max((int(match[1]) for match in found if match), default=0)) > format.VERSION:
            raise ValueError(
                f"the store at {self.path} has format version {newest}, and this kvferry knows only version "
                f"{format.VERSION}: upgrade kvferry, or use another folder"
            )
        if self.root.exists() and self.root.stat().st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "the store belongs to another user", str(self.root))

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "_max_bytes": self.max_bytes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The rest belongs to one process, so a pickle leaves it out. This does not touch the disk."""
        self.path: Path = state["path"]
        self.max_bytes: int | None = state["_max_bytes"]
        self.root = self.path / f"kvferry-v{format.VERSION}"
        self.entries = self.root / "entries"
        self._drafts = self.root / "drafts"
        self._index = self.root / "index.sqlite"
        self._lock = FolderLock(self.root, partial(_changed_ns, self._index))
        self._reads, self._writes = Stall(), Stall()  # of SQLite's own locks
        self._unset_cap: int | None = None
        self._uses: deque[Sequence[bytes]] = deque(maxlen=_MAX_UNCOUNTED_USES)

    def open(self) -> None:
        """Create the store, set its cap and evict down to that. If it is locked, the next change sets the cap."""
        self._unset_cap = self.max_bytes
        try:
            self.trim(wait=_OPEN_WAIT)
        except OSError as error:
            if error.errno in _READ_ONLY and self._index.exists():
                self.read(Index.totals)
            elif not is_busy(error):
                raise

    def read(self, action: Callable[[Index], T]) -> T:
        """Beside a writer that has stopped, the answer may rest on half of its commit. No file's check does."""
        try:
            with self._reads.attempt(_READ_WAIT_S) as wait_s, connect(self._index, wait_s) as index:
                return action(index)
        except OSError as error:
            if not is_busy(error) and error.errno != errno.EROFS:  # a read-only store can't undo a commit
                raise
            with suppress(OSError), connect(self._index, 0, unlocked=True) as index:
                return action(index)
            raise

    def read_settled(self, action: Callable[[Index], T]) -> T:
        """For upkeep, which must not take half of a commit for damage."""
        with connect(self._index, UPKEEP_WAIT.stalled_s) as index:
            return action(index)

    def change(self, action: Callable[[Index], T], wait: Wait = SAVE_WAIT) -> T:
        """Run under the lock, after clearing up what a killed process left. A broken index is built again."""

        def run() -> T:
            with self._writes.attempt(wait.stalled_s) as wait_s, connect(self._index, wait_s) as index:
                self._catch_up(index)
                self._remove_loose(index)
                result = action(index)
                self._remove_loose(index)
                return result

        with self._locked(wait):
            try:
                return run()
            except BrokenIndex:
                self._rebuild()
                return run()

    def count_use(self, keys: Sequence[bytes]) -> None:
        """Never raises, since a full disk can still be read. If the store is locked, the next change counts it."""
        self._uses.append(keys)
        with suppress(OSError):
            self.change(lambda index: None, _USE_WAIT)

    def cap(self, index: Index) -> int | None:
        """The lower of the cap that this process asked for and the one that was last set."""
        return min((cap for cap in (self.max_bytes, index.totals().max_bytes) if cap is not None), default=None)

    def trim(
        self, max_bytes: int | None = None, progress: Callable[[int], object] = int, wait: Wait = UPKEEP_WAIT
    ) -> None:
        """Evict down to this size, or else to the cap. `progress` is told the bytes that each step frees."""

        def step(index: Index) -> int:
            self._sweep_drafts()
            size_bytes, cap = index.totals().size_bytes, self.cap(index) if max_bytes is None else max_bytes
            if cap is None or size_bytes <= cap:
                return 0
            victims, freed = [], 0
            for entry in index.oldest(_TRIM_ENTRIES):
                if size_bytes - freed > cap:
                    victims.append(entry)
                    freed += entry.size_bytes
            # The files go first, because on a full disk the index can't change until they have.
            self._unlink(name for entry in victims for name in entry.names)
            for entry in victims:
                self._drop(index, entry)
            return freed

        while freed := self.change(step, wait):
            progress(freed)

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """A folder for drafts. It is locked while in use, so others can tell when its process has died."""
        with ExitStack() as stack:
            with self._locked(SAVE_WAIT):
                self._sweep_drafts()
                folder = Path(tempfile.mkdtemp(dir=self._drafts))
                stack.enter_context(locked_at_once(folder))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder

    def make_room(self, index: Index, files: Sequence[File], parent: bytes | None, used: int) -> tuple[int, int]:
        """Evict for some files of one prompt, in order. Returns how many of them fit, and their time of use.

        They are as old as the entry before them, and displace only what would be evicted sooner than they.
        """
        if parent is not None:
            if (entry := index.get(parent)) is None:
                return 0, used
            used = entry.used
        if (cap := self.cap(index)) is not None:
            for count, file in enumerate(files):
                cap -= file.size_bytes + _ROW_BYTES
                if cap < 0 or not self._evict(index, cap, (used, -files[-1].tokens)):
                    return count, used
        return len(files), used

    def publish(self, index: Index, drafts: Path, files: Sequence[File], parent: bytes | None, used: int) -> int:
        """Move drafts into place, and return how many there was room for."""
        count, used = self.make_room(index, files, parent, used)
        self._remove_loose(index)
        held = index.parts([file.key for file in files[:count]])
        fresh = [file for file in files[:count] if file.part not in held.get(file.key, "").split()]
        index.loosen(file.name for file in fresh)
        index.commit()
        for file in fresh:
            target = self.entries / file.name
            target.parent.mkdir(0o700, exist_ok=True)
            (drafts / target.name).rename(target)
        index.take_loose()
        for file in fresh:
            index.add(file, used)
        index.commit()
        if (cap := self.cap(index)) is not None:  # the index may have grown by more than was allowed for
            self._evict(index, cap)
        return count

    def verify(self, name: str) -> File | None:
        """None for a file that is missing or damaged."""
        try:
            return format.verify(self.entries / name)
        except OSError as error:
            if is_damage(error):
                return None
            raise

    def discard(self, suspects: Iterable[File], wait: Wait = SAVE_WAIT) -> int:
        """Remove and count those that are missing or damaged, unless another process has seen to them."""

        def run(file: File, index: Index) -> bool:
            entry = index.get(file.key)
            if entry is None or file.part not in entry.parts.split() or self.verify(file.name) == file:
                return False
            log.warning("dropping %s from the store: it is missing or damaged", self.entries / file.name)
            rest = " ".join(part for part in entry.parts.split() if part != file.part)
            index.put(entry._replace(parts=rest, size_bytes=entry.size_bytes - file.size_bytes))
            index.loosen([file.name])
            index.count("damaged", 1)
            return True

        return sum(self.change(partial(run, file), wait) for file in suspects)

    def files(self) -> Iterator[Path]:
        """Every file that is named like an entry's, whatever the index says."""
        for folder in sorted(self.entries.glob("[0-9a-f][0-9a-f]/")):
            yield from (path for path in sorted(folder.iterdir()) if format.NAME.fullmatch(path.name))

    def rebuild(self) -> None:
        with self._locked(UPKEEP_WAIT):
            self._rebuild()

    def _catch_up(self, index: Index) -> None:
        """Write what could not be written when it happened."""
        if self._unset_cap is not None:
            index.set_cap(self._unset_cap)
            index.commit()
            self._unset_cap = None
        for _ in range(len(self._uses)):
            index.touch(self._uses.popleft())

    def _evict(self, index: Index, max_bytes: int, before: tuple[int, int] | None = None) -> bool:
        while index.totals().size_bytes > max_bytes:
            entry = next(iter(index.oldest(1)), None)
            if entry is None or (before is not None and (entry.used, -entry.tokens) >= before):
                return False
            self._drop(index, entry)
        return True

    def _drop(self, index: Index, entry: Entry) -> None:
        index.put(entry._replace(parts=""))
        index.loosen(entry.names)
        index.count("evicted", 1)

    def _remove_loose(self, index: Index) -> None:
        index.commit()  # no file goes while an entry could still come back to it
        self._unlink(index.take_loose())
        index.commit()

    def _unlink(self, names: Iterable[str]) -> None:
        """Whatever a damaged index says, only files of entries go."""
        for name in names:
            if format.NAME.fullmatch(base := str(name).rpartition("/")[2]):
                (self.entries / base[:2] / base).unlink(missing_ok=True)

    def _sweep_drafts(self) -> None:
        for folder in self._drafts.iterdir():
            with suppress(OSError), locked_at_once(folder):
                shutil.rmtree(folder)

    def _rebuild(self) -> None:
        """Index the files that are there. Their order of use is lost."""
        kept = None
        with suppress(OSError):
            kept = self.read(Index.totals)
        draft = self._index.with_suffix(".new")
        for path in draft, Path(f"{draft}-journal"), self._index, Path(f"{self._index}-journal"):
            path.unlink(missing_ok=True)
        draft.touch(0o600)
        with connect(draft, 0, create=True) as index:
            if (cap := (kept and kept.max_bytes) or self.max_bytes) is not None:
                index.set_cap(cap)
            index.count("evicted", kept.evicted if kept else 0)
            index.count("damaged", kept.damaged if kept else 0)
            for path in self.files():
                if (file := format.identify(path)) is None:
                    path.unlink()
                    index.count("damaged", 1)
                else:
                    index.add(file, 0)
        draft.rename(self._index)

    @contextmanager
    def _locked(self, wait: Wait) -> Iterator[None]:
        for folder in self.path, self.root, self.entries, self._drafts:  # also if they were deleted while in use
            if not folder.is_dir():
                folder.mkdir(0o700, parents=True, exist_ok=True)
        with self._lock.held(wait):
            yield


def is_damage(error: OSError) -> bool:
    """Whether an error tells of the file, and not of this process or the machine."""
    return error.errno in (errno.ENOENT, errno.EIO, errno.EBADMSG)


def _changed_ns(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return None
