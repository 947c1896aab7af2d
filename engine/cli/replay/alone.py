"""What instances would find in their own caches if they shared nothing."""

from __future__ import annotations

from kvferry.engine import KVPool, PrefixCache
from kvferry.engine.cli.replay.model import SyntheticModel
from kvferry.engine.cli.replay.trace import Trace

_BLOCK_TOKENS = 2  # the fewest that tell a full block from a partly filled one


def reused_alone(trace: Trace, instances: int, pool_blocks: int) -> int:
    """Tokens, from real prefix caches with as many blocks as the replay's. Their blocks are short, and hold no KV."""
    model, hits = SyntheticModel(1, _BLOCK_TOKENS), 0
    for first in range(instances):
        cache = PrefixCache(KVPool.allocate(model.spec, pool_blocks, _BLOCK_TOKENS))
        for request in trace.requests[first::instances]:
            length = _BLOCK_TOKENS * len(request.prefixes) - bool(request.length % trace.block_tokens)
            with cache.reserve(model.tokens(request._replace(length=length)), salt=b"") as extent:
                hits += extent.valid_tokens // _BLOCK_TOKENS
                cache.commit_computed(extent, start=extent.valid_tokens, end=length)
    return hits * trace.block_tokens
