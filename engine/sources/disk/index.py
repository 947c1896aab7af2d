"""The SQLite index of a store: which entries have which files, their sizes and their order of use.

The files are the truth, and the index can be built again from them. A connection lasts for one operation,
so a store holds no descriptor, and can be used from any thread and after a fork.
"""

from __future__ import annotations

import errno
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from kvferry.engine.sources.disk.format import File, file_name
from kvferry.engine.sources.entries.catalog import BrokenIndex
from kvferry.engine.sources.entries.layout import Layout

_SCHEMA = """
PRAGMA page_size = 1024;
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE entries (
    key BLOB PRIMARY KEY, tokens INT NOT NULL, used INT NOT NULL, bytes INT NOT NULL, parts TEXT NOT NULL, base BLOB
) WITHOUT ROWID;
CREATE INDEX eviction ON entries (used, tokens DESC);
CREATE TABLE tails (base BLOB, tokens INT, count INT NOT NULL, PRIMARY KEY (base, tokens)) WITHOUT ROWID;
CREATE TABLE layouts (id TEXT PRIMARY KEY, text TEXT NOT NULL);
CREATE TABLE loose (name TEXT NOT NULL);
CREATE TABLE totals (bytes INT, clock INT, evicted INT, damaged INT, max_bytes INT);
INSERT INTO totals VALUES (0, 0, 0, 0, NULL);
COMMIT;
"""

_DISAGREES = """
SELECT base, tokens, count(*) FROM entries WHERE base NOT NULL GROUP BY base, tokens EXCEPT SELECT * FROM tails
UNION ALL SELECT bytes, 0, 0 FROM totals WHERE bytes != (SELECT coalesce(sum(bytes), 0) FROM entries)
"""

_BATCH = 512  # old builds of SQLite take 999 parameters
_ERRNOS = {
    sqlite3.SQLITE_BUSY: errno.EBUSY,
    sqlite3.SQLITE_CANTOPEN: errno.EIO,
    sqlite3.SQLITE_FULL: errno.ENOSPC,
    sqlite3.SQLITE_IOERR: errno.EIO,
    sqlite3.SQLITE_PERM: errno.EACCES,
    sqlite3.SQLITE_READONLY: errno.EROFS,
}


class Entry(NamedTuple):
    """`parts` lists its files, with spaces between."""

    key: bytes
    tokens: int
    used: int
    size_bytes: int
    parts: str
    base: bytes | None

    @property
    def names(self) -> list[str]:
        return [file_name(self.key, part) for part in self.parts.split()]


class Totals(NamedTuple):
    size_bytes: int
    clock: int
    evicted: int
    damaged: int
    max_bytes: int | None


@contextmanager
def connect(path: Path, wait_s: float, *, create: bool = False, unlocked: bool = False) -> Iterator[Index]:
    """Commits at the end, unless there is an error. Raises only OSError.

    An `unlocked` connection only reads, and may see half of another's commit.
    """
    uri = f"{path.as_uri()}?{'mode=ro&immutable=1' if unlocked else 'mode=rw'}"
    try:
        with closing(sqlite3.connect(uri, wait_s, uri=True)) as connection, connection:
            # The journal is enough against a killed process. A sync would also wait for the bulk writes around it.
            connection.execute("PRAGMA synchronous = OFF")
            if create:
                connection.executescript(_SCHEMA)
            yield Index(connection, path)
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        number = _ERRNOS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
        if number == errno.EROFS and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
            number = None  # it is the file's own header that forbids writing
        kind = OSError if number and path.exists() else BrokenIndex
        raise kind(number or errno.EIO, f"the store's index: {error}", str(path)) from None


