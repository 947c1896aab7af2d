"""Run a transformers model on paged KV.

Each call gathers the request's rows into a transformers cache, runs the model, and scatters the new rows back.
Nothing is kept between calls, so the pages are the only state, and requests can take turns in any order.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Self

import torch

from kvferry.engine.extent import Extent
from kvferry.engine.hosts.transformers_cache import CacheBridge
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.reuse.cache import PrefixCache
from kvferry.engine.reuse.step_room import prepare_step_that_fits

if TYPE_CHECKING:
    from transformers import DynamicCache, PreTrainedModel


class PagedModel:
    """A causal language model whose KV lives in `cache.pool`: GQA, MLA, sliding windows or recurrent state.

    Calls block while the model runs, and return the logits of the token that comes next, as a vector.
    """

    def __init__(self, model: PreTrainedModel, cache: PrefixCache) -> None:
        self.model = model
        self.cache = cache
        self.pool = cache.pool
        spec = self.pool.spec
        needed = CacheSpec.from_hf_config(model.config, model=spec.model, dtype=model.dtype, encoding=spec.encoding)
        if difference := needed.difference(spec):
            raise ValueError("the pool does not fit: {} is {!r} in the model, and {!r} in the pool".format(*difference))
        self._bridge = CacheBridge(model.config, self.pool)
        self._longest_tokens = _steady_rope_tokens(model.config.get_text_config(decoder=True))
        paged = (group for group in spec.groups if not group.rules.one_position)
        self._boundary_tokens = math.lcm(*(self.pool.block_rows[group.name] for group in paged))

    @classmethod
    def allocate(cls, model: PreTrainedModel, *, name: str, **pool_options: Any) -> Self:
        """The model with a new pool and prefix cache. `name` names the weights; the rest is `KVPool.allocate`'s."""
        spec = CacheSpec.from_hf_config(model.config, model=name, dtype=model.dtype)
        return cls(model, PrefixCache(KVPool.allocate(spec, **{"device": model.device, **pool_options})))

    def prefill(self, extent: Extent, end: int | None = None) -> torch.Tensor:
        """Compute a reserved extent from its valid prefix up to `end` (by default, all of it), and commit that."""
        start, end = extent.valid_tokens, len(extent.tokens) if end is None else end
        stateful = self.pool.spec.resume.one_position
        self.cache.commit_computed(extent, start=start, end=start)  # refuses an extent that a receive still writes
        if not max(start, 1) <= end <= len(extent.tokens):
            raise ValueError(f"end must be from {max(start, 1)} to the extent's {len(extent.tokens)} tokens, not {end}")
        if start == end:
            return self.rerun(extent)
        while start < end:
            # State is cached only where a block ends, so pause at the last such place.
            boundary = end - end % self._boundary_tokens
            stop = prepare_step_that_fits(self.cache, extent, start, boundary if stateful and start < boundary else end)
            logits = self.forward(extent, start, stop)
            self.cache.commit_computed(extent, start=start, end=stop)
            start = stop
        return logits

    def decode(self, extent: Extent, token: int) -> torch.Tensor:
        """Append a token to a reserved extent and `prefill` it, with any tokens before it that are not yet valid."""
        self.cache.extend(extent, [token])
        return self.prefill(extent)

    def forward(self, extent: Extent, start: int, end: int) -> torch.Tensor:
        """Compute tokens `start` to `end` into the pages of any extent, on top of those before.

        It makes no call on the prefix cache, so it can run on a thread while a loop goes on using that.
        """
        if not 0 <= start < end <= len(extent.tokens):
            raise ValueError(f"tokens {start} to {end} are not a range within the extent's {len(extent.tokens)}")
        self.pool.claim()
        logits, past = self._run(extent, start, end)
        self._bridge.write(past, extent, start, end)
        return logits

    def rerun(self, extent: Extent) -> torch.Tensor:
        """Run the last valid token again, for its logits. Writes nothing, since its block may be shared by now."""
        if self.pool.spec.resume.one_position:
            raise ValueError("recurrent state can't run its last token again: send the first token in `meta`")
        if not extent.valid_tokens:
            raise ValueError("the extent has no valid token to run again")
        return self._run(extent, extent.valid_tokens - 1, extent.valid_tokens)[0]

    def to_transformers(self, extent: Extent) -> DynamicCache:
        """A copy of the extent's valid prefix, to pass to the model or its `generate`."""
        return self._bridge.read(extent, extent.valid_tokens)

    def _run(self, extent: Extent, start: int, end: int) -> tuple[torch.Tensor, DynamicCache]:
        if end > self._longest_tokens:
            raise ValueError(
                f"beyond {self._longest_tokens} tokens this model's RoPE gives every token other keys, "
                "so cached blocks would be wrong"
            )
        past = self._bridge.read(extent, start, keep_new_rows=True)
        tokens = torch.tensor([extent.tokens[start:end]], device=self.model.device)
        positions = torch.arange(start, end, device=self.model.device)[None]  # not every model asks the cache
        with torch.no_grad():
            output = self.model(input_ids=tokens, position_ids=positions, cache=past, use_cache=True, logits_to_keep=1)
        return output.logits[0, -1], past


def _steady_rope_tokens(config: Any) -> float:
    """transformers picks the frequencies of LongRoPE and dynamic RoPE by the last position of a call."""
    parameters = getattr(config, "rope_parameters", None) or {}
    longest = math.inf
    for rope in parameters, *(each for each in parameters.values() if isinstance(each, dict)):  # by type of layer
        if rope.get("rope_type") == "longrope":
            longest = min(longest, rope["original_max_position_embeddings"])
        elif rope.get("rope_type") == "dynamic":
            longest = min(longest, config.max_position_embeddings)
    return longest
