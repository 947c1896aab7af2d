"""Replace several files of a folder in one step, so that a reader or a crash sees all the old ones or all the new.

Each file is a link into `.current`, itself a link to a folder that never changes. One rename replaces that link.
"""

from __future__ import annotations

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from kvferry.engine.cli.errors import CommandError, UsageError

_CURRENT = ".current"
_OWN = re.compile(r"\.kvferry-[0-9a-f]{12}")


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Create the folder and lock it. The lock ends with the process."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file: give --out a folder")
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another `kvferry collect` is writing to {folder}") from None
        yield
    finally:
        os.close(descriptor)


def publish(folder: Path, files: Mapping[str, bytes]) -> None:
    """For the `sole_writer` only."""
    current = folder / _CURRENT
    if not _replaceable(current, files):
        raise UsageError(f"{current} is not `kvferry collect`'s, which needs that name: give --out another folder")
    linked = [(folder / name).is_symlink() and (folder / name).readlink() == Path(_CURRENT, name) for name in files]
    if not all(linked) or not current.is_symlink():
        _convert_to_links(folder, list(files))
    snapshot = _switch(folder, files)
    for leftover in list(folder.iterdir()):
        if leftover != snapshot and _OWN.fullmatch(leftover.name):
            _remove(leftover)


def dangling(folder: Path, name: str) -> bool:
    """Whether a published file was copied or moved here without what it links to."""
    return (folder / name).is_symlink() and not (folder / name).exists() and not (folder / _CURRENT).exists()


def _replaceable(current: Path, names: Iterable[str]) -> bool:
    """Whether it is absent, our link, or the folder that a copy made of that link."""
    if current.is_symlink():
        return bool(_OWN.fullmatch(current.readlink().name))
    return {path.name for path in current.iterdir()} <= set(names) if current.is_dir() else not current.exists()


def _convert_to_links(folder: Path, names: list[str]) -> None:
    """Turn the names into links without changing what they show: nothing at first, or a copied folder's files."""
    shown = {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}
    if not (folder / _CURRENT).is_symlink():
        for name, data in shown.items():  # it is about to go, so nothing may lead into it
            _write(draft := _new_path(folder), data)
            draft.replace(folder / name)
        _remove(folder / _CURRENT)
    _switch(folder, shown)
    for name in names:
        _link(folder / name, Path(_CURRENT, name))


def _switch(folder: Path, files: Mapping[str, bytes]) -> Path:
    snapshot = _new_path(folder)
    snapshot.mkdir()
    for name, data in files.items():
        _write(snapshot / name, data)
    _sync(snapshot)
    _link(folder / _CURRENT, Path(snapshot.name))
    return snapshot


def _new_path(folder: Path) -> Path:
    return folder / f".kvferry-{secrets.token_hex(6)}"


def _link(path: Path, target: Path) -> None:
    draft = _new_path(path.parent)
    try:
        draft.symlink_to(target)
    except OSError as error:
        raise CommandError(
            f"can't make a symbolic link in {path.parent} ({error.strerror}): collect on a local disk, then copy"
        ) from None
    draft.replace(path)
    _sync(path.parent)


def _write(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
