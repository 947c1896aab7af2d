"""What a seed chooses for its model: the settings of the instances, and prompts."""

from caches.layers import HAS_LAYER_CONFIGS
from caches.models import MAX_TOKENS, Setup
from vllm_instance import STOP_TOKEN
from vllm_runner import GUESS, Script

from kvferry.transport.faults import KINDS

MAX_OUTPUT_TOKENS = 12
MAX_PROMPT_TOKENS = MAX_TOKENS - MAX_OUTPUT_TOKENS - 4
BLOCK_TOKENS = 4, 8, 12, 16, 32
IMAGES = "cat", "dog", "owl", "fox"


def draw_setups(rng, model, store_path, *, hasty, calm):
    """For a prefill and a decode instance.

    With `hasty`, leases and timeouts end within the seed. With `calm`, there are no faults and the store has room.
    """
    stores, hashes_media, wait_s = rng.random() < 0.7, rng.random() < 0.75, 0.05 if hasty else 600
    shared = {"timeout_s": wait_s, "lease_s": wait_s, "transport": rng.choice(["auto", "tcp"])}
    shared |= {"weights": "toy@1"} if rng.random() < 0.2 else {}
    store = {"store_path": str(store_path), "store_max_bytes": 1 << 30 if calm or rng.random() < 0.85 else 1 << 18}
    hits_inside_blocks = model.has_state and model.lookahead < 2  # with more, vLLM's own scheduler stalls
    for role, (block_tokens, block_parts) in zip(("kv_producer", "kv_consumer"), _draw_blocks(rng, model), strict=True):
        options = shared | {"max_repairs": rng.choice([0, 0, 2]), "chunk_bytes": rng.choice([None, 2048])}
        options |= {"stream": True} if role == "kv_producer" and rng.random() < 0.35 else {}
        caching = hashes_media and rng.random() < 0.85
        if stores and (caching or not model.has_state) and rng.random() < 0.75:
            role, options = "kv_both", options | store
        if role != "kv_producer" and not calm and rng.random() < 0.45:
            chances = dict.fromkeys(rng.sample(KINDS, 2), rng.choice([0.05, 0.3]))
            plan = {"chances": chances, "seed": rng.randrange(1000), "delay_s": 0.005, "limit": rng.randint(1, 8)}
            options |= {"faults": plan}
        tp, pp = rng.choices([(1, 1), (2, 1), (1, 2), (2, 2)], [30, 20 if model.has_state else 8, 2, 1])[0]
        pp = 1 if model.lookahead else pp
        media_cache = rng.choice(["lru", "lru", "shm"]) if rng.random() < (0.9 if hashes_media else 0.1) else None
        # Before 0.35, vLLM copies the block of such a hit even if another request fills it in the same step.
        match_unit = 4 if hits_inside_blocks and caching and rng.random() < 0.3 else None
        yield Setup(
            role=role,
            policy="recompute" if role == "kv_both" else rng.choice(["recompute", "recompute", "fail"]),
            options=options,
            tp=tp,
            pp=pp,
            block_tokens=block_tokens,
            block_parts=block_parts,
            layout=_draw_layout(rng, model, block_parts),
            pool_requests=rng.choice([1, 1, 1, 2, 8]),
            batch_tokens=rng.choice([19, 48, 19 if "stream" in options else MAX_TOKENS, MAX_TOKENS]),
            batch_requests=min(rng.choice([2, 8]), 1 if match_unit and not HAS_LAYER_CONFIGS else 8),
            asynchronous=pp == 1 and rng.random() < 0.5,
            prefix_caching=caching,
            retention=rng.choice([0, 0, None]),
            match_unit=match_unit,
            draft_tokens=rng.choice([1, 2]) if model.lookahead == 1 else model.lookahead,
            polls=pp == 1 and rng.random() < 0.5,
            media_cache=("lru" if hashes_media else None) if calm else media_cache,
        )


def _draw_blocks(rng, model):
    """For each instance, the tokens of a block and its parts. Pages that move whole must be alike in both kernels."""
    sizes = [size for size in BLOCK_TOKENS if all(it.tokens % size == 0 for it in model.caches if it.kind == "chunk")]
    if model.family == "DeepSeek V4":
        return [(32, 1)] * 2
    first = rng.choice(sizes := [size for size in sizes if size > 4 or not model.has_state])
    if model.family == "NVFP4 on FlashInfer":
        return [(first * parts, parts) for parts in rng.choices([1, 1, 2], k=2)]
    if model.moves_whole_pages:
        return [(first, 1)] * 2
    return [(rng.choice(sizes) if rng.random() < 0.5 else first, rng.choice([1, 1, 1, 2])) for _ in range(2)]


