"""Lowers the protocol's limits, to what a test can reach in a moment."""

from kvferry.engine.protocol import limits


def lower(monkeypatch, **values):
    """By their names in `protocol.limits`."""
    for name, value in values.items():
        monkeypatch.setattr(limits, name, value)


def give_up_rank_0_after(monkeypatch, seconds):
    """Counted from a rank's own deadline."""
    monkeypatch.setattr(limits, "leader_grace_s", lambda timeout_s: seconds)