class Index:
    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._path = path
        self._run = connection.execute
        self._run_many = connection.executemany
        self.commit = connection.commit

    def totals(self) -> Totals:
        """`size_bytes` includes the index itself, whose file keeps spare pages if a commit was killed at its end."""
        row = _checked(self._run("SELECT * FROM totals").fetchone(), int, int, int, int, int | None)
        pages, page_bytes = (self._run(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "page_size"))
        return Totals(row[0] + max(pages * page_bytes, self._path.stat().st_size), *row[1:])

    def count(self, total: str, amount: int) -> None:
        self._run(f"UPDATE totals SET {total} = {total} + ?", [amount])

    def set_cap(self, max_bytes: int) -> None:
        """Writes nothing if that is the cap already, so that a store opens on a full disk."""
        self._run("UPDATE totals SET max_bytes = :cap WHERE max_bytes IS NOT :cap", {"cap": max_bytes})

    def sound(self) -> bool:
        """Whether SQLite's structures hold together, and the other tables agree with the entries."""
        return self._run("PRAGMA integrity_check(1)").fetchone()[0] == "ok" and not self._run(_DISAGREES).fetchone()

    def get(self, key: bytes | None) -> Entry | None:
        row = self._run("SELECT * FROM entries WHERE key = ?", [key]).fetchone()
        return row and _entry(row)

    def parts(self, keys: Sequence[bytes]) -> dict[bytes, str]:
        return dict(self._among("SELECT key, parts FROM entries WHERE key IN", keys))

    def tails(self, bases: Sequence[bytes]) -> list[int]:
        """The positions at which some prompt that went through these entries has a tail."""
        return sorted(_checked(row, int)[0] for row in self._among("SELECT tokens FROM tails WHERE base IN", bases))

    def layout(self, layout_id: str) -> Layout:
        row = self._run("SELECT text FROM layouts WHERE id = ?", [layout_id]).fetchone()
        try:
            if (layout := Layout.parse(row[0])).id == layout_id:
                return layout
        except (TypeError, ValueError):
            pass
        raise sqlite3.DatabaseError(f"layout {layout_id!r} is damaged")

    def after(self, key: bytes) -> list[Entry]:
        """The next few entries in order of key."""
        return [_entry(row) for row in self._run(f"SELECT * FROM entries WHERE key > ? LIMIT {_BATCH}", [key])]

    def kinds(self) -> list[tuple[str, int, int]]:
        """Each list of parts that occurs, with its entries and their bytes."""
        rows = self._run("SELECT parts, count(*), sum(bytes) FROM entries GROUP BY parts")
        return [_checked(row, str, int, int) for row in rows]

    def oldest(self, count: int) -> list[Entry]:
        """A use marks a whole prefix alike, and the longest goes first. So no entry outlives one that it needs."""
        return [_entry(row) for row in self._run("SELECT * FROM entries ORDER BY used, tokens DESC LIMIT ?", [count])]

    def touch(self, keys: Iterable[bytes]) -> int:
        self.count("clock", 1)
        now = self.totals().clock
        self._run_many("UPDATE entries SET used = ? WHERE key = ?", ((now, key) for key in keys))
        return now

    def add(self, file: File, used: int) -> None:
        self._run("INSERT OR IGNORE INTO layouts VALUES (?, ?)", [file.layout.id, file.layout.text])
        old = self.get(file.key) or Entry(file.key, file.tokens, used, 0, "", file.base)
        parts = " ".join(sorted([*old.parts.split(), file.part]))
        self.put(old._replace(used=max(used, old.used), size_bytes=old.size_bytes + file.size_bytes, parts=parts))

    def put(self, entry: Entry) -> None:
        """Replace an entry, or remove it if it has no parts left."""
        old = self.get(entry.key)
        self.count("bytes", (entry.size_bytes if entry.parts else 0) - (old.size_bytes if old else 0))
        if entry.parts:
            self._run("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?)", entry)
        elif not self._run("DELETE FROM entries WHERE key = ?", [entry.key]).rowcount:
            raise sqlite3.DatabaseError("it lists an entry that it can't find")
        if entry.base is not None:
            place, change = (entry.base, entry.tokens), bool(entry.parts) - (old is not None)
            self._run("INSERT OR IGNORE INTO tails VALUES (?, ?, 0)", place)
            self._run("UPDATE tails SET count = count + ? WHERE base = ? AND tokens = ?", [change, *place])
            self._run("DELETE FROM tails WHERE base = ? AND tokens = ? AND count <= 0", place)

    def loosen(self, names: Iterable[str]) -> None:
        """Note files that may exist though no entry has them, so that a crash leaves none behind."""
        self._run_many("INSERT INTO loose VALUES (?)", ((name,) for name in names))

    def take_loose(self) -> list[str]:
        names = [name for (name,) in self._run("SELECT name FROM loose")]
        if names:
            self._run("DELETE FROM loose")
        return names

    def _among(self, query: str, keys: Sequence[bytes]) -> Iterator[Any]:
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            yield from self._run(f"{query} ({','.join('?' * len(batch))})", batch).fetchall()


def _entry(row: Any) -> Entry:
    return Entry(*_checked(row, bytes, int, int, int, str, bytes | None))


def _checked(row: Any, *kinds: Any) -> Any:
    """SQLite has no checksums, so damage can change a row's types or a table's columns."""
    if row is None or len(row) != len(kinds) or not all(map(isinstance, row, kinds)):
        raise sqlite3.DatabaseError("a row is damaged")
    return row