def _draw_layout(rng, model, block_parts):
    if model.family == "DeepSeek V4":
        return "BLHNC"
    layouts = ["LBHNC"] if model.moves_whole_pages else ["LBHNC", "LBNHC"]
    packs = block_parts == 1 and model.family in ("DeepSeek V3.2", "MiniMax-M3", "NVFP4 on FlashInfer")
    return rng.choice([*layouts, "BLHNC"] if packs else layouts)


class Scripts:
    """Draws requests that are much like earlier ones, with lengths next to the ends of blocks and windows."""

    def __init__(self, rng, model, setups):
        self._rng, self._earlier = rng, []
        self._blocks = [setup.block_tokens for setup in setups]
        self._windows = [0] + [cache.tokens for cache in model.caches if cache.kind in ("window", "chunk")]
        self._media_chance = rng.choice([0, 0.4, 0.9]) if all(setup.hashes_media for setup in setups) else 0.9

    def fresh(self, length, *, plain=False):
        """It shares no prefix with any other."""
        script = Script(self._tokens(length + MAX_OUTPUT_TOKENS + 2), length)
        return script if plain else self._with_media(self.lookalike(script))

    def draw(self):
        rng = self._rng
        if not self._earlier or rng.random() < 0.2:
            script = self.fresh(self.length())
        elif rng.random() < 0.35:
            script = self.lookalike(rng.choice(self._earlier))
        else:
            script = self._branch(rng.choice(self._earlier))
        self._earlier.append(script)
        return script

    def lookalike(self, script):
        """The same tokens, and maybe other KV."""
        rng = self._rng
        if script.media and rng.random() < 0.7:
            return self.with_other_media(script)
        return script._replace(salt=rng.choice([None, None, "tenant"]), adapter=rng.random() < 0.3)

    def with_other_media(self, script):
        return script._replace(media=tuple((at, length, self._rng.choice(IMAGES)) for at, length, _ in script.media))

    def as_list(self, script, count, *, fresh=False):
        """A list of prompts that starts with this one. They share a salt and an adapter, and can't have media."""
        more = (self.fresh(self.length(), plain=True) if fresh else self.draw() for _ in range(count - 1))
        return [script, *(it._replace(salt=script.salt, adapter=script.adapter, media=()) for it in more)]

    def sampled_again(self, script):
        """Each instance samples for itself, so the output may differ."""
        output = self._tokens(len(script.tokens) - script.prompt_tokens)
        return script._replace(tokens=script.tokens[: script.prompt_tokens] + output)

    def next_turn(self, script):
        """The same prompt again, or one that goes on through its output."""
        length = min(MAX_PROMPT_TOKENS, script.prompt_tokens + self._rng.choice([0, 1, 6, MAX_OUTPUT_TOKENS]))
        return script._replace(tokens=script.tokens + self._tokens(MAX_OUTPUT_TOKENS), prompt_tokens=length)

    def length(self):
        rng = self._rng
        block = rng.choice(self._blocks)
        length = block * rng.randint(0, MAX_PROMPT_TOKENS // block) + rng.choice(self._windows) + rng.randint(-2, 2)
        return length if 0 < length <= MAX_PROMPT_TOKENS and rng.random() < 0.7 else rng.randint(1, MAX_PROMPT_TOKENS)

    def _branch(self, parent):
        """It shares the parent's start, or its prompt, or its output too. Some end with a stop token."""
        rng = self._rng
        length = rng.choice([self.length(), self.length(), parent.prompt_tokens + rng.randint(-3, 16)])
        length = max(1, min(MAX_PROMPT_TOKENS, length))
        shared = min(len(parent.tokens), rng.choice([length, length, rng.randint(0, length)]))
        tokens = parent.tokens[:shared] + self._tokens(length - shared + MAX_OUTPUT_TOKENS + 2)
        if rng.random() < 0.3:
            tokens[length + rng.randrange(4)] = STOP_TOKEN
        media = tuple(item for item in parent.media if item[0] + item[1] <= shared)
        return parent._replace(tokens=tokens, prompt_tokens=length, media=media)

    def _with_media(self, script):
        rng, media, start = self._rng, [], 0
        while rng.random() < self._media_chance and start + 8 < script.prompt_tokens and len(media) < 2:
            media.append((rng.randrange(start, script.prompt_tokens - 8), rng.randint(1, 8), rng.choice(IMAGES)))
            start = sum(media[-1][:2])
        return script._replace(media=tuple(media))

    def _tokens(self, count):
        return [self._rng.randrange(GUESS + 1, 32000) for _ in range(count)]
