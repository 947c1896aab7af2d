"""Tiny models for the serving loop, its workers as tasks of this process, and what a single process would answer."""

import asyncio
import contextlib
import random
import socket

import torch
import transformers
from serving.messages import Line
from serving.router import Remote, Router
from serving.worker import serve

VOCAB = 256
SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 10, "tie_word_embeddings": False},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 6,
        "linear_value_head_dim": 8,
    },
}


def save_model(family, folder):
    """With weights so large that the next token depends on the whole cache."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **HEADS, **FAMILIES[family], initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def words(length, seed):
    return random.Random(seed).choices(range(VOCAB), k=length)


@torch.no_grad()
def greedy(model, tokens, count):
    """The oracle: the plain model, with no cache to go wrong."""
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[-count:]


def cut(tokens, stops):
    """An answer as a client should see it, and why it ended."""
    for end in range(1, len(tokens) + 1):
        for start in range(end):
            if tokens[start:end] in stops:
                return tokens[:start], "stop"
    return tokens, "length"


async def ask(router, request, *, hang_up_after=None):
    """The tokens, and the last update."""
    tokens = []
    async with contextlib.aclosing(router.generate(request)) as updates:
        async for update in updates:
            tokens += update.tokens
            if hang_up_after is not None and len(tokens) >= hang_up_after:
                break
    return tokens, update


async def idle_reports(router):
    """Both workers' reports, having checked that nothing is left behind."""
    reports = [await asyncio.wait_for(worker.report(), 60) for worker in (router.prefill, router.decode)]
    for report in reports:
        assert report["free_blocks"] == report["num_blocks"]
        assert report["engine"]["pending"] == 0
    return reports


@contextlib.asynccontextmanager
async def router_in_this_process(settings):
    """Spares a test the seconds that two new processes take to import torch."""
    async with asyncio.TaskGroup() as tasks, contextlib.AsyncExitStack() as stack:
        remotes = []
        for name in "prefill", "decode":
            ours, theirs = socket.socketpair()
            tasks.create_task(serve(theirs, settings))
            remotes.append(Remote(name, await Line.open(ours)))
            stack.push_async_callback(remotes[-1].close)
        yield Router(*remotes)
