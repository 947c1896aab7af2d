"""Bounds on what a caller or a peer can make an engine hold. The frame limits are in `transport.codec`."""

MAX_ID_BYTES = 1024
MAX_META_BYTES = 1 << 20
MAX_META_DEPTH = 32
MAX_PENDING = 1 << 15
"""Transfers in one engine, and claims on one link whose offers have not come yet."""

MAX_PARKED_BYTES = 64 << 20
"""All links' fetches whose offers have not come yet."""

MAX_REMEMBERED = 1 << 16
"""Decisions kept for late callers and to refuse a repeated id. The oldest is forgotten first."""

MAX_RANKS = 1024
MAX_EVIDENCE = 8
MAX_DETAIL_CHARS = 1000

MAX_SOURCES = 1024
MAX_KEYS = 1 << 18
"""How many of its blocks a peer is asked for at once, so that their keys fit a frame."""

MAX_IDLE_PEERS = 64
"""Peers that only fetches have used, and that stay connected while none does."""

SOURCE_TIMEOUT_S = 2.0

CHUNK_BYTES = 16 << 20
DIRECT_CHUNK_BYTES = 64 << 20
"""A chunk costs each side about 0.25 ms besides its copy. Those that need no staging grow to this, to spread that."""

DEVICE_CHUNK_BYTES = 128 << 20
"""For chunks that another GPU reads in place. At 0.25 ms each, smaller ones could not fill an NVLink."""

DEVICE_STAGING_CHUNKS = 4

WINDOW_CHUNKS = 3.5
"""Unacknowledged bytes on one link. The half lets a small request pass a large one that has filled the rest."""

STAGING_CHUNKS = 8

RESERVED_LINKS = 96
RESERVED_CHUNK_BYTES = 512 << 10
"""A sender has more staging, for this many links to have one small chunk each while stalled peers hold the rest."""

MAX_SPARE_CHUNKS = 256
"""A receiver whose staging is held by stalled peers gives this many other links one chunk of spare memory each."""

GONE_AFTER_S = 0.5
"""How long the address of a sender that is known to have been up may refuse connections."""

CANCEL_GRACE_S = 1.0
"""How long a rank that has cancelled a transfer waits for rank 0 to confirm that."""

BARRIER_GRACE_S = 0.25
"""How long after a voter's deadline rank 0 still waits for the other votes."""


def leader_grace_s(timeout_s: float) -> float:
    """How long after its deadline a rank waits for rank 0. Giving up breaks the group for good, so it is generous."""
    return 2 + timeout_s / 4
