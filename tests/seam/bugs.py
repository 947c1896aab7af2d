"""Plants a bug in the protocol or the prefix cache, for a test to show that it would be noticed."""

from kvferry.engine import PrefixCache
from kvferry.engine.protocol.group.barrier import Barrier
from kvferry.engine.protocol.node import Node
from kvferry.engine.protocol.receive.fetch import PeerFetch
from kvferry.engine.protocol.receive.ledger import Ledger


def check_nothing(monkeypatch):
    """Receivers check neither digests, nor coverage, nor totals."""
    for owner, name in (Ledger, "clean"), (Ledger, "record"), (PeerFetch, "adds_up"):
        monkeypatch.setattr(owner, name, lambda *_: True)


def skip_the_vote(monkeypatch):
    """Each rank takes its own finding for its group's verdict."""
    monkeypatch.setattr(Barrier, "vote", lambda self, key, ballot, _: self.abandon(key, ballot.outcome))


def raise_on_advance(monkeypatch):
    """The protocol raises ZeroDivisionError, as it would for a broken invariant."""
    monkeypatch.setattr(Node, "advance", lambda *_: 1 / 0)


def commit_without_verdict(monkeypatch):
    """Prefix caches admit the whole prompt, whatever the verdict says."""
    monkeypatch.setattr(
        PrefixCache, "commit", lambda cache, extent, _: cache.commit_computed(extent, start=0, end=len(extent.tokens))
    )
