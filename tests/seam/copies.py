"""The copies between a pool's pages and staging."""

import threading

import msgspec

from kvferry.engine.copy import queue
from kvferry.engine.copy.copier import Copier
from kvferry.engine.planes.connections import Connections
from kvferry.engine.protocol import context, limits
from kvferry.engine.protocol.actions import Audit


def copy_on_the_thread(monkeypatch):
    """Chunks as small as those of the tests would otherwise be copied on the loop."""
    monkeypatch.setattr(queue, "INLINE_BYTES", 0)


def shrink_staging(monkeypatch):
    """Staging then holds a few chunks, however small they are."""
    monkeypatch.setattr(context, "ROUTE_ROW_BYTES", 1)
    monkeypatch.setattr(limits, "RESERVED_LINKS", 0)


def before_copy(monkeypatch, step, hook):
    """Each "digest", "gather" or "scatter" first calls `hook(role, id, first_row)`, which may block or raise."""
    copy = getattr(Copier, step)

    def hooked(copier, job, *rest):
        hook(job.key.role, job.key.id, job.rows.start)
        return copy(copier, job, *rest)

    monkeypatch.setattr(Copier, step, hooked)


def before_read(monkeypatch, hook):
    """A receiver calls `hook()` on its loop before it asks a data plane for a chunk. Only later engines do."""
    read = Connections.read

    def hooked(connections, job):
        hook()
        return read(connections, job)

    monkeypatch.setattr(Connections, "read", hooked)


def misdirect_one_write(monkeypatch, first_row, block, engine=None):
    """The first chunk that starts at this row goes to another block, and reports what its own block holds.

    With an `engine`, only its chunks count. Returns a list that is empty until then.
    """
    scatter, strayed, once = Copier.scatter, [], threading.Lock()

    def astray(copier, job, origin, after):
        meant = engine is None or copier is engine._lifetime._parts.copies._copier
        if job.rows.start != first_row or not meant or not once.acquire(blocking=False):
            return scatter(copier, job, origin, after)
        strayed.append(scatter(copier, msgspec.structs.replace(job, blocks=job.blocks * 0 + block), origin, after))
        return copier.digest(Audit(job.key, job.route, job.rows, job.blocks, job.by_head), after)

    monkeypatch.setattr(Copier, "scatter", astray)
    return strayed
