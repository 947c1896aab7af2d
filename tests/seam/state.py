"""Reads what an engine does not report."""


def holdings(engine):
    """What transfers hold in each of the protocol's tables. It can still be asked once the engine is closed."""
    return _node(engine).holdings()


def remembered_decisions(engine):
    """How many of its group's decisions a rank keeps for late callers."""
    return len(_node(engine).barrier.decisions)


def ballots_counted(engine):
    """On rank 0: how many ranks have voted, for each transfer that is not decided yet."""
    return [len(poll.ballots) for poll in _node(engine).barrier.polls.values()]


def options(engine):
    """The engine's options, as a debugger would find them."""
    return engine._lifetime._options


def _node(engine):
    return engine._lifetime._node


def hold_votes(monkeypatch, engine):
    """Rank 0 counts no other rank's vote until the result is called."""
    barrier, held = _node(engine).barrier, []
    count = barrier.on_vote
    monkeypatch.setattr(barrier, "on_vote", lambda *vote: held.append(vote))
    return lambda: [engine._lifetime._parts.transfers._inbox.call(count, *vote) for vote in held]
