"""Each transfer's states as a table. A pair that is not listed is a bug: it raises and changes nothing.

A receive is SUSPECT from its first failed check, since a stray write may have spoilt rows that had passed. From there
only an audit, which reads everything back, leads to a yes.

An outcome and the pages' release are separate things. DRAINING waits for copies before the vote, because a
write in flight could still spoil what the vote vouches for. CLOSING waits for them after a decision that
came early, because the caller reuses the pages as soon as the handle is DONE.
"""

from __future__ import annotations

from enum import StrEnum, auto
from typing import TypeAlias


class State(StrEnum):
    QUEUED = auto()
    CONNECTING = auto()
    ASKING = auto()
    OFFERED = auto()
    COPYING = auto()
    SUSPECT = auto()
    AUDITING = auto()
    DRAINING = auto()
    VOTED = auto()
    CLOSING = auto()
    DONE = auto()


PHASES = {state: state for state in State} | {State.SUSPECT: State.COPYING}
"""The name under which reports count the time in each state."""


class Event(StrEnum):
    START = auto()  # the caller gave an extent
    FETCH = auto()  # an attempt begins
    NEXT = auto()  # a fetch has finished with one source
    RESTART = auto()  # a store has fewer tokens than were asked for, so all is fetched anew
    MISMATCH = auto()  # something failed a check
    AUDIT = auto()  # a suspect attempt has ended
    JUDGED = auto()  # this rank's work is over
    ABORT = auto()  # a cancel, a deadline, a refusal or a lost peer
    DECIDED = auto()  # rank 0 has spoken, or the group broke
    COPIES_STOPPED = auto()


Table: TypeAlias = dict[tuple[State, Event], State]

_ENDING: Table = {
    (State.VOTED, Event.ABORT): State.VOTED,
    (State.VOTED, Event.DECIDED): State.CLOSING,
    (State.CLOSING, Event.ABORT): State.CLOSING,
    (State.CLOSING, Event.COPIES_STOPPED): State.DONE,
}

_WRITING: Table = {
    (State.COPYING, Event.JUDGED): State.VOTED,
    (State.COPYING, Event.ABORT): State.DRAINING,
    (State.COPYING, Event.DECIDED): State.CLOSING,
    (State.DRAINING, Event.ABORT): State.DRAINING,
    (State.DRAINING, Event.COPIES_STOPPED): State.VOTED,
    (State.DRAINING, Event.DECIDED): State.CLOSING,
}

RECEIVE: Table = {
    (State.QUEUED, Event.START): State.CONNECTING,
    (State.QUEUED, Event.ABORT): State.DRAINING,
    (State.QUEUED, Event.DECIDED): State.CLOSING,
    (State.CONNECTING, Event.FETCH): State.COPYING,
    (State.CONNECTING, Event.ABORT): State.DRAINING,
    (State.CONNECTING, Event.DECIDED): State.CLOSING,
    (State.COPYING, Event.RESTART): State.COPYING,
    (State.COPYING, Event.MISMATCH): State.SUSPECT,
    (State.SUSPECT, Event.RESTART): State.COPYING,
    (State.SUSPECT, Event.MISMATCH): State.SUSPECT,
    (State.SUSPECT, Event.AUDIT): State.AUDITING,
    (State.SUSPECT, Event.ABORT): State.DRAINING,
    (State.SUSPECT, Event.DECIDED): State.CLOSING,
    (State.AUDITING, Event.FETCH): State.SUSPECT,
    (State.AUDITING, Event.JUDGED): State.VOTED,
    (State.AUDITING, Event.ABORT): State.DRAINING,
    (State.AUDITING, Event.DECIDED): State.CLOSING,
    **_WRITING,
    (State.VOTED, Event.START): State.VOTED,
    **_ENDING,
}

FETCH: Table = {
    (State.ASKING, Event.FETCH): State.COPYING,
    (State.ASKING, Event.JUDGED): State.VOTED,
    (State.ASKING, Event.ABORT): State.DRAINING,
    (State.ASKING, Event.DECIDED): State.CLOSING,
    (State.COPYING, Event.NEXT): State.ASKING,
    (State.COPYING, Event.AUDIT): State.AUDITING,
    (State.AUDITING, Event.NEXT): State.ASKING,
    (State.AUDITING, Event.ABORT): State.DRAINING,
    (State.AUDITING, Event.DECIDED): State.CLOSING,
    **{pair: state for pair, state in _WRITING.items() if pair != (State.COPYING, Event.JUDGED)},
    **_ENDING,
}

SEND: Table = {
    (State.OFFERED, Event.FETCH): State.COPYING,
    (State.OFFERED, Event.JUDGED): State.VOTED,
    (State.OFFERED, Event.ABORT): State.VOTED,
    (State.OFFERED, Event.DECIDED): State.CLOSING,
    (State.COPYING, Event.FETCH): State.COPYING,
    (State.COPYING, Event.JUDGED): State.VOTED,
    (State.COPYING, Event.ABORT): State.VOTED,
    (State.COPYING, Event.DECIDED): State.CLOSING,
    (State.VOTED, Event.JUDGED): State.VOTED,
    (State.CLOSING, Event.JUDGED): State.CLOSING,
    **_ENDING,
}

SAVE: Table = {**_WRITING, **_ENDING}
