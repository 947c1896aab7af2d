"""The disk store, and the system calls beneath it."""

import errno
import os
import sqlite3

from kvferry.engine.sources.disk import folder, format, sink

SAVING_CODE = folder.__file__, sink.__file__
"""The source files whose lines change a store's folder."""


def drop_seals(monkeypatch):
    """A file's digests are no longer tied to its prompt."""
    monkeypatch.setattr(format.File, "seal", 0)


def before_read(monkeypatch, hook):
    """Each read of a file's rows first calls `hook()`, which may block or raise."""
    read = os.preadv

    def hooked(*arguments):
        hook()
        return read(*arguments)

    monkeypatch.setattr(os, "preadv", hooked)


def run_out_of_descriptors(monkeypatch):
    """Reading a file's rows fails, while the index and the sockets still work."""

    def fail():
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    before_read(monkeypatch, fail)


def become_another_user(monkeypatch):
    """As far as the check of a folder's owner can tell. Really doing so takes root."""
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)


def record_index_steps(monkeypatch):
    """Returns a list that gains an item for each instruction that SQLite runs on a new connection."""
    connect, steps = sqlite3.connect, []

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(1), 1)
        return connection

    monkeypatch.setattr(sqlite3, "connect", counting)
    return steps
