"""What a seed chooses: a model, the settings of its instances, and prompts."""

import torch
from vllm_instance import STOP_TOKEN, Layer, Model, Setup
from vllm_workers import MAX_TOKENS, Script

from kvferry.transport.faults import KINDS

MAX_OUTPUT_TOKENS = 12
MAX_PROMPT_TOKENS = MAX_TOKENS - MAX_OUTPUT_TOKENS - 4
BLOCK_TOKENS = 4, 8, 12, 16, 32
IMAGES = "cat", "dog", "owl", "fox"


def draw_model(rng):
    backend = rng.choice(["FLASH_ATTN", "FLASH_ATTN", "FLASH_ATTN", "TRITON_ATTN", "TRITON_MLA", "CPU_ATTN"])
    windows = [None, None]
    if backend != "TRITON_MLA" and rng.random() < 0.65:
        one, other = (rng.choice([rng.randint(2, 70), 16 * rng.randint(1, 3) + rng.randint(-1, 1)]) for _ in range(2))
        shapes = (
            [one, one],
            [one, None],
            [None, one, one],
            [one, other, None],
            [one, None, one, None],
            [MAX_TOKENS, None],
        )
        windows = rng.choice(shapes)
    hybrid = backend != "CPU_ATTN" and rng.random() < 0.85
    if backend == "CPU_ATTN" and all(windows):  # vLLM would keep such a window's cache group, which is refused
        windows = [*windows, None]
    if not hybrid:  # one group has one window
        windows = [window and max(filter(None, windows)) for window in windows]
    # With unequal pages, vLLM gives its groups unequal block sizes.
    window_width = rng.choice([4, 4, 4, 8]) if hybrid else 4
    window_dtype = rng.choice([torch.float32, torch.float32, torch.float16]) if hybrid else torch.float32
    layers = tuple(Layer(it, window_width, window_dtype) if it else Layer(it, 4, torch.float32) for it in windows)
    return Model(backend, layers, 1 if backend == "TRITON_MLA" else rng.choice([1, 2, 2, 4]), hybrid)


def has_several_dtypes(model):
    return len({layer.dtype for layer in model.layers}) > 1


def has_window_group(model):
    windows = [layer.window for layer in model.layers]
    return (model.hybrid or all(windows)) and any(window and window < MAX_TOKENS for window in windows)


def draw_setups(rng, model, store_path, hasty):
    """For a prefill and a decode instance. With `hasty`, leases and timeouts end within the seed."""
    block_tokens, stores = rng.choice(BLOCK_TOKENS), not has_window_group(model) and rng.random() < 0.7
    hashes_media, wait_s = rng.random() < 0.75, 0.05 if hasty else 600
    shared = {"timeout_s": wait_s, "lease_s": wait_s, "transport": rng.choice(["auto", "tcp"])}
    shared |= {"weights": "toy@1"} if rng.random() < 0.2 else {}
    store = {"store_path": str(store_path), "store_max_bytes": 1 << 30 if rng.random() < 0.85 else 1 << 16}
    for role in "kv_producer", "kv_consumer":
        options = shared | {"max_repairs": rng.choice([0, 0, 2]), "chunk_bytes": rng.choice([None, 2048])}
        if stores and rng.random() < 0.75:
            role, options = "kv_both", options | store
        if role != "kv_producer" and rng.random() < 0.35:
            chances = dict.fromkeys(rng.sample(KINDS, 2), rng.choice([0.05, 0.3]))
            plan = {"chances": chances, "seed": rng.randrange(1000), "delay_s": 0.005, "limit": rng.randint(1, 8)}
            options |= {"faults": plan}
        by_token = model.backend != "CPU_ATTN"
        tp, pp = rng.choices([(1, 1), (2, 1), (1, 2), (2, 2)], [30, 5, 2, 1])[0]
        caching = hashes_media and rng.random() < 0.85
        yield Setup(
            role=role,
            policy="recompute" if role == "kv_both" else rng.choice(["recompute", "recompute", "fail"]),
            options=options,
            tp=tp,
            pp=pp,
            block_tokens=rng.choice(BLOCK_TOKENS) if by_token and rng.random() < 0.5 else block_tokens,
            block_parts=rng.choice([1, 1, 1, 2]) if by_token else 1,
            layout=rng.choice(["LBNHC", "LBHNC"]) if by_token else "LBHNC",
            pool_requests=rng.choice([1, 1, 1, 2, 8]),
            batch_tokens=rng.choice([19, 48, MAX_TOKENS, MAX_TOKENS]),
            batch_requests=rng.choice([2, 8]),
            asynchronous=pp == 1 and rng.random() < 0.5,
            prefix_caching=caching,
            retention=rng.choice([0, 0, None]),
            media_cache=rng.choice(["lru", "lru", "shm"]) if rng.random() < (0.9 if hashes_media else 0.1) else None,
        )


class Scripts:
    """Draws requests that are much like earlier ones, with lengths next to the ends of blocks and windows."""

    def __init__(self, rng, model, setups):
        self._rng, self._earlier = rng, []
        self._blocks = [setup.block_tokens for setup in setups]
        self._windows = [0] + [layer.window for layer in model.layers if layer.window]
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
        return [self._rng.randrange(STOP_TOKEN + 1, 32000) for _ in range(count)]
